// Who had which GPU, on the status page.

import assert from "node:assert/strict";
import { test } from "node:test";
import { eventually, range, startAgent } from "./agent.js";
import { open, reads, shows } from "./browser.js";

/** The part of a GPU's track that its bars cover, between the start of the first and the end of the last. */
const coverOf = (track) => {
  const boxes = [...track.children].map((bar) => bar.getBoundingClientRect());
  const width = Math.max(...boxes.map((box) => box.right)) - Math.min(...boxes.map((box) => box.left));
  return boxes.reduce((area, box) => area + box.width * box.height, 0) / (width * track.clientHeight);
};

test("a cancelled array of 2,000 and a restart leave the history as it was", async (t) => {
  const agent = await startAgent(t, { gpus: 2 });
  await agent.grant("train", { gpu_count: 2 }, "vision");
  await agent.release("train");
  await agent.submit("sweep", ["--array", "1-2000", "--hold"], "true");
  await agent.cli("cancel", "sweep");
  await agent.ended("sweep");
  await agent.stop();
  await agent.start();
  const page = await open(t, agent);
  for (const period of ["15 min", "1 h", "6 h", "24 h"]) {
    await page.getByRole("button", { name: period }).click();
    await page.locator("#timeline-section:not(.stale)").waitFor();
    assert.equal(await page.locator(".track", { has: page.locator(".bar[title^='client:vision']") }).count(), 2);
    await reads(page.locator("#timeline .legend"), /^client:vision$/);
  }
  await page.locator("#timeline").getByRole("link", { name: "GPU 1" }).click();
  await shows(page.getByRole("dialog"), "train");
});

test("short jobs, and sixteen small shares of four owners, each make a solid bar", async (t) => {
  const owners = ["a", "b", "c", "d"];
  const agent = await startAgent(t, { gpus: 2, owners });
  for (const n of range(16)) await agent.grant(`share-${n}`, { gpu_ids: ["1"], share_mib: 100 }, owners[n % 4]);
  for (const n of range(150)) {
    await agent.grant(`short-${n}`, { gpu_ids: ["0"] }, "vision");
    await agent.release(`short-${n}`);
  }
  const page = await open(t, agent);
  const [short, shared] = [0, 1].map((index) => page.locator(".track").nth(index));
  await eventually("the bars", async () => (await shared.locator(".bar").count()) >= 4);
  assert.equal(await short.locator(".bar").count(), 1);
  for (const track of [short, shared]) assert.ok((await track.evaluate(coverOf)) > 0.97);
  // Nothing is painted over a bar.
  const paint = (bar) => ["boxShadow", "borderWidth", "outlineStyle"].map((name) => getComputedStyle(bar)[name]);
  assert.deepEqual(await shared.locator(".bar").first().evaluate(paint), ["none", "0px", "none"]);
});
