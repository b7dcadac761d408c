/** Shares slots out among weighted groups, by count or by load, with few moves. */
import { sum } from '../model/quantities.js';
import { slotRange, slotRuns } from '../model/slots.js';
import { UNASSIGNED } from '../model/topology.js';
import { weightedGroups } from '../model/weights.js';
import type { Weights } from '../model/weights.js';
import { countSlots } from './layout.js';
import type { Layout } from './layout.js';

/** How many slots of the pool each group is to have. */
type Quotas = ReadonlyMap<number, number>;

/**
 * Gives each group its share of `pool`, to within one slot, with the fewest changes of owner. Slots outside the pool
 * stay where they are. Some weight must be above 0.
 */
export function balanceSlots(layout: Layout, pool: readonly number[], weights: Weights): Layout {
  const held = countSlots(layout, pool);
  const groups = weightedGroups(weights);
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
  const groups = weightedGroups(weights).map((taker) => ({ ...taker, count: held.get(taker.group) ?? 0, gets: 0 }));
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

/** For balancing by what the slots hold: keys or bytes. */
export interface LoadGoal {
  /** One figure for each of the 1024 slots. */
  readonly loads: readonly number[];
  readonly weights: Weights;
  /** How far from its share a group may be before anything moves: 0.05 is 5%. */
  readonly threshold: number;
}

/** Why a layout is not within the threshold: the heaviest slot of the fullest group. */
export interface HeavySlot {
  readonly slot: number;
  readonly load: number;
  readonly group: number;
  /** The load that the group should have. */
  readonly fairLoad: number;
}

interface GroupLoad {
  readonly group: number;
  readonly share: number;
  /** Only the slots that hold something: moving the others would gain nothing. */
  readonly slots: Set<number>;
  load: number;
}

/** Whole ranges win over scattered slots if they take at most this many times the moves. */
const MAX_RANGE_OVERHEAD = 1.1;

/**
 * Balances the slots of `pool`, which must include all those of the weighted groups. Once a group is past the
 * threshold it aims for half of it, so that ordinary writes do not set off the next run.
 */
export function balanceLoad(layout: Layout, pool: readonly number[], goal: LoadGoal): Layout {
  const { loads, weights, threshold } = goal;
  const ownerless = pool.filter((slot) => !weights.get(layout[slot] ?? 0));
  const start = spreadSlots(layout, ownerless, weights);
  const groupLoads = groupLoadsOf(start, goal);
  if (isWithin(groupLoads, threshold)) return start;

  const tolerance = threshold / 2;
  const scattered = shiftLoad(start, groupLoads, loads, tolerance);
  const differing = (from: Layout, to: Layout): number[] => pool.filter((slot) => from[slot] !== to[slot]);
  // Where a heavy slot keeps the threshold out of reach, every run would otherwise chase the latest few writes.
  const shifted = sum(differing(start, scattered).map((slot) => loads[slot] ?? 0));
  if (shifted < tolerance * Math.min(...groupLoads.map(({ share }) => share))) return start;

  const ranges = balanceSlots(layout, pool, weights);
  const isCheap = differing(layout, ranges).length <= differing(layout, scattered).length * MAX_RANGE_OVERHEAD;
  return isCheap && isWithin(groupLoadsOf(ranges, goal), tolerance) ? ranges : scattered;
}

/** Undefined when every group is within the threshold. */
export function findHeavySlot(layout: Layout, goal: LoadGoal): HeavySlot | undefined {
  const groupLoads = groupLoadsOf(layout, goal);
  if (isWithin(groupLoads, goal.threshold)) return undefined;
  const { group, share, slots } = fullest(groupLoads);
  const loaded = [...slots].map((slot) => ({ slot, load: goal.loads[slot] ?? 0, group, fairLoad: share }));
  return loaded.reduce((heaviest, each) => (each.load > heaviest.load ? each : heaviest));
}

function groupLoadsOf(layout: Layout, { loads, weights }: LoadGoal): GroupLoad[] {
  const groups = weightedGroups(weights);
  const held = new Map(groups.map(({ group }) => [group, new Set<number>()]));
  for (const [slot, owner] of layout.entries()) if (loads[slot]) held.get(owner)?.add(slot);
  const loadOf = (slots: Set<number>): number => sum([...slots].map((slot) => loads[slot] ?? 0));
  const perWeight = sum([...held.values()].map(loadOf)) / sum(groups.map(({ weight }) => weight));
  return groups.map(({ group, weight }) => {
    const slots = held.get(group) ?? new Set();
    return { group, share: perWeight * weight, slots, load: loadOf(slots) };
  });
}

function isWithin(groupLoads: readonly GroupLoad[], tolerance: number): boolean {
  return groupLoads.every(({ load, share }) => Math.abs(load - share) <= share * tolerance);
}

/** 1 for a group that has exactly its share. */
function fullness({ load, share }: GroupLoad, added = 0): number {
  return (load + added) / share;
}

function fullest(groupLoads: Iterable<GroupLoad>): GroupLoad {
  return [...groupLoads].reduce((most, groupLoad) => (fullness(groupLoad) > fullness(most) ? groupLoad : most));
}

/**
 * Moves one slot at a time from the fullest group that can give one. It terminates because each move leaves both groups
 * less full than the source was.
 */
function shiftLoad(
  layout: Layout,
  groupLoads: readonly GroupLoad[],
  loads: readonly number[],
  tolerance: number,
): Layout {
  const result = [...layout];
  for (let hasMoved = true; hasMoved;) {
    hasMoved = false;
    for (const sources = new Set(groupLoads); sources.size > 0;) {
      const source = fullest(sources);
      const target = chooseTarget(groupLoads, source, loads, tolerance);
      if (target === undefined) {
        sources.delete(source);
        continue;
      }
      const slot = chooseSlot(source, target, loads);
      source.slots.delete(slot);
      source.load -= loads[slot] ?? 0;
      target.slots.add(slot);
      target.load += loads[slot] ?? 0;
      result[slot] = target.group;
      hasMoved = true;
    }
  }
  return result;
}

/** The emptiest group that has room for one of the source's slots, if either of the two needs the move. */
function chooseTarget(
  groupLoads: readonly GroupLoad[],
  source: GroupLoad,
  loads: readonly number[],
  tolerance: number,
): GroupLoad | undefined {
  const lightest = Math.min(...[...source.slots].map((slot) => loads[slot] ?? 0));
  const level = fullness(source);
  const ceiling = (level > 1 + tolerance ? level : Math.min(level, 1)) - tolerance;
  const candidates = groupLoads.filter(
    (groupLoad) => fullness(groupLoad) < ceiling && fullness(groupLoad, lightest) < level,
  );
  return candidates.length === 0 ? undefined : candidates.reduce((a, b) => (fullness(b) < fullness(a) ? b : a));
}

/** The slot that evens the two out most; among equals, one that extends a range of the target, or else the highest. */
function chooseSlot(source: GroupLoad, target: GroupLoad, loads: readonly number[]): number {
  const choices = [...source.slots].map((slot) => ({
    slot,
    peak: Math.max(fullness(source, -(loads[slot] ?? 0)), fullness(target, loads[slot])),
    touches: Number(target.slots.has(slot - 1) || target.slots.has(slot + 1)),
  }));
  return choices.reduce((a, b) => ((a.peak - b.peak || b.touches - a.touches || b.slot - a.slot) > 0 ? b : a)).slot;
}
