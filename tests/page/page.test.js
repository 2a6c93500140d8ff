// The status page in Chromium, on a real agent.

import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { after, test } from "node:test";
import { eventually, ODD_TEXT, startAgent } from "./agent.js";

// Unlike `import`, `require` looks in NODE_PATH.
const { chromium } = createRequire(import.meta.url)("playwright-core");
const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-gpu"] });
after(() => browser.close());

/** Opens the page. The test fails on a script error, a breach of the page's policy, or a request to another host. */
async function open(t, agent, options = {}) {
  const [page, faults] = [await browser.newPage(options), []];
  page.setDefaultTimeout(60000);
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (line) => /Content Security|Trusted/.test(line.text()) && faults.push(line.text()));
  page.on("request", (request) => request.url().startsWith(agent.url) || faults.push(request.url()));
  t.after(async () => {
    await page.close();
    assert.deepEqual(faults, []);
  });
  await page.goto(agent.url);
  return page;
}

const tile = (page, index) => page.locator(".tile").nth(index);
const shows = (place, text) => place.getByText(text).first().waitFor();

test("events keep the tiles, the queue and the timeline live", async (t) => {
  const agent = await startAgent(t);
  await agent.grant("earlier", { gpu_count: 1 }, "speech");
  await agent.release("earlier");
  const page = await open(t, agent);
  await shows(tile(page, 7), "free");
  assert.equal(await page.title(), "gpu-07: 8 of 8 GPUs free");
  assert.equal(await page.locator(".matrix i[title*=NVLink]").count(), 8);
  await shows(page.locator("header"), "not fenced");
  await page.locator(".bar[title^='earlier of speech']").waitFor();

  // The page ignores so old an answer to its poll, so only events can bring the rest.
  await page.route("**/v1/gpus", (route) => route.fulfill({ json: { gpus: [], revision: 0 } }));
  await agent.grant("train", { gpu_count: 8, time_limit_seconds: 9000 }, "vision");
  await agent.grant("first", { gpu_count: 2, queue: true }, "speech");
  await agent.grant("second", { gpu_count: 7, queue: true }, "speech");
  await shows(tile(page, 3), /2h \d+m left/);
  await shows(page.locator("#queue tbody tr").nth(1), "7 GPUs");
  await agent.release("train");
  await shows(tile(page, 0), "first");
  assert.match(await page.locator("#queue tbody").innerText(), /^1\s+speech second\s+7 GPUs/);
  assert.equal(await page.locator(".bar[title^='train of vision']").count(), 8);
  await page.getByRole("button", { name: "24 h" }).click();
  assert.equal(await page.getByRole("button", { pressed: true }).innerText(), "24 h");
  await agent.call("POST", "v1/node/cordon");
  await shows(page.locator("header"), "cordoned");
});

test("readings arrive without an event", async (t) => {
  const page = await open(t, await startAgent(t));
  await shows(tile(page, 0), "free");
  await page.route("**/v1/gpus", async (route) => {
    const json = await (await route.fetch()).json();
    const processes = [{ pid: 77, user: ODD_TEXT, allocation: null }];
    Object.assign(json.gpus[0], { utilization_percent: 42, memory_used_mib: 8192, processes });
    await route.fulfill({ json });
  });
  for (const text of ["42%", "8 / 16 GiB", `stray: pid 77 of ${ODD_TEXT}`]) await shows(tile(page, 0), text);
  await page.unrouteAll({ behavior: "wait" });
});

test("it says when the agent is away, and catches up after a restart", async (t) => {
  const agent = await startAgent(t);
  const page = await open(t, agent);
  await shows(page.locator("#connection"), "live");
  await agent.stop();
  await shows(page.locator("#connection"), "reconnecting");
  await agent.start();
  await agent.grant("later", { gpu_count: 1 });
  await shows(tile(page, 0), "later");
});

test("it asks for a token, says when one is wrong, and keeps a right one for the tab", async (t) => {
  const page = await open(t, await startAgent(t, { anonymous: false }));
  const enter = async (token) => {
    await page.getByLabel("needs a token").fill(token);
    await page.keyboard.press("Enter");
  };
  await enter("wrong");
  await shows(page, "does not know that token");
  await enter(" token-vision ");
  await shows(tile(page, 7), "free");
  await page.reload();
  await shows(tile(page, 7), "free");
  assert.ok(!page.url().includes("token") && (await page.locator("#login").isHidden()));
});

test("names, labels and reasons stay text", async (t) => {
  const agent = await startAgent(t, { gpus: 2 });
  const request = { gpu_count: 1, queue: true, labels: { note: ODD_TEXT } };
  await agent.call("POST", "v1/gpus/1/cordon", { reason: ODD_TEXT });
  await agent.grant("held", request, "odd");
  await agent.grant("waits", request, "odd");
  const page = await open(t, agent);
  for (const place of [".tile .owner", ".tile .labels", ".note", "#queue .labels", "#timeline .legend"]) {
    await shows(page.locator(place), ODD_TEXT);
  }
  assert.equal(await page.locator("#odd").count(), 0);
});

for (const [name, gpus, width, colorScheme] of [
  ["light", 8, 1280, "light"],
  ["dark", 8, 1280, "dark"],
  ["phone", 8, 360, "light"],
  ["many", 64, 1280, "dark"],
  ["many-on-a-phone", 64, 360, "light"],
]) {
  test(`the layout "${name}" shows every GPU without scrolling sideways`, async (t) => {
    const agent = await startAgent(t, { gpus });
    await agent.call("POST", `v1/gpus/${gpus - 1}/cordon`, { reason: "fan ".repeat(100) });
    await agent.grant("train", { gpu_count: gpus / 2, time_limit_seconds: 9000 }, "vision");
    for (const id of ["serve", "x".repeat(128)]) await agent.grant(id, { gpu_count: 1, share_mib: 4096 }, "speech");
    await agent.grant("y".repeat(128), { gpu_count: gpus / 2, queue: true, labels: { note: "z".repeat(500) } });
    const page = await open(t, agent, { viewport: { width, height: 800 }, colorScheme });
    await eventually("the tiles", async () => (await page.locator(".tile").count()) === gpus);
    const { overflow, background } = await page.evaluate(() => ({
      overflow: document.documentElement.scrollWidth - window.innerWidth,
      background: getComputedStyle(document.documentElement).backgroundColor,
    }));
    assert.ok(overflow <= 0, `${overflow} pixels too wide`);
    assert.equal(Number(background.match(/\d+/)[0]) < 128, colorScheme === "dark");
    if (process.env.SCREENSHOTS)
      await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png`, fullPage: true });
  });
}
