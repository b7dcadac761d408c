/** Builds and updates elements. Strings only ever become text nodes, so outside text cannot become markup. */

export type Child = Node | string | number | false | null | undefined | readonly Child[];
type Attributes = Readonly<Record<string, string | number | undefined>>;

export function byId<Found extends HTMLElement = HTMLElement>(id: string): Found {
  const found = document.getElementById(id);
  if (found === null) throw new Error(`the page has no #${id}`);
  return found as Found;
}

export function element(tag: string, attributes: Attributes, ...children: Child[]): HTMLElement {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (value !== undefined) setAttribute(made, name, `${value}`);
  made.append(...nodesOf(children));
  return made;
}

/** Changes only what differs, so that an update keeps the reader's focus, selection and open lists. */
export function update(parent: HTMLElement, ...children: Child[]): void {
  updateChildren(parent, nodesOf(children));
}

/** Announces the text to screen readers. */
export function announce(text: string): void {
  update(byId('announcer'), text);
}

function nodesOf(child: Child): Node[] {
  if (child === false || child === null || child === undefined) return [];
  if (child instanceof Node) return [child];
  return typeof child === 'object' ? child.flatMap(nodesOf) : [document.createTextNode(escapeInvisible(`${child}`))];
}

/** Escapes characters that would reorder a line here, or act on the terminal that a command is pasted into. */
function escapeInvisible(text: string): string {
  return text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (character) => `\\u{${character.codePointAt(0)?.toString(16)}}`);
}

function setAttribute(target: HTMLElement, name: string, value: string): void {
  // The content security policy forbids setting the attribute, and allows the property.
  if (name === 'style') target.style.cssText = value;
  else target.setAttribute(name, value);
}

function updateChildren(parent: Node, wanted: readonly Node[]): void {
  const present = [...parent.childNodes];
  for (const extra of present.slice(wanted.length)) extra.remove();
  for (const [index, next] of wanted.entries()) {
    const old = present[index];
    if (old === undefined) parent.appendChild(next);
    else if (old.isEqualNode(next)) continue;
    else if (old instanceof HTMLElement && next instanceof HTMLElement && old.tagName === next.tagName) {
      updateElement(old, next);
    } else old.replaceWith(next);
  }
}

function updateElement(old: HTMLElement, next: HTMLElement): void {
  const isTheReaders = (name: string): boolean => name === 'open' || name === 'data-copied';
  for (const name of old.getAttributeNames()) {
    if (!next.hasAttribute(name) && !isTheReaders(name)) old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  updateChildren(old, [...next.childNodes]);
}
