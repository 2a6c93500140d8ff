// A tile for each GPU.

/** @import {Allocation, Gpu, Host, Process, Reservation} from "./types.js" */
import { dialogLink } from "./address.js";
import { now } from "./agent.js";
import { fill, folded, make, meter, part, set } from "./dom.js";
import { amountsOf, headingOf, jobLink, timingOf } from "./jobs.js";
import { duration, list, size, time } from "./words.js";

/** With more GPUs than this, tiles and links are drawn small. */
export const MANY = 16;
const UNFOLDED_JOBS = 4;
/** A job that loads its data is idle too, so only a longer pause stands out. */
const LONG_IDLE_MS = 600000;

/** @param {Host} host */
export function drawGpus(host) {
  const { gpus } = host;
  part("board").classList.toggle("many", gpus.length > MANY);
  const tiles = gpus.map((gpu) => tile(gpu, host));
  fill("gpus", tiles.length > 0 ? tiles : [make("p.card.muted", "No GPU was found. gpufence doctor says why.")]);
}

/** @param {Gpu} gpu */
export const openerOf = ({ index }) => dialogLink({ gpu: String(index) }, `GPU ${index}`);

/** @type {(gpu: Gpu, host: Host) => HTMLElement} */
function tile(gpu, host) {
  const [tone, word] = stateOf(gpu);
  const jobs = gpu.allocations.map((id) => holder(id, host.running.get(id)));
  const more = jobs.splice(UNFOLDED_JOBS);
  const heat = gpu.temperature_celsius !== null && `${gpu.temperature_celsius} °C`;
  const element = make(
    `article.card.tile.${tone}`,
    make("div.top", make("h3", openerOf(gpu)), make(`span.badge.${tone}`, word)),
    make("div.model.muted", make("span", gpu.model ?? gpu.id), heat && make("span", heat)),
    ...jobs,
    more.length > 0 && make("details.more", make("summary", `and ${more.length} more`), ...more),
    ...notesOf(gpu, host).map((note) => folded("note", note)),
    make("div.meters", ...meters(gpu)),
  );
  return set(element, { "data-key": gpu.id });
}

/** @type {(gpu: Gpu) => [tone: string, word: string]} */
export function stateOf({ withheld, allocations, reservation, idle_since }) {
  const broken = withheld.find(({ reason }) => reason === "unhealthy" || reason === "missing");
  if (broken) return ["bad", broken.reason];
  if (withheld.length > 0) return ["notable", withheld[0].reason];
  if (allocations.length === 0) return reservation ? ["kept", "reserved"] : ["good", "free"];
  if (!idle_since) return ["held", "in use"];
  const idle = now() - Date.parse(idle_since);
  return [idle < LONG_IDLE_MS ? "quiet" : "notable", `idle ${duration(idle)}`];
}

/** @param {Reservation} reservation */
export const whomOf = ({ users, groups }) =>
  [...users, ...groups.map((group) => `the group ${group}`)].join(", ") || "maintenance";

/**
 * For whom it is reserved, why it is out of service, and the processes that use it outside its jobs.
 * @type {(gpu: Gpu, host: Host) => string[]}
 */
export function notesOf(gpu, { reservations }) {
  const [, word] = stateOf(gpu);
  const strays = gpu.processes.filter((one) => !one.only_draws && !gpu.allocations.includes(one.allocation ?? ""));
  const reasons = gpu.withheld.filter(({ reason, detail }) => reason !== "busy" && (detail || reason !== word));
  return [
    ...reservations
      .filter(({ id }) => id === gpu.reservation)
      .map((one) => `Reserved for ${whomOf(one)} until ${time(one.until)}${one.reason ? `: ${one.reason}` : ""}`),
    ...reasons.map(({ reason, detail }) => [reason !== word && reason, detail].filter(Boolean).join(": ")),
    ...reasons.flatMap(({ fix }) => (fix ? [`To fix it: ${fix}`] : [])),
    ...strays.map((stray) => `Stray process, in no job: ${processOf(stray)}`),
  ];
}

/** @param {Process} process */
export const processOf = ({ pid, program, user, memory_mib }) =>
  list([program, `pid ${pid} of ${user ?? "an unknown user"}`, memory_mib !== null && size(memory_mib)]);

/**
 * Only its id is known of one that is just starting.
 * @type {(id: string, job?: Allocation) => HTMLElement}
 */
function holder(id, job) {
  if (!job) return set(make("div.holder", make("div.job", jobLink(id))), { "data-key": id });
  const { share_mib, preemptible } = job.request;
  const share = share_mib && `${size(share_mib)} share`;
  const facts = list([share, timingOf(job), preemptible && "preemptible"]);
  const lines = [make("div.muted", facts), make("p.muted", amountsOf(job))];
  return set(make("div.holder", ...headingOf(job), ...lines), { "data-key": id });
}

/** @param {Gpu} gpu */
function meters({ utilization_percent: percent, memory_used_mib: used, memory_mib: all }) {
  /** @type {(name: string, fraction: number?, value: string) => HTMLElement[]} */
  const line = (name, fraction, value) => [
    make("span.muted", name),
    fraction === null ? make("span") : meter(fraction),
    make("span.value", value),
  ];
  const memory = all && `${used === null ? "" : `${size(used)} / `}${size(all)}`;
  return [
    ...(percent === null ? [] : line("Use", percent / 100, `${percent}%`)),
    ...(memory ? line("Memory", used === null ? null : used / all, memory) : []),
  ];
}
