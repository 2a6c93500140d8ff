// How far a job has come, at a glance. Each state and outcome has a sign and a word, as well as a colour.

/** @import {Members, Work} from "./types.js" */
import { make, set } from "./dom.js";

/** By outcome or else by state, in the order of an array's progress. */
const MARKS = /** @type {Record<string, [sign: string, word: string, tone: string]>} */ ({
  succeeded: ["✓", "succeeded", "good"],
  failed: ["✕", "failed", "bad"],
  out_of_memory: ["▲", "out of memory", "bad"],
  timed_out: ["◔", "timed out", "notable"],
  preempted: ["⇥", "preempted", "notable"],
  interrupted: ["↯", "interrupted", "notable"],
  not_started: ["∅", "not started", "notable"],
  unknown: ["?", "unknown", "notable"],
  cancelled: ["–", "cancelled", "quiet"],
  released: ["■", "ended", "quiet"],
  releasing: ["▼", "ending", "held"],
  left_behind: ["!", "left processes behind", "notable"],
  active: ["►", "running", "held"],
  queued: ["○", "waiting", "quiet"],
});

/** @type {(kind: string, count?: number) => HTMLElement} */
function mark(kind, count) {
  const [sign, word, tone] = MARKS[kind] ?? MARKS.unknown;
  const text = count === undefined ? word : `${count} ${word}`;
  return make(`span.mark.${tone}`, set(make("b", sign), { "aria-hidden": "true" }), text);
}

/** @param {Work} job */
export const markOf = ({ outcome, state, exit_code }) =>
  mark(outcome ?? (state === "active" && exit_code !== null ? "left_behind" : state));

/**
 * A bar, and the counts that it is made of.
 * @param {Members} members
 */
export function progressOf({ outcomes, states: { released, ...live } }) {
  const counts = { ...outcomes, ...live };
  const kinds = Object.keys(MARKS).filter((kind) => counts[kind] > 0);
  const pieces = kinds.map((kind) => {
    const piece = make(kind === "queued" ? "i" : `i.${MARKS[kind][2]}`);
    piece.style.flexGrow = String(counts[kind]);
    return set(piece, { "data-key": kind });
  });
  const marks = kinds.map((kind) => mark(kind, counts[kind]));
  return make("div.progress", make("div.pieces", ...pieces), make("div.counts", ...marks));
}
