/** A loss is stored with the slots that are still to move, so that every run reports it until one accepts it. */
import { hasCode } from '../../model/errors.js';
import { groupByPair, slotsOfMoves, unfinishedSlots } from '../../model/moves.js';
import { requireMaster, slotOf, withSlots } from '../../model/topology.js';
import type { Move, Slot } from '../../model/topology.js';
import type { WriteContext } from '../../routing/write-context.js';
import type { Link } from '../link.js';
import { isUnstarted } from '../slot-states.js';
import { keysLost } from './comparison.js';
import { keysIn, readHolding } from './holding.js';
import type { Holding } from './holding.js';
import { refuseLossSinceReceipt, withoutCounts } from './receipt.js';

/** Runs `work`, and stores the loss if it reports a new one. */
export async function recordingLoss<T>(context: WriteContext, { slots }: Move, work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    if (!hasCode(error, 'keys-lost') || recordedLoss(context, slots) !== undefined) throw error;
    await context.writer.update((topology) => {
      const unfinished = slots.filter((id) => slotOf(topology, id).action.state !== undefined);
      const witnesses = unfinished.filter((id) => hasHistory(slotOf(topology, id)));
      const marked = withSlots(topology, witnesses, (slot) => ({
        ...slot,
        action: { ...slot.action, lost: error.message },
      }));
      return withoutCounts(marked, witnesses);
    });
    throw error;
  }
}

/** Fails for a loss on record, unless this run accepts it, and for one that the receipt shows. */
export async function refuseLoss(
  context: WriteContext,
  { slots }: Move,
  { source, target }: { readonly source: Holding; readonly target: Holding['info'] },
): Promise<void> {
  await refuseRecordedLoss(context, slots);
  const { topology } = context.writer;
  const begun = source.slots.filter(({ slot }) => slotOf(topology, slot).action.state !== 'pending');
  refuseLossSinceReceipt(topology, slots, { source: source.info, target }, keysIn({ slots: begun }));
}

/** Stores a loss that the receipt of split slots shows, and leaves it to the move to report. */
export async function recordLossSinceReceipt(
  context: WriteContext,
  move: Move,
  ends: Pick<Link, 'source' | 'target'>,
): Promise<void> {
  await recordingLoss(context, move, async () => {
    // The source first: a key that moves in between is then counted twice, and never missed.
    const here = await readHolding(ends.source, move.slots);
    const { info: target } = await readHolding(ends.target, []);
    refuseLossSinceReceipt(context.writer.topology, move.slots, { source: here.info, target }, keysIn(here));
  }).catch((error: unknown) => {
    if (!hasCode(error, 'keys-lost')) throw error;
  });
}

/** For moves that stopped between two waves. To cancel their queued slots, or to copy them, drops the receipt. */
export async function refuseLossBetweenWaves(context: WriteContext, moves: readonly Move[]): Promise<void> {
  const { remotes, writer } = context;
  const { topology } = writer;
  const asked = new Set(slotsOfMoves(moves));
  const journalled = unfinishedSlots(topology).filter(
    ({ slot, state }) => asked.has(slot) && state !== 'copying' && hasHistory(slotOf(topology, slot)),
  );
  for (const move of groupByPair(journalled)) {
    const records = move.slots.map((id) => slotOf(topology, id));
    if (!records.every(isUnstarted) || !records.some(({ action }) => action.receipt ?? action.lost)) continue;
    await refuseRecordedLoss(context, move.slots);
    const read = (group: number, slots: readonly number[]): Promise<Holding> =>
      remotes.withConnection(requireMaster(topology, group), (server) => readHolding(server, slots));
    await recordingLoss(context, move, async () => {
      const [source, target] = await Promise.all([read(move.source, move.slots), read(move.target, [])]);
      await refuseLoss(context, move, { source, target: target.info });
    }).catch((error: unknown) => {
      // An abort must be able to cancel while a server is down.
      if (!hasCode(error, 'server-unreachable')) throw error;
      context.report.warn(`cannot tell whether the keys that have moved are safe: ${error.message}`);
    });
  }
}

async function refuseRecordedLoss(context: WriteContext, slots: readonly number[]): Promise<void> {
  const { writer, pacing, report } = context;
  const loss = recordedLoss(context, slots);
  if (loss === undefined) return;
  if (pacing.acceptLoss !== true) throw keysLost(loss);
  report.warn(`accepting that keys are lost: ${loss}`);
  await writer.update((topology) =>
    withSlots(topology, slots, (slot) => {
      const { lost, ...action } = slot.action;
      return lost === undefined ? slot : { ...slot, action };
    }),
  );
}

function recordedLoss({ writer }: WriteContext, slots: readonly number[]): string | undefined {
  return slots.map((id) => slotOf(writer.topology, id).action.lost).find((loss) => loss !== undefined);
}

/** The slots of a wave, and the queued one that carries the receipt from wave to wave. */
function hasHistory({ action }: Slot): boolean {
  return action.state !== 'pending' || action.receipt !== undefined;
}
