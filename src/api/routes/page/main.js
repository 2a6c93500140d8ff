// Keeps the page connected, asks for a token where it needs one, and draws what has changed.

/** @import {State} from "./agent.js" */
import { follow, pause, Unauthenticated } from "./agent.js";
import { fill, make, part } from "./draw.js";
import { drawGpus, drawLinks } from "./gpus.js";
import { drawQueue, queueOf } from "./queue.js";
import { drawTimeline, offerPeriods } from "./timeline.js";

const TOKEN = "gpufence-token";
const RETRY_MS = 1000;
/** A burst of events is drawn once. */
const SETTLE_MS = 100;

/** @type {State | undefined} */
let latest;
let isDue = false;

/** @param {State} state */
function changed(state) {
  latest = state;
  showConnection("good", "live");
  if (!isDue) setTimeout(draw, SETTLE_MS);
  isDue = true;
}

function draw() {
  isDue = false;
  if (!latest) return;
  part("board").hidden = false;
  for (const section of [drawNode, drawGpus, drawQueue, drawLinks, drawTimeline]) section(latest);
}

/** @param {State} state */
function drawNode(state) {
  const { node, gpus } = state;
  const free = gpus.filter((gpu) => gpu.available).length;
  document.title = `${node.name}: ${free} of ${gpus.length} GPUs free`;
  part("name").textContent = node.name;
  const fence = node.enforcing
    ? make("span.badge.good", `fenced by cgroup ${node.cgroup_version}`)
    : make("span.badge.bad", "not fenced");
  fill("badges", node.cordoned ? [fence, make("span.badge.notable", "cordoned")] : [fence]);
  const counts = {
    Free: free,
    Held: gpus.filter((gpu) => gpu.allocations.length > 0).length,
    "Held but idle": gpus.filter((gpu) => gpu.idle_since).length,
    Withheld: gpus.filter((gpu) => gpu.withheld.length > 0).length,
    Waiting: queueOf(state).length,
  };
  fill(
    "summary",
    Object.entries(counts).map(([name, count]) => make("div", make("dt.muted", name), make("dd", String(count)))),
  );
  fill(
    "warnings",
    node.warnings.map(({ detail }) => make("li", detail)),
  );
}

/** @type {(tone: string, text: string) => void} */
function showConnection(tone, text) {
  fill("connection", [make(`span.${tone}`, text)]);
  part("board").classList.toggle("stale", tone !== "good");
}

async function askForToken() {
  const [form, input] = [part("login"), /** @type {HTMLInputElement} */ (part("token"))];
  part("refusal").textContent = sessionStorage.getItem(TOKEN) ? "The agent does not know that token." : "";
  sessionStorage.removeItem(TOKEN);
  latest = undefined;
  fill("connection", []);
  [part("board").hidden, form.hidden] = [true, false];
  input.focus();
  await new Promise((resolve) => form.addEventListener("submit", resolve, { once: true }));
  sessionStorage.setItem(TOKEN, input.value.trim());
  [input.value, form.hidden] = ["", true];
}

part("login").addEventListener("submit", (event) => event.preventDefault());
offerPeriods(draw);
for (;;) {
  // A browser has six connections to a host, so a tab in the background must not keep one.
  while (document.hidden) await pause(RETRY_MS / 4);
  const session = new AbortController();
  document.addEventListener("visibilitychange", () => session.abort(), { signal: session.signal });
  const error = await follow(sessionStorage.getItem(TOKEN), session.signal, changed).catch((error) => error);
  session.abort();
  if (error instanceof Unauthenticated) {
    await askForToken();
  } else {
    showConnection("bad", "reconnecting");
    await pause(RETRY_MS);
  }
}
