// Keeps the page connected, takes the reader's choices, and draws what has changed.

/** @import {State} from "./agent.js" */
import { choices, follow, pause, pollSoon, Unauthenticated } from "./agent.js";
import { drawDetails } from "./details.js";
import { fill, make, part } from "./dom.js";
import { drawGpus } from "./gpus.js";
import { drawLinks } from "./links.js";
import { askForToken, signOut, token } from "./login.js";
import { drawNode, titleOf } from "./node.js";
import { drawQueue, drawReservations } from "./queue.js";
import { drawEnded, drawTimeline } from "./timeline.js";
import { drawUsage } from "./usage.js";

const RETRY_MS = 1000;
/** A burst of events is drawn once. */
const SETTLE_MS = 100;
const SECTIONS = [
  drawNode,
  drawGpus,
  drawQueue,
  drawReservations,
  drawLinks,
  drawTimeline,
  drawEnded,
  drawUsage,
  drawDetails,
];

/** @type {State | undefined} */
let latest;
let isDue = false;

/** @param {State} state */
function changed(state) {
  latest = state;
  showConnection(true);
  if (!isDue) setTimeout(draw, SETTLE_MS);
  isDue = true;
}

function draw() {
  isDue = false;
  if (!latest || !part("board")) return;
  [part("board").hidden, part("sign-out").hidden] = [false, !token()];
  for (const section of SECTIONS) section(latest);
}

/** @param {boolean} isLive */
function showConnection(isLive) {
  if (!part("board")) return;
  const away = latest ? "stale: the agent does not answer" : "the agent does not answer";
  fill("connection", [isLive ? make("span.good", "live") : make("span.bad", away)]);
  part("board").classList.toggle("stale", !isLive);
  if (latest) document.title = `${isLive ? "" : "Stale: "}${titleOf(latest)}`;
}

/** @param {Partial<typeof choices>} chosen */
function choose(chosen) {
  Object.assign(choices, chosen);
  draw();
  pollSoon();
}

document.addEventListener("click", ({ target }) => {
  const { choice, value } = /** @type {Element} */ (target).closest("button")?.dataset ?? {};
  // The dialog shows one job or one GPU.
  if (choice) choose({ ...(choice === "gpu" && { job: "" }), [choice]: value });
});
part("details").addEventListener("close", () => choose({ job: "", gpu: "" }));
part("close").addEventListener("click", () => choose({ job: "", gpu: "" }));
part("sign-out").addEventListener("click", signOut);
part("login").addEventListener("submit", (event) => event.preventDefault());

for (;;) {
  const session = new AbortController();
  document.addEventListener("visibilitychange", () => session.abort(), { signal: session.signal });
  const listener = { changed, silent: () => showConnection(false) };
  const error = await follow(token(), session.signal, listener).catch((error) => error);
  const hasFailed = error && !session.signal.aborted;
  session.abort();
  if (error instanceof Unauthenticated) {
    fill("connection", []);
    await askForToken(latest !== undefined);
  } else {
    if (hasFailed) showConnection(false);
    await pause(RETRY_MS);
  }
}
