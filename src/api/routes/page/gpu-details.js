// All about one GPU: its state, its links and its last jobs.

/** @import {Host} from "./types.js" */
import { lastHolders, openGpu } from "./agent.js";
import { factList, make, row, table } from "./dom.js";
import { notesOf, processOf, stateOf } from "./gpus.js";
import { headingOf, runTimeOf } from "./jobs.js";
import { linksOf } from "./links.js";
import { markOf } from "./marks.js";
import { size, time } from "./words.js";

/** @param {Host} host */
export function gpuDetails(host) {
  const gpu = openGpu();
  if (!gpu) return [make("p.muted", "This host has no such GPU.")];
  /** @param {string[]} texts */
  const lines = (texts) => texts.length > 0 && make("ul", ...texts.map((text) => make("li", text)));
  const facts = factList({
    State: stateOf(gpu)[1],
    Notes: lines(notesOf(gpu, host)),
    Model: gpu.model,
    Memory: gpu.memory_mib !== null && size(gpu.memory_mib),
    Id: gpu.id,
    "PCI address": gpu.pci_address,
    Links: lines(linksOf(gpu, host.gpus)),
    Processes: lines(gpu.processes.map(processOf)),
  });
  const ended = lastHolders.value ?? [];
  const running = gpu.allocations.flatMap((id) => host.running.get(id) ?? []);
  const rows = [...running.filter(({ id }) => !ended.some((one) => one.id === id)), ...ended].map((one) =>
    row(one.id, headingOf(one), markOf(one), one.granted_at && time(one.granted_at), runTimeOf(one)),
  );
  return [
    facts,
    make("div.heading", make("h3", "Its last jobs")),
    rows.length > 0
      ? table(["Job", "State", "Started", "Ran for"], rows)
      : lastHolders.value && make("p.muted", "It has had none in the last day."),
  ];
}
