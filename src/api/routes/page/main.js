// Keeps the page's answers fresh, draws them, and marks what is out of date.

import { choose, chosen } from "./address.js";
import { gpuHistory, host, job, jobs, lastHolders, links, members, now, queue, usage } from "./agent.js";
import { drawDialog } from "./dialog.js";
import { fill, make, part } from "./dom.js";
import { SILENT, Unauthenticated, UPDATING } from "./feed.js";
import { drawGpus } from "./gpus.js";
import { drawJobList } from "./job-list.js";
import { drawLinks } from "./links.js";
import { askForToken, signOut, token } from "./login.js";
import { drawNode, titleOf } from "./node.js";
import { drawQueue, drawReservations } from "./queue.js";
import { drawTimeline } from "./timeline.js";
import { drawUsage } from "./usage.js";
import { time } from "./words.js";

const TICK_MS = 500;
/** Answers that come together are drawn once. */
const SETTLE_MS = 30;
/** A pause in typing starts a search. */
const TYPING_MS = 200;
/** The parts of the page, by their ids: what draws each, and the answers that it shows. */
const SECTIONS = Object.entries({
  "node-section": { draw: drawNode, feeds: [host] },
  "gpus-section": { draw: drawGpus, feeds: [host] },
  "queue-section": { draw: drawQueue, feeds: [queue] },
  "reservations-section": { draw: drawReservations, feeds: [host] },
  "jobs-section": { draw: drawJobList, feeds: [jobs] },
  "timeline-section": { draw: drawTimeline, feeds: [gpuHistory] },
  "usage-section": { draw: drawUsage, feeds: [usage] },
  "links-section": { draw: drawLinks, feeds: [links] },
  details: { draw: drawDialog, feeds: [host, job, members, lastHolders] },
});
const FEEDS = new Set(SECTIONS.flatMap(([, { feeds }]) => [...feeds]));

let isDrawingDue = false;
let isAskingForToken = false;

function refresh() {
  if (isAskingForToken || !part("board")) return;
  // A hidden tab needs only its title. The others wait until it is known that no token is lacking.
  for (const feed of document.hidden || !host.value ? [host] : FEEDS) feed.refresh().then(onAnswer, onError);
  markDoubts();
}

/** @param {boolean} hasNews */
function onAnswer(hasNews) {
  if (!hasNews || isDrawingDue) return;
  isDrawingDue = true;
  setTimeout(update, SETTLE_MS);
}

/** @param {unknown} error */
async function onError(error) {
  if (!(error instanceof Unauthenticated)) throw error;
  if (isAskingForToken) return;
  isAskingForToken = true;
  fill("connection", []);
  await askForToken(host.value !== undefined);
  isAskingForToken = false;
  refresh();
}

function update() {
  isDrawingDue = false;
  if (host.value && part("board")) {
    [part("board").hidden, part("skip").hidden, part("sign-out").hidden] = [false, false, !token()];
    for (const [, { draw }] of SECTIONS) draw(host.value);
  }
  refresh();
}

function markDoubts() {
  const since = host.doubt === SILENT ? `. This is from ${time(now())}` : "";
  const away = host.value ? host.doubt + since : host.doubt.replace("stale: ", "");
  fill("connection", [away ? make(`span.${away === UPDATING ? "quiet" : "bad"}`, away) : make("span.good", "live")]);
  if (!host.value) return;
  document.title = `${host.doubt ? "Stale: " : ""}${titleOf(host.value)}`;
  for (const [id, { feeds }] of SECTIONS) {
    const doubt = [host, ...feeds].map((feed) => feed.doubt).find(Boolean) ?? "";
    part(id).classList.toggle("stale", doubt !== "");
    const note = part(id).querySelector(".doubt");
    if (note && note.textContent !== doubt) note.textContent = doubt;
  }
}

const search = /** @type {HTMLInputElement} */ (part("search"));
let typing = 0;

function onAddress() {
  if (search.value !== chosen().search) search.value = chosen().search;
  update();
}

search.addEventListener("input", () => {
  clearTimeout(typing);
  // One search is one step of Back, however many keys it takes.
  const start = () => choose({ search: search.value, before: "" }, chosen().search ? "replaceState" : "pushState");
  typing = setTimeout(start, TYPING_MS);
});
part("skip").addEventListener("click", (event) => {
  const section = /** @type {Element} */ (event.target).getAttribute("href");
  if (!section) return;
  event.preventDefault();
  const heading = /** @type {HTMLElement} */ (document.querySelector(`${section} h2`));
  heading.focus();
  heading.scrollIntoView();
});
part("sign-out").addEventListener("click", signOut);
part("login").addEventListener("submit", (event) => event.preventDefault());
addEventListener("hashchange", onAddress);
document.addEventListener("visibilitychange", refresh);
setInterval(refresh, TICK_MS);
onAddress();
