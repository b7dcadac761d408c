/** Small pieces that several sections use. */
import type { HintPart } from '../src/model/page.js';
import type { Caller } from '../src/model/audit.js';
import { announce, element } from './dom.js';
import type { Child } from './dom.js';
import { sentence } from './format.js';

export type Tone = 'good' | 'busy' | 'warn' | 'bad' | 'unknown';

/** Each tone has a sign of its own, so that none is told by colour alone. */
export const SIGNS: Readonly<Record<Tone, string>> = { good: '✓', busy: '→', warn: '!', bad: '✕', unknown: '?' };

/** Far apart on the colour wheel for neighbouring ids. */
const GOLDEN_ANGLE = 137.5;
const COPIED_MS = 1500;

export function sign(tone: Tone): HTMLElement {
  return element('span', { class: `sign ${tone}`, 'aria-hidden': 'true' }, SIGNS[tone]);
}

export function state(tone: Tone, text: string): HTMLElement {
  return element('span', { class: `state ${tone}` }, sign(tone), text);
}

export function quiet(...children: Child[]): HTMLElement {
  return element('span', { class: 'quiet' }, children);
}

export function address(text: string): HTMLElement {
  return element('span', { class: 'address' }, text);
}

export function hueOf(group: number): number {
  return Math.round((115 + group * GOLDEN_ANGLE) % 360);
}

export function groupChip(group: number): HTMLElement {
  return element('span', { class: 'chip', style: `--hue: ${hueOf(group)}` }, group);
}

/** Illustrates a figure that stands beside it. */
export function bar(share: number, tone?: Tone): HTMLElement {
  const style = `--share: ${Math.min(1, share || 0).toFixed(3)}`;
  return element('span', { class: `bar ${tone ?? ''}`, style, 'aria-hidden': 'true' });
}

export function heading(title: string, note?: Child, buttons?: Child): HTMLElement {
  return element(
    'div',
    { class: 'heading' },
    element('h2', {}, title),
    element('p', { class: 'quiet' }, note),
    buttons,
  );
}

/** One entry of a `.figures` list. */
export function figure(name: string, ...value: Child[]): HTMLElement {
  return element('div', {}, element('dt', {}, name), element('dd', {}, value));
}

export function advice(hint: readonly HintPart[]): HTMLElement {
  const parts = hint.map((part, index) =>
    part.isCommand ? commandToCopy(part) : ` ${index === 0 ? sentence(part.text) : part.text} `,
  );
  return element('p', { class: 'hint' }, parts);
}

export interface Column<Row> {
  readonly title: string;
  readonly class?: string;
  cell(row: Row): Child;
}

/** The first column names the row. On a phone, the style sheet turns rows into cards that use `data-title`. */
export function table<Row>(columns: readonly Column<Row>[], rows: readonly Row[]): HTMLElement {
  const titles = columns.map((column) => element('th', { scope: 'col', class: column.class }, column.title));
  const cells = (row: Row): HTMLElement[] =>
    columns.map((column, index) => {
      const attributes = { class: column.class, 'data-title': column.title, scope: index === 0 ? 'row' : undefined };
      return element(index === 0 ? 'th' : 'td', attributes, column.cell(row));
    });
  const body = rows.map((row) => element('tr', {}, cells(row)));
  return element('table', {}, element('thead', {}, element('tr', {}, titles)), element('tbody', {}, body));
}

/** Who ran what, and why. */
export function byline({ user, host, command, reason }: Readonly<Record<keyof Caller, string | null>>): HTMLElement {
  const why = reason !== null && !command?.includes(reason) && ` · ${reason}`;
  return element('p', { class: 'quiet' }, `${user}@${host} · `, element('code', {}, command), why);
}

export function commandToCopy({ text, placeholders }: HintPart): Child {
  const button = element('button', { type: 'button', 'aria-label': `Copy: ${text}` });
  // A line may break between words, and not at the dashes of a flag.
  const words = text
    .split(' ')
    .map((word, index) => [index > 0 && ' ', element(placeholders.includes(word) ? 'var' : 'span', {}, word)]);
  return [
    element('span', { class: 'command' }, element('code', {}, words), button),
    placeholders.length > 0 && quiet(` (fill in ${placeholders.join(' and ')}) `),
  ];
}

/** Lets a long list of ranges break after its commas. */
export function slotRanges(ranges: string): HTMLElement {
  return element('span', { class: 'quiet ranges' }, ranges.replaceAll(',', ', '));
}

export function handleCopyButtons(): void {
  document.addEventListener('click', ({ target }) => {
    if (target instanceof HTMLButtonElement && target.matches('.command button')) void copy(target);
  });
}

async function copy(button: HTMLButtonElement): Promise<void> {
  const code = button.previousElementSibling;
  if (code === null) return;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // Browsers offer the clipboard only to HTTPS and to localhost. If this fails too, the text stays selected.
    getSelection()?.selectAllChildren(code);
    if (!document.execCommand('copy')) return;
  }
  announce(`Copied: ${code.textContent}`);
  button.dataset.copied = '';
  setTimeout(() => delete button.dataset.copied, COPIED_MS);
}
