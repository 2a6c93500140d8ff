// Making elements, and bringing the page up to date. Text only ever enters the page as a text node.

/** @typedef {Node | string | false | null | undefined} Child */

/** Longer text is folded. */
const LONG_TEXT = 200;

/**
 * @param {string} name A tag, and its classes after dots. The first class must not change between updates.
 * @param {...Child} children
 */
export function make(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flatMap((child) => child || []));
  return element;
}

/**
 * With `data-key`, an element keeps its identity among its siblings.
 * @param {HTMLElement} element
 * @param {Record<string, string>} attributes
 */
export function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** @type {(id: string) => HTMLElement} */
export const part = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * On a narrow screen, each cell shows its own heading.
 * @type {(headings: string[], rows: HTMLElement[]) => HTMLElement}
 */
export function table(headings, rows) {
  for (const { children } of rows) {
    for (const [n, text] of headings.entries()) children[n].setAttribute("data-heading", text);
  }
  return make("table", make("thead", make("tr", ...headings.map((text) => make("th", text)))), make("tbody", ...rows));
}

/** @type {(key: string, ...cells: (Child | Child[])[]) => HTMLElement} */
export const row = (key, ...cells) =>
  set(make("tr", ...cells.map((cell) => make("td", ...[cell].flat()))), { "data-key": key });

/**
 * Text of any length. A long one shows its start, and opens by mouse, touch or keyboard.
 * @type {(classes: string, text: string) => HTMLElement}
 */
export const folded = (classes, text) =>
  text.length <= LONG_TEXT
    ? make(`p.${classes}`, text)
    : make(`details.${classes}`, make("summary", `${text.slice(0, LONG_TEXT / 2)}…`), text);

/** @param {number} fraction */
export function meter(fraction) {
  const level = make("i");
  level.style.width = `${Math.round(Math.min(fraction, 1) * 100)}%`;
  return make("span.meter", level);
}

/**
 * Those without a value are left out.
 * @param {Record<string, Child | Child[]>} facts
 */
export function factList(facts) {
  const known = Object.entries(facts).filter(([, value]) => [value].flat().some(Boolean));
  const entries = known.map(([name, value]) =>
    set(make("div", make("dt.muted", name), make("dd", ...[value].flat())), { "data-key": name }),
  );
  return make("dl.facts", ...entries);
}

/** @type {(children: Child[], separator?: string) => Child[]} */
export const separated = (children, separator = ", ") =>
  children.flatMap((child, n) => (n > 0 ? [separator, child] : [child]));

/**
 * Gives the function that brings the focus back if it has been lost: to the same element, or to what is nearest to it.
 * @returns {() => void}
 */
export function rememberFocus() {
  /** @type {Element[]} */
  const outwards = [];
  for (let at = document.activeElement; at && at !== document.body; at = at.parentElement) outwards.push(at);
  return () => {
    if (outwards.length === 0 || document.activeElement?.closest("main, header, dialog[open]")) return;
    const [same, ...around] = outwards.map((element) => (element.isConnected ? element : null));
    const nearest = same ?? around.map((one) => one?.querySelector("a, button, [tabindex]")).find(Boolean);
    if (nearest instanceof HTMLElement) nearest.focus({ preventScroll: true });
  };
}

/**
 * Changes only what differs, so that the selection, the focus and whatever has been unfolded stay.
 * @type {(id: string, children: Child[]) => void}
 */
export function fill(id, children) {
  const restoreFocus = rememberFocus();
  updateChildren(part(id), make("div", ...children));
  restoreFocus();
}

/** @type {(parent: Node, wanted: Node) => void} */
function updateChildren(parent, wanted) {
  const [old, fresh] = [byKey(parent), byKey(wanted)];
  for (const [key, node] of old) if (!fresh.has(key)) node.remove();
  let next = parent.firstChild;
  for (const [key, node] of fresh) {
    const kept = old.get(key);
    if (kept) update(kept, node);
    if (kept && kept === next) next = kept.nextSibling;
    else parent.insertBefore(kept ?? node, next);
  }
}

/** @param {Node} parent */
function byKey(parent) {
  /** @type {Map<string, ChildNode>} */
  const children = new Map();
  /** @type {Map<string, number>} */
  const counts = new Map();
  for (const node of parent.childNodes) {
    const kind = node instanceof HTMLElement ? [node.tagName, node.classList[0], node.dataset.key].join() : "text";
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    children.set(`${counts.get(kind)} ${kind}`, node);
  }
  return children;
}

/** @type {(node: Node, wanted: Node) => void} */
function update(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node instanceof HTMLElement && wanted instanceof HTMLElement) {
    for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
      const value = wanted.getAttribute(name);
      if (name === "open" || value === node.getAttribute(name)) continue;
      // The page's policy forbids setting a style as an attribute.
      if (name === "style") node.style.cssText = wanted.style.cssText;
      else if (value === null) node.removeAttribute(name);
      else node.setAttribute(name, value);
    }
    return updateChildren(node, wanted);
  }
  if (node instanceof Text) updateText(node, wanted.nodeValue ?? "");
}

/**
 * Replaces only the part that differs, which keeps a selection around it.
 * @type {(node: Text, wanted: string) => void}
 */
function updateText(node, wanted) {
  const [old, shorter] = [node.data, Math.min(node.length, wanted.length)];
  let [start, end] = [0, 0];
  while (start < shorter && old[start] === wanted[start]) start++;
  while (start + end < shorter && old.at(-1 - end) === wanted.at(-1 - end)) end++;
  node.replaceData(start, old.length - start - end, wanted.slice(start, wanted.length - end));
}
