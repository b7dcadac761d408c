/** Moves keys with SLOTSMGRTTAGONE, which blocks the source for each key and takes its whole hash tag along. */
import { sum } from '../../model/quantities.js';
import { allEnded, throwIfStopped } from '../../model/stop.js';
import { asList, asNumber, asText, isReplyError } from '../../remote/redis.js';
import type { WriteContext } from '../../live/context.js';
import { blameTarget } from '../link.js';
import type { Link } from '../link.js';
import type { SlotInDatabase } from './drain.js';
import { resending } from './resend.js';

/** The source runs a whole pipeline even if each call waits on a frozen target, so both numbers are kept small. */
const PIPELINE_DEPTH = 32;
const PIPELINED_WAIT_MS = 500;
const SCAN_COUNT = 256;

/** One pass over the slot. */
export async function moveSlotSync(context: WriteContext, link: Link, { slot }: SlotInDatabase): Promise<void> {
  const { meter, signal } = context;
  const depth = meter.batchSize(PIPELINE_DEPTH);
  let cursor = '0';
  do {
    const [next, page] = asList(await link.source.call(['SLOTSSCAN', slot, cursor, 'COUNT', SCAN_COUNT]));
    const keys = asList(page) as Buffer[];
    for (let start = 0; start < keys.length; start += depth) {
      throwIfStopped(signal);
      const since = performance.now();
      await link.memory.admit();
      await meter.pace(await moveKeys(context, link, keys.slice(start, start + depth)), since, signal);
    }
    cursor = asText(next);
  } while (cursor !== '0');
}

/** A key that fails in the pipeline may only be big, so it is tried again alone, with the full timeout. */
async function moveKeys(context: WriteContext, link: Link, keys: readonly Buffer[]): Promise<number> {
  const { migration, timeoutMs } = context.settings;
  const deadlineMs = migration.timeoutMs + timeoutMs;
  const move = async (key: Buffer, waitMs: number): Promise<number> =>
    asNumber(await link.source.call(['SLOTSMGRTTAGONE', ...link.destination, waitMs, key], deadlineMs));
  const refusedKeys: Buffer[] = [];
  const moved = await allEnded(
    keys.map((key) =>
      move(key, PIPELINED_WAIT_MS).catch((error: unknown) => {
        if (!isReplyError(error)) throw error;
        refusedKeys.push(key);
        return 0;
      }),
    ),
  ).catch((error: unknown) => blameTarget(context, link, error));
  if (refusedKeys.length > 0) {
    await resending(context, link, PIPELINED_WAIT_MS, async () => {
      for (const key of refusedKeys) moved.push(await move(key, migration.timeoutMs));
    });
  }
  return sum(moved);
}
