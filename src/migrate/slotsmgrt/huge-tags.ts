/**
 * In sync a hash tag travels as one command, and a server takes only so many arguments and bytes in one. What is too
 * large for that goes by the async commands, which sync routes allow only while the slot is locked.
 */
import { asList, isReplyError } from '../../clients/redis.js';
import { describeSlots } from '../../model/change.js';
import { slotOfKey, sortedSlots } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import { tagOf } from './batches.js';
import { drainSlots } from './drain.js';
import type { Holding } from './holding.js';
import { cancelWhileLocked } from './in-flight.js';
import type { Transit } from './transit.js';

/** Well below the 349,525 that fit in a command, and already a long stall for the whole source. */
const HUGE_TAG_KEYS = 100_000;
const SAMPLE_KEYS = 500;

/** Judged by a sample. */
export async function slotsWithHugeTags({ link, hasAsync }: Transit, { slots }: Holding): Promise<number[]> {
  const found: number[] = [];
  for (const { slot, database, keys } of slots.filter((each) => hasAsync && each.keys > HUGE_TAG_KEYS)) {
    const [, page] = asList(await link.source.callIn(database, ['SLOTSSCAN', slot, 0, 'COUNT', SAMPLE_KEYS]));
    const sample = asList(page) as Buffer[];
    const sizes = new Map<number | undefined, number>();
    for (const tag of sample.map(tagOf)) sizes.set(tag, (sizes.get(tag) ?? 0) + 1);
    sizes.delete(undefined);
    if ((Math.max(0, ...sizes.values()) / sample.length) * keys > HUGE_TAG_KEYS) found.push(slot);
  }
  return sortedSlots(found);
}

/** The slots must be split and locked. */
export async function drainWhileLocked(transit: Transit, slots: readonly number[]): Promise<void> {
  if (slots.length === 0) return;
  const { context, link, start } = transit;
  context.report.warn(
    `clients of ${describeSlots(slots)} wait while it moves: a key or hash tag is too large for sync`,
  );
  const stride = { ...start.stride, hasClients: false, asyncBatchKeys: 4 * context.settings.migration.asyncNumKeys };
  try {
    await drainSlots(transit, slots, { method: 'semi-async', stride, isLocked: true });
  } catch (error) {
    // The unlock pushes sync routes, which must not meet a transfer in flight.
    await cancelWhileLocked(context, { ...link.groups, slots }).catch(() => undefined);
    throw error;
  }
}

/** A key or hash tag that the target refuses twice may be too large for one command. */
export async function drainInSync(transit: Transit, drain: () => Promise<Holding>): Promise<Holding> {
  const { context, link, watch, hasAsync } = transit;
  for (const tried = new Set<number>(); ;) {
    try {
      return await drain();
    } catch (error) {
      const failing = sortedSlots(watch.unconfirmed?.keys.map(slotOfKey) ?? []);
      const isUntried = failing.some((slot) => !tried.has(slot));
      if (!isReplyError(error, /IOERR|migration failed/) || !hasAsync || !isUntried) throw error;
      await allEnded([link.memory.admit(0, 'now'), watch.confirm()]);
      for (const slot of failing) tried.add(slot);
      await context.router.whileLocked(failing, () => drainWhileLocked(transit, failing));
    }
  }
}
