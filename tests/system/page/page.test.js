// What the status page shows of the GPUs and the jobs, on a real agent.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { test } from "node:test";
import { eventually, inHours, ODD_TEXT, startAgent } from "./agent.js";
import { isLive, jobRows, open, reads, shows, tile } from "./browser.js";

test("the tiles, the queue and the timeline stay live", async (t) => {
  const agent = await startAgent(t);
  await agent.grant("earlier", { gpu_count: 1 }, "speech");
  await agent.release("earlier");
  const page = await open(t, agent);
  await shows(tile(page, 7), "free");
  assert.equal(await page.title(), "gpu-07: 8 of 8 GPUs free");
  await eventually("the links", async () => (await page.locator(".matrix i[title*=NVLink]").count()) === 8);
  await shows(page.locator("header"), "not fenced");
  await page.locator(".bar[title^='client:speech']").first().waitFor();

  await agent.grant("train", { gpu_count: 8, time_limit_seconds: 9000 }, "vision");
  await agent.grant("first", { gpu_count: 2, queue: true }, "speech");
  await agent.grant("second", { gpu_count: 7, queue: true }, "speech");
  await shows(tile(page, 3), /2h \d+m left/);
  await shows(page.locator("#queue tbody tr").nth(1), "7 GPUs");
  await agent.release("train");
  await shows(tile(page, 0), "first");
  await reads(page.locator("#queue tbody"), /^1 client:speech second/);
  await page.getByRole("button", { name: "24 h" }).click();
  assert.equal(await page.locator("#history-periods [aria-pressed=true]").innerText(), "24 h");
  const tracks = page.locator(".track", { has: page.locator(".bar[title^='client:vision']") });
  await eventually("the bars", async () => (await tracks.count()) === 8);
  await agent.call("POST", "v1/node/cordon");
  await shows(page.locator("header"), "cordoned");
});

test("new readings arrive", async (t) => {
  const page = await open(t, await startAgent(t));
  await shows(tile(page, 0), "free");
  await page.route("**/v1/gpus", async (route) => {
    const json = await (await route.fetch()).json();
    const processes = [{ pid: 77, user: ODD_TEXT, program: null, memory_mib: null, allocation: null }];
    Object.assign(json.gpus[0], { utilization_percent: 42, memory_used_mib: 8192, processes });
    await route.fulfill({ json });
  });
  for (const text of ["42%", "8 GiB / 16 GiB", `pid 77 of ${ODD_TEXT}`]) await shows(tile(page, 0), text);
  await page.unrouteAll({ behavior: "wait" });
});

test("a new agent says what to try, until a job has run", async (t) => {
  const agent = await startAgent(t);
  const page = await open(t, agent);
  await shows(page.locator("#welcome"), "gpufence run");
  await agent.grant("first", { gpu_count: 1 });
  await page.locator("#welcome").waitFor({ state: "hidden" });
});

test("a waiting job says why and until when, and a reservation says what it keeps", async (t) => {
  const agent = await startAgent(t);
  const [from, until] = [20, 22].map(inHours);
  await agent.call("PUT", "v1/reservations/upgrade", { gpu_count: 8, from, until, reason: "new driver" });
  await agent.grant("train", { gpu_count: 8, time_limit_seconds: 9000 });
  await agent.grant("next", { gpu_count: 2, queue: true, time_limit_seconds: 60 });
  const page = await open(t, agent);
  await shows(page.locator("#queue"), "It needs 2 GPUs, and none is free.");
  await shows(page.locator("#queue"), /Starts by .* \(in 2h 29m\)/);
  for (const text of ["upgrade", "new driver", "maintenance", "0-7"]) await shows(page.locator("#reservations"), text);
  await agent.grant("urgent", { gpu_count: 1, queue: true, priority: 5, time_limit_seconds: 60 });
  await shows(page.locator("#queue tbody tr").nth(1), "urgent is ahead of it");
  await agent.call("DELETE", "v1/reservations/upgrade");
  await page.locator("#reservations-section").waitFor({ state: "hidden" });
});

test("a job's details have its figures while it runs, and the reason once it has ended", async (t) => {
  const agent = await startAgent(t, { gpus: 2, nvidia: true });
  await agent.grant("train", { gpu_count: 1, name: "bert", labels: { project: "nlp" } }, "vision");
  const page = await open(t, agent);
  await tile(page, 0).getByRole("link", { name: "bert train" }).click();
  const dialog = page.getByRole("dialog");
  for (const text of ["bert", "vision", "project=nlp", "0% on average", "Of that, idle", " Wh"])
    await shows(dialog, text);
  await agent.call("DELETE", "v1/allocations/train?kill=true&reason=wrong+data");
  await shows(dialog, "Cancelled by the client ops: wrong data");
  await page.keyboard.press("Escape");
  await dialog.waitFor({ state: "hidden" });
  await reads(jobRows(page), /bert train .*cancelled/);
});

test("usage is ranked by owner, with idle time, for the period chosen", async (t) => {
  const agent = await startAgent(t, { gpus: 4, nvidia: true });
  await agent.grant("large", { gpu_count: 3 }, "vision");
  await agent.grant("small", { gpu_count: 1 }, "speech");
  const hasReadings = async () => (await agent.get("usage")).usage[1]?.idle_gpu_seconds > 0;
  await eventually("readings", hasReadings);
  const page = await open(t, agent);
  await shows(page.locator("#usage"), "speech");
  assert.match(
    await page.locator("#usage tbody").innerText(),
    /^1\s+client:vision\s+\d+s \(\d+%\)\s+\d+s \(\d+%\).*\n2\s+client:speech/s,
  );
  const asked = page.waitForRequest(
    (request) => Date.now() - Date.parse(new URL(request.url()).searchParams.get("since")) > 29 * 86400000,
  );
  await page.getByRole("button", { name: "30 days" }).click();
  await asked;
});

test("a reservation that has begun makes its GPUs reserved, and says for whom and until when", async (t) => {
  const agent = await startAgent(t, { gpus: 3 });
  const page = await open(t, agent, { timezoneId: "UTC", locale: "en-GB" });
  await shows(tile(page, 1), "free");
  const [from, until] = [inHours(1 / 1200), "2099-03-01T09:30:00Z"];
  await agent.call("PUT", "v1/reservations/class", { gpu_ids: ["1"], from, until, users: ["client:vision"] });
  await agent.call("PUT", "v1/reservations/later", { gpu_ids: ["2"], from: inHours(1), until });
  await reads(tile(page, 1), /^GPU 1 reserved .* Reserved for client:vision until 1 Mar 2099, 09:30 UTC/);
  await reads(tile(page, 2), /^GPU 2 free/);
  await reads(page.locator("#summary"), /^Free GPUs 2 of 3 .*Reserved 1/);
  assert.equal(await page.title(), "gpu-07: 2 of 3 GPUs free");
  assert.match(await agent.cli("status"), /2 of 3 GPUs free.*\n1 +reserved +class +client:vision/s);
});

test("a drain shortens the time that is left", async (t) => {
  const agent = await startAgent(t, { gpus: 2 });
  await agent.grant("train", { gpu_count: 2, time_limit_seconds: 6 * 3600 });
  const page = await open(t, agent);
  await shows(tile(page, 0), "5h 59m left");
  await agent.call("POST", "v1/gpus/1/cordon", { kill_after_seconds: 1200 });
  await shows(tile(page, 0), /1\dm left until a drain/);
  await tile(page, 0).getByRole("link", { name: "train" }).click();
  await reads(page.getByRole("dialog"), /Ends by .*\(in 1\dm\), since its GPU is being drained/);
  await page.keyboard.press("Escape");
  await agent.cli("uncordon", "1");
  await shows(tile(page, 0), /5h 5\dm left/);
});

test("a GPU at 2% is idle as its job is, and a restart keeps the time", async (t) => {
  const agent = await startAgent(t, { gpus: 1, nvidia: true, more: "idle.after_seconds = 6" });
  agent.script("0000:10:00.0 use 2");
  await agent.grant("forgotten", { gpu_count: 1 });
  const page = await open(t, agent, { address: "#job=forgotten" });
  await shows(page.getByRole("dialog"), "has left its GPUs idle for");
  await reads(tile(page, 0), /^GPU 0 idle .* 2%/);
  await agent.stop();
  await shows(page.locator("#connection"), "stale");
  await agent.start();
  await isLive(page);
  await shows(tile(page, 0), /^idle/);
  assert.match(await tile(page, 0).locator(".badge").innerText(), /^idle ([6-9]s|\d\ds|\d+m)$/);
  agent.script("0000:10:00.0 use 5");
  await shows(tile(page, 0), "in use");
});

test("every time is in the reader's zone, and says so", async (t) => {
  const agent = await startAgent(t, { gpus: 1 });
  const [from, until] = ["2099-03-01T00:00:00Z", "2099-03-01T02:00:00Z"];
  await agent.call("PUT", "v1/reservations/upgrade", { gpu_count: 1, from, until });
  await agent.grant("now", { gpu_count: 1, time_limit_seconds: 600 });
  await agent.grant("endless", { gpu_count: 1, queue: true });
  await agent.submit("later", ["--begin", "2099-02-01T20:00:00Z"], "true");
  const page = await open(t, agent, { timezoneId: "Asia/Tokyo", locale: "en-GB" });
  await reads(page.locator("#queue"), /not to start before 2 Feb 2099, 05:00 GMT\+9/);
  await agent.release("now");
  await reads(page.locator("#queue"), /from 1 Mar 2099, 09:00 GMT\+9 until 1 Mar 2099, 11:00 GMT\+9/);
  await shows(page.locator("#timeline"), "held");
  await page.locator("#queue").getByRole("link", { name: "endless" }).click();
  await reads(page.getByRole("dialog"), /is queued at .* 09:00 GMT\+9/);
  assert.doesNotMatch(await page.locator("body").innerText(), /UTC|\d\d:\d\d(?! GMT\+9)/);
});

test("CPUs, main memory and the GPUs for short jobs are shown", async (t) => {
  const more = "queue.short_gpus = 1\nnode.cpus = 16\nnode.memory_mib = 65536";
  const agent = await startAgent(t, { gpus: 2, more });
  await agent.grant("train", { gpu_count: 1, cpus: 12, memory_mib: 8192 });
  await agent.grant("long", { gpu_count: 1, cpus: 1, queue: true });
  const page = await open(t, agent);
  await reads(
    page.locator("#summary"),
    /Kept for short jobs 1 up to 30m Jobs waiting 1 CPUs in jobs 12 of 16 Memory in jobs 8 GiB of 64 GiB$/,
  );
  await shows(tile(page, 0), "12 CPUs · 8 GiB of memory");
  await reads(page.locator("#queue"), /1 GPU · 1 CPU .* kept for jobs with a time limit of at most 30m/);
});

test("a lease is called one, and a small share has a fitting unit", async (t) => {
  const agent = await startAgent(t);
  await agent.grant("leased", { gpu_ids: ["0"], lease_seconds: 600, share_mib: 300 });
  await agent.grant("both", { gpu_ids: ["1"], lease_seconds: 600, time_limit_seconds: 9000 });
  const page = await open(t, agent);
  await shows(tile(page, 0), /^300 MiB share · for \d+s · lease of 10m$/);
  await shows(tile(page, 1), /2h 29m left · lease of 10m$/);
});

test("a stray process has its program and memory", async (t) => {
  const agent = await startAgent(t, { gpus: 1, nvidia: true });
  const stray = spawn("sleep", ["600"]);
  t.after(() => stray.kill());
  agent.script(`0000:10:00.0 compute ${stray.pid} 2048`);
  await shows(tile(await open(t, agent), 0), new RegExp(`in no job: sleep · pid ${stray.pid} of \\w+ · 2 GiB`));
});

test("jobs stay in sight, and the page live, while NVML hangs", async (t) => {
  const agent = await startAgent(t, { gpus: 2, nvidia: true });
  await agent.grant("train", { gpu_count: 1 }, "vision");
  const page = await open(t, agent);
  await shows(tile(page, 0), "31 °C");
  agent.script("driver hang *");
  await shows(page.locator("#warnings"), "does not answer");
  await tile(page, 0).getByText("31 °C").waitFor({ state: "detached" });
  for (const text of ["train", "vision"]) await shows(tile(page, 0), text);
  await agent.grant("later", { gpu_count: 1 });
  await shows(tile(page, 1), "later");
  assert.equal(await page.title(), "gpu-07: 0 of 2 GPUs free");
});

test("names, labels and reasons stay text", async (t) => {
  const agent = await startAgent(t, { gpus: 2 });
  const request = { gpu_count: 1, queue: true, labels: { note: ODD_TEXT } };
  await agent.call("POST", "v1/gpus/1/cordon", { reason: ODD_TEXT });
  await agent.grant("held", request, "odd");
  await agent.grant("waits", request, "odd");
  const page = await open(t, agent);
  for (const place of [".tile .owner", ".tile .labels", ".note", "#queue .labels", "#jobs", "#timeline .legend"]) {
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
    await agent.submit("sweep", ["--array", "1-5000", "--hold"], "true");
    const page = await open(t, agent, { viewport: { width, height: 800 }, colorScheme });
    for (const place of ["#queue .progress", "#jobs .progress", ".bar", "#usage td", ".matrix"]) {
      await page.locator(place).first().waitFor();
    }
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
