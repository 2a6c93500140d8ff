// The status page in Chromium.

import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { after } from "node:test";
import { eventually } from "./agent.js";

// Unlike `import`, `require` looks in NODE_PATH.
const { chromium } = createRequire(import.meta.url)("playwright-core");
const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-gpu"] });
after(() => browser.close());

/**
 * Opens the page, with `windowOf` in the same browser as another. The test fails on a script error, a breach of the
 * page's policy, or a request to another host.
 */
export async function open(t, agent, { address = "", windowOf, ...options } = {}) {
  const [context, faults] = [windowOf?.context() ?? (await browser.newContext(options)), []];
  const page = await context.newPage();
  page.setDefaultTimeout(60000);
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (line) => /Content Security|Trusted/.test(line.text()) && faults.push(line.text()));
  page.on("request", (request) => request.url().startsWith(agent.url) || faults.push(request.url()));
  t.after(async () => {
    await context.close();
    assert.deepEqual(faults, []);
  });
  await page.goto(agent.url + address);
  return page;
}

export const tile = (page, index) => page.locator(".tile").nth(index);
export const shows = (place, text) => place.getByText(text).first().waitFor();
export const jobRows = (page) => page.locator("#jobs tbody tr");
export const isLive = (page) => page.locator("#connection").getByText("live", { exact: true }).waitFor();

/** Waits until the text of a place, with single spaces, fits a pattern. */
export async function reads(place, pattern) {
  let text;
  const fits = async () => {
    text = (await place.innerText()).replace(/\s+/g, " ").trim();
    return pattern.test(text);
  };
  await eventually(pattern, fits).catch(() => assert.match(text, pattern));
}
