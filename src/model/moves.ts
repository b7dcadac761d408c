/** What the metadata says about moves that have not finished. */
import { sortedSlots } from './slots.js';
import { slotOf, UNASSIGNED, withJournal, withSlots } from './topology.js';
import type { Move, Slot, SlotState, Topology } from './topology.js';

export interface SlotMove {
  readonly slot: number;
  readonly source: number;
  readonly target: number;
}

export interface UnfinishedSlot extends SlotMove {
  /** Between stock servers a slot is `copying` until it is `finished`. */
  readonly state: SlotState | 'copying';
  readonly returnTrip: boolean;
}

/** In order of slot. */
export function unfinishedSlots(topology: Topology): UnfinishedSlot[] {
  const found = new Map<number, UnfinishedSlot>();
  for (const { id, group_id, action } of topology.slots) {
    if (action.state === undefined) continue;
    const [target, returnTrip] = [action.target_id ?? UNASSIGNED, action.return_trip === true];
    found.set(id, { slot: id, source: group_id, target, state: action.state, returnTrip });
  }
  for (const { source, target, slots, return_trip } of topology.journal.copies) {
    for (const slot of slots) {
      const state = hasSwitched(slotOf(topology, slot), target) ? 'finished' : 'copying';
      found.set(slot, { slot, source, target, state, returnTrip: return_trip === true });
    }
  }
  return [...found.values()].sort((a, b) => a.slot - b.slot);
}

/** The slots whose own records have an action. A dashboard knows of no other move. */
export function queuedSlots({ slots }: Topology): number[] {
  return slots.filter(({ action }) => action.state !== undefined).map(({ id }) => id);
}

/** Whether the target of a copy is now authoritative for the slot. */
export function hasSwitched(slot: Slot, target: number): boolean {
  return slot.group_id === target || (slot.action.state === 'finished' && slot.action.target_id === target);
}

/** One move for each pair of groups, in order of source and target. */
export function groupByPair(slots: Iterable<SlotMove>): Move[] {
  const pairs = new Map<string, { source: number; target: number; slots: number[] }>();
  for (const { slot, source, target } of slots) {
    const pair = pairs.get(`${source}>${target}`) ?? { source, target, slots: [] };
    pairs.set(`${source}>${target}`, pair);
    pair.slots.push(slot);
  }
  return [...pairs.values()]
    .map((pair) => ({ ...pair, slots: sortedSlots(pair.slots) }))
    .sort((a, b) => a.source - b.source || a.target - b.target);
}

export function unfinishedMoves(topology: Topology): Move[] {
  return groupByPair(unfinishedSlots(topology));
}

export function slotsOfMoves(moves: readonly Move[]): number[] {
  return sortedSlots(moves.flatMap((move) => move.slots));
}

/** Gives slots to a group and forgets any move of them. A group that is given slots is no longer drained. */
export function withOwner(topology: Topology, slots: readonly number[], group: number): Topology {
  const owned = withSlots(topology, slots, (slot) => ({ ...slot, group_id: group, action: {} }));
  return withDrained(withoutCopies(owned, slots), group, false);
}

export function withoutCopies(topology: Topology, slots: readonly number[]): Topology {
  const gone = new Set(slots);
  const copies = topology.journal.copies
    .map((copy) => ({ ...copy, slots: copy.slots.filter((slot) => !gone.has(slot)) }))
    .filter((copy) => copy.slots.length > 0);
  return withJournal(topology, { copies });
}

export function withDrained(topology: Topology, group: number, drained: boolean): Topology {
  const others = topology.journal.drained.filter((id) => id !== group);
  return withJournal(topology, { drained: drained ? [...others, group].sort((a, b) => a - b) : others });
}

export function afterMoves(topology: Topology, moves: readonly Move[]): Topology {
  return moves.reduce((result, move) => withOwner(result, move.slots, move.target), topology);
}
