/** Moves keys with the sync commands, which block the source for each key, or for each hash tag. */
import { asNumber, isReplyError } from '../../clients/redis.js';
import { sum } from '../../model/quantities.js';
import { allEnded } from '../../model/stop.js';
import type { WriteContext } from '../../routing/write-context.js';
import { blameTarget } from '../link.js';
import type { Link } from '../link.js';
import { tagOf } from './batches.js';
import type { Batch } from './batches.js';
import { resending } from './resend.js';

/** The source runs a whole pipeline even if each call waits on a frozen target, so this is kept short. */
const PIPELINED_WAIT_MS = 500;

/**
 * Gives the number of keys that have left the source. A key that fails in the pipeline may only be big, so it is tried
 * again alone, with the full timeout.
 */
export async function sendSync(context: WriteContext, link: Link, batch: Batch): Promise<number> {
  const { migration, timeoutMs } = context.settings;
  const name = batch.withTags ? 'SLOTSMGRTTAGONE' : 'SLOTSMGRTONE';
  const deadlineMs = migration.timeoutMs + timeoutMs;
  const send = async (key: Buffer, waitMs: number): Promise<number> =>
    asNumber(await link.source.callIn(batch.database, [name, ...link.destination, waitMs, key], deadlineMs));
  const refusedKeys: Buffer[] = [];
  const moved = await allEnded(
    (batch.withTags ? oneOfEachTag(batch.keys) : batch.keys).map((key) =>
      send(key, PIPELINED_WAIT_MS).catch((error: unknown) => {
        if (!isReplyError(error)) throw error;
        refusedKeys.push(key);
        return 0;
      }),
    ),
  ).catch((error: unknown) => blameTarget(context, link, error));
  if (refusedKeys.length > 0) {
    await link.memory.admit(0, 'now');
    await resending(context, link, PIPELINED_WAIT_MS, async () => {
      for (const key of refusedKeys) moved.push(await send(key, migration.timeoutMs));
    });
  }
  return sum(moved);
}

function oneOfEachTag(keys: readonly Buffer[]): Buffer[] {
  return [...new Map(keys.map((key) => [tagOf(key) ?? key, key])).values()];
}
