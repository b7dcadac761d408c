/** Finds a product's servers, and plans the commands on them. */
import { canLoad, describeCannotLoad } from '../clients/compatibility.js';
import type { Context } from '../clients/context.js';
import { matchAddress } from '../clients/resolve.js';
import type { Change } from '../model/change.js';
import { failed, hasCode, refused } from '../model/errors.js';
import { counted } from '../model/quantities.js';
import { findServer, masterOf, requireMaster, slotsInvolving } from '../model/topology.js';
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
} from '../replication/links.js';
import {
  onEachSentinel,
  planRemovalResync,
  planSentinelResync,
  UNREACHABLE_SENTINEL_HINT,
  watchedBy,
} from '../replication/sentinels.js';
import { describeOwnData } from '../replication/succession.js';
import { awaitFailovers, withFailovers } from '../routing/failovers.js';
import { findSurvivor, withLostMasterHint } from './checks/lost-master.js';
import { planResyncs } from './proxy-plans.js';

export interface SyncRequest {
  readonly wait: boolean;
  readonly force: boolean;
}

export interface AddRequest extends SyncRequest {
  readonly server: string;
  readonly group: number;
  readonly datacenter?: string;
}

/** Under any name that resolves to the same address. */
async function findMember(context: Context, topology: Topology, name: string): Promise<Membership | undefined> {
  const members = topology.groups.flatMap((group) => group.servers.map(({ server }) => server));
  return findServer(topology, (await matchAddress(name, members, context.remotes.timeoutMs)) ?? name);
}

async function requireMember(context: Context, topology: Topology, name: string): Promise<Membership> {
  const found = await findMember(context, topology, name);
  if (found !== undefined) return found;
  throw refused('server-missing', `server ${name} is in no group`, { hint: 'codis-admin server list' });
}

export async function planServerAdd(context: Context, topology: Topology, request: AddRequest): Promise<Change[]> {
  const { server, group, datacenter, wait, force } = request;
  const found = findServer(topology, server);
  const add: Change = { kind: 'add-server', group, server, datacenter: datacenter ?? '', wait, force };
  if (found?.group.id !== group)
    return [force && (await isWhollyDead(context, topology, group)) ? { ...add, detached: true } : add];
  const relabel = datacenter !== undefined && datacenter !== found.member.datacenter ? [add] : [];
  const sync = found.index === 0 ? [] : await planUnfinishedAdd(context, topology, found, request);
  return [...relabel, ...sync, ...(await planLeftovers(context, topology, found.group))];
}

/** Whether a group has servers, and none of them answers. */
async function isWhollyDead(context: Context, topology: Topology, group: number): Promise<boolean> {
  const master = masterOf(topology, group);
  if (master === undefined || (await infoIfAlive(context, master)) !== undefined) return false;
  return (await findSurvivor(context, topology, group)) === undefined;
}

async function planUnfinishedAdd(
  context: Context,
  topology: Topology,
  { group, member }: Membership,
  { wait, force }: SyncRequest,
): Promise<Change[]> {
  const { server } = member;
  const masterAddress = requireMaster(topology, group.id);
  // An earlier run has listed it to take that master's place.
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
  { wait, force }: SyncRequest,
): Promise<Change[]> {
  const { group, member } = await requireMember(context, topology, name);
  const needed = force || (await needsSync(context, member, requireMaster(topology, group.id)));
  if (needed) return [{ kind: 'sync-server', group: group.id, server: member.server, wait, force }];
  return planLeftovers(context, topology, group);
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

export async function planPromotion(
  context: Cluster,
  topology: Topology,
  name: string,
  force: boolean,
): Promise<Change[]> {
  const changes = await planNewMaster(context, topology, name, force);
  const isReadBack = changes.some(({ kind }) => kind === 'promote-server');
  if (force || isReadBack || (await context.backend()).via !== 'dashboard') return changes;
  // A sentinel that is down may still watch the old master, so the promotion is not done until it has been read back.
  const [missed] = await onEachSentinel(topology, (address) => watchedBy(context, address, topology.product));
  if (missed === undefined) return changes;
  // Last, since it fails while the sentinel is down.
  if (changes.length > 0)
    return [...changes.filter(({ kind }) => kind !== 'resync-sentinels'), { kind: 'resync-sentinels' }];
  throw failed(missed.code, `${missed.message}; ${name} is the master, but that sentinel may watch another`, {
    hint: UNREACHABLE_SENTINEL_HINT,
  });
}

async function planNewMaster(context: Cluster, topology: Topology, name: string, force: boolean): Promise<Change[]> {
  const listed = await findMember(context, topology, name);
  const failovers = await awaitFailovers(context.remotes, topology, listed ? [listed.group.id] : []);
  // Sentinel may have chosen a replica that the metadata does not list.
  const { group, member, index } = await requireMember(context, withFailovers(topology, failovers), name);
  const promote: Change = { kind: 'promote-server', group: group.id, server: member.server, force };
  if (group.promoting.state !== undefined) return [promote];
  const elected = failovers.get(group.id);
  if (elected === member.server) return [{ kind: 'adopt-master', group: group.id, server: elected }];
  if (elected !== undefined || index > 0) return [promote];

  // It is the master already, but the run that made it so may not have finished.
  const master = await context.remotes.info(member.server);
  if (!master.isMaster) return [promote];
  const syncs: Change[] = [];
  for (const replica of group.servers.slice(1)) {
    const info = await infoIfAlive(context, replica.server).catch((error: unknown) => {
      if (!hasCode(error, 'auth-failed')) throw error;
      context.report.warn(`${error.message}, so it is left as it is`);
    });
    if (info === undefined || !canLoad(info, master) || !(await needsSync(context, replica, master.address))) continue;
    // Only the mark of an unfinished promotion shows that the master has these keys too.
    if (replica.action.state !== 'syncing' && info.isMaster && keyCount(info) > 0) {
      context.report.warn(describeOwnData(info));
      continue;
    }
    syncs.push({ kind: 'sync-server', group: group.id, server: replica.server, wait: true, force: false });
  }
  const pushes = await planResyncs(context, topology, slotsInvolving(topology, group.id));
  return [...pushes, ...(await planLeftovers(context, topology, group)), ...syncs];
}

async function needsSync(context: Context, { server, action }: GroupServer, master: string): Promise<boolean> {
  const info = await context.remotes.info(server);
  return action.state === 'syncing' || hasSkippedWrites(info) || !(await isInSync(context, info, master));
}

/** What a run leaves undone if it dies between storing a change and telling the proxies and sentinels. */
async function planLeftovers(context: Context, topology: Topology, group: Group): Promise<Change[]> {
  const pushes: Change[] = group.out_of_sync ? [{ kind: 'resync-group', group: group.id }] : [];
  return [...pushes, ...(await planSentinelResync(context, topology))];
}
