/** Puts slots into the dashboard's queue, and takes them out. */
import { describeSlots } from '../model/change.js';
import { failed, hasCode } from '../model/errors.js';
import { groupByPair } from '../model/moves.js';
import type { SlotMove } from '../model/moves.js';
import { slotRuns } from '../model/slots.js';
import { slotOf } from '../model/topology.js';
import { hasArrived, idsOf, isQueued } from '../plan/dashboard-waves.js';
import { readTopology } from './context.js';
import type { DashboardContext } from './context.js';

export async function enqueue(context: DashboardContext, wave: readonly SlotMove[]): Promise<void> {
  const topology = await readTopology(context);
  const fresh = wave.filter((move) => !isQueued(topology, move) && !hasArrived(topology, move));
  // Nothing keeps others from using the dashboard, and a slot that has another owner now was never checked.
  refuseMeddling(fresh.filter(({ slot, source }) => slotOf(topology, slot).group_id !== source));
  for (const { target, slots } of groupByPair(fresh)) {
    for (const [from, to] of slotRuns(slots))
      await context.api.patient.put('slots/action/create-range', [from, to, target]);
  }
}

export function refuseMeddling(slots: readonly SlotMove[]): void {
  if (slots.length === 0) return;
  throw failed('metadata-changed', `someone else cancelled or redirected the move of ${describeSlots(idsOf(slots))}`);
}

/** From the head of the queue, since cancelling a slot is quicker than moving one. */
export async function cancelPending(context: DashboardContext, slots: readonly SlotMove[]): Promise<void> {
  const topology = await readTopology(context);
  const pending = slots
    .map(({ slot }) => slotOf(topology, slot))
    .filter(({ action }) => action.state === 'pending')
    .sort((a, b) => (a.action.index ?? 0) - (b.action.index ?? 0));
  for (const { id } of pending) {
    await context.api.put('slots/action/remove', [id]).catch(async (error: unknown) => {
      // It is no failure if the dashboard has just started the slot.
      if (!hasCode(error, 'dashboard-error')) throw error;
      if (slotOf(await readTopology(context), id).action.state === 'pending') throw error;
    });
  }
}
