/**
 * A dashboard that saw an `action` would give proxies `migrate_from`, which stock servers cannot serve. So a copy is
 * journalled in our own node, and a slot's `action` stays empty until it is `finished`.
 */
import { hasSwitched, withoutCopies } from '../../model/moves.js';
import { slotOf, withJournal, withSlots } from '../../model/topology.js';
import type { JournalledCopy, Move, Topology } from '../../model/topology.js';
import { lastActionIndex } from '../slot-states.js';

/** Adds the slots that no entry has yet. */
export function withCopy(topology: Topology, copy: JournalledCopy): Topology {
  const { copies } = topology.journal;
  const known = new Set(copies.flatMap(({ slots }) => slots));
  const slots = copy.slots.filter((slot) => !known.has(slot));
  return slots.length === 0 ? topology : withJournal(topology, { copies: [...copies, { ...copy, slots }] });
}

/** From this write on, the target is the truth for these slots. */
export function withSwitched(topology: Topology, slots: readonly number[], target: number): Topology {
  let index = lastActionIndex(topology);
  return withSlots(topology, slots, (slot) => ({
    ...slot,
    action: { index: ++index, state: 'finished', target_id: target },
  }));
}

/** Replaces the entry of slots that have arrived by one for their way back, in one write. */
export function withReturnCopy(topology: Topology, { source, target, slots }: Move): Topology {
  return withCopy(withoutCopies(topology, slots), { source: target, target: source, slots, return_trip: true });
}

export function switchedSlots(topology: Topology, { slots, target }: Move): number[] {
  return slots.filter((slot) => hasSwitched(slotOf(topology, slot), target));
}

export function unswitchedSlots(topology: Topology, { slots, target }: Move): number[] {
  return slots.filter((slot) => !hasSwitched(slotOf(topology, slot), target));
}
