// The metrics, as Prometheus's own tool reads them.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { startAgent } from "./agent.js";

test("promtool takes the metrics, and the alert rules and the manual name only those that exist", async (t) => {
  const agent = await startAgent(t);
  await agent.grant("ended", { gpu_count: 1 });
  await agent.release("ended");
  await agent.grant("job", { gpu_count: 7 }, "odd");
  await agent.grant("next", { gpu_count: 2, queue: true });
  await agent.call("POST", "v1/gpus/7/cordon");
  const metrics = await agent.call("GET", "metrics");
  execFileSync("promtool", ["check", "metrics"], { input: metrics });
  assert.ok(metrics.includes(String.raw`owner="client:<b id=\"odd\">\"\\&amp;</b>\n"} 1`), metrics);

  const names = (text) => new Set(text.match(/gpufence_\w+/g));
  const [rules, manual] = ["monitoring/alerts.yml", "docs/monitoring.md"].map((file) =>
    names(readFileSync(new URL(`../../${file}`, import.meta.url), "utf8")),
  );
  const served = names(metrics.match(/^# TYPE \w+/gm).join());
  // A simulated GPU has no sensors.
  for (const name of ["utilization_ratio", "memory_used_bytes", "temperature_celsius"])
    served.add(`gpufence_gpu_${name}`);
  assert.deepEqual(new Set([...rules, ...served]), served);
  assert.deepEqual(manual, served);
});
