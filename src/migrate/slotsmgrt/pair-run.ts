/** One run's work on one pair of codis-servers: its connections, and what guards each batch. */
import type { RedisConnection } from '../../clients/redis.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { throwIfStopped } from '../../model/stop.js';
import type { WriteContext } from '../../routing/write-context.js';
import type { Link } from '../connections.js';
import { bringProxiesOnline } from '../waves.js';
import { CountComparison } from './count-comparison.js';
import { Expiries } from './expiries.js';
import { FailoverWatch } from './failover.js';
import { supportsAsync } from './send.js';
import { countSlotKeys } from './slot-keys.js';
import type { SlotKeyCounts } from './slot-keys.js';
import { chooseBatchLimits } from './tuning.js';
import type { BatchLimits } from './tuning.js';

export interface PairRun {
  readonly context: WriteContext;
  readonly link: Link;
  readonly hasAsync: boolean;
  readonly roundTripMs: number;
  /** The two servers' state, and the batch limits, when the link was opened. */
  readonly start: { readonly source: SlotKeyCounts; readonly target: ServerInfo; readonly limits: BatchLimits };
  readonly watch: FailoverWatch;
  readonly comparison: CountComparison;
  readonly expiries: { readonly source: Expiries; readonly target: Expiries };
}

export async function openPairRun(context: WriteContext, link: Link, slots: readonly number[]): Promise<PairRun> {
  const { proxies } = context.writer.topology;
  const [hasAsync, source, { info: target }, stats] = await Promise.all([
    supportsAsync(link.source),
    countSlotKeys(link.source, slots),
    countSlotKeys(link.target, []),
    bringProxiesOnline(context),
  ]);
  const roundTripMs = await timeRoundTrip(link.source);
  return {
    ...{ context, link, hasAsync, roundTripMs },
    start: {
      source,
      target,
      limits: chooseBatchLimits(context.pacing, context.settings.migration, stats, roundTripMs),
    },
    watch: await FailoverWatch.open(context, link, source.info),
    comparison: new CountComparison(context, { source: source.info, target, proxies, stats }),
    expiries: { source: new Expiries(context, link.source), target: new Expiries(context, link.target) },
  };
}

/**
 * Compares the key counts between batches. `drained` is the source once it is empty, before the slots are finalised.
 */
export async function compare({ link, comparison, expiries }: PairRun, drained?: SlotKeyCounts): Promise<void> {
  const ownScripts = expiries.target.scripts;
  const target = await countSlotKeys(link.target, comparison.slots);
  await comparison.check({ ...target, ownScripts }, drained && { ...drained, ownScripts: expiries.source.scripts });
}

/** A safe point, except that under a lock the move can only be stopped. */
export async function checkpoint({ context: { meter, signal } }: PairRun, isLocked: boolean): Promise<void> {
  if (isLocked) throwIfStopped(signal);
  else await meter.checkpoint(signal);
}

/** The quickest of a few round trips, since a slow reply may only mean a busy server. */
async function timeRoundTrip(server: RedisConnection): Promise<number> {
  let quickest = Infinity;
  for (let tries = 0; tries < 4 && quickest > 1; tries++) {
    const since = performance.now();
    await server.call(['ECHO', '']);
    quickest = Math.min(quickest, performance.now() - since);
  }
  return quickest;
}
