/**
 * Cancels what has not started. A slot that clients may have written on the target can only go forward: it is
 * finished, and then sent back by a marked return trip, which a later abort leaves alone.
 */
import { describeSlots } from '../model/change.js';
import { groupByPair, slotsOfMoves, unfinishedSlots } from '../model/moves.js';
import type { UnfinishedSlot } from '../model/moves.js';
import type { MoveTotals } from '../model/progress.js';
import { UNASSIGNED, withSlots } from '../model/topology.js';
import type { Move } from '../model/topology.js';
import type { WriteContext } from '../routing/write-context.js';
import { moveSlots, unlockLeftovers, withRemainder } from './move.js';
import { moversInJournal } from './movers.js';
import { whyNoReturn } from './preflight/abort.js';
import { refuseLossBetweenWaves } from './slotsmgrt/loss.js';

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
    await refuseLossBetweenWaves(context, moves);
    await cancelQueued(context, forward(isQueued));
    await unlockLeftovers(
      context,
      select(() => true),
    );
    // Slots that had no owner have nowhere to go back to.
    for (const move of forward(({ source }) => source !== UNASSIGNED)) {
      for (const part of moversInJournal(writer.topology, move)) await part.mover.abort(context, part.move, force);
    }
    if (force) for (const trip of select((each) => each.returnTrip)) await cancelIfImpossible(context, trip);
    await router.verify([...slots]);
  });
  const rest = select(() => true);
  if (rest.length > 0) return moveSlots({ ...context, meter: context.meter.restarted() }, rest);
}

function isQueued({ state }: UnfinishedSlot): boolean {
  return state === 'pending' || state === 'preparing';
}

async function cancelQueued(context: WriteContext, moves: readonly Move[]): Promise<void> {
  const slots = slotsOfMoves(moves);
  // Unlocked before the journal forgets them: nothing else would tell of the lock.
  await unlockLeftovers(context, moves);
  await context.writer.update((topology) => withSlots(topology, slots, (slot) => ({ ...slot, action: {} })));
  await context.router.push(slots);
}

/** The slots then stay with the group that they had reached. Any that are back already stay there. */
async function cancelIfImpossible(context: WriteContext, trip: Move): Promise<void> {
  const { topology } = context.writer;
  if ((await whyNoReturn({ ...context, topology, viaDashboard: false }, trip)) === undefined) return;
  const unfinished = unfinishedSlots(topology).filter(({ slot }) => trip.slots.includes(slot));
  const copying = unfinished.filter(({ state }) => state === 'copying');
  await cancelQueued(context, groupByPair(unfinished.filter(isQueued)));
  for (const { mover, move } of groupByPair(copying).flatMap((each) => moversInJournal(topology, each))) {
    await mover.abort(context, move, true);
  }
  const staying = [...unfinished.filter(isQueued), ...copying].map(({ slot }) => slot);
  if (staying.length > 0) context.report.warn(`group ${trip.source} keeps ${describeSlots(staying)}`);
}
