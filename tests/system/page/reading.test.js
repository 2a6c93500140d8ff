// That all on the status page can be reached and read, however much there is.

import assert from "node:assert/strict";
import { test } from "node:test";
import { startAgent } from "./agent.js";
import { open, shows, tile } from "./browser.js";

const range = (count) => [...Array(count).keys()];

test("a long id is whole, and a long reason opens by touch and by keyboard", async (t) => {
  const [id, reason] = ["x".repeat(128), `${"the fan is loud and ".repeat(20)}must go`];
  const agent = await startAgent(t, { gpus: 3 });
  await agent.grant(id, { gpu_ids: ["0"] });
  for (const gpu of [1, 2]) await agent.call("POST", `v1/gpus/${gpu}/cordon`, { reason });
  const page = await open(t, agent, { hasTouch: true, viewport: { width: 360, height: 800 } });
  await shows(tile(page, 0), id);
  assert.ok(
    await tile(page, 0).evaluate((card) =>
      [card, ...card.querySelectorAll("div")].every((one) => one.scrollWidth <= one.clientWidth),
    ),
  );
  assert.ok(!(await tile(page, 1).innerText()).includes(reason));
  await tile(page, 1).locator("summary").tap();
  await tile(page, 2).locator("summary").press("Enter");
  for (const gpu of [1, 2]) assert.ok((await tile(page, gpu).innerText()).includes(reason));
});

test("every share of a GPU and every waiting job can be opened", async (t) => {
  const agent = await startAgent(t, { gpus: 1 });
  for (const n of range(7)) await agent.grant(`share-${n}`, { gpu_count: 1, share_mib: 1024 });
  for (const n of range(120)) await agent.grant(`waits-${n}`, { gpu_count: 1, queue: true });
  await agent.call("PATCH", "v1/allocations/waits-3", { priority: -1 });
  const page = await open(t, agent);
  await page.getByText("and 3 more").click();
  await shows(tile(page, 0), "share-6");
  for (const range of ["51 to 100 of 120", "101 to 120 of 120"]) {
    await page.getByRole("button", { name: "Next" }).click();
    await shows(page.locator("#queue"), range);
  }
  assert.match(await page.locator("#queue tr").last().innerText(), /^120\s+ops waits-3\b/);
  assert.ok(await page.getByRole("button", { name: "Next" }).isDisabled());
  assert.ok(await tile(page, 0).getByText("share-6").isVisible(), "an update has folded it again");
});

test("twelve owners have twelve colours and their names, and one of 64 GPUs has a history to read", async (t) => {
  const owners = range(12).map((n) => `team-${n}`);
  const agent = await startAgent(t, { gpus: 64, owners });
  await agent.grant("earlier", { gpu_ids: ["41"] }, "speech");
  await agent.release("earlier");
  for (const [n, owner] of owners.entries()) await agent.grant(`job-${n}`, { gpu_ids: [String(30 + n)] }, owner);
  const page = await open(t, agent);
  await shows(page.locator("#timeline .legend"), "team-11");
  const colours = await page
    .locator(".bar[title^=job]")
    .evaluateAll((bars) => bars.map((bar) => getComputedStyle(bar).backgroundColor));
  assert.equal(new Set(colours).size, 12);
  assert.ok((await page.locator("#timeline .track").first().boundingBox()).height >= 16);
  await page.locator("#timeline").getByRole("button", { name: "GPU 41" }).press("Enter");
  await shows(page.getByRole("dialog"), "earlier");
  assert.match(
    await page.locator("dialog tbody").innerText(),
    /^team-11 job-11.*running.*speech earlier.*Released by/s,
  );
});

test("a selection and the focus stay while the page updates", async (t) => {
  const agent = await startAgent(t, { gpus: 1 });
  for (const id of ["first", "second"]) await agent.grant(id, { gpu_count: 1, share_mib: 1024 });
  const page = await open(t, agent);
  const holder = tile(page, 0).locator(".holder", { hasText: "second" });
  await holder.getByRole("button").focus();
  const selected = await holder.evaluate((element) => {
    const [id, age] = [".id", "div.muted"].map((part) => element.querySelector(part).firstChild);
    getSelection().setBaseAndExtent(id, 0, age, age.length);
    return String(getSelection());
  });
  assert.match(selected, /^second.*for \d+s$/s);
  await agent.release("first");
  await agent.grant("third", { gpu_count: 1, share_mib: 1024 });
  await shows(tile(page, 0).locator(".holder", { hasText: "third" }), /for ([2-9]|\d\d)s/);
  assert.equal(await page.evaluate(() => String(getSelection())), selected);
  assert.equal(await page.evaluate(() => document.activeElement.ariaLabel), "Details of second");
});
