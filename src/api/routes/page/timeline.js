// Who held which GPU, over the last day at most.

/** @import {Allocation, State} from "./agent.js" */
import { MOST_ENDED, now } from "./agent.js";
import { badgeOf, colourOf, fill, make, ownerOf, part, span, titled } from "./draw.js";
import { MANY } from "./gpus.js";

/** @typedef {{allocation: Allocation, began: number, ended: number}} Hold */

const MINUTE = 60000;
const PERIODS = [15, 60, 360, 1440].map((minutes) => minutes * MINUTE);
const clock = new Intl.DateTimeFormat([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

/**
 * Until the reader chooses, it is the shortest period that shows all of the last day.
 * @type {number | undefined}
 */
let chosen;

/** @param {() => void} redraw */
export function offerPeriods(redraw) {
  for (const period of PERIODS) {
    const button = make("button", period < 60 * MINUTE ? `${period / MINUTE} min` : `${period / MINUTE / 60} h`);
    button.addEventListener("click", () => {
      chosen = period;
      redraw();
    });
    part("spans").append(button);
  }
}

/** @param {State} state */
export function drawTimeline({ gpus, live, ended }) {
  const [end, day] = [now(), Math.max(...PERIODS)];
  const all = [...ended, ...live.values()].flatMap((allocation) => {
    const { granted_at, released_at } = allocation;
    const hold = {
      allocation,
      began: Date.parse(granted_at ?? ""),
      ended: released_at ? Date.parse(released_at) : end,
    };
    return granted_at && allocation.gpus.length > 0 && hold.ended > end - day ? hold : [];
  });
  all.sort((a, b) => a.began - b.began);
  const period = chosen ?? PERIODS.find((period) => all.every(({ began }) => began > end - period)) ?? day;
  for (const [n, button] of [...part("spans").children].entries()) button.ariaPressed = String(PERIODS[n] === period);
  const holds = all.filter((hold) => hold.ended > end - period);
  if (holds.length === 0) return fill("timeline", [make("p.muted", "Nobody held a GPU in this period.")]);

  /** @type {(at: number) => number} */
  const percent = (at) => Math.round(Math.max(0, Math.min(1, (end - at) / period)) * 1000) / 10;
  const rows = gpus.map(({ id, index }) => {
    const own = holds.filter(({ allocation }) => allocation.gpus.some((gpu) => gpu.id === id));
    const named = gpus.length <= MANY || index % 4 === 0;
    return make("div.row", make("span.muted", named && `GPU ${index}`), make("div.track", ...bars(own, percent)));
  });
  const ticks = [3, 2, 1].map((n) => make("span", clock.format(end - (period * n) / 3)));
  const axis = make("div.row.axis.muted", make("span"), make("div", ...ticks, make("span", "now")));
  const owners = new Map(holds.map(({ allocation }) => [allocation.owner, allocation]));
  const legend = make("ul.legend", ...[...owners.values()].map((allocation) => make("li", badgeOf(allocation))));
  const isCut = ended.length >= MOST_ENDED && Date.parse(ended[0].released_at ?? "") > end - period;
  const cut = isCut ? [make("p.muted", `Of those that have ended, only the last ${MOST_ENDED} are shown.`)] : [];
  fill("timeline", [...rows, axis, legend, ...cut]);
}

/**
 * The bars of one GPU. Shares that overlap in time lie in lanes, one below the other.
 * @param {Hold[]} holds By their start.
 * @param {(at: number) => number} percent How far a moment is from the right edge.
 */
function bars(holds, percent) {
  /** @type {number[]} */
  const laneEnds = [];
  const lanes = holds.map(({ allocation, began, ended }) => {
    if (!allocation.request.share_mib) return null;
    const free = laneEnds.findIndex((end) => end <= began);
    const lane = free < 0 ? laneEnds.length : free;
    laneEnds[lane] = ended;
    return lane;
  });
  return holds.map(({ allocation, began, ended }, n) => {
    const [lane, width] = [lanes[n], percent(began) - percent(ended)];
    const isThin = lane !== null && laneEnds.length > 1;
    const bar = make(`div.bar.${colourOf(allocation)}`, !isThin && width > 4 && make("span", allocation.id));
    Object.assign(bar.style, { right: `${percent(ended)}%`, width: `${width.toFixed(1)}%` });
    if (isThin)
      Object.assign(bar.style, { top: `${(100 * lane) / laneEnds.length}%`, height: `${100 / laneEnds.length}%` });
    const length = allocation.released_at ? `for ${span(ended - began)}` : "until now";
    return titled(bar, `${allocation.id} of ${ownerOf(allocation)}, from ${clock.format(began)} ${length}`);
  });
}
