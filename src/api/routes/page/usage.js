// Who has had how much GPU time, and how much of that was idle.

/** @import {State} from "./agent.js" */
import { choices } from "./agent.js";
import { button, fill, make, row, table } from "./dom.js";
import { meterOf } from "./gpus.js";
import { badgeOf } from "./jobs.js";
import { energy, gpuTime } from "./words.js";

const PERIODS = { Day: "1", Week: "7", "30 days": "30", Year: "365", All: "" };

/** @param {State} state */
export function drawUsage({ usage }) {
  fill(
    "usage-periods",
    Object.entries(PERIODS).map(([name, days]) =>
      button(name, "days", days, { "aria-pressed": String(days === choices.days) }),
    ),
  );
  if (usage.length === 0) return fill("usage", [make("p.muted", "Nobody had a GPU in this period.")]);
  const total = usage.reduce((sum, one) => sum + one.gpu_seconds, 0) || 1;
  const rows = usage.map(({ key, gpu_seconds: held, idle_gpu_seconds: idle, energy_joules: joules, jobs }, place) =>
    row(
      key ?? "",
      String(place + 1),
      badgeOf(key),
      [`${gpuTime(held)} (${Math.round((100 * held) / total)}%)`, meterOf(held / total)],
      idle === null ? "unknown" : `${gpuTime(idle)} (${Math.round((100 * idle) / (held || 1))}%)`,
      joules === null ? "unknown" : energy(joules),
      String(jobs),
    ),
  );
  fill("usage", [table(["#", "Owner", "GPU time", "Of that, idle", "Energy", "Jobs"], rows)]);
}
