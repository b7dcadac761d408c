/** Edits of a server: their plans, checks and steps. */
import type { Context } from '../clients/context.js';
import type { Server } from '../clients/remotes.js';
import { matchAddress } from '../clients/resolve.js';
import { canLoad, describeCannotLoad } from '../clients/server-info.js';
import { takeCensus, totalOver } from '../keyspace/census.js';
import { checkMaster } from '../migrate/check-master.js';
import { describeSlots } from '../model/change.js';
import type { Change, ChangeOf } from '../model/change.js';
import { hasCode, messageOf, refused } from '../model/errors.js';
import { counted, formatBytes } from '../model/quantities.js';
import { readersOf } from '../model/routes.js';
import { shellWord } from '../model/shell.js';
import { ALL_SLOTS } from '../model/slots.js';
import {
  findServer,
  masterOf,
  requireGroup,
  requireMaster,
  slotOf,
  slotsInvolving,
  slotsOwnedBy,
} from '../model/topology.js';
import type { Group, GroupServer, Membership, Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import {
  follows,
  hasSkippedWrites,
  infoIfAlive,
  isInSync,
  isLinked,
  keepKeysHint,
  keyCount,
  syncHint,
} from '../replication/links.js';
import { detachRemovedReplica, refuseFixedRole } from '../replication/role.js';
import type { SyncRequest } from '../replication/role.js';
import { onEachSentinel, planRemovalResync, planSentinelResync, resetWatches } from '../replication/sentinels.js';
import {
  refuseFewerDatabases,
  refuseLoading,
  refuseOnlyCopy,
  refuseServing,
  refuseUnfitReplica,
} from '../replication/sync-safety.js';
import { refuseFailovers } from '../routing/failovers.js';
import { mayHaveDroppedWrites } from '../routing/full-replica.js';
import type { WriteContext } from '../routing/write-context.js';
import { storeChange } from './context.js';
import type { CheckContext, Checks, Steps } from './context.js';
import { checkGroupPush, pushIfOutOfSync, refuseGroupInUse, requireIdleGroup, storeGroup } from './group.js';
import { findSurvivor, lostMasterHint, withLostMasterHint } from './lost-master.js';
import { planResyncs } from './proxy.js';
import { finishSync, startSync, updateMember, withMember } from './replicas.js';
import { markSentinelsOutOfSync, refuseUnreachableSentinels, updateSentinels } from './sentinel.js';
import { refuseServerInUse, refuseUnsupportedServer } from './server-admission.js';

export interface SyncOptions {
  readonly wait: boolean;
  readonly force: boolean;
}

export interface AddRequest extends SyncOptions {
  readonly server: string;
  readonly group: number;
  readonly datacenter?: string;
}

export async function planServerAdd(context: Context, topology: Topology, request: AddRequest): Promise<Change[]> {
  const { server, group, datacenter, wait, force } = request;
  const found = findServer(topology, server);
  const add: Change = { kind: 'add-server', group, server, datacenter: datacenter ?? '', wait, force };
  if (found?.group.id !== group)
    return [force && (await isGroupDown(context, topology, group)) ? { ...add, detached: true } : add];
  const relabel = datacenter !== undefined && datacenter !== found.member.datacenter ? [add] : [];
  const sync = found.index === 0 ? [] : await planUnfinishedAdd(context, topology, found, request);
  return [...relabel, ...sync, ...(await planPendingResyncs(context, topology, found.group))];
}

/** Whether a group has servers, and none of them answers. */
async function isGroupDown(context: Context, topology: Topology, group: number): Promise<boolean> {
  const master = masterOf(topology, group);
  if (master === undefined || (await infoIfAlive(context, master)) !== undefined) return false;
  return (await findSurvivor(context, topology, group)) === undefined;
}

async function planUnfinishedAdd(
  context: Context,
  topology: Topology,
  { group, member }: Membership,
  { wait, force }: SyncOptions,
): Promise<Change[]> {
  const { server } = member;
  const masterAddress = requireMaster(topology, group.id);
  // An earlier run added this server to replace the dead master.
  if (force && member.action.state !== 'syncing' && !(await infoIfAlive(context, masterAddress))) return [];
  const master = await context.remotes.info(masterAddress).catch(async (error: unknown) => {
    throw await withLostMasterHint(context, topology, group.id, error);
  });
  const info = await context.remotes.info(server);
  const begun = member.action.state === 'syncing';
  if (await follows(context, info, master.address)) {
    const done = isLinked(info) ? !begun : !wait;
    return done ? [] : [{ kind: 'sync-server', group: group.id, server, wait, force: false }];
  }
  if (!canLoad(info, master)) {
    context.report.warn(`${describeCannotLoad(info, master)}, so it stays detached`);
    return [];
  }
  if (keyCount(info) > 0 && !begun && !force) {
    const message = `${server} is in group ${group.id} but detached, and a sync would erase its ${counted(keyCount(info), 'key')}`;
    throw refused('server-has-data', message, { hint: keepKeysHint(server) });
  }
  return [{ kind: 'sync-server', group: group.id, server, wait, force }];
}

export async function planServerRemove(
  context: Context,
  topology: Topology,
  name: string,
  force: boolean,
): Promise<Change[]> {
  const found = await findMember(context, topology, name);
  if (found === undefined) return planRemovalResync(context, topology, force);
  return [{ kind: 'remove-server', group: found.group.id, server: found.member.server, force }];
}

export async function planServerSync(
  context: Context,
  topology: Topology,
  name: string,
  { wait, force }: SyncOptions,
): Promise<Change[]> {
  const { group, member } = await requireMember(context, topology, name);
  const needed = force || (await needsSync(context, member, requireMaster(topology, group.id)));
  if (needed) return [{ kind: 'sync-server', group: group.id, server: member.server, wait, force }];
  return planPendingResyncs(context, topology, group);
}

export async function planReplicaReads(
  context: Cluster,
  topology: Topology,
  name: string,
  enabled: boolean,
): Promise<Change[]> {
  const { group, member } = await requireMember(context, topology, name);
  if (member.replica_group !== enabled || group.out_of_sync || (enabled && member.action.state === 'syncing')) {
    return [{ kind: 'set-replica-reads', group: group.id, server: member.server, enabled }];
  }
  return planResyncs(context, topology, slotsInvolving(topology, group.id));
}

export async function needsSync(context: Context, { server, action }: GroupServer, master: string): Promise<boolean> {
  const info = await context.remotes.info(server);
  if (action.state === 'syncing' || hasSkippedWrites(info) || !(await isInSync(context, info, master))) return true;
  return (info.evictedKeys > 0 || info.maxMemory > 0) && mayHaveDroppedWrites(info, await context.remotes.info(master));
}

/** What a run leaves undone if it dies between storing a change and telling the proxies and sentinels. */
export async function planPendingResyncs(context: Context, topology: Topology, group: Group): Promise<Change[]> {
  const pushes: Change[] = group.out_of_sync ? [{ kind: 'resync-group', group: group.id }] : [];
  return [...pushes, ...(await planSentinelResync(context, topology))];
}

/** Finds a server in the groups, under any name that resolves to the same address. */
export async function findMember(context: Context, topology: Topology, name: string): Promise<Membership | undefined> {
  const members = topology.groups.flatMap((group) => group.servers.map(({ server }) => server));
  return findServer(topology, (await matchAddress(name, members, context.remotes.timeoutMs)) ?? name);
}

export async function requireMember(context: Context, topology: Topology, name: string): Promise<Membership> {
  const found = await findMember(context, topology, name);
  if (found !== undefined) return found;
  throw refused('server-missing', `server ${name} is in no group`, { hint: 'codis-admin server list' });
}

export const serverChecks: Checks<'add-server' | 'remove-server' | 'sync-server' | 'set-replica-reads'> = {
  async 'add-server'(context, change) {
    const { cluster, topology } = context;
    const group = requireIdleGroup(context, change.group);
    if (findServer(topology, change.server)?.group === group) return;
    const server = await cluster.remotes.inspect(change.server);
    refuseUnsupportedServer(server);
    await refuseServerInUse(context, server);
    if (change.detached) return checkReplacement(context, change, server);
    await (group.servers.length === 0 ? checkNewMaster : checkNewReplica)(context, change, server);
  },

  async 'remove-server'(context, { group: id, server, force }) {
    const { cluster, topology } = context;
    // In state `finished` no server index is recorded, and a promotion whose servers have all died could never end.
    const abandoned =
      force && requireGroup(topology, id).promoting.state === 'finished' && slotsInvolving(topology, id).length === 0;
    const group =
      abandoned && context.via === 'coordinator' ? requireGroup(topology, id) : requireIdleGroup(context, id);
    await refuseFailovers(cluster.remotes, topology, [id]);
    const [master, successor] = group.servers;
    if (master?.server === server && successor !== undefined) {
      throw refused('master-has-replicas', `${server} is the master of group ${id}, which has replicas`, {
        hint: `codis-admin server promote ${shellWord(successor.server)}`,
      });
    }
    if (master?.server === server) await checkMasterRemoval(context, id, force);
    if (force) return;
    if (master?.server !== server) await refuseRealMaster(context, id, server);
    if (group.out_of_sync || readersOf(group).length > 0) await checkGroupPush(context, id);
    await refuseUnreachableSentinels(context, `could later take ${server} back into group ${id}`);
  },

  async 'sync-server'(context, { group, server: address, force }) {
    const { cluster, topology } = context;
    const master = await checkSyncMaster(context, group);
    if (address === master.address) {
      throw refused('not-a-replica', `${address} is the master of group ${group}`, { hint: 'codis-admin server list' });
    }
    const server = await cluster.remotes.inspect(address);
    await checkReplica(context, server, master, force);
    await refuseServing(cluster, topology, server);
    if (readersOf(requireGroup(topology, group)).length > 0) await checkGroupPush(context, group);
    if (!force) return refuseOnlyCopy(cluster, topology, server, master);
    if (keyCount(server) === 0) return;
    const counts = `${counted(keyCount(server), 'key')} of ${address} with the ${keyCount(master)} of ${master.address}`;
    cluster.report.warn(`the sync replaces the ${counts}`);
  },

  async 'set-replica-reads'(context, { group, server, enabled }) {
    const { cluster, topology, actual } = context;
    requireIdleGroup(context, group);
    await checkGroupPush(context, group);
    const master = requireMaster(topology, group);
    // A server that this plan adds is synced by then.
    if (!enabled || server === master || findServer(actual, server) === undefined) return;
    await refuseFailovers(cluster.remotes, topology, [group]);
    const replica = await cluster.remotes.info(server);
    if (await isInSync(cluster, replica, master)) return;
    throw refused('replica-not-synced', `${server} is not in sync with ${master}, so its reads would be stale`, {
      hint: syncHint(replica),
    });
  },
};

async function checkNewMaster(context: CheckContext, { group }: ChangeOf<'add-server'>, server: Server): Promise<void> {
  const { cluster, topology, actual } = context;
  const { address } = server;
  // A replica that this plan removes from another group is detached by then.
  if (!server.isMaster && findServer(actual, address) === undefined) {
    const message = `${address} is a replica of ${server.masterAddress}, so it cannot be the master of group ${group}`;
    throw refused('not-a-master', message, { hint: 'add its master first, or detach it with SLAVEOF NO ONE' });
  }
  refuseLoading(server);
  if (keyCount(server) === 0 || server.flavour === 'pika') return;
  const { keys } = await takeCensus(cluster, address);
  const foreign = ALL_SLOTS.filter((slot) => keys[slot] !== 0 && slotOf(topology, slot).group_id !== group);
  if (foreign.length === 0) return;
  const holding = `${address} holds ${counted(totalOver(keys, foreign), 'key')} in ${counted(foreign.length, 'slot')}`;
  cluster.report.warn(`${holding} that group ${group} does not own; clients will not see them until it does`);
  cluster.report.detail(`${address} holds keys of ${describeSlots(foreign)}`);
}

async function checkNewReplica(context: CheckContext, change: ChangeOf<'add-server'>, server: Server): Promise<void> {
  const { group, force } = change;
  const master = await checkSyncMaster(context, group, server.address);
  const attached = await follows(context.cluster, server, master.address);
  if (attached) return refuseFewerDatabases(context.cluster, server, master, 'all');
  await checkReplica(context, server, master, force);
  // A master that this plan retires has lost its slots by then.
  if (findServer(context.actual, server.address) === undefined)
    await refuseServing(context.cluster, context.actual, server);
  refuseLoading(server);
  if (keyCount(server) === 0) return;
  const loss = `${server.address} holds ${counted(keyCount(server), 'key')}, which replicating ${master.address} erases`;
  if (force) return context.cluster.report.warn(loss);
  throw refused('server-has-data', loss, {
    hint: `to erase them: codis-admin server add ${shellWord(server.address)} --group ${group} --force`,
  });
}

/** A server that is to take a dead master's place. It keeps its keys, which may come from a backup. */
async function checkReplacement(
  context: CheckContext,
  { group }: ChangeOf<'add-server'>,
  server: Server,
): Promise<void> {
  const { cluster, topology } = context;
  const { address } = server;
  const master = requireMaster(topology, group);
  await refuseFailovers(cluster.remotes, topology, [group]);
  if (!server.isMaster && !(await follows(cluster, server, master))) {
    const message = `${address} is a replica of ${server.masterAddress}, so it cannot take the place of ${master}`;
    throw refused('not-a-master', message, { hint: 'use another server, or detach it with SLAVEOF NO ONE' });
  }
  const slots = slotsOwnedBy(topology, group);
  const loss =
    slots.length === 0 ? '' : `, and leave ${describeSlots(slots)} with only its ${counted(keyCount(server), 'key')}`;
  const promote = `codis-admin server promote ${shellWord(address)} --force`;
  cluster.report.warn(
    `${master} is unreachable, so ${address} copies nothing; to make it the master${loss}: ${promote}`,
  );
}

/** A dead master cannot be drained. */
async function checkMasterRemoval(context: CheckContext, group: number, force: boolean): Promise<void> {
  const { cluster, topology } = context;
  await refuseGroupInUse(context, group, force).catch(async (error: unknown) => {
    if (!hasCode(error, 'group-in-use') || (await infoIfAlive(cluster, requireMaster(topology, group)))) throw error;
    throw error.withHint(`its master is unreachable: ${await lostMasterHint(cluster, topology, group)}`);
  });
}

/** Checks the master that a replica is about to copy. If it is dead, the hint offers `spare` as its replacement. */
async function checkSyncMaster({ cluster, topology }: CheckContext, group: number, spare?: string): Promise<Server> {
  await refuseFailovers(cluster.remotes, topology, [group]);
  return checkMaster(cluster, topology, group).catch(async (error: unknown) => {
    throw await withLostMasterHint(cluster, topology, group, error, spare);
  });
}

async function checkReplica({ cluster }: CheckContext, server: Server, master: Server, force: boolean): Promise<void> {
  await refuseUnfitReplica(cluster, server, master, 'all');
  if (force || !(await follows(cluster, server, master.address))) await refuseFixedRole(cluster, server.address);
  if (force || server.maxMemory === 0 || server.maxMemory >= master.usedMemory) return;
  const sizes = `a maxmemory of ${formatBytes(server.maxMemory)}, and its master uses ${formatBytes(master.usedMemory)}`;
  throw refused('replica-too-small', `${server.address} has ${sizes}`, { hint: 'raise it, or add --force' });
}

/** Refuses to remove a recorded replica that is really the master, as after a manual role swap. */
async function refuseRealMaster({ cluster, topology }: CheckContext, group: number, server: string): Promise<void> {
  const recorded = await cluster.remotes.info(requireMaster(topology, group), 'replication').catch(() => undefined);
  if (recorded === undefined || !(await follows(cluster, recorded, server))) return;
  throw refused('not-a-replica', `${server} is the real master of group ${group}: ${recorded.address} replicates it`, {
    hint: `codis-admin server promote ${shellWord(server)}`,
  });
}

export const serverSteps: Steps<'add-server' | 'remove-server' | 'sync-server' | 'set-replica-reads'> = {
  async 'add-server'(context, change) {
    const { writer } = context;
    const { group, server: name, datacenter } = change;
    if (findServer(writer.topology, name) === undefined) await storeNewServer(context, change);
    const found = findServer(writer.topology, name);
    if (found === undefined) return;
    const { server, action } = found.member;
    await updateMember(context, group, server, { datacenter });
    if (found.index === 0) await updateSentinels(context);
    else if (action.state === 'syncing')
      await syncReplica(context, { group, server, mayErase: change.force }, change.wait);
  },

  async 'remove-server'(context, change) {
    const found = findServer(context.writer.topology, change.server);
    if (found?.index === 0) await markSentinelsOutOfSync(context);
    else if (found !== undefined) await releaseReplica(context, change);
    await storeChange(context, change);
    if (context.writer.topology.sentinels.out_of_sync) await updateSentinels(context, change.force ? 'warn' : 'fail');
  },

  'sync-server': (context, { group, server, force, wait }) =>
    syncReplica(context, { group, server, afresh: force, mayErase: force }, wait),

  async 'set-replica-reads'(context, { group, server, enabled }) {
    // The check found it in sync, but a run with --no-wait may have left it marked as syncing.
    const synced = enabled && findServer(context.writer.topology, server)?.member.action.state === 'syncing';
    if (synced) await finishSync(context, group, server);
    await updateMember(context, group, server, { replica_group: enabled });
  },
};

/** A replica is stored as `syncing` before it is touched, so that a rerun knows that its data may be erased. */
async function storeNewServer(context: WriteContext, change: ChangeOf<'add-server'>): Promise<void> {
  const { group: id, server, datacenter } = change;
  const isFirst = masterOf(context.writer.topology, id) === undefined;
  const action = isFirst ? {} : { state: change.detached ? 'synced_failed' : 'syncing' };
  const member: GroupServer = { server, datacenter, action, replica_group: false };
  const routesChange = isFirst && slotsInvolving(context.writer.topology, id).length > 0;
  if (isFirst) await markSentinelsOutOfSync(context);
  await storeGroup(context, id, (group) => ({
    ...group,
    servers: [...group.servers, member],
    out_of_sync: group.out_of_sync || routesChange,
  }));
}

async function syncReplica(context: WriteContext, request: SyncRequest, wait: boolean): Promise<void> {
  const { group, server } = request;
  await startSync(context, request);
  if (wait) await finishSync(context, group, server);
  else context.report.note(`${server} is syncing; to wait for it: codis-admin server sync ${shellWord(server)}`);
}

/** Runs before the server's record is removed, so that a rerun still finds it. */
async function releaseReplica(context: WriteContext, change: ChangeOf<'remove-server'>): Promise<void> {
  const { writer, report } = context;
  const { group: id, server, force } = change;
  await storeGroup(context, id, (group) => {
    // A master without replicas serves reads anyway, so its flag is cleared too.
    const leaving = group.servers.length === 2 ? group.servers.map((member) => member.server) : [server];
    return leaving.reduce((result, each) => withMember(result, each, { replica_group: false }), group);
  });
  await pushIfOutOfSync(context, id).catch((error: unknown) => {
    if (!force || hasCode(error, 'coordinator-lost')) throw error;
    report.warn(`${messageOf(error)}; it may still read from ${server}, until codis-admin proxy resync`);
  });

  await writer.confirmLock();
  await detachRemovedReplica(context, server, requireMaster(writer.topology, id));
  const { product } = writer.topology;
  const missed = await onEachSentinel(writer.topology, (address) => resetWatches(context, address, product, id));
  for (const { message } of missed) report.warn(`${message}; it may take ${server} back into group ${id}`);
}
