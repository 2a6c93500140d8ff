// Finding a job on the status page, and what the page says of it.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { userInfo } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, range, startAgent } from "./agent.js";
import { jobRows, open, reads, shows } from "./browser.js";

const search = (page, text) => page.getByRole("searchbox").fill(text);

test("a job is found after 80 others have ended, it has an address, and Back works", async (t) => {
  const agent = await startAgent(t);
  await agent.submit("mine", ["--name", "Bert"], "exit 3");
  await agent.submit("then", ["--after", "mine"], "true");
  await agent.ended("then");
  for (const n of range(80)) {
    await agent.grant(`other-${n}`, { gpu_count: 1 }, "vision");
    await agent.release(`other-${n}`);
  }
  const page = await open(t, agent);
  const [list, dialog] = [page.locator("#jobs tbody"), page.getByRole("dialog")];
  await reads(list, /^\d+ client:vision other-79 /);
  await page.getByRole("button", { name: "Older" }).click();
  await reads(list, /^\d+ client:vision other-64 /);
  await page.getByRole("button", { name: "Failed" }).click();
  await reads(list, /^\d+ \S+ then ∅ ?not started .* Bert mine ✕ ?failed exit code 3 /);
  await page.getByRole("button", { name: "All", exact: true }).first().click();

  const { number } = await agent.get("jobs/mine");
  for (const [words, first] of [
    [`user:${userInfo().username}`, "then"],
    ["bert", "Bert mine"],
    ["vision other-41", "other-41"],
    [String(number), "Bert mine"],
    ["then", "then"],
    ["MINE", "Bert mine"],
  ]) {
    await search(page, words);
    await reads(list, new RegExp(`^\\d+ \\S+ ${first} `));
  }
  await list.getByRole("link").click();
  await shows(dialog, "It has failed, with exit code 3.");
  const shared = await open(t, agent, { address: new URL(page.url()).hash });
  await shows(shared.getByRole("dialog"), "It has failed, with exit code 3.");
  await page.goBack();
  await dialog.waitFor({ state: "hidden" });
  assert.equal(await page.getByRole("searchbox").inputValue(), "MINE");
  await page.goForward();
  await shows(dialog, "gpufence requeue mine");
  await page.goBack();
  await page.goBack();
  await reads(list, /^\d+ client:vision other-79 /);
  assert.equal(await page.getByRole("searchbox").inputValue(), "");

  for (const odd of ["nothing", "../node", "%", "-"]) {
    await shared.goto(`${agent.url}#${new URLSearchParams({ job: odd, search: `${odd}?`, before: odd, days: odd })}`);
    await shows(shared.getByRole("dialog"), "The agent has no such job.");
    await shows(shared.locator("#jobs"), "No job fits.");
  }
});

test("the failed member of an sbatch array is found, and the command that the page gives reruns it", async (t) => {
  const agent = await startAgent(t);
  await agent.cli("slurm-commands", join(agent.folder, "bin"));
  const script = '#!/bin/sh\n#SBATCH --array=1-40 --gpus=1\n[ "$SLURM_ARRAY_TASK_ID" != 27 ] || [ -e fixed ]\n';
  writeFileSync(join(agent.folder, "tune.sh"), script);
  const number = (await agent.run(join(agent.folder, "bin/sbatch"), "--parsable", "tune.sh")).trim();
  await agent.ended(number);
  const page = await open(t, agent);
  const dialog = page.getByRole("dialog");
  await reads(jobRows(page), /tune\.sh .*39 succeeded .*1 failed Failures: member 27 40 × 1 GPU/);
  await jobRows(page).getByRole("link", { name: "tune.sh" }).click();
  await reads(dialog.locator("tbody"), /^sbatch-\w+-27 ✕ ?failed exit code 1 ended [^✕✓]*$/);
  await shows(dialog, /^gpufence requeue sbatch-\w+ --failed$/);
  await page.keyboard.press("Escape");

  await search(page, `${number}_27`);
  await jobRows(page).getByRole("link", { name: /-27$/ }).click();
  await shows(dialog, "It has failed, with exit code 1.");
  const command = await dialog.locator(".advice code").first().innerText();
  writeFileSync(join(agent.folder, "fixed"), "");
  await agent.cli(...command.split(" ").slice(1));
  await reads(dialog, /It has finished, with exit code 0\..* Attempts .*failed .*succeeded/);
  await dialog.getByRole("link").click();
  await reads(dialog, /40 succeeded/);
  assert.equal(await dialog.locator(".advice").count(), 0);
});

test("an array of thousands is one row in the queue and in the list, and its members come in pages", async (t) => {
  const agent = await startAgent(t, { gpus: 1 });
  await agent.grant("busy", { gpu_count: 1 });
  await agent.submit("sweep", ["--array", "1-9000"], "true");
  await agent.cli("cancel", "sweep-8000");
  await agent.grant("last", { gpu_count: 1, queue: true, priority: -1 });
  const page = await open(t, agent);
  await reads(
    page.locator("#queue tbody"),
    /^1 \S+ sweep .*1 cancelled .*8999 waiting 8999 × 1 GPU .* 9000 client:ops last /,
  );
  await reads(jobRows(page).nth(1), /sweep .*1 cancelled .*8999 waiting 9000 × 1 GPU/);
  assert.deepEqual([await page.locator("#queue tbody tr").count(), await jobRows(page).count()], [2, 3]);
  await page.locator("#queue").getByRole("link", { name: "sweep" }).click();
  const dialog = page.getByRole("dialog");
  await dialog.getByRole("button", { name: "Next" }).click();
  await reads(dialog.locator("tbody"), /^sweep-16 /);
  await dialog.getByRole("button", { name: "Failed" }).click();
  await reads(dialog.locator("tbody"), /^sweep-8000 . ?cancelled/);
});

test("the dialog says what show says, and each outcome has a sign of its own", async (t) => {
  const agent = await startAgent(t, { gpus: 2, anonymous: false });
  const waits = (file) => `until [ -e ${file} ] || [ ! -e config.toml ]; do sleep 0.1; done`;
  const jobs = {
    good: [[], "true"],
    bad: [[], `echo "it's" '$HOME'; exit 3`],
    crashed: [[], "kill -SEGV $$"],
    never: [["--after", "bad"], "true"],
    late: [["--time", "1s"], waits("never")],
    withdrawn: [["--hold"], "true"],
    retried: [["--retry", "1"], '[ "$GPUFENCE_ATTEMPT" = 1 ]'],
    again: [[], "exit 4"],
  };
  for (const [id, [flags, script]] of Object.entries(jobs)) await agent.submit(id, flags, script);
  await agent.cli("cancel", "withdrawn");
  for (const id of Object.keys(jobs)) await agent.ended(id);
  await agent.cli("requeue", "again", "--hold");
  await agent.cli("slurm-commands", join(agent.folder, "bin"));
  writeFileSync(join(agent.folder, "a b.sh"), "#!/bin/sh\ntrue\n");
  const batch = [];
  for (const [words, typed] of [
    [["a b.sh", "--", "x"], /Command +sbatch '\S*a b\.sh' -- x\n/],
    [["--wrap", "true"], /Command +sbatch\n/],
  ]) {
    const number = (await agent.run(join(agent.folder, "bin/sbatch"), "--parsable", ...words)).trim();
    await agent.ended(number);
    assert.match(await agent.cli("show", number), typed);
    batch.push(number);
  }
  await agent.submit("untidy", [], `(${waits("done")}) & exit 3`);
  await eventually("its command to end", async () => /left processes behind/.test(await agent.cli("show", "untidy")));

  const page = await open(t, agent);
  await page.getByLabel("needs a token").fill("token-admin");
  await page.keyboard.press("Enter");
  await reads(page.locator("#jobs"), /retried ✓ ?succeeded attempt 2 .* crashed ✕ ?failed SIGSEGV/);
  const marks = new Set(await page.locator("#jobs .mark").allTextContents());
  assert.deepEqual([marks.size, new Set([...marks].map((mark) => mark[0])).size], [7, 7]);
  for (const id of [...Object.keys(jobs), ...batch, "untidy"]) {
    const shown = await agent.cli("show", id);
    await page.goto(`${agent.url}#job=${id}`);
    await reads(page.locator("#details-title"), new RegExp(id));
    assert.equal(await page.locator(".state .why").innerText(), shown.split("\n")[0].replace(/^\S+( \(.*?\))?/, "It"));
    assert.equal(await page.locator("[data-key=Command] dd").innerText(), shown.match(/Command +(.*)/)[1]);
  }
  await reads(page.locator(".state"), /^! ?left processes behind It keeps its GPUs/);
  await page.goto(`${agent.url}#job=again`);
  await reads(
    page.getByRole("dialog"),
    /Attempts .* failed, with exit code 4\. It runs again as again-r\w+\. .*waiting/,
  );
  writeFileSync(join(agent.folder, "done"), "");
  await agent.ended("untidy");
});

test("a reader who is neither owner nor admin gets no command and no path", async (t) => {
  const agent = await startAgent(t);
  await agent.submit("private", ["--array", "1-2", "--output", "secret-%a.log"], "echo secret; exit 1");
  await agent.ended("private");
  const [page, answers] = [await open(t, agent), []];
  page.on("response", (response) => answers.push(response.text().catch(() => "")));
  for (const [address, text] of [
    ["job=private", "private-2"],
    ["job=private-1", "exit code 1"],
    ["gpu=0", "private-1"],
  ]) {
    await page.goto(`${agent.url}#${address}`);
    await shows(page.getByRole("dialog"), text);
  }
  assert.doesNotMatch((await Promise.all(answers)).join(), /secret/);
  await page.goto(`${agent.url}#search=secret`);
  await shows(page.locator("#jobs"), "No job fits.");
});
