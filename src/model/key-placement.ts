/**
 * Whether the servers' keys contradict a set of routes.
 *
 * A key on another server than its slot's is no proof: a script leaves its untagged keys with its first one, and a move
 * keeps copies. But those lie beside the owner's keys. An outdated route shows as keys that the owner lacks.
 *
 * Names that count upwards, such as `user:1`, fall into clusters of slots until there are thousands. So an empty slot
 * means something only where nearly all the others are in use.
 */
import { sum } from './quantities.js';
import type { Route } from './routes.js';
import { ALL_SLOTS } from './slots.js';

/** Each array has one figure for each of the 1024 slots. */
export interface KeysBySlot {
  /** The keys that were counted. */
  readonly seen: readonly number[];
  /** The estimated total, which exceeds `seen` if the count is of a sample. */
  readonly keys: readonly number[];
}

export interface Contradiction {
  /** Where the routes send the slots. */
  readonly owner: string;
  readonly slots: readonly number[];
  /** The server that has the slots' keys. Absent if no server that was counted has them. */
  readonly holder?: string;
}

/** An owner lacks keys if another server has this many times as many. */
const IMBALANCE_FACTOR = 4;
/** Fewer keys than this may be strays that landed in adjacent slots by chance. */
const MIN_KEYS = 16;
/** Strays come in clusters, so strays outside the range raise that minimum, up to this. */
const MAX_CLUSTERED_KEYS = 200;
const NEARLY_ALL = 0.9;
const MAX_CHANCE = 1e-6;
/** Empty slots are weak evidence, so a gap must be wide, and many other slots must be in use. */
const MIN_GAP_SLOTS = 32;
const MIN_SLOTS_IN_USE = 128;
/** With a silent master to explain it, a narrower gap is enough. */
const MIN_GAP_BESIDE_SILENT = 8;
/** A silent owner is taken to lack the slots of which another server has this share of a usual slot's keys. */
const SHARE_OF_USUAL = 1 / 2;

/** `servers` is by address. `silent` are the masters that could not be counted. Of any other, nothing is concluded. */
export function findContradiction(
  routes: readonly Route[],
  servers: ReadonlyMap<string, KeysBySlot>,
  silent: readonly string[] = [],
): Contradiction | undefined {
  const slotsOf = (owner: string): number[] =>
    routes.filter(({ backend_addr }) => backend_addr === owner).map(({ id }) => id);
  const owners = [...servers].map(([owner, own]) => ({ owner, own, slots: slotsOf(owner) }));
  for (const { owner, own, slots } of owners) {
    for (const [holder, held] of servers) {
      if (holder === owner) continue;
      const found = scatteredElsewhere(slots, own, held) ?? rangeElsewhere(slots, own, held);
      if (found !== undefined) return { owner, slots: found, holder };
    }
  }
  const counted = owners.flatMap(({ slots }) => slots);
  const served = onOwners(owners);
  const assumed = ALL_SLOTS.map(() => (SHARE_OF_USUAL * sum(served.keys)) / (counted.length || 1) / IMBALANCE_FACTOR);
  for (const owner of silent) {
    for (const [holder, held] of servers) {
      const found = rangeElsewhere(slotsOf(owner), { seen: assumed, keys: assumed }, held);
      if (found !== undefined) return { owner, slots: found, holder };
    }
  }
  if (inUse(counted, served).length < MIN_SLOTS_IN_USE) return undefined;
  for (const { owner, own, slots } of owners) {
    const gap = longestGap(slots, own);
    if (gap.length >= MIN_GAP_SLOTS && areImprobablyEmpty(gap, slots, own)) return { owner, slots: gap };
    if (silent.length > 0 && gap.length >= MIN_GAP_BESIDE_SILENT && areImprobablyEmpty(gap, counted, served))
      return { owner, slots: gap };
  }
  return undefined;
}

/** Each slot's keys on its owner. */
function onOwners(owners: readonly { own: KeysBySlot; slots: readonly number[] }[]): KeysBySlot {
  const [seen, keys] = [ALL_SLOTS.map(() => 0), ALL_SLOTS.map(() => 0)];
  for (const { own, slots } of owners) {
    for (const slot of slots) [seen[slot], keys[slot]] = [own.seen[slot] ?? 0, own.keys[slot] ?? 0];
  }
  return { seen, keys };
}

/** The range in which the other server outweighs the owner most, if that is by more than a few keys. */
function rangeElsewhere(slots: readonly number[], own: KeysBySlot, held: KeysBySlot): number[] | undefined {
  const seen = sum(slots.map((slot) => held.seen[slot] ?? 0));
  if (seen < MIN_KEYS) return undefined;
  // The excess is measured in sampled keys, so that one stray in a sample does not count as thousands.
  const weight = sum(slots.map((slot) => held.keys[slot] ?? 0)) / seen;
  let best = { start: 0, end: 0, excess: 0 };
  let [start, excess] = [0, 0];
  for (const [index, slot] of slots.entries()) {
    if (excess <= 0) [start, excess] = [index, 0];
    excess += ((held.keys[slot] ?? 0) - IMBALANCE_FACTOR * (own.keys[slot] ?? 0)) / weight;
    if (excess > best.excess) best = { start, end: index + 1, excess };
  }
  const range = slots.slice(best.start, best.end);
  const strays = seen - sum(range.map((slot) => held.seen[slot] ?? 0));
  return best.excess >= Math.max(MIN_KEYS, Math.min(strays, MAX_CLUSTERED_KEYS)) ? range : undefined;
}

/** Slots with a few keys each, if the other server has keys in just those in which the owner has none. */
function scatteredElsewhere(slots: readonly number[], own: KeysBySlot, held: KeysBySlot): number[] | undefined {
  const elsewhere = inUse(slots, held);
  const lacking = elsewhere.filter((slot) => !own.seen[slot]);
  return lacking.length > NEARLY_ALL * elsewhere.length && areImprobablyEmpty(lacking, slots, own)
    ? lacking
    : undefined;
}

/** Keys spread evenly, so a gap among slots in use has gone to a server that the routes do not know of. */
function longestGap(slots: readonly number[], own: KeysBySlot): number[] {
  let best = { start: 0, end: 0 };
  let start = 0;
  for (const [index, slot] of slots.entries()) {
    if (slots[index - 1] !== slot - 1) start = index;
    if (own.seen[slot]) start = index + 1;
    else if (index + 1 - start > best.end - best.start) best = { start, end: index + 1 };
  }
  return slots.slice(best.start, best.end);
}

function inUse(slots: readonly number[], { seen }: KeysBySlot): number[] {
  return slots.filter((slot) => seen[slot]);
}

/** Whether nearly all the owner's other slots are in use, and so many that chance would not have left these empty. */
function areImprobablyEmpty(empty: readonly number[], slots: readonly number[], own: KeysBySlot): boolean {
  const used = inUse(slots, own).length;
  let chance = 1;
  for (const index of empty.keys()) chance *= (slots.length - used - index) / (slots.length - index);
  return used >= NEARLY_ALL * (slots.length - empty.length) && chance < MAX_CHANCE;
}
