import type { Server } from '../../clients/remotes.js';
import { takeCensus, totalOver } from '../../keyspace/census.js';
import { checkMaster } from '../../migrate/check-master.js';
import { describeSlots } from '../../model/change.js';
import type { ChangeOf } from '../../model/change.js';
import { hasCode, refused } from '../../model/errors.js';
import { counted, formatBytes } from '../../model/quantities.js';
import { readersOf } from '../../model/routes.js';
import { shellWord } from '../../model/shell.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { findServer, requireGroup, requireMaster, slotOf, slotsInvolving, slotsOwnedBy } from '../../model/topology.js';
import type { Group } from '../../model/topology.js';
import { follows, infoIfAlive, isInSync, keyCount, syncHint } from '../../replication/links.js';
import { refuseFixedRole } from '../../replication/role.js';
import {
  refuseFewerDatabases,
  refuseLoading,
  refuseOnlyCopy,
  refuseServing,
  refuseUnfitReplica,
} from '../../replication/sync-safety.js';
import { refuseFailovers } from '../../routing/failovers.js';
import type { CheckContext, Checks } from './context.js';
import { checkGroupPush, refuseGroupInUse } from './group.js';
import { lostMasterHint, withLostMasterHint } from './lost-master.js';
import { refuseUnreachableSentinels } from './sentinel.js';
import { refuseServerInUse, refuseUnsupportedServer } from './server-identity.js';

export const serverChecks: Checks<'add-server' | 'remove-server' | 'sync-server' | 'set-replica-reads'> = {
  async 'add-server'(context, change) {
    const { cluster, topology } = context;
    const group = groupAtRest(context, change.group);
    if (findServer(topology, change.server)?.group === group) return;
    const server = await cluster.remotes.inspect(change.server);
    refuseUnsupportedServer(server);
    await refuseServerInUse(context, server);
    if (change.detached) return checkSpare(context, change, server);
    await (group.servers.length === 0 ? checkNewMaster : checkNewReplica)(context, change, server);
  },

  async 'remove-server'(context, { group: id, server, force }) {
    const { cluster, topology } = context;
    // At `finished` no position is recorded, and a promotion whose servers have all died can never end.
    const abandoned =
      force && requireGroup(topology, id).promoting.state === 'finished' && slotsInvolving(topology, id).length === 0;
    const group = abandoned && context.via === 'coordinator' ? requireGroup(topology, id) : groupAtRest(context, id);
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
    const master = await checkSource(context, group);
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
    groupAtRest(context, group);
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

/** A promotion records its server by position, so the group must not change under it. */
export function groupAtRest({ topology }: CheckContext, id: number): Group {
  const group = requireGroup(topology, id);
  if (group.promoting.state === undefined) return group;
  throw refused('promotion-unfinished', `group ${id} is in the middle of a promotion`, {
    hint: `codis-admin server promote ${shellWord(group.servers[group.promoting.index ?? 0]?.server ?? 'ADDR')}`,
  });
}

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
  const master = await checkSource(context, group, server.address);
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
async function checkSpare(context: CheckContext, { group }: ChangeOf<'add-server'>, server: Server): Promise<void> {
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

/** The master that a replica is about to copy. `spare` could take its place, if it is dead. */
async function checkSource({ cluster, topology }: CheckContext, group: number, spare?: string): Promise<Server> {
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

/** Someone may have swapped the roles by hand. */
async function refuseRealMaster({ cluster, topology }: CheckContext, group: number, server: string): Promise<void> {
  const recorded = await cluster.remotes.info(requireMaster(topology, group), 'replication').catch(() => undefined);
  if (recorded === undefined || !(await follows(cluster, recorded, server))) return;
  throw refused('not-a-replica', `${server} is the real master of group ${group}: ${recorded.address} replicates it`, {
    hint: `codis-admin server promote ${shellWord(server)}`,
  });
}
