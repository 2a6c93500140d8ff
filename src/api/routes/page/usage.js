// Who has had how much GPU time, and how much of that was idle.

import { switches } from "./address.js";
import { usage as sums, usageDays } from "./agent.js";
import { fill, make, meter, row, table } from "./dom.js";
import { badgeOf } from "./owners.js";
import { energy, gpuTime } from "./words.js";

const PERIODS = { Day: "1", Week: "7", "30 days": "30", Year: "365", All: "all" };

export function drawUsage() {
  fill(
    "usage-periods",
    switches(PERIODS, usageDays(), (days) => ({ days })),
  );
  const usage = sums.value;
  if (!usage) return;
  if (usage.length === 0) return fill("usage", [make("p.muted", "Nobody had a GPU in this period.")]);
  const total = usage.reduce((sum, one) => sum + one.gpu_seconds, 0) || 1;
  const rows = usage.map(({ key, gpu_seconds: held, idle_gpu_seconds: idle, energy_joules: joules, jobs }, place) =>
    row(
      key ?? "",
      String(place + 1),
      badgeOf(key),
      [`${gpuTime(held)} (${Math.round((100 * held) / total)}%)`, meter(held / total)],
      idle === null ? "unknown" : `${gpuTime(idle)} (${Math.round((100 * idle) / (held || 1))}%)`,
      joules === null ? "unknown" : energy(joules),
      String(jobs),
    ),
  );
  fill("usage", [table(["#", "Owner", "GPU time", "Of that, idle", "Energy", "Jobs"], rows)]);
}
