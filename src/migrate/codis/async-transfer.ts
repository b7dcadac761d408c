/** Moves keys with SLOTSMGRTTAGSLOT-ASYNC, which sends a big key in chunks while the source keeps serving. */
import { setTimeout } from 'node:timers/promises';
import { failed } from '../../model/errors.js';
import { formatDuration } from '../../model/quantities.js';
import { throwIfStopped } from '../../model/stop.js';
import { asFields, asList, asNumber, isReplyError } from '../../remote/redis.js';
import type { RedisConnection, Reply } from '../../remote/redis.js';
import type { WriteContext } from '../../live/context.js';
import type { Link } from '../link.js';
import type { SlotInDatabase } from './drain.js';

/**
 * The source gives a batch up only after this long. A batch that it gives up leaves keys on both servers, where a
 * client's DEL misses the target's copy; a batch that waits keeps writes off its keys. So we watch for stalls instead.
 */
const SERVER_PATIENCE_MS = 3_600_000;
const WATCH_INTERVAL_MS = 250;
const MOST_IDLE_BATCHES = 3;

/** Returns when the slot is empty, or when its count has stopped falling. */
export async function moveSlotAsync(
  context: WriteContext,
  link: Link,
  { slot, database, keys }: SlotInDatabase,
  batchKeys: number,
): Promise<void> {
  const { meter, signal } = context;
  const { asyncMaxBulks, asyncMaxBytes } = context.settings.migration;
  const limits = [SERVER_PATIENCE_MS, asyncMaxBulks, asyncMaxBytes];
  const command = ['SLOTSMGRTTAGSLOT-ASYNC', ...link.destination, ...limits, slot, meter.batchSize(batchKeys)];
  // The count of keys left can be stale, so the loop ends only on a 0.
  for (let fewest = keys, idle = 0; fewest > 0 && idle < MOST_IDLE_BATCHES;) {
    throwIfStopped(signal);
    const since = performance.now();
    await link.memory.admit();
    const batch = link.source.call(command, SERVER_PATIENCE_MS);
    const [moved = 0, left = 0] = asList(await watched(context, link, database, batch)).map(asNumber);
    idle = left < fewest ? 0 : idle + 1;
    fewest = Math.min(fewest, left);
    await meter.pace(moved, since, signal);
  }
}

/** For how long the transfer of the selected database has heard nothing; undefined when none is in flight. */
export async function readTransferSilence(source: RedisConnection): Promise<number | undefined> {
  const status = asFields(await source.call(['SLOTSMGRT-ASYNC-STATUS']));
  return asList(status.get('batched_iterator')).length > 0 ? asNumber(status.get('since_lastuse')) : undefined;
}

/** The codis-server of Codis 3.1 has only the sync commands. */
export function supportsAsync(source: RedisConnection): Promise<boolean> {
  return readTransferSilence(source).then(
    () => true,
    (error: unknown) => {
      if (isReplyError(error, /unknown command/i)) return false;
      throw error;
    },
  );
}

/** A big key may take any time, so the deadline is on silence and not on the batch. */
async function watched(context: WriteContext, link: Link, database: number, batch: Promise<Reply>): Promise<Reply> {
  const { timeoutMs } = context.settings;
  for (;;) {
    const reply = await Promise.race([batch, setTimeout(WATCH_INTERVAL_MS, undefined, { ref: false })]);
    if (reply !== undefined) return reply;
    await link.memory.admit(0);
    const silence = await context.remotes.withConnection(link.source.address, async (source) => {
      await source.select(database);
      return readTransferSilence(source);
    });
    if ((silence ?? 0) < timeoutMs) continue;
    const message = `${link.source.address} has heard nothing from ${link.target.address} in ${formatDuration(timeoutMs)}`;
    throw failed('transfer-stalled', message);
  }
}
