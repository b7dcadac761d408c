/** The work of a switch while the proxies hold every client. */
import type { Follower } from '../../transfer/follower.js';
import { nameOf } from '../../transfer/key-writer.js';
import type { Context } from '../../live/context.js';
import { failed, refused } from '../../model/errors.js';
import { formatDuration } from '../../model/quantities.js';
import { allEnded } from '../../model/stop.js';
import type { Topology } from '../../model/topology.js';
import { findSuspects } from '../compare/differences.js';
import type { Sides } from '../compare/sides.js';
import type { Mirror } from '../follow/mirror.js';
import { readSources, sameSources } from '../sources.js';

/**
 * Makes the target equal to Codis, with its replicas, by `deadline`. Gives what kept it from that, or undefined if
 * nothing did. It throws if the copy can no longer be trusted.
 */
export async function copyLastKeys(
  context: Context,
  topology: Topology,
  mirror: Mirror,
  sides: Sides,
  deadline: number,
): Promise<string | undefined> {
  const { destination, watch, copies } = mirror;
  const budgetMs = deadline - performance.now();
  const last = new Map<number, Buffer[]>();
  destination.onReplaced = (database, key) => void (last.get(database)?.push(key) ?? last.set(database, [key]));
  const drain = async (follower: Follower, slots: readonly number[]): Promise<string | undefined> =>
    (await follower.drain(slots, deadline)) ? undefined : describeDelay(follower, budgetMs);
  const delays = await allEnded(
    copies.map((copy) => copy.use((follower) => drain(follower, copy.source.slots))),
  ).finally(() => (destination.onReplaced = undefined));
  const delay = delays.find((each) => each !== undefined);
  if (delay !== undefined) return delay;

  const batches = [...last].flatMap(([database, keys]) => sides.byOwner(database, keys));
  const checks = [
    allEnded(batches.map((batch) => findSuspects(sides, batch))),
    watch.laggingMaster(destination.ledgerOf(mirror.databases.only ?? 0), deadline - performance.now()),
    watch.confirmIntact(),
    confirmSources(context, topology, mirror),
  ] as const;
  await Promise.allSettled(checks);
  const [suspects, lagging] = await Promise.all(checks);
  const differing = suspects.filter(({ keys }) => keys.length > 0);
  for (const { source, keys } of differing) {
    const copy = copies.find((each) => each.source.group === source?.group);
    await copy?.use((follower) => keys.forEach((key) => follower.markWritten(key)));
  }
  if (differing.length > 0)
    return 'the last keys differed, so something may write to Codis or to the target past the proxies';
  return lagging && `the replicas of ${lagging} did not catch up in time`;
}

function describeDelay({ slowestValue }: Follower, budgetMs: number): string {
  if (slowestValue === undefined || slowestValue.expectedMs < budgetMs / 2)
    return 'the last keys could not be copied in time';
  const time = formatDuration(Math.round(slowestValue.expectedMs));
  return `key ${nameOf(slowestValue.key)} is being written, and travels whole, which may take ${time}`;
}

/** Throws unless the masters that are followed are the ones that serve, and hold nothing that is left out unasked. */
export async function confirmSources({ remotes }: Context, topology: Topology, mirror: Mirror): Promise<void> {
  const sources = await readSources(remotes, topology);
  if (!sameSources(sources, mirror.sources))
    throw failed('sources-changed', 'a slot or a group has changed its master');
  const [database] = mirror.databases.leftBehind(sources.map(({ info }) => info)).keys();
  if (database === undefined || mirror.databases.chosen !== undefined) return;
  throw refused('other-databases', `database ${database} has keys now, and Redis Cluster has only database 0`, {
    hint: 'move them to database 0; or run the cutover again with --database 0, which leaves them on Codis',
  });
}
