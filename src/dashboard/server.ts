/** Edits of a server through a dashboard: their checks and steps. */
import { pathSegment } from '../clients/codis-api.js';
import type { ChangeOf } from '../model/change.js';
import { failed, messageOf, refused } from '../model/errors.js';
import { formatDuration } from '../model/quantities.js';
import { shellWord } from '../model/shell.js';
import { pause } from '../model/stop.js';
import { findServer, requireGroup, requireMaster, slotsInvolving } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { follows, waitForSync } from '../replication/links.js';
import { detachRemovedReplica, replicate } from '../replication/role.js';
import type { SyncRequest } from '../replication/role.js';
import { onEachSentinel, resetWatches } from '../replication/sentinels.js';
import { refuseFailovers } from '../routing/failovers.js';
import { editMetadata, readTopology, WITHOUT_DASHBOARD } from './context.js';
import type { Checks, DashboardContext, Steps } from './context.js';
import { resyncGroup } from './routes.js';
import { updateSentinels } from './sentinel.js';

const SYNC_POLL_MS = 100;

export const serverChecks: Checks<'add-server' | 'set-replica-reads'> = {
  async 'add-server'({ remotes, topology }, { server, datacenter }) {
    if (datacenter !== '') pathSegment(datacenter);
    const known = findServer(topology, server);
    if (known !== undefined && known.member.datacenter !== datacenter) {
      throw refused('dashboard-cannot', `a dashboard cannot change the datacenter of ${server}`, {
        hint: `remove the server and add it again; or ${WITHOUT_DASHBOARD}`,
      });
    }
    if (known !== undefined || (await remotes.inspect(server)).flavour !== 'stock') return;
    throw refused('dashboard-cannot', `${server} has no slot commands, so a dashboard would not add it`, {
      hint: WITHOUT_DASHBOARD,
    });
  },

  // A dashboard pushes the master that it has recorded, which would undo a failover.
  'set-replica-reads': ({ remotes, topology }, { group }) => refuseFailovers(remotes, topology, [group]),
};

export const serverSteps: Steps<'add-server' | 'remove-server' | 'sync-server' | 'set-replica-reads'> = {
  async 'add-server'(context, { group, server, datacenter, wait, force, detached }) {
    const topology = await readTopology(context);
    if (findServer(topology, server) !== undefined) return;
    const segments = datacenter === '' ? [group, server] : [group, server, datacenter];
    const isListed = (now: Topology): boolean => findServer(now, server)?.group.id === group;
    await editMetadata(context, isListed, () => context.api.put('group/add', segments));
    await updateSentinels(context, 'warn');
    const isReplica = requireGroup(topology, group).servers.length > 0 && !detached;
    if (isReplica) await syncReplica(context, { group, server, mayErase: force }, wait);
    // A dashboard pushes nothing when a group that has slots gets its first server.
    else if (!detached && slotsInvolving(topology, group).length > 0) await resyncGroup(context, group);
  },

  async 'remove-server'(context, change) {
    const found = findServer(await readTopology(context), change.server);
    if (found === undefined) return;
    if (found.index > 0) await releaseReplica(context, change);
    const isGone = (topology: Topology): boolean => findServer(topology, change.server) === undefined;
    await editMetadata(context, isGone, () => context.api.put('group/del', [change.group, change.server]));
    await updateSentinels(context, change.force ? 'warn' : 'fail');
  },

  'sync-server': (context, { group, server, force, wait }) =>
    syncReplica(context, { group, server, afresh: force, mayErase: force }, wait),

  async 'set-replica-reads'(context, { group, server, enabled }) {
    // A run with --no-wait left this mark before the dashboard started, and only a sync action clears it.
    const isUnmarked = (topology: Topology): boolean => findServer(topology, server)?.member.action.state !== 'syncing';
    await editMetadata(context, isUnmarked, () => context.api.put('group/action/remove', [server]));
    await setReplicaReads(context, group, server, enabled);
  },
};

/** A dashboard sends reads to a replica whatever its state, so they are turned off for the length of the sync. */
async function syncReplica(context: DashboardContext, request: SyncRequest, wait: boolean): Promise<void> {
  const { group, server } = request;
  const topology = await readTopology(context);
  const master = requireMaster(topology, group);
  const reads = findServer(topology, server)?.member.replica_group === true;
  if (reads) {
    const again = `codis-admin server replica-reads ${shellWord(server)} on`;
    context.report.warn(`turning replica reads off for ${server}; unless this run sees the sync out: ${again}`);
    await setReplicaReads(context, group, server, false);
  }
  await startSync(context, request);
  if (!wait) return context.report.note(`${server} is syncing; to wait: codis-admin server sync ${shellWord(server)}`);
  await waitForSync(context, server, master);
  if (reads) await setReplicaReads(context, group, server, true);
}

/** Runs before the server's record is removed, so that a rerun still finds it. */
async function releaseReplica(context: DashboardContext, change: ChangeOf<'remove-server'>): Promise<void> {
  const { group: id, server, force } = change;
  const topology = await readTopology(context);
  const { servers, out_of_sync } = requireGroup(topology, id);
  // A master without replicas serves reads anyway, so its flag is cleared too.
  const readers = servers.filter((each) => each.replica_group && (each.server === server || servers.length === 2));
  for (const reader of readers) await recordReplicaReads(context, id, reader.server, false);
  if (readers.length > 0 || out_of_sync) {
    await resyncGroup(context, id).catch((error: unknown) => {
      if (!force) throw error;
      context.report.warn(`${messageOf(error)}; it may still read from ${server}, until codis-admin proxy resync`);
    });
  }
  await detachRemovedReplica(context, server, requireMaster(topology, id));
  await forgetReplica(context, topology, change);
}

export async function forgetReplica(
  context: DashboardContext,
  topology: Topology,
  { group: id, server, force }: Omit<ChangeOf<'remove-server'>, 'kind'>,
): Promise<void> {
  // A sentinel that remembered it would attach it again, and the dashboard's resync may not get through.
  const [missed] = await onEachSentinel(topology, (address) => resetWatches(context, address, topology.product, id));
  if (missed === undefined) return;
  const message = `${missed.message}; it may take ${server} back into group ${id}`;
  if (force) return context.report.warn(message);
  throw failed(missed.code, message, {
    hint: 'bring it back and run the command again; or make sure that it stays stopped, and add --force',
  });
}

export async function setReplicaReads(
  context: DashboardContext,
  group: number,
  server: string,
  enabled: boolean,
): Promise<void> {
  await recordReplicaReads(context, group, server, enabled);
  await resyncGroup(context, group);
}

/** Pushes nothing. */
export async function recordReplicaReads(
  context: DashboardContext,
  group: number,
  server: string,
  enabled: boolean,
): Promise<void> {
  await editMetadata(
    context,
    (topology) => findServer(topology, server)?.member.replica_group === enabled,
    () => context.api.put('group/replica-groups', [group, server, enabled]),
  );
}

/**
 * Replicates directly, and then runs the dashboard's sync action to update its record. That action neither forces a
 * full copy nor gives the master its `masterauth`, and its state is unreliable: `synced` comes before any data, and
 * `synced_failed` may only mean that there is no config file.
 */
export async function startSync(context: DashboardContext, request: SyncRequest): Promise<void> {
  const { api, remotes, signal } = context;
  const { server } = request;
  const stateNow = async (): Promise<string | undefined> =>
    findServer(await readTopology(context), server)?.member.action.state;
  await replicate(context, await readTopology(context), request);
  await remotes.retrying(async () => {
    if ((await stateNow()) !== 'pending') await api.put('group/action/create', [server]);
  });
  const maxWaitMs = api.withLongTimeout.peer.timeoutMs;
  const deadline = Date.now() + maxWaitMs;
  while (['pending', 'syncing'].includes((await stateNow()) ?? '')) {
    if (Date.now() >= deadline) {
      const message = `dashboard ${api.peer.address} has not got to the sync of ${server} in ${formatDuration(maxWaitMs)}`;
      throw failed('sync-stalled', message, { hint: "read the dashboard's log, then run the command again" });
    }
    await pause(SYNC_POLL_MS, signal);
  }
  // The action has closed the server's clients, ours included.
  const master = requireMaster(await readTopology(context), request.group);
  if (await follows(context, await remotes.retrying(() => remotes.info(server)), master)) return;
  throw failed('replica-not-synced', `${server} does not replicate ${master} after the dashboard's sync`, {
    hint: 'codis-admin check',
  });
}
