/** Moves slots between two codis-servers, while proxies look for each key in both. */
import { isFollowed, setScriptEffects } from '../../copy/feeds/script-effects.js';
import type { WriteContext } from '../../live/context.js';
import { hasCode, messageOf } from '../../model/errors.js';
import { isSplit } from '../../model/routes.js';
import type { ForwardMethod } from '../../model/settings.js';
import { allEnded } from '../../model/stop.js';
import { slotOf } from '../../model/topology.js';
import type { Move, Slot } from '../../model/topology.js';
import type { ProxyStats } from '../../remote/proxy.js';
import type { ServerInfo } from '../../remote/server-info.js';
import { endLateTransfers } from '../late-transfers.js';
import { withLink } from '../link.js';
import { isUnstarted } from '../slot-states.js';
import { lookBeforeWave, restBeforeWave } from '../waves.js';
import { drainSlots } from './drain.js';
import { warnOfAppendOnlyFile } from './expiries.js';
import { keysIn, readHolding, within } from './holding.js';
import type { Holding } from './holding.js';
import { drainInSync, drainWhileLocked, slotsWithHugeTags } from './huge-tags.js';
import { endTransfersAndUnlock } from './in-flight.js';
import { chooseMethod } from './method.js';
import type { MethodChoice } from './method.js';
import { forgetReceipts, isSourceReplaced, receiptFor, refuseLossSinceReceipt } from './receipt.js';
import { deleteReturnedKeys } from './replaced-source.js';
import { rescueAfter } from './rescue.js';
import { resending } from './resend.js';
import { chooseStride, MOST_WAVE_SLOTS, nextWave } from './stride.js';
import { checkpoint, openTransit } from './transit.js';
import type { Transit } from './transit.js';
import { finishWave, splitWave } from './wave.js';

/** The slots must be journalled, and no transfer of an earlier run may be in flight. */
export async function moveBetweenCodisServers(context: WriteContext, move: Move, thenReturn: boolean): Promise<void> {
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
          if (hasCode(cause, 'server-unreachable')) await countAfterRestart(transit);
          throw error;
        });
      });
    } catch (error) {
      if (hasCode(error, 'keys-lost')) await forgetReceipts(context, move.slots);
      if (!(error instanceof AsyncBatchFailure)) throw error;
      await endTransfersAndUnlock(context, { ...move, slots: slotsThat(context, move, isSplit) });
      if (hasCode(error.cause, 'target-full')) throw error.cause;
      context.report.warn(`${error.message}; finishing that wave in sync`);
    }
  }
}

/** The wave is then finished in sync or the move ends, so there is at most one of these for each wave. */
class AsyncBatchFailure extends Error {}

/** A target that is back already can say what it has lost. Otherwise the next run asks. */
async function countAfterRestart({ context, link, comparison, start }: Transit): Promise<void> {
  const target = await context.remotes
    .withConnection(link.target.address, (server) => readHolding(server, comparison.slots))
    .catch(() => undefined);
  if (target && target.info.runId !== start.target.runId) await comparison.check({ ...target, ownScripts: 0 });
}

function slotsThat({ writer }: WriteContext, { slots, target }: Move, matches: (slot: Slot) => boolean): number[] {
  return slots.filter((id) => {
    const slot = slotOf(writer.topology, id);
    return slot.action.target_id === target && matches(slot);
  });
}

async function moveAll(transit: Transit, move: Move, thenReturn: boolean): Promise<void> {
  const { context, link, start, comparison } = transit;
  const begun = slotsThat(context, move, ({ action }) => action.state !== 'pending');
  const split = slotsThat(context, move, isSplit);
  const masters = { source: start.source.info, target: start.target };
  if (isSourceReplaced(context.writer.topology, move.slots, masters.source)) await deleteReturnedKeys(transit, split);
  refuseLossSinceReceipt(context.writer.topology, move.slots, masters, keysIn(within(start.source, begun)));
  if (!thenReturn) warnOfAppendOnlyFile(context, start.source.info, start.target);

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

async function moveInWaves(transit: Transit, slots: readonly number[]): Promise<void> {
  const { context, link, start, roundTripMs } = transit;
  const lastSlot = slots.at(-1);
  if (lastSlot === undefined) return;
  const [methodInPlace] = await Promise.all([
    readMethodInPlace(context, slots),
    // A write feed that was killed leaves them on, and semi-async then replicates a script twice.
    isFollowed(start.source.info) || setScriptEffects(link.source, false),
  ]);
  for (let rest = slots; rest.length > 0;) {
    await restBeforeWave(context);
    const [proxies, source, target] = await Promise.all([
      lookBeforeWave(context, link),
      readHolding(link.source, rest.slice(0, Math.max(context.pacing.batch ?? 0, MOST_WAVE_SLOTS))),
      readHolding(link.target, []),
    ]);
    const { method, risky } = pickMethod(transit, proxies, source.info);
    const stride = chooseStride(context.pacing, context.settings.migration, proxies, roundTripMs);
    const wave = nextWave(rest, source.slots, stride);
    rest = rest.slice(wave.length);
    const holding = within(source, wave);
    const manner = { method, stride, needsWholeTags: risky };
    const receipt = receiptFor({ source: source.info, target: target.info }, keysIn(holding));
    await splitWave(transit, {
      ...manner,
      slots: wave,
      holding,
      receipt,
      lastSlot,
      isMethodInPlace: method === methodInPlace,
    });
    const drain = (): Promise<Holding> => drainSlots(transit, wave, manner, holding);
    const drained = await (method === 'sync' ? drainInSync(transit, drain) : drain().catch(asBatchFailure));
    await finishWave(transit, wave, drained, false);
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

/** Chosen again for each wave, in case clients have begun to use scripts. */
function pickMethod({ context, hasAsync }: Transit, proxies: ProxyStats[], source: ServerInfo): MethodChoice {
  const { pacing, settings, report } = context;
  const choice: MethodChoice = hasAsync
    ? chooseMethod(pacing.method, settings.migration.method, proxies, source)
    : { method: 'sync', reason: 'because the source has no async commands' };
  report[choice.risky ? 'warn' : 'note'](`moving keys with the ${choice.method} method, ${choice.reason}`);
  return choice;
}
