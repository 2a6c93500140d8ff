// The status page while the agent comes and goes, and with tokens.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, startAgent } from "./agent.js";
import { open, shows, tile } from "./browser.js";

async function signIn(page, token) {
  await page.getByLabel("needs a token").fill(token);
  await page.keyboard.press("Enter");
}

async function assertNothingIsLeft(page) {
  await page.getByLabel("needs a token").waitFor();
  assert.equal(await page.title(), "gpufence");
  assert.doesNotMatch(await page.content(), /gpu-07|secret-job|vision/);
  assert.equal(await page.evaluate(() => sessionStorage.length), 0);
}

test("it says when the agent is away, and catches up after a restart", async (t) => {
  const agent = await startAgent(t);
  const page = await open(t, agent);
  await shows(page.locator("#connection"), "live");
  await agent.stop();
  await shows(page.locator("#connection"), "stale");
  await agent.start();
  await agent.grant("later", { gpu_count: 1 });
  await shows(tile(page, 0), "later");
});

test("an agent that is stopped is stale after ten seconds of the page's clock, in the title too", async (t) => {
  const agent = await startAgent(t);
  const page = await open(t, agent);
  await page.clock.install();
  await page.reload();
  await shows(page.locator("#connection"), "live");
  agent.signal("SIGSTOP");
  await page.clock.pauseAt((await page.evaluate(() => Date.now())) + 1000);
  for (let second = 1; second < 10; second++) await page.clock.runFor(1000);
  assert.match(await page.locator("#connection").innerText(), /^stale/);
  assert.equal(await page.title(), "Stale: gpu-07: 8 of 8 GPUs free");
  agent.signal("SIGCONT");
  await page.clock.resume();
  await eventually("it to be live", async () => (await page.title()) === "gpu-07: 8 of 8 GPUs free");
});

test("an open page finds a simulated agent again, on the same port", async (t) => {
  const folder = mkdtempSync(join(tmpdir(), "gpufence-page-"));
  mkdirSync(join(folder, "devices"));
  writeFileSync(join(folder, "mtab"), `none ${folder}/devices cgroup rw,devices 0 0\n`);
  const settings = `state_dir = "${folder}/state"\ncgroups.mtab = "${folder}/mtab"\napi.socket = "${folder}/api.sock"`;
  writeFileSync(join(folder, "config.toml"), settings);
  let child;
  const stop = () => Promise.all([once(child, "exit"), child.kill()]);
  const start = async (gpus) => {
    let printed = "";
    child = spawn(process.env.GPUFENCE_BIN, ["serve", "--simulate", gpus, "--config", join(folder, "config.toml")]);
    child.stdout.on("data", (text) => (printed += text));
    await eventually("the page's address", () => /page is at .*\n/.test(printed));
    return printed.match(/page is at (.*)/)[1];
  };
  t.after(() => stop().then(() => rmSync(folder, { recursive: true })));
  const url = await start("2");
  const page = await open(t, { url });
  await shows(tile(page, 1), "free");
  await stop();
  assert.equal(await start("3"), url);
  await shows(tile(page, 2), "free");
});

test("it asks for a token, says when one is wrong, and keeps a right one until the reader signs out", async (t) => {
  const agent = await startAgent(t, { anonymous: false });
  await agent.grant("secret-job", { gpu_count: 1 }, "vision");
  const page = await open(t, agent);
  await signIn(page, "wrong");
  await shows(page, "does not know that token");
  await signIn(page, " token-vision ");
  await shows(tile(page, 0), "secret-job");
  await page.reload();
  await shows(tile(page, 0), "secret-job");
  assert.ok(!page.url().includes("token") && (await page.locator("#login").isHidden()));
  await page.getByRole("button", { name: "Sign out" }).click();
  await assertNothingIsLeft(page);
  assert.equal(await page.locator("#refusal").innerText(), "");
});

test("nothing of the host stays once the token is revoked, not even an open dialog", async (t) => {
  const agent = await startAgent(t, { anonymous: false });
  await agent.grant("secret-job", { gpu_count: 1 }, "vision");
  const page = await open(t, agent);
  await signIn(page, "token-speech");
  await page.getByRole("button", { name: "Details of secret-job" }).click();
  await shows(page.getByRole("dialog"), "vision");
  agent.revoke("speech");
  await assertNothingIsLeft(page);
  await shows(page, "have been revoked");
});
