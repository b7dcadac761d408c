import { takeCensus, totalOver } from '../../live/census.js';
import { refuseFailovers } from '../../live/failovers.js';
import { checkMaster } from '../../migrate/preflight/masters.js';
import { checkProxies } from '../../migrate/preflight/proxies.js';
import { describeSlots } from '../../model/change.js';
import type { ChangeOf } from '../../model/change.js';
import { failed, refused } from '../../model/errors.js';
import { counted, formatBytes } from '../../model/quantities.js';
import { readersOf } from '../../model/routes.js';
import { shellWord } from '../../model/shell.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { findServer, requireGroup, requireMaster, slotOf, slotsInvolving } from '../../model/topology.js';
import type { Group } from '../../model/topology.js';
import type { Server } from '../../remote/remotes.js';
import { canLoad, describeCannotLoad } from '../../remote/compatibility.js';
import { follows, isInSync, isLoading, keyCount, wouldLoseData } from '../replication/links.js';
import type { CheckContext, Checks } from './context.js';
import { refuseGroupInUse } from './group.js';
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
    if (master?.server === server) await refuseGroupInUse(context, id, force);
    if (force) return;
    if (master?.server !== server) await refuseRealMaster(context, id, server);
    if (group.out_of_sync || readersOf(group).length > 0) await checkProxies(cluster, topology);
    await refuseUnreachableSentinels(context, `could later take ${server} back into group ${id}`);
  },

  async 'sync-server'(context, { group, server: address, force }) {
    const { cluster, topology } = context;
    const master = await checkSource(context, group);
    if (address === master.address) {
      throw refused('not-a-replica', `${address} is the master of group ${group}`, { hint: 'codis-admin server list' });
    }
    const server = await cluster.remotes.inspect(address);
    refuseUnfitReplica(server, master, force);
    if (readersOf(requireGroup(topology, group)).length > 0) await checkProxies(cluster, topology);
    if (force || (await follows(cluster, server, master.address))) return;
    refuseLoading(server);
    if (!wouldLoseData(server, master)) return;
    const holdings = `${address} holds ${counted(keyCount(server), 'key')} and its master only ${keyCount(master)}`;
    throw refused('server-has-data', `${holdings}; a sync would erase what may be the only copy`, {
      hint: `to erase them: codis-admin server sync ${shellWord(address)} --force`,
    });
  },

  async 'set-replica-reads'(context, { group, server, enabled }) {
    const { cluster, topology, actual } = context;
    groupAtRest(context, group);
    await checkProxies(cluster, topology);
    const master = requireMaster(topology, group);
    // A server that this plan adds is synced by then.
    if (!enabled || server === master || findServer(actual, server) === undefined) return;
    await refuseFailovers(cluster.remotes, topology, [group]);
    if (await isInSync(cluster, await cluster.remotes.info(server), master)) return;
    throw refused('replica-not-synced', `${server} is not in sync with ${master}, so its reads would be stale`, {
      hint: `codis-admin server sync ${shellWord(server)}`,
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
  const master = await checkSource(context, group);
  if (await follows(context.cluster, server, master.address)) return;
  refuseUnfitReplica(server, master, force);
  refuseLoading(server);
  if (keyCount(server) === 0) return;
  const loss = `${server.address} holds ${counted(keyCount(server), 'key')}, which replicating ${master.address} erases`;
  if (force) return context.cluster.report.warn(loss);
  throw refused('server-has-data', loss, {
    hint: `to erase them: codis-admin server add ${shellWord(server.address)} --group ${group} --force`,
  });
}

/** The master that a replica is about to copy. */
async function checkSource({ cluster, topology }: CheckContext, group: number): Promise<Server> {
  await refuseFailovers(cluster.remotes, topology, [group]);
  return checkMaster(cluster, topology, group);
}

function refuseUnfitReplica(server: Server, master: Server, force: boolean): void {
  const pika = [server, master].find(({ flavour }) => flavour === 'pika');
  if (pika !== undefined) {
    throw refused('unsupported-server', `${pika.address} is a Pika server, which replicates in a way of its own`, {
      hint: "use Pika's own dashboard",
    });
  }
  if (!canLoad(server, master)) {
    throw refused(
      'incompatible-replica',
      `${describeCannotLoad(server, master)}: it would be emptied, and never sync`,
      {
        hint: 'use a server at least as new as the master',
      },
    );
  }
  if (force || server.maxMemory === 0 || server.maxMemory >= master.usedMemory) return;
  const sizes = `a maxmemory of ${formatBytes(server.maxMemory)}, and its master uses ${formatBytes(master.usedMemory)}`;
  throw refused('replica-too-small', `${server.address} has ${sizes}`, { hint: 'raise it, or add --force' });
}

function refuseLoading(server: Server): void {
  if (!isLoading(server)) return;
  throw failed('server-loading', `server ${server.address} is still loading its data`, {
    hint: 'run the command again',
  });
}

/** Someone may have swapped the roles by hand. */
async function refuseRealMaster({ cluster, topology }: CheckContext, group: number, server: string): Promise<void> {
  const recorded = await cluster.remotes.info(requireMaster(topology, group), 'replication').catch(() => undefined);
  if (recorded === undefined || !(await follows(cluster, recorded, server))) return;
  throw refused('not-a-replica', `${server} is the real master of group ${group}: ${recorded.address} replicates it`, {
    hint: `codis-admin server promote ${shellWord(server)}`,
  });
}
