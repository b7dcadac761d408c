/** Each group before and after a plan. */
import { formatBytes, formatNumber, sum } from '../model/quantities.js';
import { formatSlots } from '../model/slots.js';
import { slotsOwnedBy } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { truncateRanges } from './layout.js';
import { table } from './screen.js';
import type { Cell, Screen } from './screen.js';

/** One figure for each slot. */
export interface SlotLoads {
  readonly unit: 'keys' | 'bytes';
  readonly figures: readonly number[];
}

interface GroupShare {
  readonly slotCount: number;
  readonly slots: string;
  readonly keys?: number;
  readonly bytes?: number;
}

interface GroupBalance {
  readonly before: Topology;
  readonly after: Topology;
}

const WIDEST_RANGES = 48;

export function groupBalances(
  plan: GroupBalance,
  loads?: SlotLoads,
): { id: number; before: GroupShare; after: GroupShare }[] {
  function holding(topology: Topology, group: number): GroupShare {
    const slots = slotsOwnedBy(topology, group);
    const load = loads && { [loads.unit]: sum(slots.map((slot) => loads.figures[slot] ?? 0)) };
    return { slotCount: slots.length, slots: formatSlots(slots), ...load };
  }
  const ids = new Set([...plan.before.groups, ...plan.after.groups].map(({ id }) => id));
  return [...ids]
    .sort((a, b) => a - b)
    .map((id) => ({ id, before: holding(plan.before, id), after: holding(plan.after, id) }));
}

/** Empty when no slot changes hands. */
export function balanceTable(screen: Screen, plan: GroupBalance, loads?: SlotLoads): string {
  const groups = groupBalances(plan, loads);
  if (groups.every(({ before, after }) => before.slots === after.slots)) return '';
  const loadCells = (...holdings: GroupShare[]): Cell[] =>
    loads ? holdings.map((holding) => ({ text: formatLoad(holding[loads.unit] ?? 0, loads), right: true })) : [];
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
