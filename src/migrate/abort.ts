/**
 * Cancels what has not started. A slot that clients may have written on the target can only go forward: it is
 * finished, and then sent back by a marked return trip, which a later abort leaves alone.
 */
import { describeSlots } from '../model/change.js';
import { hasCode, messageOf } from '../model/errors.js';
import { groupByPair, slotsOfMoves, unfinishedSlots, withoutCopies } from '../model/moves.js';
import type { UnfinishedSlot } from '../model/moves.js';
import type { MoveTotals } from '../model/progress.js';
import { UNASSIGNED, withSlots } from '../model/topology.js';
import type { Move } from '../model/topology.js';
import { moveBetweenCodisServers } from './codis/mover.js';
import type { WriteContext } from './context.js';
import { moveSlots, unlockLeftovers, withRemainder } from './move.js';
import { cleanUp, dropCopies, endEarlierCopies } from './stock/mover.js';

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
  const isCopy = ({ slot }: UnfinishedSlot): boolean =>
    writer.topology.journal.copies.some((copy) => copy.slots.includes(slot));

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
    for (const move of forward(({ state }) => state === 'copying')) await cancelCopy(context, move, force);
    for (const move of forward(isCopy)) await cleanUp(context, move, true);
    // Slots that had no owner have nowhere to go back to.
    for (const move of forward(({ source }) => source !== UNASSIGNED))
      await moveBetweenCodisServers(context, move, true);
    await router.verify([...slots]);
  });
  const rest = select(() => true);
  if (rest.length > 0) return moveSlots({ ...context, meter: context.meter.restarted() }, rest);
}

async function cancelCopy(context: WriteContext, move: Move, force: boolean): Promise<void> {
  await endEarlierCopies(context, move).catch((error: unknown) => {
    if (!hasCode(error, 'server-unreachable')) throw error;
  });
  try {
    await dropCopies(context, move);
  } catch (error) {
    if (!hasCode(error, 'server-unreachable')) throw error;
    if (!force) throw error.withHint('if it is gone for good: codis-admin slot-migrate --abort --force');
    context.report.warn(`${messageOf(error)}; it keeps its copies of ${describeSlots(move.slots)}`);
  }
  await context.writer.update((topology) => withoutCopies(topology, move.slots));
}
