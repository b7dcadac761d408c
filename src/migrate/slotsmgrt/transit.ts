/** One run's work on one pair of codis-servers: its connections, and what guards each batch. */
import type { RedisConnection } from '../../clients/redis.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { throwIfStopped } from '../../model/stop.js';
import type { WriteContext } from '../../routing/write-context.js';
import type { Link } from '../link.js';
import { reviveProxies } from '../waves.js';
import { supportsAsync } from './async-transfer.js';
import { CountComparison } from './comparison.js';
import { Expiries } from './expiries.js';
import { FailoverWatch } from './failover-watch.js';
import { readHolding } from './holding.js';
import type { Holding } from './holding.js';
import { chooseStride } from './stride.js';
import type { Stride } from './stride.js';

export interface Transit {
  readonly context: WriteContext;
  readonly link: Link;
  readonly hasAsync: boolean;
  readonly roundTripMs: number;
  /** As each was when the link was opened. */
  readonly start: { readonly source: Holding; readonly target: ServerInfo; readonly stride: Stride };
  readonly watch: FailoverWatch;
  readonly comparison: CountComparison;
  readonly expiries: { readonly source: Expiries; readonly target: Expiries };
}

export async function openTransit(context: WriteContext, link: Link, slots: readonly number[]): Promise<Transit> {
  const { proxies } = context.writer.topology;
  const [hasAsync, source, { info: target }, stats] = await Promise.all([
    supportsAsync(link.source),
    readHolding(link.source, slots),
    readHolding(link.target, []),
    reviveProxies(context),
  ]);
  const roundTripMs = await timeRoundTrip(link.source);
  return {
    ...{ context, link, hasAsync, roundTripMs },
    start: { source, target, stride: chooseStride(context.pacing, context.settings.migration, stats, roundTripMs) },
    watch: await FailoverWatch.open(context, link, source.info),
    comparison: new CountComparison(context, { source: source.info, target, proxies, stats }),
    expiries: { source: new Expiries(context, link.source), target: new Expiries(context, link.target) },
  };
}

/** Between batches. `drained` is the source once it is empty, before the slots are finalised. */
export async function compare({ link, comparison, expiries }: Transit, drained?: Holding): Promise<void> {
  const ownScripts = expiries.target.scripts;
  const target = await readHolding(link.target, comparison.slots);
  await comparison.check({ ...target, ownScripts }, drained && { ...drained, ownScripts: expiries.source.scripts });
}

/** A safe point, except that under a lock the move can only be stopped. */
export async function checkpoint({ context: { meter, signal } }: Transit, isLocked: boolean): Promise<void> {
  if (isLocked) throwIfStopped(signal);
  else await meter.checkpoint(signal);
}

/** The quickest of a few, since a busy moment is no distance. */
async function timeRoundTrip(server: RedisConnection): Promise<number> {
  let quickest = Infinity;
  for (let tries = 0; tries < 4 && quickest > 1; tries++) {
    const since = performance.now();
    await server.call(['ECHO', '']);
    quickest = Math.min(quickest, performance.now() - since);
  }
  return quickest;
}
