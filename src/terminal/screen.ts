import type { ChalkInstance } from 'chalk';
import { widthOf } from './layout.js';
import { printable } from './printable.js';

/** What a view needs to know of the place where it is shown. */
export interface Screen {
  /** Adds nothing when colour is off. */
  readonly style: ChalkInstance;
  readonly width: number;
}

/** Text is escaped, and a number is aligned to the right. */
export type Cell =
  string | number | { readonly text: string; readonly paint?: ChalkInstance; readonly right?: boolean };

interface ShownCell {
  readonly text: string;
  readonly width: number;
  readonly right: boolean;
}

/** Columns without borders, one row to a line, so that `grep` and `awk` work on them. */
export function table({ style }: Screen, head: readonly string[], rows: readonly (readonly Cell[])[]): string {
  const body = rows.map((row) => row.map(shown));
  const titles = head.map((text, column) => shown({ text, paint: style.bold, right: body[0]?.[column]?.right }));
  const widths: number[] = [];
  const lines = [titles, ...body];
  for (const line of lines)
    line.forEach(({ width }, column) => (widths[column] = Math.max(widths[column] ?? 0, width)));
  const padded = ({ text, width, right }: ShownCell, column: number): string => {
    const gap = ' '.repeat((widths[column] ?? 0) - width);
    return right ? gap + text : text + gap;
  };
  return lines.map((line) => line.map(padded).join('  ').trimEnd()).join('\n');
}

function shown(cell: Cell): ShownCell {
  if (typeof cell !== 'object') return shown({ text: String(cell), right: typeof cell === 'number' });
  const text = printable(cell.text);
  return { text: cell.paint?.(text) ?? text, width: widthOf(text), right: cell.right === true };
}
