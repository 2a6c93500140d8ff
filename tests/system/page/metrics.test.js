// The metrics, as Prometheus's own tool reads them.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, freePort, startAgent } from "./agent.js";

const read = (file) => readFileSync(new URL(`../../../${file}`, import.meta.url), "utf8");

test("promtool takes the metrics, and the alert rules and the manual name only those that exist", async (t) => {
  const agent = await startAgent(t, { nvidia: true });
  await agent.grant("ended", { gpu_count: 1 });
  await eventually("readings", async () => (await agent.call("GET", "metrics")).includes("energy_joules_total{"));
  await agent.release("ended");
  await agent.grant("job", { gpu_count: 7 }, "odd");
  await agent.grant("next", { gpu_count: 2, queue: true });
  await agent.call("POST", "v1/gpus/7/cordon");
  const metrics = await agent.call("GET", "metrics");
  execFileSync("promtool", ["check", "metrics"], { input: metrics });
  assert.ok(metrics.includes(String.raw`owner="client:<b id=\"odd\">\"\\&amp;</b>\n"} 1`), metrics);

  const names = (text) => new Set(text.match(/gpufence_\w+/g));
  const [rules, manual] = ["monitoring/alerts.yml", "docs/admins/monitoring.md"].map((file) => names(read(file)));
  const served = names(metrics.match(/^# TYPE \w+/gm).join());
  // It is there only after an error.
  served.add("gpufence_gpu_xids_total");
  assert.deepEqual(new Set([...rules, ...served]), served);
  assert.deepEqual(manual, served);
});

/** Runs `use` with a function that asks a Prometheus which scrapes the agent with the manual's settings. */
async function withPrometheus(agent, use) {
  const address = `127.0.0.1:${await freePort()}`;
  const [, manual] = read("docs/admins/monitoring.md").match(/```yaml\n(rule_files.*?)```/s);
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
  const ask = async (path, fields = {}) => {
    const answer = await (await fetch(`http://${address}/api/v1/${path}?${new URLSearchParams(fields)}`)).json();
    assert.equal(answer.status, "success", `${fields.query}: ${answer.error}`);
    return answer.data;
  };
  try {
    const isUp = async () => (await ask("query", { query: "up" })).result[0].value[1] === "1";
    await eventually("a scrape", () => isUp().catch(() => false));
    await use(ask);
  } finally {
    prometheus.kill();
    await ended;
  }
}

test("Prometheus scrapes the agent with the manual's settings", async (t) => {
  const agent = await startAgent(t, { anonymous: false });
  await agent.grant("job", { gpu_count: 3 });
  await withPrometheus(agent, async (ask) => {
    assert.equal((await ask("query", { query: 'gpufence_gpus{state="held"}' })).result[0].value[1], "3");
    assert.equal((await ask("rules")).groups[0].rules[0].name, "GpufenceDown");
  });
});

test("every query of the Grafana dashboard gets data from Prometheus", async (t) => {
  const agent = await startAgent(t, { nvidia: true });
  await agent.grant("ended", { gpu_count: 1 });
  await agent.release("ended");
  await agent.grant("job", { gpu_count: 3 }, "vision");
  const { panels, templating } = JSON.parse(read("monitoring/grafana-dashboard.json"));
  await withPrometheus(agent, async (ask) => {
    for (const { query } of templating.list.filter((variable) => variable.type === "query")) {
      const [, metric, label] = query.match(/^label_values\((\w+), (\w+)\)$/);
      await eventually(query, async () => (await ask(`label/${label}/values`, { "match[]": metric })).length > 0);
    }
    const values = { host: ".*", by: "owner", __range: "604800s" };
    const answerTo = async ({ expr }) =>
      (await ask("query", { query: expr.replace(/\$(\w+)/g, (_, name) => values[name]) })).result;
    for (const target of panels.flatMap((panel) => panel.targets)) {
      await eventually(target.expr, async () => (await answerTo(target)).length > 0);
      const [{ metric }] = await answerTo(target);
      for (const [, label] of target.legendFormat.matchAll(/{{(\w+)}}/g)) assert.ok(label in metric, target.expr);
    }
    const [hours] = panels.find((panel) => panel.title.startsWith("GPU-hours")).targets;
    await eventually("GPU time", async () => (await answerTo(hours))[0].value[1] > 0);
    assert.equal((await answerTo(hours))[0].metric.key, "client:vision");
  });
});
