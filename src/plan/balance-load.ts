/** Shares slots out by what they hold: keys or bytes. */
import { sum } from '../model/quantities.js';
import { balanceSlots, spreadSlots } from './balance-slots.js';
import type { Layout } from './layout.js';
import { takers } from '../model/weights.js';
import type { Weights } from '../model/weights.js';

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

interface Bin {
  readonly group: number;
  readonly share: number;
  /** Only the slots that hold something: moving the others would gain nothing. */
  readonly slots: Set<number>;
  load: number;
}

/** Whole ranges win over scattered slots if they take at most this many times the moves. */
const RANGE_ALLOWANCE = 1.1;

/**
 * Balances the slots of `pool`, which must include all those of the weighted groups. Once a group is past the
 * threshold it aims for half of it, so that ordinary writes do not set off the next run.
 */
export function balanceLoad(layout: Layout, pool: readonly number[], goal: LoadGoal): Layout {
  const { loads, weights, threshold } = goal;
  const homeless = pool.filter((slot) => !weights.get(layout[slot] ?? 0));
  const start = spreadSlots(layout, homeless, weights);
  const bins = binsOf(start, goal);
  if (isWithin(bins, threshold)) return start;

  const tolerance = threshold / 2;
  const scattered = shiftLoad(start, bins, loads, tolerance);
  const differing = (from: Layout, to: Layout): number[] => pool.filter((slot) => from[slot] !== to[slot]);
  // Where a heavy slot keeps the threshold out of reach, every run would otherwise chase the latest few writes.
  const shifted = sum(differing(start, scattered).map((slot) => loads[slot] ?? 0));
  if (shifted < tolerance * Math.min(...bins.map(({ share }) => share))) return start;

  const ranges = balanceSlots(layout, pool, weights);
  const isCheap = differing(layout, ranges).length <= differing(layout, scattered).length * RANGE_ALLOWANCE;
  return isCheap && isWithin(binsOf(ranges, goal), tolerance) ? ranges : scattered;
}

/** Undefined when every group is within the threshold. */
export function findHeavySlot(layout: Layout, goal: LoadGoal): HeavySlot | undefined {
  const bins = binsOf(layout, goal);
  if (isWithin(bins, goal.threshold)) return undefined;
  const { group, share, slots } = fullest(bins);
  const loaded = [...slots].map((slot) => ({ slot, load: goal.loads[slot] ?? 0, group, fairLoad: share }));
  return loaded.reduce((heaviest, each) => (each.load > heaviest.load ? each : heaviest));
}

function binsOf(layout: Layout, { loads, weights }: LoadGoal): Bin[] {
  const groups = takers(weights);
  const held = new Map(groups.map(({ group }) => [group, new Set<number>()]));
  for (const [slot, owner] of layout.entries()) if (loads[slot]) held.get(owner)?.add(slot);
  const loadOf = (slots: Set<number>): number => sum([...slots].map((slot) => loads[slot] ?? 0));
  const perWeight = sum([...held.values()].map(loadOf)) / sum(groups.map(({ weight }) => weight));
  return groups.map(({ group, weight }) => {
    const slots = held.get(group) ?? new Set();
    return { group, share: perWeight * weight, slots, load: loadOf(slots) };
  });
}

function isWithin(bins: readonly Bin[], tolerance: number): boolean {
  return bins.every(({ load, share }) => Math.abs(load - share) <= share * tolerance);
}

/** 1 for a group that has exactly its share. */
function fullness({ load, share }: Bin, added = 0): number {
  return (load + added) / share;
}

function fullest(bins: Iterable<Bin>): Bin {
  return [...bins].reduce((most, bin) => (fullness(bin) > fullness(most) ? bin : most));
}

/**
 * Moves one slot at a time from the fullest group that has one to give. It ends because each move leaves both groups
 * less full than the giver was.
 */
function shiftLoad(layout: Layout, bins: readonly Bin[], loads: readonly number[], tolerance: number): Layout {
  const result = [...layout];
  for (let hasMoved = true; hasMoved;) {
    hasMoved = false;
    for (const givers = new Set(bins); givers.size > 0;) {
      const giver = fullest(givers);
      const taker = chooseTaker(bins, giver, loads, tolerance);
      if (taker === undefined) {
        givers.delete(giver);
        continue;
      }
      const slot = chooseSlot(giver, taker, loads);
      giver.slots.delete(slot);
      giver.load -= loads[slot] ?? 0;
      taker.slots.add(slot);
      taker.load += loads[slot] ?? 0;
      result[slot] = taker.group;
      hasMoved = true;
    }
  }
  return result;
}

/** The emptiest group that has room for one of the giver's slots, if either of the two needs the move. */
function chooseTaker(bins: readonly Bin[], giver: Bin, loads: readonly number[], tolerance: number): Bin | undefined {
  const lightest = Math.min(...[...giver.slots].map((slot) => loads[slot] ?? 0));
  const level = fullness(giver);
  const ceiling = (level > 1 + tolerance ? level : Math.min(level, 1)) - tolerance;
  const candidates = bins.filter((bin) => fullness(bin) < ceiling && fullness(bin, lightest) < level);
  return candidates.length === 0 ? undefined : candidates.reduce((a, b) => (fullness(b) < fullness(a) ? b : a));
}

/** The slot that evens the two out most; among equals, one that extends a range of the taker, or else the highest. */
function chooseSlot(giver: Bin, taker: Bin, loads: readonly number[]): number {
  const choices = [...giver.slots].map((slot) => ({
    slot,
    peak: Math.max(fullness(giver, -(loads[slot] ?? 0)), fullness(taker, loads[slot])),
    touches: Number(taker.slots.has(slot - 1) || taker.slots.has(slot + 1)),
  }));
  return choices.reduce((a, b) => ((a.peak - b.peak || b.touches - a.touches || b.slot - a.slot) > 0 ? b : a)).slot;
}
