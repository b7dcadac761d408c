/**
 * An async batch whose connection breaks leaves keys on both servers, and no longer keeps writes off them. A client that
 * deletes one then reaches the source alone, and the target's copy takes its place.
 */
import { isReplyError } from '../../clients/redis.js';
import { readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { permitDuplicateDeletion } from '../../deletion/duplicates.js';
import { failed } from '../../model/errors.js';
import { quoteKey } from '../../model/key-name.js';
import { counted } from '../../model/quantities.js';
import { endLateTransfers } from '../late-transfers.js';
import { creationsOf, flushesOf } from './removals.js';
import { absentFrom } from './successor.js';
import type { Transit } from './transit.js';

const KEYS_SHOWN = 20;

/** Does nothing after any other failure. It leaves the slots in sync. */
export async function clearBrokenBatch(transit: Transit, slots: readonly number[], cause: unknown): Promise<void> {
  const { context, link, watch } = transit;
  const { source, target } = link;
  const batch = watch.unconfirmed;
  // Only this answer says that the source has deleted none of the batch.
  if (!isReplyError(cause, /^ERR interrupted/) || !target.isOpen) return;
  if (batch === undefined || batch.moved !== undefined || !batch.isExact) return;
  const { database } = batch;
  await context.router.whileLocked(slots, async () => {
    context.router.useMethod(slots, undefined);
    await endLateTransfers(context, target, { kind: 'async', waitedMs: context.settings.timeoutMs });
    const deletion = await permitDuplicateDeletion(context, { server: target, keeper: source, slots });
    await deletion.deleteDuplicates(database, batch.keys);
    const gone = await absentFrom(source, batch);
    const goneFromBoth = new Set(await absentFrom(target, { database, keys: gone }));
    const revived = gone.filter((key) => !goneFromBoth.has(key));
    if (revived.length === 0) return;
    const [sourceNow, targetNow] = await Promise.all([readInfo(source, 'all'), readInfo(target, 'all')]);
    if (areSurelyDeleted(transit, sourceNow, targetNow)) return deletion.repeatDeletion(database, revived);
    const names = revived.slice(0, KEYS_SHOWN).map(quoteKey).join(', ');
    const message = `a transfer broke as clients deleted ${counted(revived.length, 'key')} of it, which may be back: ${names}`;
    throw failed('keys-revived', message, { hint: `look at them in database ${database}, and delete those that are` });
  });
}

/** No client can have made the key anew on the target, and only a client or an expiry has taken it from the source. */
function areSurelyDeleted({ start }: Transit, source: ServerInfo, target: ServerInfo): boolean {
  return (
    creationsOf(target) === creationsOf(start.target) &&
    flushesOf(source) === flushesOf(start.source.info) &&
    source.evictedKeys === start.source.info.evictedKeys
  );
}
