// A tile for each GPU.

/** @import {Gpu, Job, Process, State} from "./agent.js" */
import { now } from "./agent.js";
import { button, fill, folded, make, part, set } from "./dom.js";
import { headingOf, timingOf } from "./jobs.js";
import { duration, list, size } from "./words.js";

/** With more GPUs than this, tiles and links are drawn small. */
export const MANY = 16;
const UNFOLDED_JOBS = 4;
/** A job that loads its data is idle too, so only a longer pause stands out. */
const LONG_IDLE_MS = 600000;

/** @param {State} state */
export function drawGpus({ gpus, running }) {
  part("board").classList.toggle("many", gpus.length > MANY);
  const tiles = gpus.map((gpu) => tile(gpu, running));
  fill("gpus", tiles.length > 0 ? tiles : [make("p.card.muted", "No GPU was found. gpufence doctor says why.")]);
}

/** @param {Gpu} gpu */
export const openerOf = ({ id, index }) => button(`GPU ${index}`, "gpu", id, { class: "link" });

/** @type {(gpu: Gpu, running: State["running"]) => HTMLElement} */
function tile(gpu, running) {
  const [tone, word] = stateOf(gpu);
  const jobs = gpu.allocations.flatMap((id) => running.get(id) ?? []).map(holder);
  const more = jobs.splice(UNFOLDED_JOBS);
  const heat = gpu.temperature_celsius !== null && `${gpu.temperature_celsius} °C`;
  const element = make(
    `article.card.tile.${tone}`,
    make("div.top", make("h3", openerOf(gpu)), make(`span.badge.${tone}`, word)),
    make("div.model.muted", make("span", gpu.model ?? gpu.id), heat && make("span", heat)),
    ...jobs,
    more.length > 0 && make("details.more", make("summary", `and ${more.length} more`), ...more),
    ...notesOf(gpu).map((note) => folded("note", note)),
    make("div.meters", ...meters(gpu)),
  );
  return set(element, { "data-key": gpu.id });
}

/** @type {(gpu: Gpu) => [tone: string, word: string]} */
export function stateOf({ withheld, allocations, idle_since }) {
  const broken = withheld.find(({ reason }) => reason === "unhealthy" || reason === "missing");
  if (broken) return ["bad", broken.reason];
  if (withheld.length > 0) return ["notable", withheld[0].reason];
  if (allocations.length === 0) return ["good", "free"];
  if (!idle_since) return ["held", "in use"];
  const idle = now() - Date.parse(idle_since);
  return [idle < LONG_IDLE_MS ? "quiet" : "notable", `idle ${duration(idle)}`];
}

/**
 * Why it is out of service, and the processes that use it outside its jobs.
 * @param {Gpu} gpu
 */
export function notesOf(gpu) {
  const [, word] = stateOf(gpu);
  const strays = gpu.processes.filter((one) => !one.only_draws && !gpu.allocations.includes(one.allocation ?? ""));
  const reasons = gpu.withheld.filter(({ reason, detail }) => reason !== "busy" && (detail || reason !== word));
  return [
    ...reasons.map(({ reason, detail }) => [reason !== word && reason, detail].filter(Boolean).join(": ")),
    ...reasons.flatMap(({ fix }) => (fix ? [`To fix it: ${fix}`] : [])),
    ...strays.map((stray) => `Stray process, in no job: ${processOf(stray)}`),
  ];
}

/** @param {Process} process */
export const processOf = ({ pid, program, user, memory_mib }) =>
  list([program, `pid ${pid} of ${user ?? "an unknown user"}`, memory_mib !== null && size(memory_mib)]);

/** @param {Job} job */
function holder(job) {
  const { share_mib, preemptible } = job.request;
  const facts = list([share_mib && `${size(share_mib)} share`, timingOf(job), preemptible && "preemptible"]);
  return set(make("div.holder", ...headingOf(job), make("div.muted", facts)), { "data-key": job.id });
}

/** @param {number} fraction */
export function meterOf(fraction) {
  const level = make("i");
  level.style.width = `${Math.round(Math.min(fraction, 1) * 100)}%`;
  return make("span.meter", level);
}

/** @param {Gpu} gpu */
function meters({ utilization_percent: percent, memory_used_mib: used, memory_mib: all }) {
  /** @type {(name: string, fraction: number?, value: string) => HTMLElement[]} */
  const meter = (name, fraction, value) => [
    make("span.muted", name),
    fraction === null ? make("span") : meterOf(fraction),
    make("span.value", value),
  ];
  const memory = all && `${used === null ? "" : `${size(used)} / `}${size(all)}`;
  return [
    ...(percent === null ? [] : meter("Use", percent / 100, `${percent}%`)),
    ...(memory ? meter("Memory", used === null ? null : used / all, memory) : []),
  ];
}
