/** Building and updating elements. Strings only ever become text nodes, so a recording cannot inject markup. */

export type Child = Node | string | false | null | undefined | Child[];
type Handler = (event: MouseEvent) => void;
type Attributes = Record<string, string | number | boolean | undefined | Handler>;

/** `h("button.primary", { onclick }, "Dump")`. Class names get the prefix `nbf-`. */
export function h<Tag extends keyof HTMLElementTagNameMap>(
  selector: Tag | `${Tag}.${string}`,
  attributes: Attributes = {},
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag as Tag), classes, attributes, children);
}

export function svg(selector: string, attributes: Attributes = {}, ...children: Child[]): SVGElement {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, attributes, children);
}

export function button(label: Child, onclick: Handler, attributes: Attributes = {}): HTMLButtonElement {
  return h("button.button", { type: "button", onclick, ...attributes }, label);
}

/**
 * Make an element's children equal to these, keeping the nodes that can stay. Replacing them several
 * times a second would lose the focus, the selected text and any click in progress.
 */
export function patch(parent: Element, ...children: Child[]): void {
  const wanted = nodes(children);
  wanted.forEach((node, index) => {
    const old = keyed(parent, node, index) ?? parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old instanceof Element) morph(old as HTMLElement, node as HTMLElement);
    else if (old.nodeValue !== node.nodeValue) old.nodeValue = node.nodeValue;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}

/** An element with a `data-key` keeps its identity, and so the focus, when its list is reordered. */
function keyed(parent: Element, wanted: Node, index: number): ChildNode | undefined {
  const key = (wanted as HTMLElement).dataset?.key;
  if (key === undefined) return undefined;
  const old = [...parent.children].find((child) => (child as HTMLElement).dataset.key === key);
  if (!old) return parent.insertBefore(wanted.cloneNode(), parent.childNodes[index] ?? null) as ChildNode;
  // Moving the element itself would take its focus, so those before it are moved behind it.
  while (parent.childNodes[index] !== old) parent.append(parent.childNodes[index]);
  return old;
}

function morph(old: HTMLElement, fresh: HTMLElement): void {
  for (const name of old.getAttributeNames()) {
    // Whether a <details> is open is the user's choice.
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (name !== "open" && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  patch(old, ...fresh.childNodes);
}

function fill<E extends Element>(element: E, classes: string[], attributes: Attributes, children: Child[]): E {
  element.classList.add(...classes.map((name) => `nbf-${name}`));
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Object.assign(element, { [name]: value });
    else if (value !== undefined && value !== false) element.setAttribute(name, value === true ? "" : `${value}`);
  }
  for (const node of nodes(children)) element.append(node);
  return element;
}

function nodes(children: Child[]): Node[] {
  return children.flatMap((child) => {
    if (Array.isArray(child)) return nodes(child);
    if (!child) return [];
    return typeof child === "string" ? document.createTextNode(child) : child;
  });
}
