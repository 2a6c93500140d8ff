// What the reader has chosen to see. It is all in the page's address, so it can be passed on, and Back works.

/** @import {Child} from "./dom.js" */
import { make, set } from "./dom.js";

/** Those of the dialog. */
export const NO_DIALOG = { job: "", gpu: "", members: "", from: "" };
const NOTHING = { search: "", show: "", before: "", queue: "", minutes: "", days: "", ...NO_DIALOG };

/** @typedef {typeof NOTHING} Choices An empty one is not chosen. */

/** @returns {Choices} */
export const chosen = () => ({ ...NOTHING, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) });

/** @param {Partial<Choices>} changes */
const addressWith = (changes) =>
  `#${new URLSearchParams(Object.entries({ ...chosen(), ...changes }).filter(([, value]) => value))}`;

/**
 * Unlike following a link, it never scrolls.
 * @param {string} address
 * @param {"pushState" | "replaceState"} how
 */
function go(address, how) {
  if (address === addressWith({})) return;
  history[how](null, "", address);
  dispatchEvent(new Event("hashchange"));
}

/** @type {(changes: Partial<Choices>, how?: "pushState" | "replaceState") => void} */
export const choose = (changes, how = "pushState") => go(addressWith(changes), how);

/** @type {(changes: Partial<Choices>, ...children: Child[]) => HTMLElement} */
export const dialogLink = (changes, ...children) =>
  set(make("a", ...children), { href: addressWith({ ...NO_DIALOG, ...changes }) });

/**
 * Without changes it is disabled, in a way that lets it keep the focus.
 * @type {(text: string, changes: Partial<Choices> | false) => HTMLElement}
 */
export const button = (text, changes) =>
  set(make("button", text), {
    "data-key": text,
    ...(changes ? { "data-address": addressWith(changes) } : { "aria-disabled": "true" }),
  });

/**
 * Buttons of which one is pressed.
 * @type {(values: Record<string, string>, pressed: string, changes: (value: string) => Partial<Choices>) => HTMLElement[]}
 */
export const switches = (values, pressed, changes) =>
  Object.entries(values).map(([text, value]) =>
    set(button(text, changes(value)), { "aria-pressed": String(value === pressed) }),
  );

document.addEventListener("click", (event) => {
  const control = /** @type {Element} */ (event.target).closest("main a, dialog a, [data-address]");
  const address = control?.getAttribute("href") ?? control?.getAttribute("data-address");
  if (!address || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(address, "pushState");
});
