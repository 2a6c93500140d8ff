// A tile for each GPU, and the links between them.

/** @import {Allocation, Gpu, State} from "./agent.js" */
import { now } from "./agent.js";
import { badgeOf, fill, gib, labelsOf, make, part, span, titled } from "./draw.js";

/** With more GPUs than this, tiles and links are drawn small. */
export const MANY = 16;
const MOST_HOLDERS = 4;
/** A job that loads its data is idle too, so only a longer pause stands out. */
const LONG_IDLE_MS = 600000;
/** The least score of each kind of link, best first. */
const KINDS = /** @type {const} */ ([
  [10000, "one package"],
  [100, "NVLink or XGMI"],
  [40, "PCIe switch"],
  [20, "same socket"],
  [1, "across sockets"],
]);

/** @param {State} state */
export function drawGpus({ gpus, live }) {
  part("board").classList.toggle("many", gpus.length > MANY);
  const tiles = gpus.map((gpu) => tile(gpu, live));
  fill("gpus", tiles.length > 0 ? tiles : [make("p.card.muted", "No GPU was found. gpufence doctor says why.")]);
}

/** @type {(gpu: Gpu, live: State["live"]) => HTMLElement} */
function tile(gpu, live) {
  const [tone, word] = stateOf(gpu);
  const holders = gpu.allocations.flatMap((id) => live.get(id) ?? []);
  const strays = gpu.processes.filter((one) => !one.only_draws && !gpu.allocations.includes(one.allocation ?? ""));
  const reasons = gpu.withheld.filter(({ reason, detail }) => reason !== "busy" && (detail || reason !== word));
  const notes = [
    ...reasons.map(({ reason, detail }) => [reason !== word && reason, detail].filter(Boolean).join(": ")),
    ...reasons.flatMap(({ fix }) => (fix ? [`To fix it: ${fix}`] : [])),
    ...strays.map(({ pid, user }) => `stray: pid ${pid} of ${user ?? "an unknown user"}`),
  ];
  const heat = gpu.temperature_celsius !== null && `${gpu.temperature_celsius} °C`;
  return make(
    `article.card.tile.${tone}`,
    make("div.top", titled(make("h3", `GPU ${gpu.index}`), gpu.id), make(`span.badge.${tone}`, word)),
    make("div.model.muted", titled(make("span", gpu.model ?? gpu.id), gpu.model ?? gpu.id), heat && make("span", heat)),
    ...holders.slice(0, MOST_HOLDERS).map(holder),
    holders.length > MOST_HOLDERS && make("p.muted", `and ${holders.length - MOST_HOLDERS} more`),
    ...notes.map((note) => titled(make("p.note", note), note)),
    make("div.meters", ...meters(gpu)),
  );
}

/** @type {(gpu: Gpu) => [tone: string, word: string]} */
function stateOf({ withheld, allocations, idle_since }) {
  const broken = withheld.find(({ reason }) => reason === "unhealthy" || reason === "missing");
  if (broken) return ["bad", broken.reason];
  if (withheld.length > 0) return ["notable", withheld[0].reason];
  if (allocations.length === 0) return ["good", "free"];
  if (!idle_since) return ["held", "in use"];
  const idle = now() - Date.parse(idle_since);
  return [idle < LONG_IDLE_MS ? "quiet" : "notable", `idle ${span(idle)}`];
}

/** @param {Allocation} allocation */
function holder(allocation) {
  const { id, state, request, granted_at, created_at, expires_at } = allocation;
  const left = expires_at && `${span(Date.parse(expires_at) - now())} left`;
  const facts = [
    request.share_mib && `${gib(request.share_mib)} GiB share`,
    `for ${span(now() - Date.parse(granted_at ?? created_at))}`,
    state === "releasing" ? "ending" : left,
  ];
  const labels = labelsOf(allocation);
  return make(
    "div.holder",
    titled(make("div", badgeOf(allocation), " ", make("span.id", id)), id),
    make("div.muted", facts.filter(Boolean).join(" · ")),
    labels && titled(make("div.muted.labels", labels), labels),
  );
}

/** @param {Gpu} gpu */
function meters({ utilization_percent: percent, memory_used_mib: used, memory_mib: all }) {
  /** @type {(name: string, fraction: number?, value: string) => HTMLElement[]} */
  const meter = (name, fraction, value) => {
    const level = make("i");
    level.style.width = `${Math.round(Math.min(fraction ?? 0, 1) * 100)}%`;
    return [
      make("span.muted", name),
      fraction === null ? make("span") : make("span.meter", level),
      make("span.value", value),
    ];
  };
  const memory = all && `${used === null ? "" : `${gib(used)} / `}${gib(all)} GiB`;
  return [
    ...(percent === null ? [] : meter("Use", percent / 100, `${percent}%`)),
    ...(memory ? meter("Memory", used === null ? null : used / all, memory) : []),
  ];
}

/** @type {State["links"] | undefined} */
let drawn;

/** @param {State} state */
export function drawLinks({ gpus, links }) {
  // There can be thousands, and they seldom change.
  if (links === drawn) return;
  drawn = links;
  if (links.length === 0) return fill("links", [make("p.muted", "No link between these GPUs is known.")]);
  const scores = new Map(links.flatMap(({ a, b, score }) => [`${a} ${b}`, `${b} ${a}`].map((pair) => [pair, score])));
  /** @type {(score: number) => number} */
  const kindOf = (score) => KINDS.findIndex(([least]) => score >= least);
  /** @type {(a: Gpu, b: Gpu) => HTMLElement} */
  const cell = (a, b) => {
    const score = scores.get(`${a.id} ${b.id}`);
    if (!score) return make("i");
    return titled(
      make(`i.link-${kindOf(score)}`),
      `GPUs ${a.index} and ${b.index}: ${KINDS[kindOf(score)][1]} (${score})`,
    );
  };
  const step = gpus.length > MANY ? 8 : 1;
  /** @type {(gpu: Gpu) => HTMLElement} */
  const label = ({ index }) => make("span", index % step === 0 && String(index));
  const matrix = make("div.matrix", make("span"), ...gpus.map(label));
  for (const a of gpus) matrix.append(label(a), ...gpus.map((b) => cell(a, b)));
  matrix.style.setProperty("--count", String(gpus.length));
  const present = KINDS.flatMap(([, name], kind) =>
    links.some(({ score }) => kindOf(score) === kind) ? make("li", make(`i.link-${kind}`), name) : [],
  );
  fill("links", [matrix, make("ul.legend", ...present)]);
}
