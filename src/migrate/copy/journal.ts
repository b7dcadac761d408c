/**
 * A dashboard that saw an `action` would give proxies `migrate_from`, and have them move keys onto the copies. So a copy is
 * journalled in our own node, and a slot's `action` stays empty until it is `finished`.
 */
import { randomUUID } from 'node:crypto';
import { hasSwitched, withoutCopies } from '../../model/moves.js';
import { formatSlots, parseSlots, sortedSlots } from '../../model/slots.js';
import { slotOf, withJournal, withSlots } from '../../model/topology.js';
import type { JournalledCopy, Move, Topology } from '../../model/topology.js';
import { lastActionIndex } from '../slot-states.js';

/** Adds the slots that no entry has yet. */
export function withCopy(topology: Topology, copy: JournalledCopy): Topology {
  const { copies } = topology.journal;
  const known = new Set(copies.flatMap(({ slots }) => slots));
  const slots = copy.slots.filter((slot) => !known.has(slot));
  if (slots.length === 0) return topology;
  const receipt = entriesOf(topology, copy).length > 0 ? receiptIdOf(topology, copy) : randomUUID();
  return withJournal(topology, { copies: [...copies, { ...copy, slots, receipt }] });
}

/** All the entries of two groups share one receipt. Undefined where a release that kept none began the copy. */
export function receiptIdOf(topology: Topology, move: Omit<Move, 'slots'>): string | undefined {
  return entriesOf(topology, move)[0]?.receipt;
}

export function withReceiptId(topology: Topology, move: Move, receipt: string): Topology {
  return withFields(topology, move, { receipt });
}

export function sourceRunsOf(topology: Topology, move: Move): JournalledCopy['source_runs'] {
  return entriesOf(topology, move).find(({ source_runs }) => source_runs)?.source_runs;
}

export function withSourceRuns(topology: Topology, move: Move, source_runs: JournalledCopy['source_runs']): Topology {
  return withFields(topology, move, { source_runs });
}

/** The slots whose keys have left the source, or some of them, under the receipt of the move between the two groups. */
export function handedOverSlots(topology: Topology, move: Omit<Move, 'slots'>): number[] {
  return sortedSlots(
    entriesOf(topology, move).flatMap(({ handed_over }) => (handed_over ? parseSlots(handed_over) : [])),
  );
}

export function withHandedOver(topology: Topology, move: Omit<Move, 'slots'>, slots: readonly number[]): Topology {
  return withFields(topology, move, { handed_over: slots.length === 0 ? undefined : formatSlots(sortedSlots(slots)) });
}

export function withoutHandedOver(topology: Topology, move: Move): Topology {
  const others = handedOverSlots(topology, move).filter((slot) => !move.slots.includes(slot));
  return withHandedOver(topology, move, others);
}

/** Each entry of the two groups gets them, since any may be the last to end. */
function withFields(topology: Topology, move: Omit<Move, 'slots'>, fields: Partial<JournalledCopy>): Topology {
  const entries = entriesOf(topology, move);
  const copies = topology.journal.copies.map((copy) => (entries.includes(copy) ? { ...copy, ...fields } : copy));
  return withJournal(topology, { copies });
}

/** The slots, still to be purged, to which the source took a write after their switch. */
export function disputedSlots(topology: Topology, move: Omit<Move, 'slots'>): number[] {
  return entriesOf(topology, move).flatMap(disputedIn);
}

export function withDisputed(topology: Topology, slots: readonly number[]): Topology {
  const copies = topology.journal.copies.map((copy) => {
    const added = slots.filter((slot) => copy.slots.includes(slot));
    return added.length === 0 ? copy : { ...copy, disputed: formatSlots(sortedSlots([...disputedIn(copy), ...added])) };
  });
  return withJournal(topology, { copies });
}

function disputedIn({ disputed, slots }: JournalledCopy): number[] {
  return disputed ? parseSlots(disputed).filter((slot) => slots.includes(slot)) : [];
}

export function isReturnTrip(topology: Topology, move: Move): boolean {
  return entriesOf(topology, move).some(({ return_trip }) => return_trip);
}

/** All the slots that the journal has on their way between the two groups. */
export function journalledSlots(topology: Topology, move: Omit<Move, 'slots'>): number[] {
  return entriesOf(topology, move).flatMap(({ slots }) => slots);
}

function entriesOf({ journal }: Topology, { source, target }: Omit<Move, 'slots'>): JournalledCopy[] {
  return journal.copies.filter((copy) => copy.source === source && copy.target === target);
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
