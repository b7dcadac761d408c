/** Shares slots out by count: first how many each group gets, then which. */
import { sum } from '../model/quantities.js';
import { slotRange, slotRuns } from '../model/slots.js';
import { UNASSIGNED } from '../model/topology.js';
import { countSlots } from './layout.js';
import type { Layout } from './layout.js';
import { takers } from '../model/weights.js';
import type { Weights } from '../model/weights.js';

/** How many slots of the pool each group is to have. */
type Quotas = ReadonlyMap<number, number>;

/**
 * Gives each group its share of `pool`, to within one slot, with the fewest changes of owner. Slots outside the pool
 * stay where they are. Some weight must be above 0.
 */
export function balanceSlots(layout: Layout, pool: readonly number[], weights: Weights): Layout {
  const held = countSlots(layout, pool);
  const groups = takers(weights);
  const total = sum(groups.map(({ weight }) => weight));
  const shares = groups.map(({ group, weight }) => {
    const remainder = (pool.length * weight) % total;
    const whole = (pool.length * weight - remainder) / total;
    return { group, whole, remainder, hasSpare: remainder > 0 && (held.get(group) ?? 0) > whole };
  });
  const spare = pool.length - sum(shares.map(({ whole }) => whole));
  // Rounding up a group that has the extra slot already saves a move, and keeps a second plan empty.
  shares.sort((a, b) => Number(b.hasSpare) - Number(a.hasSpare) || b.remainder - a.remainder);
  return place(layout, pool, new Map(shares.map(({ group, whole }, rank) => [group, whole + (rank < spare ? 1 : 0)])));
}

/** Hands `slots` to the weighted groups, emptiest first, and moves nothing between those groups. */
export function spreadSlots(layout: Layout, slots: readonly number[], weights: Weights): Layout {
  const held = countSlots(layout);
  const groups = takers(weights).map((taker) => ({ ...taker, count: held.get(taker.group) ?? 0, gets: 0 }));
  const fullness = ({ count, gets, weight }: (typeof groups)[number]): number => (count + gets + 1) / weight;
  for (let left = slots.length; left > 0; left--) {
    groups.reduce((emptiest, group) => (fullness(group) < fullness(emptiest) ? group : emptiest)).gets++;
  }
  return place(layout, slots, new Map(groups.map(({ group, gets }) => [group, gets])));
}

/** Only a group above its quota gives slots, and only one below it takes them, so no move is wasted. */
function place(layout: Layout, pool: readonly number[], quotas: Quotas): Layout {
  const result = [...layout];
  const surplus = countSlots(layout, pool);
  for (const [group, quota] of quotas) surplus.set(group, (surplus.get(group) ?? 0) - quota);
  const ownerOf = (slot: number): number => result[slot] ?? UNASSIGNED;
  const surplusOf = (group: number): number => surplus.get(group) ?? 0;
  const give = (slot: number, group: number): void => {
    surplus.set(ownerOf(slot), surplusOf(ownerOf(slot)) - 1).set(group, surplusOf(group) + 1);
    result[slot] = group;
  };

  // A range grows into its neighbour where it can, upward and then downward.
  for (const step of [1, -1]) {
    for (const slot of step === 1 ? pool : pool.toReversed()) {
      if (surplusOf(ownerOf(slot)) > 0 && surplusOf(ownerOf(slot - step)) < 0) give(slot, ownerOf(slot - step));
    }
  }

  const released = new Set<number>();
  for (const [group, count] of surplus) {
    const owned = count > 0 ? pool.filter((slot) => ownerOf(slot) === group) : [];
    for (const slot of slotsToRelease(owned, count, released)) released.add(slot);
  }
  const queue = pool.filter((slot) => released.has(slot));
  for (const group of [...quotas.keys()].sort((a, b) => a - b)) {
    for (const slot of queue.splice(0, -surplusOf(group))) give(slot, group);
  }
  return result;
}

/** The shortest ranges go first. One that must be cut loses the end that touches other released slots, if any. */
function slotsToRelease(owned: readonly number[], count: number, released: ReadonlySet<number>): number[] {
  return slotRuns(owned)
    .sort(([a, aEnd], [b, bEnd]) => aEnd - a - (bEnd - b) || b - a)
    .flatMap(([from, to]) => (released.has(from - 1) ? slotRange(from, to) : slotRange(from, to).reverse()))
    .slice(0, count);
}
