/**
 * Moves slots between two codis-servers. Each wave takes three steps:
 * 1. `splitWave` makes the proxies look for each key on both servers.
 * 2. `drainSlots`, in drain.ts, has the source send its keys.
 * 3. `finishWave` compares the counts, and stores the new owner.
 * A failure goes through after-failure.ts, then in-flight.ts.
 */
import { describeSlots } from '../../model/change.js';
import { hasCode, messageOf } from '../../model/errors.js';
import { withOwner } from '../../model/moves.js';
import { isSplit } from '../../model/routes.js';
import type { ForwardMethod } from '../../model/settings.js';
import { allEnded } from '../../model/stop.js';
import { findGroup, slotOf } from '../../model/topology.js';
import type { Move, Slot } from '../../model/topology.js';
import type { WriteContext } from '../../routing/write-context.js';
import { confirmMasters, withLink } from '../connections.js';
import { endLateTransfers } from '../late-transfers.js';
import { isUnstarted, withReturnTrip, withState } from '../slot-states.js';
import { checkBeforeWave, pauseBeforeWave } from '../waves.js';
import { clearBrokenBatch, countAfterRestart, rescueAfter } from './after-failure.js';
import { drainInSync, drainSlots, drainWhileLocked, slotsWithHugeTags } from './drain.js';
import type { DrainOptions } from './drain.js';
import { warnOfAppendOnlyFile } from './expiries.js';
import { endTransfersAndUnlock } from './in-flight.js';
import { receiptFor, recordingLoss, refuseLoss, withReceipt } from './loss.js';
import { checkpoint, compare, openPairRun } from './pair-run.js';
import type { PairRun } from './pair-run.js';
import { refuseDisputed, resolveDuplicatesIfReplaced } from './replaced-source.js';
import { withSafeResend } from './send.js';
import { countSlotKeys, keysIn, within } from './slot-keys.js';
import type { SlotKeyCounts } from './slot-keys.js';
import { chooseBatchLimits, MAX_WAVE_SLOTS, methodOf, nextWave, whySemiAsyncIsUnsafe } from './tuning.js';

/** The slots must be journalled, and no transfer of an earlier run may be in flight. */
export async function moveBetweenCodisServers(context: WriteContext, move: Move, thenReturn: boolean): Promise<void> {
  await recordingLoss(context, move, () => moveWithRetries(context, move, thenReturn));
}

async function moveWithRetries(context: WriteContext, move: Move, thenReturn: boolean): Promise<void> {
  for (;;) {
    try {
      return await withLink(context, move, async (link) => {
        const run = await openPairRun(
          context,
          link,
          slotsThat(context, move, () => true),
        );
        await moveAll(run, move, thenReturn).catch(async (error: unknown) => {
          const cause = error instanceof AsyncBatchFailure ? error.cause : error;
          await rescueAfter(run, slotsThat(context, move, isSplit), cause);
          if (hasCode(cause, 'server-unreachable'))
            await countAfterRestart(run, move, slotsThat(context, move, hasBegun));
          await clearBrokenBatch(run, slotsThat(context, move, isSplit), cause);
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

async function moveAll(run: PairRun, move: Move, thenReturn: boolean): Promise<void> {
  const { context, link, start, comparison } = run;
  await resolveDuplicatesIfReplaced(context, link, move.slots);
  await refuseLoss(context, move, start);
  await refuseDisputed(context, link.source, move);
  if (!thenReturn) warnOfAppendOnlyFile(context, start.source.info, start.target);

  const split = slotsThat(context, move, isSplit);
  const started = slotsThat(context, move, (slot) => !isUnstarted(slot));
  if (started.length > 0) {
    const counts = await countSlotKeys(link.source, split);
    comparison.expect(split, keysIn(counts));
    const drained = split.length > 0 ? await drainSplitSlots(run, split, counts) : counts;
    await finishWave(run, started, drained, thenReturn);
  }
  await moveInWaves(run, slotsThat(context, move, isUnstarted));
}

/** For slots that an earlier run left split. An async batch may have left keys on both servers, so they go in sync. */
async function drainSplitSlots(run: PairRun, slots: readonly number[], counts: SlotKeyCounts): Promise<SlotKeyCounts> {
  const { context, link, start, expiries } = run;
  await expiries.source.sweep(counts, () => checkpoint(run, false));
  // The run that gave a transfer up may have died, or lost the target, before it could close it.
  await endLateTransfers(context, link.target, { kind: 'async' });
  return withSafeResend(context, link, undefined, async () => {
    const huge = await slotsWithHugeTags(run, counts);
    if (huge.length > 0) await context.router.whileLocked(huge, () => drainWhileLocked(run, huge));
    return drainInSync(run, () => drainSlots(run, slots, { method: 'sync', limits: start.limits }));
  });
}

/** The wave is then finished in sync or the move ends, so there is at most one of these for each wave. */
class AsyncBatchFailure extends Error {}

/** Takes slots that have not started through one wave after another. */
async function moveInWaves(run: PairRun, slots: readonly number[]): Promise<void> {
  const { context, link, roundTripMs } = run;
  const lastSlot = slots.at(-1);
  if (lastSlot === undefined) return;
  // A command that borrows the lock may push another method. Only a loan makes the proxies' records be read again.
  const [proxyAsRead] = context.writer.topology.proxies;
  const hasLentLock = (): boolean => context.writer.topology.proxies[0] !== proxyAsRead;
  const method = run.hasAsync ? methodOf(context.pacing) : 'sync';
  const reason = method === methodOf(context.pacing) ? '' : ', because the source has no async commands';
  context.report.note(`moving keys with the ${method} method${reason}`);
  const methodInPlace = await readMethodInPlace(context, slots);
  for (let rest = slots; rest.length > 0;) {
    await pauseBeforeWave(context);
    const [proxies, source, target] = await Promise.all([
      checkBeforeWave(context, link),
      countSlotKeys(link.source, rest.slice(0, Math.max(context.pacing.batch ?? 0, MAX_WAVE_SLOTS))),
      countSlotKeys(link.target, []),
    ]);
    const hazard = method === 'semi-async' ? whySemiAsyncIsUnsafe(proxies, [source.info]) : undefined;
    if (hazard !== undefined) context.report.warn(hazard);
    const limits = chooseBatchLimits(context.pacing, context.settings.migration, proxies, roundTripMs);
    const wave = nextWave(rest, source.slots, limits);
    rest = rest.slice(wave.length);
    const counts = within(source, wave);
    const options = { method, limits, needsWholeTags: hazard !== undefined };
    const receipt = receiptFor({ source: source.info, target: target.info }, keysIn(counts));
    await splitWave(run, {
      ...options,
      slots: wave,
      counts,
      receipt,
      lastSlot,
      isMethodInPlace: () => method === methodInPlace && !hasLentLock(),
    });
    const drain = (): Promise<SlotKeyCounts> => drainSlots(run, wave, options, counts);
    const drained = await (method === 'sync' ? drainInSync(run, drain) : drain().catch(asBatchFailure));
    await finishWave(run, wave, drained, false);
  }
}

function asBatchFailure(error: unknown): never {
  const batchFailed = hasCode(error, 'redis-error', 'server-unreachable', 'transfer-stalled', 'target-full');
  throw batchFailed ? new AsyncBatchFailure(messageOf(error), { cause: error }) : error;
}

/** The configured method, if every proxy has it for these slots. One that is brought online gets it too. */
async function readMethodInPlace(
  { remotes, writer, settings }: WriteContext,
  slots: readonly number[],
): Promise<ForwardMethod | undefined> {
  const { method } = settings.migration;
  const tables = await allEnded(writer.topology.proxies.map((proxy) => remotes.proxy(proxy).routes()));
  const hasIt = tables.every((routes) =>
    slots.every((slot) => (routes[slot]?.forward_method === 1) === (method === 'semi-async')),
  );
  return hasIt ? method : undefined;
}

export interface WavePlan extends DrainOptions {
  readonly slots: readonly number[];
  /** The keys that the source holds in these slots. */
  readonly counts: SlotKeyCounts;
  readonly receipt: string;
  /** The slot that moves last. It carries the receipt too, so that the receipt outlives the wave. */
  readonly lastSlot: number;
  /** Whether every proxy forwards the slots by the wave's method already. */
  readonly isMethodInPlace: () => boolean;
}

/** A wave of at most this many keys is swept under its lock in a few milliseconds. */
const QUICK_SWEEP_KEYS = 5000;

/** Makes the proxies look for the wave's keys on both servers. */
async function splitWave(run: PairRun, wave: WavePlan): Promise<void> {
  const { context, link, watch, comparison, expiries } = run;
  const { router, report } = context;
  const { slots, method, counts } = wave;
  report.detail(`wave: ${describeSlots(slots)} to group ${link.groups.target}`);
  const isSync = method === 'sync';
  const isQuickToSweep = keysIn(counts) <= QUICK_SWEEP_KEYS;
  // If the source dies, the proxies go on in sync with its successor, which cannot be swept before they do.
  if (isSync ? !isQuickToSweep : watch.isNeeded) await expiries.source.sweep(counts, () => checkpoint(run, false));
  const hugeSlots = isSync ? await slotsWithHugeTags(run, counts) : [];

  await router.store((topology) =>
    withReceipt(withState(topology, slots, 'preparing'), [...slots, wave.lastSlot], wave.receipt),
  );
  comparison.expect(slots, keysIn(counts));
  router.useMethod(slots, method);
  // A request picks its forwarder before it waits for a lock, so the method must be there before the lock is.
  if (!wave.isMethodInPlace()) await router.push(slots);
  // Every proxy is locked before any learns of the target, or two could write one key to different servers.
  await router.whileLocked(slots, async () => {
    if (isSync && (isQuickToSweep || expiries.source.hasChangedAny)) {
      await expiries.source.sweep(await countSlotKeys(link.source, slots));
    }
    await router.store((topology) => withState(topology, slots, 'prepared'));
    await drainWhileLocked(run, hugeSlots);
  });
  await router.store((topology) => withState(topology, slots, 'migrating'));
}

/** `drained` is the count that found the source empty. */
async function finishWave(
  run: PairRun,
  slots: readonly number[],
  drained: SlotKeyCounts,
  thenReturn: boolean,
): Promise<void> {
  const { context, link, watch } = run;
  const { writer, router, meter } = context;
  const { source, target } = link.groups;
  await allEnded([
    watch.isNeeded ? watch.confirm(() => checkpoint(run, false)) : confirmMasters(context, link),
    // Nothing more goes to a target that the slots are about to leave.
    thenReturn ? Promise.resolve() : link.memory.confirmNoEviction(),
    compare(run, drained),
  ]);
  await router.store((topology) => withState(topology, slots, 'finished'));
  router.useMethod(slots, undefined);
  await router.push(slots);
  await router.store((topology) =>
    thenReturn ? withReturnTrip(topology, { source, target, slots }) : withOwner(topology, slots, target),
  );
  // The `finished` route has no replica reads.
  if (findGroup(writer.topology, target)?.servers.some((member) => member.replica_group)) await router.push(slots);
  meter.addSlots(slots.length);
}
