/**
 * Cancels what has not started. A slot that clients may have written on the target can only go forward: it is
 * finished, and then sent back by a marked return trip, which a later abort leaves alone.
 */
import type { WriteContext } from '../live/context.js';
import { groupByPair, slotsOfMoves, unfinishedSlots } from '../model/moves.js';
import type { UnfinishedSlot } from '../model/moves.js';
import type { MoveTotals } from '../model/progress.js';
import { UNASSIGNED, withSlots } from '../model/topology.js';
import type { Move } from '../model/topology.js';
import { moveSlots, unlockLeftovers, withRemainder } from './move.js';
import { moverInJournal } from './movers.js';

export async function abortMoves(
  context: WriteContext,
  moves: readonly Move[],
  force: boolean,
): Promise<MoveTotals | void> {
  const { writer, router } = context;
  const slots = new Set(slotsOfMoves(moves));
  const select = (matches: (each: UnfinishedSlot) => boolean): Move[] =>
    groupByPair(unfinishedSlots(writer.topology).filter((each) => slots.has(each.slot) && matches(each)));
  const forward = (matches: (each: UnfinishedSlot) => boolean): Move[] =>
    select((each) => !each.returnTrip && matches(each));

  await withRemainder(context, moves, async () => {
    // Unlocked before the journal forgets them: nothing else would tell of the lock.
    const queued = forward(({ state }) => state === 'pending' || state === 'preparing');
    await unlockLeftovers(context, queued);
    await writer.update((topology) => withSlots(topology, slotsOfMoves(queued), (slot) => ({ ...slot, action: {} })));
    await router.push(slotsOfMoves(queued));
    await unlockLeftovers(
      context,
      select(() => true),
    );
    // Slots that had no owner have nowhere to go back to.
    for (const move of forward(({ source }) => source !== UNASSIGNED)) {
      await moverInJournal(writer.topology, move).abort(context, move, force);
    }
    await router.verify([...slots]);
  });
  const rest = select(() => true);
  if (rest.length > 0) return moveSlots({ ...context, meter: context.meter.restarted() }, rest);
}
