/** Moves slots between two codis-servers, while proxies look for each key in both. */
import { hasCode } from '../../model/errors.js';
import { isSplit } from '../../model/routes.js';
import { slotOf } from '../../model/topology.js';
import type { Move, Slot } from '../../model/topology.js';
import type { WriteContext } from '../../routing/write-context.js';
import { endLateTransfers } from '../late-transfers.js';
import { withLink } from '../link.js';
import { isUnstarted } from '../slot-states.js';
import { countAfterRestart } from './after-restart.js';
import { clearBrokenBatch } from './broken-batch.js';
import { drainSlots } from './drain.js';
import { warnOfAppendOnlyFile } from './expiries.js';
import { keysIn, readHolding } from './holding.js';
import type { Holding } from './holding.js';
import { drainInSync, drainWhileLocked, slotsWithHugeTags } from './huge-tags.js';
import { endTransfersAndUnlock } from './in-flight.js';
import { recordingLoss, refuseLoss } from './loss.js';
import { refuseDisputed, settleIfReplaced } from './replaced-source.js';
import { rescueAfter } from './rescue.js';
import { resending } from './resend.js';
import { checkpoint, openTransit } from './transit.js';
import type { Transit } from './transit.js';
import { finishWave } from './wave.js';
import { AsyncBatchFailure, moveInWaves } from './waves.js';

/** The slots must be journalled, and no transfer of an earlier run may be in flight. */
export async function moveBetweenCodisServers(context: WriteContext, move: Move, thenReturn: boolean): Promise<void> {
  await recordingLoss(context, move, () => moveWithRetries(context, move, thenReturn));
}

async function moveWithRetries(context: WriteContext, move: Move, thenReturn: boolean): Promise<void> {
  for (;;) {
    try {
      return await withLink(context, move, async (link) => {
        const transit = await openTransit(
          context,
          link,
          slotsThat(context, move, () => true),
        );
        await moveAll(transit, move, thenReturn).catch(async (error: unknown) => {
          const cause = error instanceof AsyncBatchFailure ? error.cause : error;
          await rescueAfter(transit, slotsThat(context, move, isSplit), cause);
          if (hasCode(cause, 'server-unreachable'))
            await countAfterRestart(transit, move, slotsThat(context, move, hasBegun));
          await clearBrokenBatch(transit, slotsThat(context, move, isSplit), cause);
          throw error;
        });
      });
    } catch (error) {
      if (!(error instanceof AsyncBatchFailure)) throw error;
      await endTransfersAndUnlock(context, { ...move, slots: slotsThat(context, move, isSplit) });
      if (hasCode(error.cause, 'target-full')) throw error.cause;
      context.report.warn(`${error.message}; finishing that wave in sync`);
    }
  }
}

function hasBegun({ action }: Slot): boolean {
  return action.state !== 'pending';
}

function slotsThat({ writer }: WriteContext, { slots, target }: Move, matches: (slot: Slot) => boolean): number[] {
  return slots.filter((id) => {
    const slot = slotOf(writer.topology, id);
    return slot.action.target_id === target && matches(slot);
  });
}

async function moveAll(transit: Transit, move: Move, thenReturn: boolean): Promise<void> {
  const { context, link, start, comparison } = transit;
  await settleIfReplaced(context, link, move.slots);
  await refuseLoss(context, move, start);
  await refuseDisputed(context, link.source, move);
  if (!thenReturn) warnOfAppendOnlyFile(context, start.source.info, start.target);

  const split = slotsThat(context, move, isSplit);
  const started = slotsThat(context, move, (slot) => !isUnstarted(slot));
  if (started.length > 0) {
    const holding = await readHolding(link.source, split);
    comparison.expect(split, keysIn(holding));
    const drained = split.length > 0 ? await drainLeftovers(transit, split, holding) : holding;
    await finishWave(transit, started, drained, thenReturn);
  }
  await moveInWaves(transit, slotsThat(context, move, isUnstarted));
}

/** Whether an async batch left keys of these on both servers is unknown, and only sync is right if it did. */
async function drainLeftovers(transit: Transit, slots: readonly number[], holding: Holding): Promise<Holding> {
  const { context, link, start, expiries } = transit;
  await expiries.source.sweep(holding, () => checkpoint(transit, false));
  // The run that gave a transfer up may have died, or lost the target, before it could close it.
  await endLateTransfers(context, link.target, { kind: 'async' });
  return resending(context, link, undefined, async () => {
    const huge = await slotsWithHugeTags(transit, holding);
    if (huge.length > 0) await context.router.whileLocked(huge, () => drainWhileLocked(transit, huge));
    return drainInSync(transit, () => drainSlots(transit, slots, { method: 'sync', stride: start.stride }));
  });
}
