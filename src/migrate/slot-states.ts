/** Changes to a slot's `action`. They use a dashboard's states and order, so either can finish what the other began. */
import { withOwner } from '../model/moves.js';
import { withSlots } from '../model/topology.js';
import type { Move, Slot, SlotAction, SlotState, Topology } from '../model/topology.js';

/** Queues the slots that have no action yet, behind those that have. */
export function withPending(
  topology: Topology,
  move: Omit<Move, 'source'>,
  mark: Pick<SlotAction, 'return_trip'> = {},
): Topology {
  let index = lastActionIndex(topology);
  return withSlots(topology, move.slots, (slot) =>
    slot.action.state === undefined
      ? { ...slot, action: { index: ++index, state: 'pending', target_id: move.target, ...mark } }
      : slot,
  );
}

export function lastActionIndex({ slots }: Topology): number {
  return Math.max(0, ...slots.map(({ action }) => action.index ?? 0));
}

export function withState(topology: Topology, slots: readonly number[], state: SlotState): Topology {
  return withSlots(topology, slots, (slot) => ({ ...slot, action: { ...slot.action, state } }));
}

/** The new owner and the way back are one write, so that an abort is never forgotten half-way. */
export function withReturnTrip(topology: Topology, { source, target, slots }: Move): Topology {
  return withPending(withOwner(topology, slots, target), { slots, target: source }, { return_trip: true });
}

/** Before `prepared` no proxy can have written to the target. */
export function isUnstarted({ action }: Slot): boolean {
  return action.state === 'pending' || action.state === 'preparing';
}
