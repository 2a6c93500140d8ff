// How well each pair of GPUs is linked.

/** @import {Gpu, State} from "./agent.js" */
import { fill, make, set } from "./dom.js";
import { MANY } from "./gpus.js";

/** The least score of each kind of link, best first. */
const KINDS = /** @type {const} */ ([
  [10000, "one package"],
  [100, "NVLink or XGMI"],
  [40, "PCIe switch"],
  [20, "same socket"],
  [1, "across sockets"],
]);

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
    const title = `GPUs ${a.index} and ${b.index}: ${KINDS[kindOf(score)][1]}`;
    return set(make(`i.link-${kindOf(score)}`), { title });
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
