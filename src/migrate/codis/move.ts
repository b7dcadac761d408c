/** Moves slots between two codis-servers, while proxies look for each key in both. */
import { describeSlots } from '../../model/change.js';
import { hasCode, messageOf } from '../../model/errors.js';
import { withOwner } from '../../model/moves.js';
import { isSplit } from '../../model/routes.js';
import type { ForwardMethod } from '../../model/settings.js';
import { findGroup, slotOf } from '../../model/topology.js';
import type { Move, Slot, SlotState } from '../../model/topology.js';
import type { ProxyStats } from '../../remote/proxy.js';
import type { WriteContext } from '../../live/context.js';
import { endLateTransfers } from '../late-transfers.js';
import { confirmMasters, targetReplicasCaughtUp, withLink } from '../link.js';
import type { Link } from '../link.js';
import { beforeWave } from '../waves.js';
import { moveSlotAsync, supportsAsync } from './async-transfer.js';
import { countRemaining, drainSlots } from './drain.js';
import type { SlotMover } from './drain.js';
import { isUnstarted, withReturnTrip, withState } from '../slot-states.js';
import { chooseMethod } from './method.js';
import { resending } from './resend.js';
import { endTransfersAndUnlock } from './in-flight.js';
import { chooseStride, nextWave } from './stride.js';
import { moveSlotSync } from './sync-transfer.js';

/** The slots must be journalled, and those that an earlier run started must be settled. */
export async function moveBetweenCodisServers(context: WriteContext, move: Move, thenReturn: boolean): Promise<void> {
  const slotsThat = (matches: (slot: Slot) => boolean): number[] =>
    move.slots.filter((id) => {
      const slot = slotOf(context.writer.topology, id);
      return slot.action.target_id === move.target && matches(slot);
    });
  for (;;) {
    try {
      return await withLink(context, move, async (link) => {
        await drainSplitSlots(context, link, slotsThat(isSplit));
        await finishWave(
          context,
          link,
          slotsThat((slot) => !isUnstarted(slot)),
          thenReturn,
        );
        await moveInWaves(context, link, slotsThat(isUnstarted));
      });
    } catch (error) {
      if (!(error instanceof AsyncBatchFailure)) throw error;
      await endTransfersAndUnlock(context, { ...move, slots: slotsThat(isSplit) });
      if (hasCode(error.cause, 'target-full')) throw error.cause;
      context.report.warn(`${error.message}; finishing that wave in sync`);
    }
  }
}

/** The wave is then finished in sync or the move ends, so there is at most one of these for each wave. */
class AsyncBatchFailure extends Error {}

/** Whether an async batch left keys of these on both servers is unknown, and only sync is right if it did. */
async function drainSplitSlots(context: WriteContext, link: Link, slots: readonly number[]): Promise<void> {
  if (slots.length === 0) return;
  // The run that gave a transfer up may have died, or lost the target, before it could close it.
  await endLateTransfers(context, link.target, { kind: 'async' });
  await resending(context, link, undefined, () => drainSlots(context, link, slots, moveSlotSync));
}

async function moveInWaves(context: WriteContext, link: Link, slots: readonly number[]): Promise<void> {
  const { writer, router, report } = context;
  const store = (wave: readonly number[], state: SlotState): Promise<void> =>
    writer.update((topology) => withState(topology, wave, state));
  const hasAsync = await supportsAsync(link.source);
  const keysBySlot = await countBySlot(link, slots);
  for (let done = 0; done < slots.length;) {
    const proxies = await beforeWave(context, link);
    const method = pickMethod(context, proxies, hasAsync);
    const stride = chooseStride(context.pacing, context.settings.migration, proxies);
    const wave = nextWave(slots.slice(done), keysBySlot, stride);
    done += wave.length;
    report.detail(`wave: ${describeSlots(wave)} to group ${link.groups.target}`);
    await store(wave, 'preparing');
    router.useMethod(wave, method);
    // Every proxy is locked before any learns of the target, or two could write one key to different servers.
    await router.whileLocked(wave, () => store(wave, 'prepared'));
    await store(wave, 'migrating');
    const moveSlot: SlotMover =
      method === 'sync' ? moveSlotSync : (...where) => moveSlotAsync(...where, stride.asyncBatchKeys);
    await drainSlots(context, link, wave, moveSlot).catch((error: unknown) => {
      const batchFailed = hasCode(error, 'redis-error', 'server-unreachable', 'transfer-stalled', 'target-full');
      throw method === 'semi-async' && batchFailed ? new AsyncBatchFailure(messageOf(error), { cause: error }) : error;
    });
    await finishWave(context, link, wave, false);
  }
}

/** The source must hold no key of the wave. */
async function finishWave(
  context: WriteContext,
  link: Link,
  wave: readonly number[],
  thenReturn: boolean,
): Promise<void> {
  if (wave.length === 0) return;
  const { writer, router, report, settings } = context;
  const { source, target } = link.groups;
  await link.memory.confirmNoEviction();
  if (!(await targetReplicasCaughtUp(link, settings.timeoutMs, settings.timeoutMs))) {
    report.warn(`the replicas of ${link.target.address} lag, so the moved keys have no second copy yet`);
  }
  await confirmMasters(context, link);
  await writer.update((topology) => withState(topology, wave, 'finished'));
  router.useMethod(wave, undefined);
  await router.push(wave);
  await writer.update((topology) =>
    thenReturn ? withReturnTrip(topology, { source, target, slots: wave }) : withOwner(topology, wave, target),
  );
  // The `finished` route has no replica reads.
  if (findGroup(writer.topology, target)?.servers.some((member) => member.replica_group)) await router.push(wave);
  context.meter.addSlots(wave.length);
}

async function countBySlot(link: Link, slots: readonly number[]): Promise<Map<number, number>> {
  const keysBySlot = new Map<number, number>();
  for (const { slot, keys } of await countRemaining(link.source, slots)) {
    keysBySlot.set(slot, (keysBySlot.get(slot) ?? 0) + keys);
  }
  return keysBySlot;
}

/** Chosen again for each wave, in case clients have begun to use scripts. */
function pickMethod(
  { pacing, settings, report }: WriteContext,
  proxies: ProxyStats[],
  hasAsync: boolean,
): ForwardMethod {
  const { method, reason, risky } = hasAsync
    ? chooseMethod(pacing.method, settings.migration.method, proxies)
    : { method: 'sync' as const, reason: 'because the source has no async commands', risky: false };
  report[risky ? 'warn' : 'note'](`moving keys with the ${method} method, ${reason}`);
  return method;
}
