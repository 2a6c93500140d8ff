// Who had which GPU over the last day at most.

/** @import {Host, Stretch} from "./types.js" */
/** @import {Child} from "./dom.js" */
import { chosen, switches } from "./address.js";
import { gpuHistory, HISTORY_MINUTES } from "./agent.js";
import { fill, make, set } from "./dom.js";
import { openerOf } from "./gpus.js";
import { badgeOf, coloured, nameOf } from "./owners.js";
import { gpuTime, timeOfDay } from "./words.js";

const PERIODS = Object.fromEntries(
  HISTORY_MINUTES.map((minutes) => [minutes < 60 ? `${minutes} min` : `${minutes / 60} h`, String(minutes)]),
);
/** A bar has its owner's name if it is wider than this part of the period, and no more than two lie above each other. */
const NAMED_PART = 0.04;

/** @param {Host} host */
export function drawTimeline({ gpus }) {
  const history = gpuHistory.value;
  fill(
    "history-periods",
    switches(PERIODS, String(history?.minutes ?? chosen().minutes), (minutes) => ({ minutes })),
  );
  if (!history) return;
  if (history.gpus.length === 0) return fill("timeline", [make("p.muted", "Nobody had a GPU in this period.")]);

  const [since, until] = [history.since, history.until].map(Date.parse);
  /** @type {(label: Child, stretches: Stretch[]) => HTMLElement} */
  const rowOf = (label, stretches) => {
    const seconds = stretches.flatMap(({ owners }) => owners).reduce((sum, one) => sum + one.gpu_seconds, 0);
    const percent = Math.round((100 * seconds * 1000) / (until - since));
    const track = make("div.track", ...stretches.flatMap((stretch) => bars(stretch, since, until)));
    return make("div.row", label, track, make("span.value.muted", seconds > 0 && `${percent || "<1"}%`));
  };
  // The tiles have the same links, so the keyboard can pass these by.
  const rows = gpus.map((gpu) =>
    rowOf(set(openerOf(gpu), { tabindex: "-1" }), history.gpus.find(({ id }) => id === gpu.id)?.stretches ?? []),
  );
  const gone = history.gpus.filter(({ id }) => !gpus.some((gpu) => gpu.id === id));
  rows.push(...gone.map(({ stretches }) => rowOf(make("span", "Other"), stretches)));
  const ticks = [0, 1, 2].map((third) => make("span", timeOfDay(since + ((until - since) * third) / 3)));
  const axis = make(
    "div.axis.row.muted",
    make("span"),
    make("div", ...ticks, make("span", "now")),
    make("span.value", "held"),
  );
  const owners = history.gpus.flatMap(({ stretches }) =>
    stretches.flatMap((one) => one.owners.map(({ owner }) => owner)),
  );
  const legend = make("ul.legend", ...[...new Set(owners)].sort().map((owner) => make("li", badgeOf(owner))));
  fill("timeline", [...rows, axis, legend]);
}

/**
 * One bar for each owner, one below the other. Together they are as high as the track, however small the shares are.
 * @type {(stretch: Stretch, since: number, until: number) => HTMLElement[]}
 */
function bars({ owners, ...stretch }, since, until) {
  const [began, ended] = [stretch.from, stretch.until].map(Date.parse);
  const width = (ended - began) / (until - since);
  /** @param {number} part */
  const percent = (part) => `${(100 * part).toFixed(2)}%`;
  return owners.map(({ owner, gpu_seconds }, lane) => {
    const bar = coloured(
      make("div.bar", owners.length <= 2 && width > NAMED_PART && make("span", nameOf(owner))),
      owner,
    );
    Object.assign(bar.style, {
      right: percent((until - ended) / (until - since)),
      width: percent(width),
      top: percent(lane / owners.length),
      height: percent(1 / owners.length),
    });
    return set(bar, {
      title: `${nameOf(owner)}: ${gpuTime(gpu_seconds)} of GPU time from ${timeOfDay(began)} to ${timeOfDay(ended)}`,
      "data-key": `${stretch.from} ${owner}`,
    });
  });
}
