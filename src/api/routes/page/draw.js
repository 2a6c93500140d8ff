// Making elements, and putting values into words. Text only ever enters the page as a text node.

/** @import {Allocation} from "./agent.js" */

const COLOURS = 8;
/** @type {Map<string, number>} */
const colours = new Map();

/**
 * @param {string} name A tag, and its classes after dots.
 * @param {...(Node | string | false | null | undefined)} children
 */
export function make(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flatMap((child) => child || []));
  return element;
}

/** @type {(element: HTMLElement, title: string) => HTMLElement} */
export const titled = (element, title) => Object.assign(element, { title });

/** @type {(id: string) => HTMLElement} */
export const part = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * Replaces only the children that differ, so that a selection or a tooltip on the others stays.
 * @param {string} id
 * @param {Element[]} children
 */
export function fill(id, children) {
  const old = [...part(id).children];
  for (const [n, child] of children.entries()) {
    if (!old[n]) part(id).append(child);
    else if (!old[n].isEqualNode(child)) old[n].replaceWith(child);
  }
  for (const extra of old.slice(children.length)) extra.remove();
}

/** @param {Allocation} allocation */
export const ownerOf = ({ owner }) => owner?.replace(/^(user|client):/, "") ?? "adopted";

/**
 * The class that gives an allocation its owner's colour.
 * @param {Allocation} allocation
 */
export function colourOf({ owner }) {
  if (!colours.has(owner ?? "")) colours.set(owner ?? "", colours.size % COLOURS);
  return `owner-${colours.get(owner ?? "")}`;
}

/** @param {Allocation} allocation */
export const badgeOf = (allocation) => make(`span.owner.${colourOf(allocation)}`, ownerOf(allocation));

/** @param {Allocation} allocation */
export const labelsOf = ({ request }) =>
  Object.entries(request.labels ?? {})
    .map((pair) => pair.join("="))
    .join(" ");

/** @param {number} ms */
export function span(ms) {
  const minutes = Math.floor(ms / 60000);
  if (minutes < 1) return `${Math.max(0, Math.floor(ms / 1000))}s`;
  if (minutes < 60) return `${minutes}m`;
  if (minutes < 1440) return `${Math.floor(minutes / 60)}h ${minutes % 60}m`;
  return `${Math.floor(minutes / 1440)}d ${Math.floor(minutes / 60) % 24}h`;
}

/** @param {number} mib */
export const gib = (mib) => String(Number((mib / 1024).toFixed(mib < 10240 ? 1 : 0)));
