/**
 * The one way to delete users' keys on a Codis server. The journal can be old and a server can be new, so the live
 * cluster is asked first:
 * 1. No proxy sends these slots to the server that loses the keys.
 * 2. The server that keeps the slots is another one, is a master, and no sentinel is replacing it.
 * 3. Its group's replicas have what it has.
 * The caller must check that the keeper has each key, as the engine's purge does for whole slots.
 */
import { keysOfGroups } from '../clients/compare-scripts.js';
import type { StringGroup } from '../clients/compare-scripts.js';
import type { Context } from '../clients/context.js';
import type { RedisConnection } from '../clients/redis.js';
import { asNumber } from '../clients/resp.js';
import { readInfo } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
import { describeSlots } from '../model/change.js';
import { refuseIfCutOver } from '../model/cutover.js';
import { failed, refused } from '../model/errors.js';
import { isSplit, servingGroup } from '../model/routes.js';
import { slotOfKey } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { findServer, masterOf, requireGroup, requireMaster, slotOf, UNASSIGNED } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { refuseFailovers } from '../routing/failovers.js';
import { readProxyTable } from '../routing/proxy-tables.js';
import { GroupReplicas } from '../routing/replicas.js';
import type { LiveWriter } from '../zk-store/store.js';
import { removeEqualGroups, removeIfEqual, removeKeys, removeMembers, removeWatchedKeys } from './commands.js';
import type { MemberType } from './commands.js';

export interface DeletionContext extends Context {
  readonly writer: Pick<LiveWriter, 'topology' | 'confirmLock' | 'confirmSlots'>;
}

export interface DeletionRequest {
  /** The server that loses keys, on a connection of the caller's own. */
  readonly server: RedisConnection;
  readonly slots: readonly number[];
  /**
   * - `handed-over`: the keys have only just reached the group that serves them, so its replicas must have them too.
   * - `copies`: the group that serves them has had them all along.
   * - `unwanted`: the operator has asked for it, so no other copy is needed.
   */
  readonly grounds: 'handed-over' | 'copies' | 'unwanted';
  /** Keys of other slots that may go too: copies that the caller has itself created where there was no such key. */
  readonly isOwnCopy?: (key: Buffer) => boolean;
}

export interface DeletionPermit {
  /** Fails for a key outside the permit's slots, or of a slot that the server has come to serve. */
  deleteKeys(database: number, keys: readonly Buffer[]): Promise<void>;
  /** In the selected database, and only if no key that the caller watches has changed. Returns the number deleted. */
  deleteWatchedKeys(keys: readonly Buffer[]): Promise<number>;
  /** Atomically deletes each key that still matches its digest. Returns the keys that exist and were not deleted. */
  deleteIfEqual(database: number, keys: readonly Buffer[], digests: Buffer): Promise<Buffer[]>;
  /** As `deleteIfEqual`, for groups of strings. Returns those that were deleted. */
  deleteEqualGroups(database: number, groups: readonly StringGroup[]): Promise<StringGroup[]>;
  deleteMembers(database: number, key: Buffer, type: MemberType, members: readonly Buffer[]): Promise<void>;
  /** Asks the cluster again, for these slots or all. Long work does so every so often, with no slot locked. */
  renew(slots?: readonly number[]): Promise<void>;
  /** Repeats only checks 2 and 3: after the caller has written keys to the keeper, and before it deletes them here. */
  confirmKeepers(): Promise<void>;
}

export async function permitDeletion(context: DeletionContext, request: DeletionRequest): Promise<DeletionPermit> {
  const { server, slots } = request;
  refuseIfCutOver(context.writer.topology, 'delete keys');
  const permitted = new Set(slots);
  const replicas = new Map<number, GroupReplicas>();
  const requirePermitted = (keys: readonly Buffer[]): Promise<void> | undefined => {
    const touched = [...new Set(keys.filter((key) => !request.isOwnCopy?.(key)).map(slotOfKey))];
    if (!touched.every((slot) => permitted.has(slot))) throw new RangeError('a key is outside the permit to delete');
    refuseServed(context.writer.topology, server.address, touched);
    // A dashboard that has begun to move a slot makes live keys of these.
    return context.writer.confirmSlots?.(touched);
  };
  const permit: DeletionPermit = {
    async deleteKeys(database, keys) {
      await requirePermitted(keys);
      await removeKeys(server, database, keys);
    },
    async deleteIfEqual(database, keys, digests) {
      await requirePermitted(keys);
      return removeIfEqual(server, database, keys, digests);
    },
    async deleteEqualGroups(database, groups) {
      await requirePermitted(keysOfGroups(groups));
      return removeEqualGroups(server, database, groups);
    },
    async deleteWatchedKeys(keys) {
      await requirePermitted(keys);
      return removeWatchedKeys(server, keys);
    },
    async deleteMembers(database, key, type, members) {
      await requirePermitted([key]);
      await removeMembers(server, database, key, type, members);
    },
    async renew(some = slots) {
      refuseServed(context.writer.topology, server.address, some);
      await allEnded([
        refuseRouted(context, server.address, some),
        confirmKeepers(context, { ...request, slots: some }, replicas),
        context.writer.confirmLock(),
      ]);
    },
    confirmKeepers: () => confirmKeepers(context, request, replicas),
  };
  await permit.renew();
  return permit;
}

function refuseServed(topology: Topology, address: string, slots: readonly number[]): void {
  const served = slots.filter((id) => {
    const slot = slotOf(topology, id);
    const groups = isSplit(slot) ? [servingGroup(slot), slot.group_id] : [servingGroup(slot)];
    return groups.some((group) => masterOf(topology, group) === address);
  });
  if (served.length === 0) return;
  throw refused('deletion-unsafe', `${address} serves ${describeSlots(served)}, so its keys are not deleted`, {
    hint: 'codis-admin check',
  });
}

async function refuseRouted(
  { remotes, writer: { topology } }: DeletionContext,
  address: string,
  slots: readonly number[],
): Promise<void> {
  const tables = await allEnded(topology.proxies.map((proxy) => readProxyTable(remotes, topology, proxy)));
  for (const { proxy, routes } of tables) {
    const routed = slots.filter((slot) => [routes[slot]?.backend_addr, routes[slot]?.migrate_from].includes(address));
    if (routed.length === 0) continue;
    const message = `proxy ${proxy.admin_addr} sends ${describeSlots(routed)} to ${address}, so its keys are not deleted`;
    throw refused('deletion-unsafe', message, { hint: STALE_SIDE_HINT });
  }
}

export const STALE_SIDE_HINT =
  'codis-admin check --deep shows where the keys are; if the metadata is old, as after a restore: ' +
  'codis-admin config rebuild; if the proxy is, which hides the keys that it wrote elsewhere: codis-admin proxy resync --force';

async function confirmKeepers(
  context: DeletionContext,
  { server, slots, grounds }: DeletionRequest,
  replicas: Map<number, GroupReplicas>,
): Promise<void> {
  const { remotes, settings } = context;
  const { topology } = context.writer;
  const groups = [...new Set(slots.map((slot) => servingGroup(slotOf(topology, slot))))];
  if (grounds !== 'unwanted' && groups.includes(UNASSIGNED)) {
    throw refused('deletion-unsafe', `no group serves the keys on ${server.address}, so they have no other copy`, {
      hint: 'codis-admin check --deep',
    });
  }
  const keepers = groups.filter((group) => group !== UNASSIGNED);
  const loser = readInfo(server, 'server');
  const confirm = async (group: number): Promise<void> => {
    const master = await remotes.server(requireMaster(topology, group));
    const info = await readInfo(master);
    requireOtherMaster(info, await loser, group);
    if (grounds !== 'handed-over') return;
    const known =
      replicas.get(group) ?? (await GroupReplicas.open(context, master, requireGroup(topology, group), info));
    replicas.set(group, known);
    if (await known.caughtUp(settings.timeoutMs)) return known.requireRoom();
    throw failed('replica-behind', `the replicas of ${master.address} lag, so ${server.address} keeps its copies`, {
      hint: 'codis-admin check',
    });
  };
  await allEnded<unknown>([refuseFailovers(remotes, topology, keepers), ...keepers.map(confirm), loser]);
}

function requireOtherMaster(keeper: ServerInfo, loser: ServerInfo, group: number): void {
  if (keeper.runId === loser.runId) {
    throw refused('duplicate-server', `${keeper.address} and ${loser.address} are the same server`, {
      hint: 'codis-admin server list',
    });
  }
  if (keeper.isMaster) return;
  const message = `${keeper.address}, the recorded master of group ${group}, is a replica of ${keeper.masterAddress}`;
  throw refused('not-a-master', message, { hint: 'codis-admin check' });
}

export interface DuplicateRequest {
  /** The server that loses keys, and the one whose copies count. Both connections are the caller's own. */
  readonly server: RedisConnection;
  readonly keeper: RedisConnection;
  readonly slots: readonly number[];
}

/** A permit to delete duplicate keys, valid until the slots are unlocked. */
export interface DuplicatePermit {
  /** Deletes those of the keys that the keeper has too. */
  deleteDuplicates(database: number, keys: readonly Buffer[]): Promise<void>;
  /** For duplicates that a client has deleted from the keeper alone, which the caller must establish. */
  repeatDeletion(database: number, keys: readonly Buffer[]): Promise<void>;
}

const KEYS_AT_ONCE = 1000;

/**
 * The guard for a split slot, which both of its servers serve. A key that is on both may be deleted from one, and the
 * live cluster is asked first:
 * 1. Every proxy holds the slots locked, so no client can write either copy.
 * 2. The keeper is another server, is a master, and no sentinel is replacing it.
 * 3. The keeper has that very key, unless a client has just deleted it there.
 */
export async function permitDuplicateDeletion(
  { remotes, writer }: DeletionContext,
  { server, keeper, slots }: DuplicateRequest,
): Promise<DuplicatePermit> {
  const { topology } = writer;
  refuseIfCutOver(topology, 'delete keys');
  const unsafe = (cause: string): Error =>
    failed('deletion-unsafe', `${cause}, so no key on ${server.address} is deleted`, { hint: 'codis-admin check' });
  const requireLocks = topology.proxies.map(async (proxy) => {
    const routes = await remotes.proxy(proxy).routes();
    const open = slots.filter((slot) => routes[slot]?.locked !== true);
    if (open.length > 0) throw unsafe(`proxy ${proxy.admin_addr} does not hold ${describeSlots(open)} locked`);
  });
  const requireOtherMaster = Promise.all([readInfo(keeper), readInfo(server, 'server')]).then(([kept, losing]) => {
    if (!kept.isMaster || kept.runId === losing.runId) throw unsafe(`${keeper.address} is not another master`);
  });
  const group = findServer(topology, keeper.address)?.group.id;
  const requireNoFailover = refuseFailovers(remotes, topology, group === undefined ? [] : [group]);
  await allEnded([...requireLocks, requireOtherMaster, requireNoFailover, writer.confirmLock()]);

  const permitted = new Set(slots);
  const deleteWhere = async (isOnKeeper: boolean, database: number, keys: readonly Buffer[]): Promise<void> => {
    if (!keys.every((key) => permitted.has(slotOfKey(key))))
      throw new RangeError('a key is outside the permit to delete');
    for (let start = 0; start < keys.length; start += KEYS_AT_ONCE) {
      const some = keys.slice(start, start + KEYS_AT_ONCE);
      const found = await Promise.all(some.map((key) => keeper.callIn(database, ['EXISTS', key])));
      await removeKeys(
        server,
        database,
        some.filter((_, index) => asNumber(found[index]) === Number(isOnKeeper)),
      );
    }
  };
  return {
    deleteDuplicates: (database, keys) => deleteWhere(true, database, keys),
    repeatDeletion: (database, keys) => deleteWhere(false, database, keys),
  };
}
