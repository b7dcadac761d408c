/** The views of `key`. A name comes last on its line, so that a long one pushes no column aside. */
import type { BigKeyReport, HotKeyReport, KeyLocation } from '../model/inspection.js';
import { quoteKey } from '../model/key-name.js';
import type { KeyFields } from '../model/key-name.js';
import { counted, formatBytes, formatDuration, sum } from '../model/quantities.js';
import { bytesCell, figureCell, shareCell } from './figures.js';
import { joinParagraphs } from './layout.js';
import { printable } from './printable.js';
import { table } from './screen.js';
import type { Cell, Screen } from './screen.js';

const LONGEST_NAME_BYTES = 200;
const DAY_MS = 86_400_000;

export function locationsView(screen: Screen, keys: readonly KeyLocation[], withOwners: boolean): string {
  const slots = new Map(keys.map(({ slot, move }) => [slot, move]));
  const moves = [...slots].flatMap(([slot, move]) =>
    move
      ? screen.style.yellow(`Slot ${slot} is moving from group ${move.source} to ${move.target} (${move.state}).`)
      : [],
  );
  const sharing = slots.size === 1 ? `share slot ${keys[0]?.slot}` : `are in ${counted(slots.size, 'different slot')}`;
  return joinParagraphs(
    locationLines(screen, keys, withOwners),
    [...moves, ...(keys.length > 1 ? [`The ${counted(keys.length, 'key')} ${sharing}.`] : [])].join('\n'),
  );
}

export function bigKeysView(screen: Screen, { keys, types }: BigKeyReport): string {
  if (keys.length === 0) return 'No keys found.';
  const bytes = sum(types.map((type) => type.bytes));
  const largest = types.flatMap(({ type }) => keys.filter((key) => key.type === type));
  return joinParagraphs(
    table(
      screen,
      ['TYPE', 'MEMORY', 'TTL', 'LENGTH', 'GROUP', 'SLOT', 'DB', 'KEY'],
      largest.map((key) => [
        key.type,
        bytesCell(key.bytes),
        figureCell(key.ttlMs, formatTtl),
        figureCell(key.length),
        key.group,
        key.slot,
        key.database,
        nameOf(key),
      ]),
    ),
    table(
      screen,
      ['TYPE', 'KEYS', 'MEMORY', 'SHARE'],
      types.map((type) => [type.type, figureCell(type.keys), bytesCell(type.bytes), shareCell(type.bytes, bytes)]),
    ),
    `${counted(sum(types.map((type) => type.keys)), 'key')}, about ${formatBytes(bytes)}. LENGTH is bytes of a string, else elements.`,
  );
}

export function hotKeysView(screen: Screen, report: HotKeyReport): string {
  const { keys, slots, hits, elapsedMs } = report;
  const watched = `on ${counted(report.servers.length, 'server')} in ${formatDuration(elapsedMs)}`;
  const early = report.stoppedBy === 'max-commands' ? '; stopped early by --max-commands' : '';
  if (hits === 0) return `No key was used ${watched}${early}.`;
  const figures = (count: number): Cell[] => [
    shareCell(count, hits),
    figureCell(count),
    figureCell((count * 1000) / Math.max(1, elapsedMs)),
  ];
  return joinParagraphs(
    table(
      screen,
      ['SHARE', 'HITS', 'HITS/S', 'GROUP', 'SLOT', 'DB', 'MOSTLY', 'KEY'],
      keys.map((key) => [
        ...figures(key.hits),
        key.group,
        key.slot,
        key.database,
        Object.keys(key.commands)[0] ?? '',
        nameOf(key),
      ]),
    ),
    table(
      screen,
      ['SHARE', 'HITS', 'HITS/S', 'GROUP', 'SLOT'],
      slots.map((slot) => [...figures(slot.hits), slot.group, slot.slot]),
    ),
    `${counted(hits, 'hit')} ${watched}${early}.`,
  );
}

/** Not `table`, whose time grows with the square of the rows: stdin can bring many thousands. */
function locationLines({ style }: Screen, keys: readonly KeyLocation[], withOwners: boolean): string {
  const serverOf = ({ group, server }: KeyLocation): string =>
    printable(server ?? (group === null ? 'unassigned' : '-'));
  const width = keys.reduce((widest, key) => Math.max(widest, serverOf(key).length), 'SERVER'.length);
  const line = (slot: string, group: string, server: string, name: string): string =>
    [slot.padStart(4), ...(withOwners ? [group.padStart(5), server.padEnd(width)] : []), name].join('  ');
  const rows = keys.map((key) => line(String(key.slot), String(key.group ?? '-'), serverOf(key), nameOf(key)));
  return [style.bold(line('SLOT', 'GROUP', 'SERVER', 'KEY')), ...rows].join('\n');
}

function formatTtl(milliseconds: number): string {
  const days = milliseconds / DAY_MS;
  if (days < 2) return formatDuration(milliseconds);
  return days < 36_500 ? `${Math.round(days)}d` : '>100y';
}

export function nameOf({ keyHex }: Pick<KeyFields, 'keyHex'>): string {
  const key = Buffer.from(keyHex, 'hex');
  if (key.length <= LONGEST_NAME_BYTES) return quoteKey(key);
  return `${quoteKey(key.subarray(0, LONGEST_NAME_BYTES))} and ${counted(key.length - LONGEST_NAME_BYTES, 'more byte')}`;
}
