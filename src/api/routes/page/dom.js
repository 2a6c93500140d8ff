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

/**
 * A button that sets one of the reader's choices.
 * @type {(text: string, choice: string, value: string | number, attributes?: Record<string, string>) => HTMLElement}
 */
export const button = (text, choice, value, attributes = {}) =>
  set(make("button", text), { "data-choice": choice, "data-value": String(value), ...attributes });

/**
 * Changes only what differs, so that the selection, the focus and whatever has been unfolded stay.
 * @type {(id: string, children: Child[]) => void}
 */
export const fill = (id, children) => updateChildren(part(id), make("div", ...children));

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
  // New text would move an end of the selection, so that text waits.
  const selection = getSelection();
  const hasAnEnd = !selection?.isCollapsed && [selection?.anchorNode, selection?.focusNode].includes(node);
  if (!hasAnEnd) node.nodeValue = wanted.nodeValue;
}
