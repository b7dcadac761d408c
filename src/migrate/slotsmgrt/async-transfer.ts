/** Moves keys with the async commands, which send a big key in chunks while the source keeps serving. */
import { asFields, asList, asNumber, isReplyError } from '../../clients/redis.js';
import type { Argument, RedisConnection, Reply } from '../../clients/redis.js';
import { failed } from '../../model/errors.js';
import { formatDuration } from '../../model/quantities.js';
import { endsWithin } from '../../model/stop.js';
import type { WriteContext } from '../../routing/write-context.js';
import type { Link } from '../link.js';
import type { Batch } from './batches.js';
import type { SlotInDatabase } from './holding.js';

export interface Transfer {
  /** For how long the source has heard nothing from the target. */
  readonly silenceMs: number;
  readonly keys: readonly Buffer[];
}

/**
 * The source gives a batch up only after this long. A batch that it gives up leaves keys on both servers, where a
 * client's DEL misses the target's copy; a batch that waits keeps writes off its keys. So we watch for stalls instead.
 */
const SERVER_PATIENCE_MS = 3_600_000;
/** What the target gives a big key until its last chunk. */
export const UNFINISHED_KEY_TTL_MS = 3 * SERVER_PATIENCE_MS;
const WATCH_INTERVAL_MS = 250;

/** Gives the number of keys that have left the source. Nothing may be pipelined behind it: that would be answered first. */
export async function sendAsync(context: WriteContext, link: Link, batch: Batch): Promise<number> {
  const name = batch.withTags ? 'SLOTSMGRTTAGONE-ASYNC' : 'SLOTSMGRTONE-ASYNC';
  return asNumber(await transfer(context, link, batch.database, name, batch.keys));
}

/** Lets the source choose the keys, which spares reading their names. */
export async function sendFromSlot(
  context: WriteContext,
  link: Link,
  { slot, database }: SlotInDatabase,
  batchKeys: number,
): Promise<{ moved: number; left: number }> {
  const reply = await transfer(context, link, database, 'SLOTSMGRTTAGSLOT-ASYNC', [slot, batchKeys]);
  // The source counts the slot before it deletes the batch.
  const [moved = 0, before = 0] = asList(reply).map(asNumber);
  return { moved, left: before - moved };
}

/** Undefined if no transfer is in flight in the selected database. */
export async function readTransfer(source: RedisConnection): Promise<Transfer | undefined> {
  const status = asFields(await source.call(['SLOTSMGRT-ASYNC-STATUS']));
  const batch = asFields(status.get('batched_iterator'));
  if (batch.size === 0) return undefined;
  return { silenceMs: asNumber(status.get('since_lastuse')), keys: asList(asList(batch.get('keys'))[1]) as Buffer[] };
}

/** The codis-server of Codis 3.1 has only the sync commands. */
export function supportsAsync(source: RedisConnection): Promise<boolean> {
  return readTransfer(source).then(
    () => true,
    (error: unknown) => {
      if (isReplyError(error, /unknown command/i)) return false;
      throw error;
    },
  );
}

/** A big key may take any time, so the deadline is on silence and not on the batch. */
async function transfer(
  context: WriteContext,
  link: Link,
  database: number,
  name: string,
  what: readonly Argument[],
): Promise<Reply> {
  const { timeoutMs, migration } = context.settings;
  const limits = [SERVER_PATIENCE_MS, migration.asyncMaxBulks, migration.asyncMaxBytes];
  const batch = link.source.callIn(database, [name, ...link.destination, ...limits, ...what], SERVER_PATIENCE_MS);
  while (!(await endsWithin(batch, WATCH_INTERVAL_MS))) {
    await link.memory.admit(0);
    const inFlight = await context.remotes.withConnection(link.source.address, async (source) => {
      await source.select(database);
      return readTransfer(source);
    });
    if ((inFlight?.silenceMs ?? 0) < timeoutMs) continue;
    const message = `${link.source.address} has heard nothing from ${link.target.address} in ${formatDuration(timeoutMs)}`;
    throw failed('transfer-stalled', message);
  }
  return batch;
}
