// The past: who had which GPU over the last day at most, and how the last jobs ended.

/** @import {Gpu, Job, State} from "./agent.js" */
import { choices, MOST_ENDED, now } from "./agent.js";
import { button, fill, folded, make, row, set, table } from "./dom.js";
import { openerOf } from "./gpus.js";
import { badgeOf, coloured, endingOf, headingOf, nameOf } from "./jobs.js";
import { duration, time } from "./words.js";

/** @typedef {{job: Job, began: number, ended: number}} Run */

const MINUTE = 60000;
const PERIODS = [15, 60, 360, 1440];
const LAST_ENDED = 10;
const clock = new Intl.DateTimeFormat([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

/**
 * The jobs that have had a GPU, by their start.
 * @type {(state: State) => Run[]}
 */
function runsOf({ running, ended }) {
  const started = [...ended, ...running.values()].filter((job) => job.granted_at && job.gpus.length > 0);
  const runs = started.map((job) => ({
    job,
    began: Date.parse(job.granted_at ?? ""),
    ended: job.released_at ? Date.parse(job.released_at) : now(),
  }));
  return runs.sort((a, b) => a.began - b.began);
}

/** @type {(runs: Run[], gpu: Gpu) => Run[]} */
const on = (runs, { id }) => runs.filter(({ job }) => job.gpus.some((gpu) => gpu.id === id));

/** @param {State} state */
export function drawTimeline(state) {
  const [end, day] = [now(), Math.max(...PERIODS)];
  const all = runsOf(state).filter(({ ended }) => ended > end - day * MINUTE);
  // Until the reader chooses, it is the shortest period that shows all of the last day.
  const showsAll = PERIODS.find((minutes) => all.every(({ began }) => began > end - minutes * MINUTE));
  const minutes = Number(choices.minutes) || showsAll || day;
  fill(
    "history-periods",
    PERIODS.map((one) =>
      button(one < 60 ? `${one} min` : `${one / 60} h`, "minutes", one, { "aria-pressed": String(one === minutes) }),
    ),
  );
  const period = minutes * MINUTE;
  const runs = all.filter(({ ended }) => ended > end - period);
  if (runs.length === 0) return fill("timeline", [make("p.muted", "Nobody had a GPU in this period.")]);

  /** @type {(at: number) => number} */
  const percent = (at) => Math.round(Math.max(0, Math.min(1, (end - at) / period)) * 1000) / 10;
  const rows = state.gpus.map((gpu) =>
    make("div.row", openerOf(gpu), make("div.track", ...bars(on(runs, gpu), percent))),
  );
  const ticks = [3, 2, 1].map((n) => make("span", clock.format(end - (period * n) / 3)));
  const axis = make("div.axis.row.muted", make("span"), make("div", ...ticks, make("span", "now")));
  const owners = [...new Set(runs.map(({ job }) => job.owner))];
  const legend = make("ul.legend", ...owners.map((owner) => make("li", badgeOf(owner))));
  const isCut = state.ended.length >= MOST_ENDED && Date.parse(state.ended[0].released_at ?? "") > end - period;
  const cut = isCut ? ` Of the jobs that have ended, only the last ${MOST_ENDED} are shown.` : "";
  fill("timeline", [...rows, axis, legend, make("p.muted", `Choose a GPU for a list of its jobs.${cut}`)]);
}

/**
 * The bars of one GPU. Shares that overlap in time lie in lanes, one below the other.
 * @param {Run[]} runs
 * @param {(at: number) => number} percent How far a moment is from the right edge.
 */
function bars(runs, percent) {
  /** @type {number[]} */
  const laneEnds = [];
  const lanes = runs.map(({ job, began, ended }) => {
    if (!job.request.share_mib) return null;
    const free = laneEnds.findIndex((end) => end <= began);
    const lane = free < 0 ? laneEnds.length : free;
    laneEnds[lane] = ended;
    return lane;
  });
  return runs.map(({ job, began, ended }, n) => {
    const [lane, width] = [lanes[n], percent(began) - percent(ended)];
    const isThin = lane !== null && laneEnds.length > 1;
    const text = `${nameOf(job.owner)}: ${job.request.name ?? job.id}`;
    const bar = coloured(make("div.bar", !isThin && width > 4 && make("span", text)), job.owner);
    Object.assign(bar.style, { right: `${percent(ended)}%`, width: `${width.toFixed(1)}%` });
    if (isThin)
      Object.assign(bar.style, { top: `${(100 * lane) / laneEnds.length}%`, height: `${100 / laneEnds.length}%` });
    const length = job.released_at ? `for ${duration(ended - began)}` : "until now";
    return set(bar, {
      title: `${job.id} of ${nameOf(job.owner)}, from ${clock.format(began)} ${length}`,
      "data-key": job.id,
    });
  });
}

/**
 * One GPU's jobs as a table.
 * @type {(state: State, gpu: Gpu) => HTMLElement}
 */
export function historyOf(state, gpu) {
  const rows = on(runsOf(state), gpu).map(({ job, began, ended }) =>
    row(
      job.id,
      headingOf(job),
      time(began),
      duration(ended - began),
      job.released_at ? endingOf(job) : "It is running.",
    ),
  );
  return rows.length > 0
    ? table(["Job", "Started", "Ran for", "How it ended"], rows.reverse())
    : make("p.muted", "None.");
}

/** @param {State} state */
export function drawEnded({ ended }) {
  const rows = ended
    .slice(-LAST_ENDED)
    .map((job) => row(job.id, headingOf(job), time(job.released_at ?? 0), folded("why", endingOf(job))));
  fill("ended", [
    rows.length > 0 ? table(["Job", "Ended", "How"], rows.reverse()) : make("p.muted", "No job has ended yet."),
  ]);
}
