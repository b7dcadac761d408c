import type { ChangeOf } from '../model/change.js';
import { failed, messageOf } from '../model/errors.js';
import { shellWord } from '../model/shell.js';
import { findServer, requireGroup, requireMaster, slotsInvolving } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { waitForSync } from '../replication/links.js';
import { detachLeaver } from '../replication/role.js';
import type { SyncOrder } from '../replication/role.js';
import { forgetDeparted, onEachSentinel } from '../replication/sentinels.js';
import { editMetadata, readTopology } from './context.js';
import type { DashboardContext, Steps } from './context.js';
import { recordReplicaReads, setReplicaReads, startSync } from './replicas.js';
import { resyncGroup } from './routes.js';
import { updateSentinels } from './sentinel.js';

export const serverSteps: Steps<'add-server' | 'remove-server' | 'sync-server' | 'set-replica-reads'> = {
  async 'add-server'(context, { group, server, datacenter, wait, force, detached }) {
    const topology = await readTopology(context);
    if (findServer(topology, server) !== undefined) return;
    const segments = datacenter === '' ? [group, server] : [group, server, datacenter];
    const isListed = (now: Topology): boolean => findServer(now, server)?.group.id === group;
    await editMetadata(context, isListed, () => context.api.put('group/add', segments));
    await updateSentinels(context, 'warn');
    const isReplica = requireGroup(topology, group).servers.length > 0 && !detached;
    if (isReplica) await sync(context, { group, server, mayErase: force }, wait);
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
    sync(context, { group, server, afresh: force, mayErase: force }, wait),

  async 'set-replica-reads'(context, { group, server, enabled }) {
    // A run with --no-wait left this mark before the dashboard started, and only a sync action clears it.
    const isUnmarked = (topology: Topology): boolean => findServer(topology, server)?.member.action.state !== 'syncing';
    await editMetadata(context, isUnmarked, () => context.api.put('group/action/remove', [server]));
    await setReplicaReads(context, group, server, enabled);
  },
};

/** A dashboard sends reads to a replica whatever its state, so they are turned off for the length of the sync. */
async function sync(context: DashboardContext, order: SyncOrder, wait: boolean): Promise<void> {
  const { group, server } = order;
  const topology = await readTopology(context);
  const master = requireMaster(topology, group);
  const reads = findServer(topology, server)?.member.replica_group === true;
  if (reads) {
    const again = `codis-admin server replica-reads ${shellWord(server)} on`;
    context.report.warn(`turning replica reads off for ${server}; unless this run sees the sync out: ${again}`);
    await setReplicaReads(context, group, server, false);
  }
  await startSync(context, order);
  if (!wait) return context.report.note(`${server} is syncing; to wait: codis-admin server sync ${shellWord(server)}`);
  await waitForSync(context, server, master);
  if (reads) await setReplicaReads(context, group, server, true);
}

/** All of this comes before the server is forgotten, so that a rerun still finds it. */
async function releaseReplica(context: DashboardContext, change: ChangeOf<'remove-server'>): Promise<void> {
  const { group: id, server, force } = change;
  const topology = await readTopology(context);
  const { servers, out_of_sync } = requireGroup(topology, id);
  // A master that is left alone takes its reads as a master.
  const readers = servers.filter((each) => each.replica_group && (each.server === server || servers.length === 2));
  for (const reader of readers) await recordReplicaReads(context, id, reader.server, false);
  if (readers.length > 0 || out_of_sync) {
    await resyncGroup(context, id).catch((error: unknown) => {
      if (!force) throw error;
      context.report.warn(`${messageOf(error)}; it may still read from ${server}, until codis-admin proxy resync`);
    });
  }
  await detachLeaver(context, server, requireMaster(topology, id));
  await forgetReplica(context, topology, change);
}

export async function forgetReplica(
  context: DashboardContext,
  topology: Topology,
  { group: id, server, force }: Omit<ChangeOf<'remove-server'>, 'kind'>,
): Promise<void> {
  // A sentinel that remembered it would attach it again, and the dashboard's resync may not get through.
  const [missed] = await onEachSentinel(topology, (address) => forgetDeparted(context, address, topology.product, id));
  if (missed === undefined) return;
  const message = `${missed.message}; it may take ${server} back into group ${id}`;
  if (force) return context.report.warn(message);
  throw failed(missed.code, message, {
    hint: 'bring it back and run the command again; or make sure that it stays stopped, and add --force',
  });
}
