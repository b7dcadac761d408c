/** Looks for a key that the target would refuse for its size, before the move has begun. */
import type { Context } from '../../clients/context.js';
import { scanSlots } from '../../keyspace/slot-scan.js';
import { refused } from '../../model/errors.js';
import { MAX_DUMPED_STRING_BYTES, mustGoWhole } from '../../transfer/big-keys/big-key-copy.js';
import { keyTooLarge } from '../../transfer/redis/destination.js';
import { KeyReader } from '../../transfer/redis/key-reader.js';
import type { SizedKey } from '../../transfer/redis/key-reader.js';
import { readSizeLimit, readTraits, USUAL_LARGEST_VALUE } from '../../transfer/redis/server-traits.js';
import { PAGE_KEYS } from '../../transfer/step-queue.js';
import type { Pair } from '../mover.js';

/** It takes a scan, so it is done only for a target whose limit has been lowered. Otherwise the copy names the key. */
export async function refuseLargeKeys(context: Context, { move, source, target }: Pair): Promise<void> {
  const { remotes, settings, signal } = context;
  const sizeLimit = await readSizeLimit(await remotes.server(target.address));
  const { largestValue } = sizeLimit;
  if (largestValue >= Math.min(USUAL_LARGEST_VALUE, source.usedMemory)) return;
  await remotes.withConnection(source.address, async (connection) => {
    const reader = new KeyReader(connection, await readTraits(connection), settings.timeoutMs);
    // A dump is compressed, so it can fit where the value itself does not.
    const sentBytes = async (database: number, sized: SizedKey): Promise<number> =>
      sized.bytes > Math.min(MAX_DUMPED_STRING_BYTES, reader.room.largestReply)
        ? sized.bytes
        : ((await reader.readValue(database, sized, true))?.value.length ?? 0);
    for (const database of source.keyspace.keys()) {
      await connection.select(database);
      for await (const page of scanSlots(connection, move.slots, signal)) {
        for (let at = 0; at < page.length;) {
          const keys = page.slice(at, at + PAGE_KEYS);
          const { unread, unvisited } = await reader.readBatch(database, keys, 'all');
          at += keys.length - unvisited.length;
          for (const sized of unread.filter((each) => each.bytes > largestValue && mustGoWhole(each, sizeLimit))) {
            const bytes = await sentBytes(database, sized);
            if (bytes <= largestValue) continue;
            const { code, message, hint } = keyTooLarge({ address: target.address, sizeLimit }, sized.key, bytes);
            throw refused(code, message, { hint });
          }
        }
      }
    }
  });
}
