// The host as a whole: its name, the counts, its warnings, and what to try first.

/** @import {Gpu, Host} from "./types.js" */
import { chosen } from "./address.js";
import { jobs, queue } from "./agent.js";
import { fill, make, part, set } from "./dom.js";
import { duration, size } from "./words.js";

/** @param {Host} host */
const freeCount = ({ gpus }) => gpus.filter((gpu) => gpu.available).length;

/** @param {Host} host */
export const titleOf = (host) => `${host.node.name}: ${freeCount(host)} of ${host.gpus.length} GPUs free`;

/** @param {Host} host */
export function drawNode(host) {
  const { node, gpus } = host;
  fill("name", [node.name]);
  fill("badges", [
    node.enforcing
      ? make("span.badge.good", `fenced by cgroup ${node.cgroup_version}`)
      : make("span.badge.bad", "not fenced"),
    node.cordoned && make("span.badge.notable", "cordoned"),
  ]);
  fill("summary", figuresOf(host));
  fill(
    "warnings",
    node.warnings.map(({ detail }) => make("li", detail)),
  );
  const { search, show, before } = chosen();
  part("welcome").hidden = gpus.length === 0 || jobs.value?.jobs.length !== 0 || search + show + before !== "";
}

/** @param {Host} host */
function figuresOf(host) {
  const { capacity, available, short_gpus, short_seconds } = host.node;
  /** @param {(gpu: Gpu) => unknown} fits */
  const count = (fits) => host.gpus.filter(fits).length;
  /** @type {(name: string, value: string | number, small?: string) => HTMLElement} */
  const figure = (name, value, small) =>
    set(make("div", make("dt.muted", name), make("dd", String(value), small && make("small.muted", ` ${small}`))), {
      "data-key": name,
    });
  const [reserved, cpus] = [count((gpu) => gpu.reservation), Number((capacity.cpus - available.cpus).toFixed(3))];
  const [held, idle] = [count((gpu) => gpu.allocations.length > 0), count((gpu) => gpu.idle_since)];
  const [memory, withheld] = [capacity.memory_mib - available.memory_mib, count((gpu) => gpu.withheld.length > 0)];
  return [
    figure("Free GPUs", freeCount(host), `of ${host.gpus.length}`),
    figure("In jobs", held),
    idle > 0 && figure("In jobs but idle", idle),
    reserved > 0 && figure("Reserved", reserved),
    withheld > 0 && figure("Out of service", withheld),
    short_gpus > 0 && figure("Kept for short jobs", short_gpus, `up to ${duration(short_seconds * 1000)}`),
    figure("Jobs waiting", queue.value?.waiting ?? "…"),
    cpus > 0 && figure("CPUs in jobs", cpus, `of ${capacity.cpus}`),
    memory > 0 && figure("Memory in jobs", size(memory), `of ${size(capacity.memory_mib)}`),
  ];
}
