// A job in a sentence. These are the words of `gpufence show`, and a test holds the two together.

/** @import {Allocation, Job, Work} from "./types.js" */
import { now } from "./agent.js";
import { duration, localised, sentence, time } from "./words.js";

/** @param {Job} job */
export function summaryOf({ attempts, state, outcome }) {
  const last = attempts.at(-1);
  if (!last) return outcome ? `It has ended: ${outcome.replaceAll("_", " ")}.` : "It has ended.";
  return last.state === "released" && state === "queued" ? "It is queued again." : attemptSummaryOf(last);
}

/** @param {Allocation} attempt */
export function attemptSummaryOf(attempt) {
  const text = [`It ${predicateOf(attempt)}`, attempt.release_detail].filter(Boolean).join(" ");
  return attempt.retried_as ? `${text.replace(/\.?$/, ".")} It runs again as ${attempt.retried_as}.` : text;
}

/** @param {Allocation} attempt */
function predicateOf(attempt) {
  const { id, state, exit_code: code, idle_seconds: idle, outcome, signal } = attempt;
  if (state === "queued") {
    return `is queued at position ${attempt.queue_position ?? 1}: ${localised(attempt.waiting?.detail ?? "")}.`;
  }
  if (state === "releasing") return "is ending, and keeps its GPUs until its last process has.";
  if (state === "active" && code !== null) {
    return `keeps its GPUs: its command has exited with ${code}, but left processes behind. To end them: gpufence cancel ${id}`;
  }
  if (state === "active") {
    return idle === null ? "is running." : `is running, and has left its GPUs idle for ${duration(idle * 1000)}.`;
  }
  if (outcome === "succeeded") return "has finished, with exit code 0.";
  if (outcome === "failed" && signal) return `has failed: its command was killed by ${signal}.`;
  if (outcome === "failed") return code === null ? "has failed." : `has failed, with exit code ${code}.`;
  if (outcome === "out_of_memory") return "ran out of memory.";
  if (outcome === "not_started" || !attempt.granted_at) return "never started.";
  return outcome === "unknown" ? "has ended, and what its command did is not known." : "has ended.";
}

/** @param {Work} job */
export const reasonOf = ({ waiting }) => (waiting ? sentence(localised(waiting.detail)) : "");

/**
 * When a waiting job may start.
 * @param {Work} job
 */
export function startOf({ estimated_start: latest, likely_start: likely }) {
  /** @param {string} at */
  const when = (at) => `${time(at)} (in ${duration(Date.parse(at) - now())})`;
  return [
    likely &&
      (!latest || time(likely) !== time(latest)) &&
      `Likely to start at ${when(likely)}, going by earlier jobs.`,
    latest && `Starts by ${when(latest)}, going by the time limits.`,
  ]
    .filter(Boolean)
    .join("\n");
}
