import { describeSlots } from '../../model/change.js';
import { failed } from '../../model/errors.js';
import { counted, sum } from '../../model/quantities.js';
import { sortedSlots } from '../../model/slots.js';
import { pause } from '../../model/stop.js';
import type { RedisConnection } from '../../remote/redis.js';
import { readSlotCounts } from '../../remote/scan.js';
import { readDatabases } from '../../remote/server-info.js';
import type { WriteContext } from '../../live/context.js';
import type { Link } from '../link.js';

export interface SlotInDatabase {
  readonly slot: number;
  readonly database: number;
  readonly keys: number;
}

/** Moves keys of one slot in the selected database. It may leave some. */
export type SlotMover = (context: WriteContext, link: Link, slot: SlotInDatabase) => Promise<void>;

const MOST_IDLE_PASSES = 8;
const IDLE_PAUSE_MS = 100;

/**
 * Moves every key of these slots, and returns only once a fresh count finds the source empty in each database.
 * It then stays empty: a proxy writes to the source only while the command's key is there.
 */
export async function drainSlots(
  context: WriteContext,
  link: Link,
  slots: readonly number[],
  moveSlot: SlotMover,
): Promise<void> {
  for (let fewest = Infinity, idle = 0; ;) {
    const remaining = await countRemaining(link.source, slots);
    const keys = sum(remaining.map((each) => each.keys));
    if (keys === 0) return;
    idle = keys < fewest ? 0 : idle + 1;
    fewest = Math.min(fewest, keys);
    if (idle === MOST_IDLE_PASSES) {
      const where = `${describeSlots(sortedSlots(remaining.map(({ slot }) => slot)))} on ${link.source.address}`;
      throw failed('move-stalled', `the ${counted(keys, 'key')} left in ${where} never get fewer`, {
        hint: 'stop whatever writes to that server past the proxies, then run the command again',
      });
    }
    if (idle > 0) await pause(IDLE_PAUSE_MS, context.signal);
    for (const each of remaining) {
      await link.source.select(each.database);
      await moveSlot(context, link, each);
    }
  }
}

export async function countRemaining(source: RedisConnection, slots: readonly number[]): Promise<SlotInDatabase[]> {
  const remaining: SlotInDatabase[] = [];
  if (slots.length === 0) return remaining;
  for (const database of await readDatabases(source)) {
    await source.select(database);
    const counts = await readSlotCounts(source, Math.min(...slots), Math.max(...slots));
    remaining.push(
      ...slots.flatMap((slot) => (counts.has(slot) ? { slot, database, keys: counts.get(slot) ?? 0 } : [])),
    );
  }
  return remaining;
}
