/** The output device as a view sees it, and tables. */
import { createRequire } from 'node:module';
import type { ChalkInstance } from 'chalk';
import type Table from 'cli-table3';
import { formatBytes, formatNumber } from '../model/quantities.js';
import { printable } from './printable.js';

/** What a view needs to know of the place where it is shown. */
export interface Screen {
  /** Adds nothing when colour is off. */
  readonly style: ChalkInstance;
  readonly width: number;
  /** What a suggested command needs to reach this run's product, where the shell is set up for another. */
  readonly commandFlags?: string;
}

/** Text is escaped, and a number is aligned to the right. */
export type Cell =
  string | number | { readonly text: string; readonly paint?: ChalkInstance; readonly right?: boolean };

const NO_BORDERS = Object.fromEntries(
  ['top', 'bottom']
    .flatMap((edge) => [edge, `${edge}-mid`, `${edge}-left`, `${edge}-right`])
    .concat('left', 'left-mid', 'mid', 'mid-mid', 'right', 'right-mid')
    .map((name) => [name, '']),
);

/** Columns without borders, one row to a line, so that `grep` and `awk` work on them. */
export function table({ style }: Screen, head: readonly string[], rows: readonly (readonly Cell[])[]): string {
  const CliTable = createRequire(import.meta.url)('cli-table3') as typeof Table;
  const layout = new CliTable({
    chars: { ...NO_BORDERS, middle: '  ' },
    style: { head: [], border: [], 'padding-left': 0, 'padding-right': 0 },
  });
  const cells = rows.map((row) => row.map(toTableCell));
  layout.push(
    head.map((title, column) => ({ content: style.bold(title), hAlign: cells[0]?.[column]?.hAlign })),
    ...cells,
  );
  return layout.toString().replace(/ +$/gm, '');
}

function toTableCell(cell: Cell): Table.CellOptions {
  if (typeof cell === 'number') return { content: String(cell), hAlign: 'right' };
  if (typeof cell === 'string') return { content: printable(cell) };
  const text = printable(cell.text);
  return { content: cell.paint ? cell.paint(text) : text, hAlign: cell.right ? 'right' : 'left' };
}

/** Null is an unknown figure. */
export function figureCell(value: number | null, format: (value: number) => string = formatNumber): Cell {
  return { text: value === null ? '-' : format(value), right: true };
}

export function bytesCell(bytes: number | null): Cell {
  return figureCell(bytes, formatBytes);
}

export function shareCell(part: number | null, whole: number): Cell {
  return figureCell(whole > 0 ? part : null, (value) => `${((100 * value) / whole).toFixed(1)}%`);
}

export function idCell(id: number | null): Cell {
  return figureCell(id, String);
}
