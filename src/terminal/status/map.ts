/** The 1024 slots as a grid. Each group has a symbol as well as a colour, so the map reads without colour. */
import type { ChalkInstance } from 'chalk';
import { parseSlots, SLOT_COUNT } from '../../model/slots.js';
import type { Status } from '../../model/status.js';
import { wrap } from '../layout.js';
import type { Screen } from '../screen.js';

export interface Mark {
  readonly symbol: string;
  readonly paint: ChalkInstance;
}

const DIGITS = '123456789';
const LETTERS = 'abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ';
/** No red or yellow, which mean trouble and movement. */
const COLOURS = ['cyan', 'green', 'magenta', 'blueBright', 'white'] as const;
const LABEL_WIDTH = 5;

/** Groups 1 to 9 are their own symbol; the others take the letters in turn. */
export function groupMarks({ style }: Screen, { groups }: Status): Map<number, Mark> {
  const numbered = groups.filter(({ id }) => id <= DIGITS.length).length;
  return new Map(
    groups.map(({ id }, index) => {
      const symbol = DIGITS[id - 1] ?? LETTERS.charAt((index - numbered) % LETTERS.length);
      return [id, { symbol, paint: style[COLOURS[index % COLOURS.length] ?? 'white'] }];
    }),
  );
}

export function mapLines(screen: Screen, status: Status): string[] {
  const { style, width } = screen;
  const special = {
    unreadable: { symbol: '?', paint: style.red },
    locked: { symbol: '!', paint: style.red.bold },
    unassigned: { symbol: '.', paint: style.red },
    moving: { symbol: '>', paint: style.yellow.bold },
    queued: { symbol: '~', paint: style.yellow },
  };
  const slots = new Array<Mark>(SLOT_COUNT).fill(special.unreadable);
  const put = (ranges: string, mark: Mark | undefined): void => {
    if (mark !== undefined && ranges !== '') for (const slot of parseSlots(ranges)) slots[slot] = mark;
  };
  const marks = groupMarks(screen, status);
  for (const group of status.groups) put(group.slots, marks.get(group.id));
  put(status.slots.unassigned, special.unassigned);
  const columns = [128, 64, 32].find((count) => count + LABEL_WIDTH <= width) ?? 16;
  // Chosen before moves are marked, so that the map keeps its shape while it is watched.
  const perCell = [4, 2].filter((size) => size * columns <= 256).find((size) => hidesNothing(slots, size)) ?? 1;
  for (const [state, ranges] of status.moves.flatMap((move) => Object.entries(move.states))) {
    put(ranges, state === 'pending' ? special.queued : special.moving);
  }
  put(status.slots.locked, special.locked);
  const urgent: Mark[] = Object.values(special);
  const cells = chunks(slots, perCell).map((cell) => urgent.find((mark) => cell.includes(mark)) ?? commonest(cell));
  const rows = chunks(cells, columns).map(
    (row, index) => `${style.dim(String(index * columns * perCell).padStart(LABEL_WIDTH - 1))} ${paintRow(row)}`,
  );
  const legend = Object.entries(special)
    .filter(([, mark]) => cells.includes(mark))
    .map(([name, { symbol, paint }]) => `${paint(symbol)} ${name}`);
  const scale = style.dim(`by group, ${perCell} to a character`);
  return [...wrap([style.bold('SLOTS'), scale, ...legend], width, '  '), ...rows];
}

function hidesNothing(slots: readonly Mark[], perCell: number): boolean {
  return new Set(chunks(slots, perCell).map(commonest)).size === new Set(slots).size;
}

function commonest(cell: readonly Mark[]): Mark {
  const count = (mark: Mark): number => cell.filter((each) => each === mark).length;
  return cell.reduce((best, mark) => (count(mark) > count(best) ? mark : best));
}

/** One colour code for each run, to keep a redraw small. */
function paintRow(row: readonly Mark[]): string {
  const starts = row.flatMap((mark, index) => (mark === row[index - 1] ? [] : [{ mark, index }]));
  return starts
    .map(({ mark, index }, run) => mark.paint(mark.symbol.repeat((starts[run + 1]?.index ?? row.length) - index)))
    .join('');
}

function chunks<T>(items: readonly T[], size: number): T[][] {
  return Array.from({ length: items.length / size }, (_, index) => items.slice(index * size, (index + 1) * size));
}
