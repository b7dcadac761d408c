/**
 * The guard for a split slot, which both of its servers serve. A key that is on both may be deleted from one, and the
 * live cluster is asked first:
 * 1. Every proxy holds the slots locked, so no client can write either copy.
 * 2. The keeper is another server, is a master, and no sentinel is replacing it.
 * 3. The keeper has that very key, unless a client has just deleted it there.
 */
import { asNumber } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { readInfo } from '../clients/server-info.js';
import { describeSlots } from '../model/change.js';
import { refuseIfCutOver } from '../model/cutover.js';
import { failed } from '../model/errors.js';
import { slotOfKey } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { findServer } from '../model/topology.js';
import { refuseFailovers } from '../routing/failovers.js';
import { removeKeys } from './commands.js';
import type { DeletionContext } from './guard.js';

export interface DuplicateRequest {
  /** The server that loses keys, and the one whose copies count. Both connections are the caller's own. */
  readonly server: RedisConnection;
  readonly keeper: RedisConnection;
  readonly slots: readonly number[];
}

/** Valid until the slots are unlocked. */
export interface DuplicatePermit {
  /** Deletes those of the keys that the keeper has too. */
  deleteDuplicates(database: number, keys: readonly Buffer[]): Promise<void>;
  /** For duplicates that a client has deleted from the keeper alone, which is the caller's to show. */
  repeatDeletion(database: number, keys: readonly Buffer[]): Promise<void>;
}

const KEYS_AT_ONCE = 1000;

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
