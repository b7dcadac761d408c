/** Lists or samples a server's keys by slot. */
import type { RedisConnection } from '../clients/redis.js';
import type { Remotes, Server } from '../clients/remotes.js';
import { readSlotCounts, scanKeys } from '../clients/scan.js';
import type { KeysBySlot } from '../model/key-placement.js';
import { isOwnKey, TRASH_PREFIX } from '../model/keys.js';
import type { StoredKey } from '../model/observation.js';
import { sum } from '../model/quantities.js';
import { SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { throwIfStopped } from '../model/stop.js';

/**
 * Users' keys of these slots in the selected database, a page at a time. Stock servers cannot list a slot, so the
 * database is scanned once for all the slots.
 */
export async function* scanSlots(
  connection: RedisConnection,
  slots: readonly number[],
  signal: AbortSignal,
  pageSize?: number,
): AsyncGenerator<Buffer[]> {
  const wanted = new Uint8Array(SLOT_COUNT);
  for (const slot of slots) wanted[slot] = 1;
  for await (const page of scanKeys(connection, pageSize)) {
    throwIfStopped(signal);
    const keys = page.filter((key) => wanted[slotOfKey(key)] === 1 && !isOwnKey(key));
    if (keys.length > 0) yield keys;
  }
}

/** The big keys that a `key delete` has yet to free, in all databases. Only a full scan finds them. */
export function findTrash(remotes: Remotes, { address, keyspace }: Server, signal: AbortSignal): Promise<StoredKey[]> {
  return remotes.withConnection(address, async (connection) => {
    const found = new Map<string, StoredKey>();
    for (const database of keyspace.keys()) {
      await connection.select(database);
      for await (const page of scanKeys(connection, undefined, `${TRASH_PREFIX}*`)) {
        throwIfStopped(signal);
        for (const key of page) found.set(`${database} ${key.toString('latin1')}`, { database, key: Buffer.from(key) });
      }
    }
    return [...found.values()];
  });
}

/** Over all databases. */
export interface SlotSample extends KeysBySlot {
  readonly estimated: boolean;
}

/**
 * Counts keys by slot at a bounded cost. A codis-server keeps these counts. Of any other server, about `budget` keys
 * are read.
 */
export async function sampleSlots(remotes: Remotes, server: Server, budget: number): Promise<SlotSample> {
  const { address, flavour, keyspace } = server;
  const sample = { seen: zeros(), keys: zeros(), estimated: false };
  if (keyspace.size === 0) return sample;
  await remotes.withConnection(address, async (connection) => {
    for (const [database, keys] of keyspace) {
      await connection.select(database);
      const { counts, weight } =
        flavour === 'codis'
          ? { counts: await readSlotCounts(connection), weight: 1 }
          : await scanSample(connection, keys, (budget * keys) / sum(keyspace.values()));
      for (const [slot, count] of counts) {
        sample.seen[slot] = (sample.seen[slot] ?? 0) + count;
        sample.keys[slot] = (sample.keys[slot] ?? 0) + count * weight;
      }
      sample.estimated ||= weight > 1;
    }
  });
  return sample;
}

/** A scan goes by a hash that has nothing to do with slots, so its first pages are a fair sample. */
async function scanSample(
  connection: RedisConnection,
  keys: number,
  budget: number,
): Promise<{ counts: Map<number, number>; weight: number }> {
  const counts = new Map<number, number>();
  let read = 0;
  for await (const page of scanKeys(connection)) {
    if (read >= budget && read < keys) return { counts, weight: keys / read };
    read += page.length;
    for (const slot of page.filter((key) => !isOwnKey(key)).map(slotOfKey))
      counts.set(slot, (counts.get(slot) ?? 0) + 1);
  }
  return { counts, weight: 1 };
}

function zeros(): number[] {
  return new Array<number>(SLOT_COUNT).fill(0);
}
