/** Takes slots that have not started through one wave after another, each by the method that is safe just then. */
import type { WriteContext } from '../../live/context.js';
import { hasCode, messageOf } from '../../model/errors.js';
import type { ForwardMethod } from '../../model/settings.js';
import { allEnded } from '../../model/stop.js';
import type { ProxyStats } from '../../remote/proxy.js';
import { readInfo } from '../../remote/server-info.js';
import type { ServerInfo } from '../../remote/server-info.js';
import { lookBeforeWave, restBeforeWave } from '../waves.js';
import { drainSlots } from './drain.js';
import { keysIn, readHolding, within } from './holding.js';
import type { Holding } from './holding.js';
import { drainInSync } from './huge-tags.js';
import { chooseMethod } from './method.js';
import type { MethodChoice } from './method.js';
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
  const methodInPlace = await readMethodInPlace(context, slots);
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
      isMethodInPlace: () => method === methodInPlace && !hasLent(),
    });
    const review = method === 'semi-async' ? () => reviewMethod(transit) : undefined;
    const drain = (): Promise<Holding> => drainSlots(transit, wave, { ...manner, review }, holding);
    const drained = await (method === 'sync' ? drainInSync(transit, drain) : drain().catch(asBatchFailure));
    await finishWave(transit, wave, drained, false);
  }
}

/** A paced wave can last for minutes, in which clients may begin to use scripts. */
async function reviewMethod({ context, link }: Transit): Promise<void> {
  const { remotes, writer, pacing, settings } = context;
  const proxies = allEnded(writer.topology.proxies.map((proxy) => remotes.proxy(proxy).stats()));
  // A proxy that is down runs no scripts, and the next push names it.
  const [stats, source] = await Promise.all([proxies.catch(() => []), readInfo(link.source)]);
  const { method, reason } = chooseMethod(pacing.method, settings.migration.method, stats, source);
  if (method === 'sync') throw new AsyncBatchFailure(`semi-async has become unsafe, ${reason}`);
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
