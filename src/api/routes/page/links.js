// How well each pair of GPUs is linked.

/** @import {Gpu, Host, Link} from "./types.js" */
import { links as known } from "./agent.js";
import { fill, make, set } from "./dom.js";
import { MANY } from "./gpus.js";
import { ranges } from "./words.js";

/** The least score of each kind of link, best first. */
const KINDS = /** @type {const} */ ([
  [10000, "one package"],
  [100, "NVLink or XGMI"],
  [40, "PCIe switch"],
  [20, "same socket"],
  [1, "across sockets"],
]);

/** @param {number} score */
const kindOf = (score) => KINDS.findIndex(([least]) => score >= least);

/**
 * A line for each kind of link that one GPU has.
 * @type {(gpu: Gpu, gpus: Gpu[]) => string[]}
 */
export function linksOf({ id }, gpus) {
  const own = (known.value ?? []).filter(({ a, b }) => a === id || b === id);
  const kinds = new Map(own.map(({ a, b, score }) => [a === id ? b : a, kindOf(score)]));
  return KINDS.flatMap(([, name], kind) => {
    const indexes = gpus.filter((other) => kinds.get(other.id) === kind).map((other) => other.index);
    return indexes.length > 0 ? `${name}: ${indexes.length > 1 ? "GPUs" : "GPU"} ${ranges(indexes)}` : [];
  });
}

/** @type {Link[] | undefined} */
let drawn;

/** @param {Host} host */
export function drawLinks({ gpus }) {
  const links = known.value;
  // There can be thousands, and they seldom change.
  if (!links || links === drawn) return;
  drawn = links;
  if (links.length === 0) return fill("links", [make("p.muted", "No link between these GPUs is known.")]);
  const scores = new Map(links.flatMap(({ a, b, score }) => [`${a} ${b}`, `${b} ${a}`].map((pair) => [pair, score])));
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
  set(matrix, { role: "img", "aria-label": "The links as a grid. Each GPU's details list its own." });
  fill("links", [matrix, make("ul.legend", ...present)]);
}
