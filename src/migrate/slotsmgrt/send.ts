/**
 * Sends one batch. The sync commands block the source for each key, or for each hash tag. The async commands send a big
 * key in chunks while the source keeps serving.
 */
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { asFields, asList, asNumber } from '../../clients/resp.js';
import type { Argument, Reply } from '../../clients/resp.js';
import type { SlotInDatabase } from '../../clients/scan.js';
import { failed } from '../../model/errors.js';
import { formatDuration, sum } from '../../model/quantities.js';
import { allEnded, endsWithin } from '../../model/stop.js';
import type { WriteContext } from '../../routing/write-context.js';
import { throwTargetErrorFirst } from '../connections.js';
import type { Link } from '../connections.js';
import { endLateTransfers } from '../late-transfers.js';
import { withProbeKey } from '../probe-key.js';
import { tagChecksumOf } from './slot-keys.js';
import type { MigrationBatch } from './slot-keys.js';

/** The source runs a whole pipeline even if each call waits on a frozen target, so this is kept short. */
const PIPELINED_WAIT_MS = 500;

/**
 * Gives the number of keys that have left the source. A key that fails in the pipeline may only be big, so it is tried
 * again alone, with the full timeout.
 */
export async function sendSync(context: WriteContext, link: Link, batch: MigrationBatch): Promise<number> {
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
  ).catch((error: unknown) => throwTargetErrorFirst(context, link, error));
  if (refusedKeys.length > 0) {
    await link.memory.admit(0, 'now');
    await withSafeResend(context, link, PIPELINED_WAIT_MS, async () => {
      for (const key of refusedKeys) moved.push(await send(key, migration.timeoutMs));
    });
  }
  return sum(moved);
}

function oneOfEachTag(keys: readonly Buffer[]): Buffer[] {
  return [...new Map(keys.map((key) => [tagChecksumOf(key) ?? key, key])).values()];
}

/**
 * The first transfer of a key may yet arrive, and overwrite the second. So this ends the sync transfers that the source
 * gave up after `waitedMs`, and then runs `resend`.
 */
export async function withSafeResend<T>(
  context: WriteContext,
  link: Link,
  waitedMs: number | undefined,
  resend: () => Promise<T>,
): Promise<T> {
  // A connection of its own also names a dead target, which the source's error does not.
  const end = (spareNewest: boolean): Promise<void> =>
    context.remotes.withConnection(link.target.address, (target) =>
      endLateTransfers(context, target, { kind: 'sync', waitedMs, spareNewest }),
    );
  const probe = await sendProbe(context, link);
  await end(probe !== 'failed');
  const result = await resend().catch(async (error: unknown) => {
    if (isReplyError(error)) await end(false);
    throw error;
  });
  // Only the keys sent since have shown which connection is in use.
  if (probe === 'unsent') await end(true);
  return result;
}

/**
 * The source keeps one connection to the target, and would not notice its end before a client's request failed on it.
 * After a key has gone through, that connection is the newest; after one has failed, there is none.
 */
async function sendProbe({ remotes, settings }: WriteContext, link: Link): Promise<'sent' | 'failed' | 'unsent'> {
  const { timeoutMs, migration } = settings;
  const [source, target] = [await remotes.server(link.source.address), await remotes.server(link.target.address)];
  return withProbeKey(link.groups, { source, target, timeoutMs }, ({ key }) =>
    // The long wait, since the target may be busy with a big key.
    source.call(['SLOTSMGRTONE', ...link.destination, migration.timeoutMs, key], migration.timeoutMs + timeoutMs).then(
      (moved) => (asNumber(moved) > 0 ? 'sent' : 'unsent'),
      (error: unknown) => {
        if (!isReplyError(error)) throw error;
        return 'failed';
      },
    ),
  );
}

export interface AsyncTransfer {
  /** For how long the source has heard nothing from the target. */
  readonly silenceMs: number;
  readonly keys: readonly Buffer[];
}

/**
 * The source gives a batch up only after this long. A batch that it gives up leaves keys on both servers, where a
 * client's DEL misses the target's copy; a batch that waits keeps writes off its keys. So we watch for stalls instead.
 */
const SERVER_TIMEOUT_MS = 3_600_000;
/** What the target gives a big key until its last chunk. */
export const UNFINISHED_KEY_TTL_MS = 3 * SERVER_TIMEOUT_MS;
const WATCH_INTERVAL_MS = 250;

/** Gives the number of keys that have left the source. Nothing may be pipelined behind it: that would be answered first. */
export async function sendAsync(context: WriteContext, link: Link, batch: MigrationBatch): Promise<number> {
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
export async function readTransfer(source: RedisConnection): Promise<AsyncTransfer | undefined> {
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
  const limits = [SERVER_TIMEOUT_MS, migration.asyncMaxBulks, migration.asyncMaxBytes];
  const batch = link.source.callIn(database, [name, ...link.destination, ...limits, ...what], SERVER_TIMEOUT_MS);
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
