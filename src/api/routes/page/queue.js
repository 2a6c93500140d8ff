// The allocations that wait.

/** @import {Allocation, State, Wish} from "./agent.js" */
import { now } from "./agent.js";
import { badgeOf, fill, gib, labelsOf, make, span, titled } from "./draw.js";

const MOST_SHOWN = 50;

/** @param {State} state */
export const queueOf = ({ live }) => [...live.values()].filter((one) => one.state === "queued");

/** @param {State} state */
export function drawQueue(state) {
  const queue = queueOf(state);
  if (queue.length === 0) return fill("queue", [make("p.muted", "Nobody is waiting.")]);
  const header = make("tr", ...["#", "Allocation", "Wants", "Waited"].map((title) => make("th", title)));
  const table = make("table", make("thead", header), make("tbody", ...queue.slice(0, MOST_SHOWN).map(row)));
  const hidden = queue.length - MOST_SHOWN;
  fill("queue", hidden > 0 ? [table, make("p.muted", `and ${hidden} more`)] : [table]);
}

/** @type {(allocation: Allocation, ahead: number) => HTMLElement} */
function row(allocation, ahead) {
  const labels = labelsOf(allocation);
  return make(
    "tr",
    make("td.muted", String(ahead + 1)),
    make(
      "td",
      titled(make("div", badgeOf(allocation), " ", make("span.id", allocation.id)), allocation.id),
      labels && titled(make("div.muted.labels", labels), labels),
    ),
    make("td", wants(allocation.request)),
    make("td", span(now() - Date.parse(allocation.created_at))),
  );
}

/** @param {Wish} wish */
function wants({ gpu_count, gpu_ids, model, min_gpu_memory_mib, share_mib }) {
  const parts = [
    gpu_ids ? `GPU ${gpu_ids.join(", ")}` : `${gpu_count} ${gpu_count === 1 ? "GPU" : "GPUs"}`,
    model,
    min_gpu_memory_mib && `at least ${gib(min_gpu_memory_mib)} GiB`,
    share_mib && `${gib(share_mib)} GiB share`,
  ];
  return parts.filter(Boolean).join(" · ");
}
