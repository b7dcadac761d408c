/** The groups in `status`: a table with bars that show skew, and a map of the slots that each owns. */
import { stripVTControlCharacters } from 'node:util';
import type { ChalkInstance } from 'chalk';
import { formatBytes } from '../model/quantities.js';
import { parseSlots, SLOT_COUNT } from '../model/slots.js';
import type { GroupStatus, ServerStatus, Status } from '../model/status.js';
import { truncate, truncateRanges, widthOf, wrap } from './layout.js';
import { printable } from './printable.js';
import { table } from './screen.js';
import type { Cell, Screen } from './screen.js';

export interface GroupRows {
  readonly head: string;
  /** The lines of each group, in the order of `status.groups`. */
  readonly groups: readonly (readonly string[])[];
}

interface Columns {
  readonly bar: number;
  readonly software: boolean;
  readonly address: number;
}

const WIDE = 120;
/** Room for `1000-1023`. */
const RANGES_WIDTH = 9;
const EIGHTHS = ' ▏▎▍▌▋▊▉';
const INDENT = ' '.repeat('GROUP  '.length);

/** A row for each group's master, and a line below it for each replica. */
export function groupRows(screen: Screen, status: Status): GroupRows {
  const { style, width } = screen;
  const roomy = { bar: width >= WIDE ? 8 : 3, software: width >= WIDE, address: Infinity };
  let lines = tableLines(screen, status, roomy);
  const excess = Math.max(...lines.map(widthOf)) - width;
  if (excess > 0) {
    const longest = Math.max(...status.groups.map(({ master }) => master?.address.length ?? 0));
    lines = tableLines(screen, status, { ...roomy, address: Math.max(12, longest - excess) });
  }
  // From the heading, so that the ranges stay put while the last bar grows and shrinks.
  const used = stripVTControlCharacters(lines[0] ?? '').trimEnd().length + roomy.bar + 3;
  const beside = width - used >= RANGES_WIDTH;
  const extend = (line: string, text: string): string => line + ' '.repeat(used - widthOf(line)) + text;
  const [head = '', ...rows] = lines;
  const groups = status.groups.map((group, index) => {
    const ranges = group.slots || (group.drained ? 'drained' : '-');
    const row = rows[index] ?? '';
    const notes = [
      ...(beside || ranges === '-' ? [] : [truncateRanges(`slots ${ranges}`, width - INDENT.length)]),
      ...masterNotes(screen, group, roomy.software),
      ...group.replicas.flatMap((replica) => replicaLines(screen, group, replica)),
    ];
    return [beside ? extend(row, truncateRanges(ranges, width - used)) : row, ...notes.map((note) => INDENT + note)];
  });
  return { head: beside ? extend(head, style.bold('RANGES')) : head, groups };
}

function tableLines(screen: Screen, status: Status, columns: Columns): string[] {
  const { style } = screen;
  const marks = groupMarks(screen, status);
  const most = (figure: 'keys' | 'usedMemory' | 'opsPerSecond'): number =>
    Math.max(1, ...status.groups.map(({ master }) => master?.[figure] ?? 0));
  const [keys, memory, ops] = [most('keys'), most('usedMemory'), most('opsPerSecond')];
  const rows = status.groups.map(({ id, slotCount, master }): Cell[] => {
    const { symbol = '', paint } = marks.get(id) ?? {};
    const gauge = (text: string, fraction: number, colour: ChalkInstance | undefined = paint): Cell => ({
      text: `${text} ${bar(fraction, columns.bar)}`,
      paint: colour,
      right: true,
    });
    const absent = { text: '-'.padEnd(columns.bar + 2), right: true };
    const name: Cell[] = [
      { text: symbol === String(id) ? symbol : `${id} ${symbol}`, paint },
      master ? shorten(master.address, columns.address) : 'no server',
      ...(columns.software ? [master?.software ?? '-'] : []),
      slotCount,
    ];
    if (master === null) return [...name, absent, absent, absent];
    if (master.usedMemory === null) {
      const state = master.state === 'unreachable' ? 'DEAD' : 'NO AUTH';
      return [...name, { text: state.padEnd(columns.bar + 5), paint: style.red, right: true }, absent, absent];
    }
    const limit = master.maxMemory ? `/${compact(master.maxMemory, 1024)}` : '';
    return [
      ...name,
      master.keys === null ? absent : gauge(compact(master.keys), master.keys / keys),
      gauge(compact(master.usedMemory, 1024) + limit, master.usedMemory / (master.maxMemory || memory)),
      gauge(compact(master.opsPerSecond ?? 0), (master.opsPerSecond ?? 0) / ops),
    ];
  });
  const figures = ['KEYS', 'MEMORY', 'OPS/S'].map((title) => title + ' '.repeat(columns.bar + 1));
  const head = ['GROUP', 'MASTER', ...(columns.software ? ['SOFTWARE'] : []), 'SLOTS', ...figures];
  return table(screen, head, rows).split('\n');
}

function masterNotes(
  { style, width }: Screen,
  { master, recordedMaster }: GroupStatus,
  softwareShown: boolean,
): string[] {
  if (master === null) return [];
  const troubles = [
    master.address !== recordedMaster && 'made master by Sentinel, and not recorded',
    master.condition === 'loading' && 'loading its data',
    master.condition === 'not-a-master' && `is a replica of ${master.replicaOf}`,
  ].filter((note) => note !== false);
  const pika = !softwareShown && master.software?.startsWith('Pika') ? [master.software] : [];
  const fit = (note: string): string => truncate(printable(note), width - INDENT.length);
  return [...pika.map(fit), ...troubles.map((note) => style.red(fit(note)))];
}

function replicaLines({ style, width }: Screen, { master }: GroupStatus, replica: ServerStatus): string[] {
  const { software } = replica;
  const condition = replicaCondition(style, replica);
  const parts = [
    printable(replica.address),
    `replica, ${condition}`,
    ...(replica.replicaReads ? ['takes reads'] : []),
    ...(software !== null && master?.software && software !== master.software ? [printable(software)] : []),
  ];
  return wrap(parts, width - INDENT.length, '  ');
}

function replicaCondition(style: ChalkInstance, { condition, replicaOf, lagBytes }: ServerStatus): string {
  switch (condition) {
    case 'ok':
      return `link up${lagBytes === null ? '' : `, lag ${formatBytes(lagBytes)}`}`;
    case 'syncing':
      return style.yellow('syncing');
    case 'misdirected':
      return style.red(`follows ${printable(replicaOf ?? '')}`);
    case 'unreachable':
      return style.red('DEAD');
    case 'wrong-password':
      return style.red('NO AUTH');
    default:
      return style.red(condition.replaceAll('-', ' '));
  }
}

/** Keeps the port, which is often all that tells two servers apart. */
function shorten(address: string, width: number): string {
  const port = address.slice(address.lastIndexOf(':'));
  return address.length <= width ? address : truncate(address, width - port.length) + port;
}

function bar(fraction: number, width: number): string {
  const eighths = Math.ceil(Math.min(1, fraction) * width * 8);
  return ('█'.repeat(Math.floor(eighths / 8)) + EIGHTHS.charAt(eighths % 8).trim()).padEnd(width);
}

/** At most four characters: `950`, `1.2k`, `34M`. */
export function compact(value: number, base: 1000 | 1024 = 1000): string {
  let [scaled, power] = [value, 0];
  for (; scaled >= 999.5 && power < 4; power++) scaled /= base;
  const unit = (base === 1000 ? ' kMGT' : ' KMGT').charAt(power).trim();
  return scaled.toFixed(power > 0 && scaled < 9.95 ? 1 : 0) + unit;
}

interface Mark {
  readonly symbol: string;
  readonly paint: ChalkInstance;
}

const DIGITS = '123456789';
const LETTERS = 'abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ';
/** No red or yellow, which mean trouble and movement. */
const COLOURS = ['cyan', 'green', 'magenta', 'blueBright', 'white'] as const;
const LABEL_WIDTH = 5;

/** Groups 1 to 9 are their own symbol; the others take the letters in turn. */
function groupMarks({ style }: Screen, { groups }: Status): Map<number, Mark> {
  const numbered = groups.filter(({ id }) => id <= DIGITS.length).length;
  return new Map(
    groups.map(({ id }, index) => {
      const symbol = DIGITS[id - 1] ?? LETTERS.charAt((index - numbered) % LETTERS.length);
      return [id, { symbol, paint: style[COLOURS[index % COLOURS.length] ?? 'white'] }];
    }),
  );
}

/** The 1024 slots as a grid. Each group has a symbol as well as a colour, so the map reads without colour. */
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
  const perCell = [4, 2].filter((size) => size * columns <= 256).find((size) => showsEveryGroup(slots, size)) ?? 1;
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

function showsEveryGroup(slots: readonly Mark[], perCell: number): boolean {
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
