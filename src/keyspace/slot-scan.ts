/** Stock servers cannot list a slot, so each database is scanned once for all the slots at hand. */
import type { RedisConnection } from '../clients/redis.js';
import { scanKeys } from '../clients/scan.js';
import { isOwnKey } from '../model/own-keys.js';
import { SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { throwIfStopped } from '../model/stop.js';

/** Users' keys of these slots in the selected database, a page at a time. */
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
