/**
 * A failover ends only when the other replicas have synced, which can take minutes. Until then its leader lists the
 * old master with the new epoch, and an edit of its watch would abandon the failover.
 */
import type { Context } from '../clients/context.js';
import { refused } from '../model/errors.js';
import { formatDuration } from '../model/quantities.js';
import { pause } from '../model/stop.js';
import type { Proxy, Topology } from '../model/topology.js';
import { readVerdict } from './failovers.js';

/** How many times `--timeout` to wait: a minute by default. */
const PATIENCE_TIMEOUTS = 12;
const POLL_MS = 100;

/** For any group, unless `groups` are given. It stops on a signal, so no slot may be locked. */
export async function awaitFailoverEnd(
  context: Context,
  topology: Topology,
  groups?: readonly number[],
): Promise<void> {
  const group = await groupStillFailingOver(context, topology, groups);
  if (group === undefined) return;
  const patience = formatDuration(context.settings.timeoutMs * PATIENCE_TIMEOUTS);
  throw refused('failover-in-progress', `Sentinel's failover of group ${group} has not ended in ${patience}`, {
    hint: 'it ends when the replicas have synced, or at sentinel_failover_timeout; then run the command again',
  });
}

/**
 * A proxy that is told of its sentinels asks them for the masters, and during a failover may believe the leader's
 * old address. So it is told only if it must be, and then after the failover. It serves the pushed routes meanwhile.
 */
export async function tellOfSentinels(context: Context, topology: Topology, proxy: Proxy): Promise<void> {
  const { remotes, report } = context;
  if ((await readVerdict(remotes, topology)).underWay.size > 0) {
    const followed = (await remotes.proxy(proxy).stats()).sentinels?.servers ?? [];
    if (followed.toSorted().join() === (topology.sentinels.servers ?? []).toSorted().join()) return;
    const group = await groupStillFailingOver(context, topology);
    if (group !== undefined) {
      const late = `proxy ${proxy.admin_addr} is not told of the sentinels while group ${group} fails over`;
      return report.warn(`${late}; afterwards: codis-admin check --fix`);
    }
  }
  await remotes.proxy(proxy).setSentinels(topology.sentinels);
}

async function groupStillFailingOver(
  { remotes, settings, report, signal }: Context,
  topology: Topology,
  groups?: readonly number[],
): Promise<number | undefined> {
  const deadline = performance.now() + settings.timeoutMs * PATIENCE_TIMEOUTS;
  for (; ; await pause(POLL_MS, signal)) {
    const group = [...(await readVerdict(remotes, topology)).underWay].find((id) => groups?.includes(id) ?? true);
    if (group === undefined || performance.now() >= deadline) return group;
    report.note(`waiting for Sentinel's failover of group ${group} to end`);
  }
}
