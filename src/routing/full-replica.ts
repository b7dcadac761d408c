/**
 * Before Redis 5 a replica obeys its own `maxmemory`. At that limit it evicts keys, and with none left to evict it
 * refuses its master's writes. It counts no refusal, and its offset advances all the same, so WAIT proves nothing. All
 * that shows it is the count of evictions, and the peak of its memory, which only a restart resets.
 */
import type { ServerInfo } from '../clients/server-info.js';
import { sum } from '../model/quantities.js';

/** The peak is sampled ten times a second, and the limit also counts buffers that come and go between two samples. */
const FULL = 0.95;
/** The share of a cache's keys that may lack a TTL. */
const MOST_PERSISTENT = 0.1;

/** Whether the replica may lack writes or keys of its master, whatever its offset says. */
export function mayHaveDroppedWrites(replica: ServerInfo, master: ServerInfo): boolean {
  if (replica.isMaster || !obeysMaxMemory(replica) || isCache(replica, master)) return false;
  if (replica.evictedKeys > 0) return true;
  return replica.maxMemory > 0 && peakMemoryOf(replica) >= FULL * replica.maxMemory && !canMakeRoom(replica, master);
}

/** Whether a server of this version does so as a replica. */
export function obeysMaxMemory({ version }: ServerInfo): boolean {
  return parseInt(version) < 5;
}

/** Both evict and can always make room, so neither refuses a write, and each has keys that the other has evicted. */
export function isCache(replica: ServerInfo, master: ServerInfo): boolean {
  return [replica, master].every((server) => server.evictedKeys > 0 && canMakeRoom(server, master));
}

export function peakMemoryOf({ fields }: ServerInfo): number {
  return Number(fields.get('used_memory_peak') ?? 0);
}

/** The keys without a TTL, by database; only those that have any. */
export function persistentKeys({ keyspace, fields }: ServerInfo): Map<number, number> {
  const expiring = (database: number): number => Number(/expires=(\d+)/.exec(fields.get(`db${database}`) ?? '')?.[1]);
  const counts = [...keyspace].map(([database, keys]) => [database, keys - (expiring(database) || 0)] as const);
  return new Map(counts.filter(([, keys]) => keys > 0));
}

export function evictsAnyKey({ fields }: ServerInfo): boolean {
  return fields.get('maxmemory_policy')?.startsWith('allkeys') === true;
}

/** A volatile policy runs out of keys to evict only where few have a TTL. */
function canMakeRoom(server: ServerInfo, master: ServerInfo): boolean {
  if (!server.fields.get('maxmemory_policy')?.startsWith('volatile')) return evictsAnyKey(server);
  return sum(persistentKeys(master).values()) <= sum(server.keyspace.values()) * MOST_PERSISTENT;
}
