// Owners: their names, and their colours.

import { make } from "./dom.js";

const SHADES = 3;

/**
 * As `gpufence status` writes it.
 * @param {string?} owner
 */
export const nameOf = (owner) => owner?.replace(/^user:/, "") ?? "(adopted)";

/**
 * The colour follows from the name alone, so it is the same in each window and on each host. A client has the hue
 * opposite to that of a user with its name.
 * @type {(element: HTMLElement, owner: string?) => HTMLElement}
 */
export function coloured(element, owner) {
  const name = nameOf(owner).replace(/^client:/, "");
  // FNV-1a
  const hash = [...name].reduce((sum, letter) => Math.imul(sum ^ letter.charCodeAt(0), 0x01000193), 0x811c9dc5) >>> 0;
  element.style.setProperty("--hue", String((hash + (owner?.startsWith("client:") ? 180 : 0)) % 360));
  element.style.setProperty("--shade", String(Math.floor(hash / 360) % SHADES));
  return element;
}

/** @param {string?} owner */
export const badgeOf = (owner) => coloured(make("span.owner", nameOf(owner)), owner);
