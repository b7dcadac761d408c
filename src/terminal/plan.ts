/** The views of a plan: its changes, each group before and after, and the forecast. */
import { describeChange } from '../model/change.js';
import type { Change } from '../model/change.js';
import type { MoveTotals } from '../model/progress.js';
import { counted, formatBytes, formatDuration, formatNumber, sum } from '../model/quantities.js';
import type { Forecast } from '../model/reports.js';
import { formatSlots } from '../model/slots.js';
import { slotsOwnedBy } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { formatKeyName } from './keys.js';
import { joinLines, joinParagraphs, truncateRanges, wrap } from './layout.js';
import { printable } from './printable.js';
import { bytesCell, figureCell, table } from './screen.js';
import type { Cell, Screen } from './screen.js';

/** One line for each change, after a label such as `would` or `done:`. */
export function changeLines(label: string, changes: readonly Change[]): string {
  return changes
    .flatMap(describeChange)
    .map((line) => `${label} ${printable(line)}`)
    .join('\n');
}

export function totalsLine({ style }: Screen, { slots, keys, elapsedMs, evicted }: MoveTotals): string {
  const rate = counted(Math.round((keys * 1000) / Math.max(1, elapsedMs)), 'key');
  const moved = `${counted(slots, 'slot')} and ${counted(keys, 'key')}`;
  const evictions = evicted === undefined ? '' : ` Meanwhile ${counted(evicted, 'key was', 'keys were')} evicted.`;
  return style.bold(`Moved and verified ${moved} in ${formatDuration(elapsedMs)} (${rate}/s).${evictions}`);
}

/** One figure for each slot. */
export interface SlotLoads {
  readonly unit: 'keys' | 'bytes';
  readonly figures: readonly number[];
}

interface GroupShare {
  readonly slotCount: number;
  /** Ranges. */
  readonly slots: string;
  /** With `--by keys`. */
  readonly keys?: number;
  /** With `--by memory`. */
  readonly bytes?: number;
}

interface BeforeAndAfter {
  readonly before: Topology;
  readonly after: Topology;
}

const WIDEST_RANGES = 48;

export function groupBalances(
  plan: BeforeAndAfter,
  loads?: SlotLoads,
): { id: number; before: GroupShare; after: GroupShare }[] {
  function shareOf(topology: Topology, group: number): GroupShare {
    const slots = slotsOwnedBy(topology, group);
    const load = loads && { [loads.unit]: sum(slots.map((slot) => loads.figures[slot] ?? 0)) };
    return { slotCount: slots.length, slots: formatSlots(slots), ...load };
  }
  const ids = new Set([...plan.before.groups, ...plan.after.groups].map(({ id }) => id));
  return [...ids]
    .sort((a, b) => a - b)
    .map((id) => ({ id, before: shareOf(plan.before, id), after: shareOf(plan.after, id) }));
}

/** Empty when no slot changes owner. */
export function balanceTable(screen: Screen, plan: BeforeAndAfter, loads?: SlotLoads): string {
  const groups = groupBalances(plan, loads);
  if (groups.every(({ before, after }) => before.slots === after.slots)) return '';
  const loadCells = (...shares: GroupShare[]): Cell[] =>
    loads ? shares.map((share) => ({ text: formatLoad(share[loads.unit] ?? 0, loads), right: true })) : [];
  const rows = groups.map(({ id, before, after }) => [
    id,
    before.slotCount,
    after.slotCount,
    ...loadCells(before, after),
    truncateRanges(after.slots, WIDEST_RANGES) || '-',
  ]);
  const loadHead = loads ? [loads.unit === 'keys' ? 'KEYS' : 'MEMORY', 'AFTER'] : [];
  return `${table(screen, ['GROUP', 'SLOTS', 'AFTER', ...loadHead, 'RANGES AFTER'], rows)}\n`;
}

function formatLoad(load: number, { unit }: SlotLoads): string {
  return unit === 'keys' ? formatNumber(load) : formatBytes(load);
}

export function forecastView(screen: Screen, forecast: Forecast): string {
  const { keys, bytes, waves, durationMs, groups, biggestKeys, basis } = forecast;
  const memory = groups.map(({ group, bytesBefore, bytesAfter, maxBytes }) => [
    group,
    ...[bytesBefore, bytesAfter, maxBytes].map(bytesCell),
  ]);
  const biggest = biggestKeys.map((key) => [
    bytesCell(key.bytes),
    key.type,
    figureCell(key.length),
    key.slot,
    key.database,
    formatKeyName(key),
  ]);
  return joinParagraphs(
    joinLines(
      `${counted(keys, 'key')}, about ${formatBytes(bytes)}, would move.`,
      `That takes ${counted(waves, 'wave')} and about ${formatDuration(durationMs)}.`,
    ),
    table(screen, ['GROUP', 'MEMORY', 'AFTERWARDS', 'LIMIT'], memory),
    biggest.length > 0 ? table(screen, ['MEMORY', 'TYPE', 'LENGTH', 'SLOT', 'DB', 'BIGGEST KEYS'], biggest) : '',
    basis.flatMap((sentence) => wrap(sentence.split(' '), screen.width)).join('\n'),
  );
}
