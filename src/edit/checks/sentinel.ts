import { readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { checkProxies } from '../../migrate/check-proxies.js';
import { hasCode, refused } from '../../model/errors.js';
import { counted } from '../../model/quantities.js';
import { shellWord } from '../../model/shell.js';
import { allEnded } from '../../model/stop.js';
import { infoIfAlive } from '../../replication/links.js';
import { onEachSentinel, planWatches, sentinelsOf, watchedBy } from '../../replication/sentinels.js';
import { awaitFailoverEnd } from '../../routing/failover-end.js';
import { refuseFailovers } from '../../routing/failovers.js';
import type { CheckContext, Checks } from './context.js';
import { modeOf } from './server-identity.js';

export const sentinelChecks: Checks<'add-sentinel' | 'remove-sentinel' | 'resync-sentinels'> = {
  async 'add-sentinel'(context, { address }) {
    const { cluster, topology } = context;
    const { runId } = await inspectSentinel(context, address);
    const others = sentinelsOf(topology).filter((other) => other !== address);
    for (const other of others) {
      if ((await inspectSentinel(context, other).catch(() => undefined))?.runId !== runId) continue;
      throw refused('sentinel-in-use', `sentinel ${address} is already registered, as ${other}`, {
        hint: 'codis-admin sentinel list',
      });
    }
    await awaitFailoverEnd(cluster, topology);
    await refuseReplicasAsMasters(context);
    await checkProxies(cluster, topology);
  },

  async 'remove-sentinel'(context, { address, force }) {
    const { cluster, topology } = context;
    const left = sentinelsOf(topology).length - 1;
    const { quorum } = cluster.settings.sentinel;
    await awaitFailoverEnd(cluster, topology);
    // Only the sentinels know of a failover, so without them the old master would be pushed.
    const groups = topology.groups.map(({ id }) => id);
    if (left === 0) await refuseFailovers(cluster.remotes, topology, groups);
    else if (left < quorum) cluster.report.warn(`${counted(left, 'sentinel')} cannot reach the quorum of ${quorum}`);
    await checkProxies(cluster, topology);
    if (force) return;
    await watchedBy(cluster, address, topology.product).catch((error: unknown) => {
      if (!hasCode(error, 'sentinel-unreachable')) throw error;
      throw refused(error.code, `${error.message}; if it comes back, it will fail masters over unseen`, {
        hint: `make sure that it stays stopped, then: codis-admin sentinel remove ${shellWord(address)} --force`,
      });
    });
  },

  async 'resync-sentinels'(context) {
    await awaitFailoverEnd(context.cluster, context.topology);
    if (sentinelsOf(context.topology).length > 0) await refuseReplicasAsMasters(context);
    await checkProxies(context.cluster, context.topology);
  },
};

/** A sentinel that misses a change enforces the old arrangement when it is back. `danger` says how. */
export async function refuseUnreachableSentinels({ cluster, topology }: CheckContext, danger: string): Promise<void> {
  const [missed] = await onEachSentinel(topology, (address) => watchedBy(cluster, address, topology.product));
  if (missed === undefined) return;
  throw refused(missed.code, `${missed.message}; it ${danger}`, {
    hint: 'bring it back; or make sure that it stays stopped, and add --force',
  });
}

async function inspectSentinel({ cluster }: CheckContext, address: string): Promise<ServerInfo> {
  const connection = await cluster.remotes.sentinel(address).catch((error: unknown) => {
    if (!hasCode(error, 'auth-failed')) throw error;
    throw refused(error.code, `${address} wants a password, and Codis's proxies give none to a sentinel`, {
      hint: 'give the address of a sentinel that has no requirepass',
    });
  });
  const info = await readInfo(connection, 'server');
  if (modeOf(info) === 'sentinel') return info;
  throw refused('not-a-sentinel', `${address} is a server, not a sentinel`, {
    hint: 'start one with redis-server FILE --sentinel',
  });
}

/** Proxies would route to it, and the sentinels would take it for a master that is down. */
async function refuseReplicasAsMasters({ cluster, topology }: CheckContext): Promise<void> {
  await allEnded(
    [...(await planWatches(cluster, topology)).masters].map(async ([group, master]) => {
      const info = await infoIfAlive(cluster, master);
      if (info === undefined || info.isMaster) return;
      const message = `${master}, the recorded master of group ${group}, is a replica of ${info.masterAddress}`;
      throw refused('not-a-master', message, { hint: 'codis-admin check' });
    }),
  );
}
