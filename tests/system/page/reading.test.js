// That all on the status page can be reached and read, however much there is.

import assert from "node:assert/strict";
import { userInfo } from "node:os";
import { test } from "node:test";
import { eventually, range, startAgent } from "./agent.js";
import { open, reads, shows, tile } from "./browser.js";

const focused = (page) => page.evaluate(() => document.activeElement.textContent);
const colours = (places) => places.evaluateAll((all) => all.map((one) => getComputedStyle(one).backgroundColor));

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
  for (const n of range(40)) await agent.grant(`waits-${n}`, { gpu_count: 1, queue: true });
  await agent.call("PATCH", "v1/allocations/waits-3", { priority: -1 });
  const page = await open(t, agent);
  await page.getByText("and 3 more").click();
  await shows(tile(page, 0), "share-6");
  for (const position of [16, 31]) {
    await page.getByRole("button", { name: "Next" }).press("Enter");
    await reads(page.locator("#queue tbody"), new RegExp(`^${position} `));
  }
  assert.match(await page.locator("#queue tr").last().innerText(), /^40\s+client:ops waits-3\b/);
  assert.equal(await focused(page), "Next");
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
  assert.equal(new Set(await colours(page.locator(".bar[title^='client:team']"))).size, 12);
  assert.ok((await page.locator("#timeline .track").first().boundingBox()).height >= 16);
  await page.locator("#timeline").getByRole("link", { name: "GPU 41" }).click();
  await reads(page.locator("dialog tbody"), /^client:team-11 job-11 . ?running .* client:speech earlier . ?ended/);
});

test("a user and a client of one name are told apart, and no colour changes with a reload", async (t) => {
  const { username } = userInfo();
  const agent = await startAgent(t, { gpus: 3, owners: [username] });
  await agent.cli("allocate", "--id", "local", "--gpu", "1");
  await agent.grant("remote", { gpu_ids: ["2"] }, username);
  const page = await open(t, agent);
  const badges = async () => {
    await shows(tile(page, 2), "remote");
    const look = (badge) => [badge.textContent, getComputedStyle(badge, "::before").backgroundColor];
    return Promise.all([1, 2].map((index) => tile(page, index).locator(".owner").evaluate(look)));
  };
  const [user, client] = await badges();
  assert.deepEqual([user[0], client[0]], [username, `client:${username}`]);
  assert.notEqual(user[1], client[1]);
  await agent.grant("newcomer", { gpu_ids: ["0"] }, "vision");
  await page.reload();
  assert.deepEqual(await badges(), [user, client]);
});

test("a selection and the focus stay while the page updates, and selected text is updated too", async (t) => {
  const agent = await startAgent(t, { gpus: 2 });
  for (const id of ["first", "second"]) await agent.grant(id, { gpu_ids: ["0"], share_mib: 1024 });
  const page = await open(t, agent);
  const holder = tile(page, 0).locator(".holder", { hasText: "second" });
  await holder.getByRole("link").focus();
  await holder.evaluate((element) => {
    const [id, age] = [".id", "div.muted"].map((part) => element.querySelector(part).firstChild);
    getSelection().setBaseAndExtent(id, 0, age, age.length);
  });
  await agent.release("first");
  await agent.grant("third", { gpu_ids: ["0"], share_mib: 1024 });
  await shows(tile(page, 0).locator(".holder", { hasText: "third" }), /for ([2-9]|\d\d)s/);
  assert.match(await page.evaluate(() => String(getSelection())), /^second.*for ([2-9]|\d\d)s$/s);
  assert.equal(await focused(page), "second");

  const badge = tile(page, 1).locator(".badge");
  await badge.dblclick();
  assert.match(await page.evaluate(() => String(getSelection())), /^free/);
  await agent.grant("fourth", { gpu_ids: ["1"] });
  await reads(badge, /^in use$/);
});

test("with 64 GPUs, the keyboard reaches the usage in a few keys, and never loses its place", async (t) => {
  const agent = await startAgent(t, { gpus: 64 });
  for (const n of range(64)) await agent.grant(`job-${n}`, { gpu_ids: [String(n)] });
  const page = await open(t, agent);
  await shows(tile(page, 63), "job-63");
  for (const _ of range(4)) await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  assert.equal(await focused(page), "Usage by owner");
  await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  await reads(page.locator("#usage-periods [aria-pressed=true]"), /^Day$/);
  assert.equal(await focused(page), "Day");

  const dialog = page.getByRole("dialog");
  await tile(page, 9).getByRole("link", { name: "GPU 9" }).press("Enter");
  await dialog.getByRole("link", { name: "job-9" }).press("Enter");
  await shows(dialog, "It is running.");
  assert.equal(await focused(page), "Job job-9");
  await page.keyboard.press("Escape");
  await eventually("the focus to return", async () => (await focused(page)) === "GPU 9");

  await tile(page, 20).getByRole("link", { name: "job-20" }).focus();
  await agent.release("job-20");
  await shows(tile(page, 20), "free");
  assert.equal(await focused(page), "GPU 20");
  await tile(page, 30).getByRole("link", { name: "job-30" }).press("Enter");
  await agent.release("job-30");
  await shows(tile(page, 30), "free");
  await page.keyboard.press("Escape");
  await eventually("the focus to stay near", async () => (await focused(page)) === "GPU 30");
});

test("on a phone, a GPU's dialog has its links in words", async (t) => {
  const agent = await startAgent(t, { gpus: 64 });
  const page = await open(t, agent, { hasTouch: true, viewport: { width: 360, height: 800 } });
  await tile(page, 2).getByRole("link", { name: "GPU 2" }).tap();
  await reads(page.getByRole("dialog"), /Links NVLink or XGMI: GPU 3 .*: GPUs 0-1/);
  assert.ok(await page.getByRole("dialog").evaluate((dialog) => dialog.scrollWidth <= dialog.clientWidth));
});
