/** Stock servers cannot list a slot, so each database is scanned once for all the slots at hand. */
import { SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { throwIfStopped } from '../model/stop.js';
import type { RedisConnection } from '../remote/redis.js';
import { scanKeys } from '../remote/scan.js';
import { readDatabases } from '../remote/server-info.js';

/** The keys of these slots in the selected database, a page at a time. */
export async function* scanSlots(
  connection: RedisConnection,
  slots: readonly number[],
  signal: AbortSignal,
): AsyncGenerator<Buffer[]> {
  const wanted = new Uint8Array(SLOT_COUNT);
  for (const slot of slots) wanted[slot] = 1;
  for await (const page of scanKeys(connection)) {
    throwIfStopped(signal);
    const keys = page.filter((key) => wanted[slotOfKey(key)] === 1);
    if (keys.length > 0) yield keys;
  }
}

/** Deletes a server's keys of these slots. The caller must be sure that no proxy routes them to it. */
export async function purgeSlots(
  connection: RedisConnection,
  slots: readonly number[],
  signal: AbortSignal,
): Promise<void> {
  if (slots.length === 0) return;
  for (const database of await readDatabases(connection)) {
    await connection.select(database);
    for await (const keys of scanSlots(connection, slots, signal)) await connection.call(['UNLINK', ...keys]);
  }
}
