/** Takes slots that have not started through one wave after another. */
import { hasCode, messageOf } from '../../model/errors.js';
import type { ForwardMethod } from '../../model/settings.js';
import { allEnded } from '../../model/stop.js';
import type { WriteContext } from '../../routing/write-context.js';
import { lookBeforeWave, restBeforeWave } from '../waves.js';
import { drainSlots } from './drain.js';
import { keysIn, readHolding, within } from './holding.js';
import type { Holding } from './holding.js';
import { drainInSync } from './huge-tags.js';
import { harmOfSemiAsync, methodOf } from './method.js';
import { receiptFor } from './receipt.js';
import { chooseStride, MOST_WAVE_SLOTS, nextWave } from './stride.js';
import type { Transit } from './transit.js';
import { finishWave, splitWave } from './wave.js';

/** The wave is then finished in sync or the move ends, so there is at most one of these for each wave. */
export class AsyncBatchFailure extends Error {}

export async function moveInWaves(transit: Transit, slots: readonly number[]): Promise<void> {
  const { context, link, roundTripMs } = transit;
  const lastSlot = slots.at(-1);
  if (lastSlot === undefined) return;
  // A borrower of the lock may push another method. Only a loan replaces a proxy's record, by reading it again.
  const [proxyAsRead] = context.writer.topology.proxies;
  const hasLent = (): boolean => context.writer.topology.proxies[0] !== proxyAsRead;
  const method = transit.hasAsync ? methodOf(context.pacing) : 'sync';
  const reason = method === methodOf(context.pacing) ? '' : ', because the source has no async commands';
  context.report.note(`moving keys with the ${method} method${reason}`);
  const methodInPlace = await readMethodInPlace(context, slots);
  for (let rest = slots; rest.length > 0;) {
    await restBeforeWave(context);
    const [proxies, source, target] = await Promise.all([
      lookBeforeWave(context, link),
      readHolding(link.source, rest.slice(0, Math.max(context.pacing.batch ?? 0, MOST_WAVE_SLOTS))),
      readHolding(link.target, []),
    ]);
    const harm = method === 'semi-async' ? harmOfSemiAsync(proxies, [source.info]) : undefined;
    if (harm !== undefined) context.report.warn(harm);
    const stride = chooseStride(context.pacing, context.settings.migration, proxies, roundTripMs);
    const wave = nextWave(rest, source.slots, stride);
    rest = rest.slice(wave.length);
    const holding = within(source, wave);
    const manner = { method, stride, needsWholeTags: harm !== undefined };
    const receipt = receiptFor({ source: source.info, target: target.info }, keysIn(holding));
    await splitWave(transit, {
      ...manner,
      slots: wave,
      holding,
      receipt,
      lastSlot,
      isMethodInPlace: () => method === methodInPlace && !hasLent(),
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
