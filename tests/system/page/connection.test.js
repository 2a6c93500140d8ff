// The status page while the agent comes and goes, and with tokens.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, freePort, range, startAgent } from "./agent.js";
import { isLive, open, reads, shows, tile } from "./browser.js";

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

test("while the agent is frozen, a dialog and another period are marked as stale", async (t) => {
  const agent = await startAgent(t);
  await agent.grant("train", { gpu_count: 1 });
  const page = await open(t, agent);
  await shows(page.locator("#usage"), "client:ops");
  agent.signal("SIGSTOP");
  await page.getByRole("button", { name: "30 days" }).click();
  assert.equal(await page.locator("#usage-section.stale").count(), 1);
  await tile(page, 0).getByRole("link", { name: "GPU 0" }).click();
  const dialog = page.getByRole("dialog");
  await shows(dialog, "stale: the agent does not answer");
  await dialog.getByRole("link", { name: "train" }).click();
  await reads(dialog, /^Job train stale: the agent does not answer Close$/);
  agent.signal("SIGCONT");
  await reads(dialog, /^Job train Close .* It is running/);
  await eventually("all to be fresh", async () => (await page.locator(".stale").count()) === 0);
});

test("one part that cannot be fetched is marked, and says why", async (t) => {
  const page = await open(t, await startAgent(t));
  await shows(page.locator("#timeline"), "Nobody");
  await page.route("**/v1/history?*", (route) => route.fulfill({ status: 503, json: { detail: "the disk is gone" } }));
  await shows(page.locator("#timeline-section.stale"), "stale: the disk is gone");
  await isLive(page);
  await page.unrouteAll({ behavior: "wait" });
  await page.locator("#timeline-section:not(.stale)").waitFor();
});

test("a tab that was hidden and asleep does not look live until it has caught up", async (t) => {
  const agent = await startAgent(t);
  const page = await open(t, agent);
  await page.clock.install();
  await page.reload();
  await isLive(page);
  const setHidden = (isHidden) => {
    Object.defineProperty(document, "hidden", { value: isHidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
    return [document.querySelector("#connection").textContent, document.querySelector("#gpus-section").className];
  };
  await page.evaluate(setHidden, true);
  await page.clock.pauseAt((await page.evaluate(() => Date.now())) + 1000);
  await page.waitForLoadState("networkidle");
  await agent.grant("meanwhile", { gpu_count: 1 });
  agent.signal("SIGSTOP");
  await page.clock.setSystemTime(Date.now() + 600000);
  const [connection, section] = await page.evaluate(setHidden, false);
  assert.deepEqual([connection === "live", section], [false, "stale"]);
  agent.signal("SIGCONT");
  await page.clock.resume();
  // The browser's clock is now ten minutes ahead of the agent's.
  await reads(tile(page, 0), /meanwhile for (\d+s|[12]m)/);
  await isLive(page);
});

test("eight windows of one browser all stay live", async (t) => {
  const agent = await startAgent(t);
  const pages = [await open(t, agent)];
  for (const _ of range(7)) pages.push(await open(t, agent, { windowOf: pages[0] }));
  for (const page of pages) await isLive(page);
  await agent.grant("train", { gpu_count: 1 });
  for (const page of pages) {
    assert.equal(await page.evaluate(() => document.hidden), false);
    await shows(tile(page, 0), "train");
    await isLive(page);
  }
});

/** An nginx that has only `proxy_pass`, and a place for its files. Gives the page's address behind it. */
async function startNginx(t, agent) {
  const [folder, port] = [mkdtempSync(join(tmpdir(), "gpufence-nginx-")), await freePort()];
  const places = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map((kind) => `${kind}_temp_path ${kind};`);
  const server = `server { listen 127.0.0.1:${port}; location /gpus/ { proxy_pass ${agent.url}; } }`;
  const settings = `daemon off; master_process off; pid nginx.pid; events {} http { access_log off; ${places.join("")} ${server} }`;
  writeFileSync(join(folder, "nginx.conf"), settings);
  const child = spawn("nginx", ["-p", folder, "-e", "error.log", "-c", "nginx.conf"], { stdio: "ignore" });
  t.after(() => Promise.all([once(child, "exit"), child.kill()]).then(() => rmSync(folder, { recursive: true })));
  const url = `http://127.0.0.1:${port}/gpus/`;
  await eventually("nginx", async () => (await fetch(url).catch(() => ({}))).ok);
  return url;
}

test("behind nginx with its defaults, the page is right or else stale, and events get through", async (t) => {
  const agent = await startAgent(t);
  const url = await startNginx(t, agent);
  const page = await open(t, { url });
  await isLive(page);
  const events = (await fetch(`${url}v1/events`, { signal: AbortSignal.timeout(60000) })).body.getReader();
  await agent.grant("train", { gpu_count: 1, time_limit_seconds: 9000 }, "vision");
  assert.match(Buffer.from((await events.read()).value).toString(), /^event: allocation$/m);
  await events.cancel();
  await reads(tile(page, 0), /in use .* client:vision train for \d+s · 2h 29m left/);
  await agent.release("train");
  await shows(tile(page, 0), "free");
  await agent.stop();
  await shows(page.locator("#connection"), "stale: the agent does not answer");
  await agent.start();
  await isLive(page);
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
  await tile(page, 0).getByRole("link", { name: "secret-job" }).click();
  await shows(page.getByRole("dialog"), "vision");
  agent.revoke("speech");
  await assertNothingIsLeft(page);
  await shows(page, "have been revoked");
});
