// The status page in Chromium.

import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { after } from "node:test";

// Unlike `import`, `require` looks in NODE_PATH.
const { chromium } = createRequire(import.meta.url)("playwright-core");
const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-gpu"] });
after(() => browser.close());

/** Opens the page. The test fails on a script error, a breach of the page's policy, or a request to another host. */
export async function open(t, agent, options = {}) {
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

export const tile = (page, index) => page.locator(".tile").nth(index);
export const shows = (place, text) => place.getByText(text).first().waitFor();
