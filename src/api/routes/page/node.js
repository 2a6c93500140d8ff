// The host as a whole: its name, the counts, its warnings, and what to try first.

/** @import {State} from "./agent.js" */
import { fill, make, part } from "./dom.js";

/** @param {State} state */
const freeCount = ({ gpus }) => gpus.filter((gpu) => gpu.available).length;

/** @param {State} state */
export const titleOf = (state) => `${state.node.name}: ${freeCount(state)} of ${state.gpus.length} GPUs free`;

/** @param {State} state */
export function drawNode(state) {
  const { node, gpus, running, ended, queue } = state;
  fill("name", [node.name]);
  fill("badges", [
    node.enforcing
      ? make("span.badge.good", `fenced by cgroup ${node.cgroup_version}`)
      : make("span.badge.bad", "not fenced"),
    node.cordoned && make("span.badge.notable", "cordoned"),
  ]);
  const counts = {
    "Free GPUs": freeCount(state),
    "In jobs": gpus.filter((gpu) => gpu.allocations.length > 0).length,
    "In jobs but idle": gpus.filter((gpu) => gpu.idle_since).length,
    "Out of service": gpus.filter((gpu) => gpu.withheld.length > 0).length,
    "Jobs waiting": queue.waiting,
  };
  fill(
    "summary",
    Object.entries(counts).map(([name, count]) => make("div", make("dt.muted", name), make("dd", String(count)))),
  );
  fill(
    "warnings",
    node.warnings.map(({ detail }) => make("li", detail)),
  );
  part("welcome").hidden = gpus.length === 0 || running.size + ended.length + queue.waiting > 0;
}
