/** Edits of a sentinel: their checks and steps. */
import { readInfo } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
import { checkProxies } from '../migrate/check-proxies.js';
import { failed, hasCode, refused } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { counted } from '../model/quantities.js';
import { shellWord } from '../model/shell.js';
import { allEnded } from '../model/stop.js';
import { infoIfAlive } from '../replication/links.js';
import {
  onEachSentinel,
  planWatches,
  resetWatches,
  sentinelsOf,
  UNREACHABLE_SENTINEL_HINT,
  unwatch,
  watchedBy,
  watchMasters,
} from '../replication/sentinels.js';
import type { IfUnreachable } from '../replication/sentinels.js';
import { awaitFailoverEnd, pushSentinels, refuseFailovers } from '../routing/failovers.js';
import type { WriteContext } from '../routing/write-context.js';
import { storeChange } from './context.js';
import type { CheckContext, Checks, Steps } from './context.js';
import { modeOf } from './server-admission.js';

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

/** A sentinel that misses a change enforces the old roles when it comes back. `danger` describes the harm. */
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

/**
 * Refuses a recorded master that is really a replica: proxies would route to it, and sentinels would take it for down.
 */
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

export const sentinelSteps: Steps<'add-sentinel' | 'remove-sentinel' | 'resync-sentinels'> = {
  async 'add-sentinel'(context, change) {
    const { writer, report, settings } = context;
    // Reset its watches before registering it: a stale watch from earlier use would look like a failover.
    const plan = await planWatches(context, writer.topology);
    await writer.confirmLock();
    await watchMasters(context, change.address, writer.topology, plan, true);
    await storeOutOfSync(context, true);
    await storeChange(context, change);
    await updateSentinels(context);
    const [count, { quorum }] = [sentinelsOf(writer.topology).length, settings.sentinel];
    if (count < quorum)
      report.note(`a failover needs ${counted(quorum, 'sentinel')}, and there is only ${count} so far`);
  },

  async 'remove-sentinel'(context, change) {
    const { writer, report } = context;
    const { product } = writer.topology;
    await storeOutOfSync(context, true);
    await unwatch(context, change.address, product).catch((error: unknown) => {
      if (!change.force || !hasCode(error, 'sentinel-unreachable')) throw error;
      report.warn(`${error.message}; keep it stopped, or clear its config file: it still watches the groups`);
    });
    // The other sentinels would keep counting it toward the majority that a failover needs.
    await onEachSentinel(writer.topology, async (address) => {
      if (address !== change.address) await resetWatches(context, address, product);
    });
    await storeChange(context, change);
    await updateSentinels(context);
  },

  async 'resync-sentinels'(context) {
    const [missed] = await resync(context, true);
    if (missed === undefined) return;
    throw failed(missed.code, `${missed.message}; the other sentinels and the proxies are up to date`, {
      hint: UNREACHABLE_SENTINEL_HINT,
    });
  },
};

/**
 * Call before a change that the sentinels must learn of, so that a rerun or a dashboard knows that they have not yet.
 */
export async function markSentinelsOutOfSync(context: WriteContext): Promise<void> {
  if (sentinelsOf(context.writer.topology).length > 0) await storeOutOfSync(context, true);
}

/** Resyncs the sentinels as the last part of another change. */
export async function updateSentinels(context: WriteContext, ifUnreachable: IfUnreachable = 'warn'): Promise<void> {
  const { topology } = context.writer;
  if (sentinelsOf(topology).length === 0 && !topology.sentinels.out_of_sync) return;
  for (const error of await resync(context, false)) {
    if (ifUnreachable === 'fail') throw error.withHint(UNREACHABLE_SENTINEL_HINT);
    context.report.warn(`${error.message}; once it is back, run codis-admin sentinel resync`);
  }
}

/**
 * Gives each proxy the list of sentinels. It then drops the masters that they last reported, and any pending answer.
 */
export async function pushSentinelsToProxies(context: WriteContext): Promise<void> {
  await context.writer.confirmLock();
  const { topology } = context.writer;
  await allEnded(topology.proxies.map((proxy) => pushSentinels(context, topology, proxy)));
}

async function resync(context: WriteContext, reconfigure: boolean): Promise<CodisError[]> {
  const { writer } = context;
  const plan = await planWatches(context, writer.topology);
  await markSentinelsOutOfSync(context);
  await writer.confirmLock();
  const missed = await onEachSentinel(writer.topology, (address) =>
    watchMasters(context, address, writer.topology, plan, reconfigure),
  );
  await pushSentinelsToProxies(context);
  if (missed.length === 0) await storeOutOfSync(context, false);
  return missed;
}

function storeOutOfSync({ writer }: WriteContext, out_of_sync: boolean): Promise<void> {
  return writer.update((topology) => ({ ...topology, sentinels: { ...topology.sentinels, out_of_sync } }));
}
