// The metrics, as Prometheus's own tool reads them.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, freePort, startAgent } from "./agent.js";

const read = (file) => readFileSync(new URL(`../../${file}`, import.meta.url), "utf8");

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
  const [rules, manual] = ["monitoring/alerts.yml", "docs/monitoring.md"].map((file) => names(read(file)));
  const served = names(metrics.match(/^# TYPE \w+/gm).join());
  // A simulated GPU has no sensors and no XIDs.
  for (const name of ["utilization_ratio", "memory_used_bytes", "temperature_celsius", "xids_total"])
    served.add(`gpufence_gpu_${name}`);
  assert.deepEqual(new Set([...rules, ...served]), served);
  assert.deepEqual(manual, served);
});

test("Prometheus scrapes the agent with the manual's settings", async (t) => {
  const [agent, address] = [await startAgent(t, { anonymous: false }), `127.0.0.1:${await freePort()}`];
  await agent.grant("job", { gpu_count: 3 });
  const [, manual] = read("docs/monitoring.md").match(/```yaml\n(rule_files.*?)```/s);
  const settings = `global: { scrape_interval: 1s }\n${manual.replace("127.0.0.1:7195", new URL(agent.url).host)}`;
  const files = {
    "prometheus.yml": settings,
    "alerts.yml": read("monitoring/alerts.yml"),
    "gpufence.token": "token-admin\n",
  };
  for (const [name, text] of Object.entries(files)) writeFileSync(join(agent.folder, name), text);

  const flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", `--web.listen-address=${address}`];
  const prometheus = spawn("prometheus", flags, { cwd: agent.folder, stdio: "ignore" });
  const ended = once(prometheus, "exit");
  const ask = async (path) => (await (await fetch(`http://${address}/api/v1/${path}`)).json()).data;
  const held = async () => (await ask('query?query=gpufence_gpus{state="held"}')).result[0].value[1];
  try {
    await eventually("a scrape", async () => (await held().catch(() => null)) === "3");
    assert.equal((await ask("rules")).groups[0].rules[0].name, "GpufenceDown");
  } finally {
    prometheus.kill();
    await ended;
  }
});
