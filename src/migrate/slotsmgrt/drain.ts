/** Empties the source of split slots, a batch at a time. */
import { isReplyError } from '../../clients/redis.js';
import { SlotScan } from '../../clients/scan.js';
import type { SlotInDatabase } from '../../clients/scan.js';
import { describeSlots } from '../../model/change.js';
import { failed } from '../../model/errors.js';
import { counted } from '../../model/quantities.js';
import type { ForwardMethod } from '../../model/settings.js';
import { slotOfKey, sortedSlots } from '../../model/slots.js';
import { allEnded, pause } from '../../model/stop.js';
import { MAX_UNREPLICATED_KEYS } from './failover.js';
import { cancelWhileLocked } from './in-flight.js';
import { checkpoint, compare } from './pair-run.js';
import type { PairRun } from './pair-run.js';
import { sendAsync, sendFromSlot, sendSync } from './send.js';
import {
  averageKeyBytes,
  countSlotKeys,
  hasExpiries,
  inBatches,
  keysIn,
  scanSlots,
  tagChecksumOf,
} from './slot-keys.js';
import type { MigrationBatch, SlotKeyCounts } from './slot-keys.js';
import type { BatchLimits } from './tuning.js';

export interface DrainOptions {
  readonly method: ForwardMethod;
  readonly limits: BatchLimits;
  /** Clients run commands of several keys in semi-async, which a hash tag on two servers would break. */
  readonly needsWholeTags?: boolean;
  /** The slots are locked, so no client can write and the move must not pause. */
  readonly isLocked?: boolean;
}

const MAX_IDLE_PASSES = 8;
const IDLE_PAUSE_MS = 100;
const COMPARE_INTERVAL_MS = 200;
/** A batch cannot be paused, so it is kept to a fraction of a second. */
const MAX_BATCH_BYTES = 64 * 1024 ** 2;
const BATCHES_OF_A_SCAN = 8;
/** Longer than a batch takes. The first check looks further ahead, so that the next finds no new keys. */
const SOON_MS = { atFirst: 1000, later: 500 };

/**
 * Returns only once a fresh count finds the source empty in each database, and gives that count. It then stays empty:
 * a proxy writes to the source only while the command's key is there. `known` saves the first count.
 */
export async function drainSlots(
  run: PairRun,
  slots: readonly number[],
  options: DrainOptions,
  known?: SlotKeyCounts,
): Promise<SlotKeyCounts> {
  const { context, link } = run;
  const drain = new Drain(run, options);
  if (known !== undefined) await drain.pass(known);
  for (let fewest = Infinity, idle = 0; ;) {
    const remaining = await countSlotKeys(link.source, slots);
    const keys = keysIn(remaining);
    if (keys === 0) return remaining;
    idle = keys < fewest ? 0 : idle + 1;
    fewest = Math.min(fewest, keys);
    if (idle === MAX_IDLE_PASSES) {
      const where = `${describeSlots(sortedSlots(remaining.slots.map(({ slot }) => slot)))} on ${link.source.address}`;
      throw failed('move-stalled', `the ${counted(keys, 'key')} left in ${where} never get fewer`, {
        hint: 'stop whatever writes to that server past the proxies, then run the command again',
      });
    }
    if (idle > 0) await pause(IDLE_PAUSE_MS, context.signal);
    await drain.pass(remaining);
  }
}

class Drain {
  private comparedAt = performance.now();
  private keyBytes = 0;
  /** The capping of the last batch's expiries on the target, which runs beside the next batch. */
  private cappingOnTarget: Promise<void> = Promise.resolve();

  constructor(
    private readonly run: PairRun,
    private readonly options: DrainOptions,
  ) {}

  async pass({ slots, info }: SlotKeyCounts): Promise<void> {
    const { link, watch } = this.run;
    const { method, limits, needsWholeTags, isLocked } = this.options;
    this.keyBytes = averageKeyBytes(info);
    const maxTagKeys = isLocked ? 0 : watch.isNeeded && !needsWholeTags ? MAX_UNREPLICATED_KEYS : undefined;
    for (const database of new Set(slots.map((each) => each.database))) {
      const expires = hasExpiries(info, database);
      // Names bound a batch, and let its expiries be looked at. Small slots go quicker by name too.
      const needsNames = method === 'sync' || maxTagKeys !== undefined || expires || limits.hasClients;
      const isNamed = ({ keys }: SlotInDatabase): boolean => needsNames || keys < limits.asyncBatchKeys / 4;
      const here = slots.filter((each) => each.database === database);
      for (const slot of here.filter((each) => !isNamed(each))) await this.emptySlot(slot);
      for await (const names of scanSlots(link.source, here.filter(isNamed), BATCHES_OF_A_SCAN * this.maxKeys)) {
        for (const batch of inBatches(database, names, () => this.batchKeys(), maxTagKeys)) {
          await this.sendInParts(batch, expires);
        }
      }
    }
    await this.cappingOnTarget;
  }

  private get maxKeys(): number {
    const { method, limits } = this.options;
    return method === 'sync' ? limits.syncBatchKeys : limits.asyncBatchKeys;
  }

  private batchKeys(): number {
    const { context, link, watch } = this.run;
    const fitting = Math.min(MAX_BATCH_BYTES, link.memory.room / 2) / this.keyBytes;
    const most = Math.min(this.maxKeys, fitting, watch.isNeeded ? MAX_UNREPLICATED_KEYS : Infinity);
    const keys = Math.max(1, Math.floor(most));
    return this.options.isLocked ? keys : context.meter.batchSize(keys);
  }

  private async emptySlot(slot: SlotInDatabase): Promise<void> {
    const { context, link } = this.run;
    for (let before = Infinity, left = slot.keys; left > 0 && left < before;) {
      before = left;
      await this.guarded(async () => {
        const sent = await sendFromSlot(context, link, slot, this.batchKeys());
        left = sent.left;
        return sent.moved;
      });
    }
  }

  /**
   * Once a key of an async batch has expired on the source, a client's next write goes to the target, where the batch
   * then overwrites it. So keys that are about to expire go first, in sync.
   */
  private async sendInParts(batch: MigrationBatch, expires: boolean): Promise<void> {
    const { method, needsWholeTags, isLocked } = this.options;
    const isAtRisk = expires && method !== 'sync' && !needsWholeTags && !isLocked;
    for (let rest = batch.keys, soonMs = SOON_MS.atFirst; rest.length > 0; soonMs = SOON_MS.later) {
      await this.guarded(async () => {
        const keys = rest;
        const ending = new Set(
          isAtRisk ? await this.run.expiries.source.endingWithin(soonMs, batch.database, keys) : [],
        );
        rest = ending.size === 0 ? [] : keys.filter((key) => !ending.has(key));
        if (ending.size === 0) return this.send({ ...batch, keys }, method, expires);
        return this.send({ ...batch, keys: [...ending], withTags: false }, 'sync', expires);
      });
    }
  }

  private async send(batch: MigrationBatch, method: ForwardMethod, expires: boolean): Promise<number> {
    const { context, link, watch, expiries } = this.run;
    const { limits } = this.options;
    // Straight before the transfer, which keeps writes off its keys, so that no client gets in between.
    const mayExpire = expires || (limits.hasClients && method !== 'sync');
    const capping = mayExpire ? expiries.source.capExpiries(batch.database, batch.keys) : Promise.resolve();
    if (!expiries.source.isOneCall) await capping;
    watch.unconfirmed = batch;
    const sending = (method === 'sync' ? sendSync : sendAsync)(context, link, batch).then((moved) => {
      watch.unconfirmed = { ...batch, moved };
      return moved;
    });
    await allEnded<unknown>([sending, capping, this.cappingOnTarget]);
    if (expires || expiries.source.hasChangedAny) {
      this.cappingOnTarget = expiries.target.capExpiries(batch.database, batch.keys);
      this.cappingOnTarget.catch(() => undefined);
    }
    return sending;
  }

  private async guarded(send: () => Promise<number>): Promise<void> {
    const { run } = this;
    const { context, link, watch, comparison } = run;
    const isLocked = this.options.isLocked === true;
    await checkpoint(run, isLocked);
    const since = performance.now();
    await allEnded([link.memory.admit(), watch.confirmIfOld()]);
    const moved = await send();
    comparison.addSent(moved);
    const isDue = performance.now() - this.comparedAt > COMPARE_INTERVAL_MS;
    if (isDue) this.comparedAt = performance.now();
    await Promise.all([watch.confirm(() => checkpoint(run, isLocked)), isDue && compare(run)]);
    if (isLocked) return context.meter.addKeys(moved);
    await context.meter.pace(moved, since, context.signal);
  }
}

/** Well below the 349,525 that fit in a command, and already a long stall for the whole source. */
const HUGE_TAG_KEYS = 100_000;
const SAMPLE_KEYS = 500;

/**
 * In sync a hash tag travels as one command, and a server takes only so many arguments and bytes in one. A tag that is
 * too large for that goes by the async commands, which sync routes allow only while the slot is locked. This finds such
 * slots by a sample.
 */
export async function slotsWithHugeTags({ link, hasAsync }: PairRun, { slots }: SlotKeyCounts): Promise<number[]> {
  const found: number[] = [];
  for (const { slot, database, keys } of slots.filter((each) => hasAsync && each.keys > HUGE_TAG_KEYS)) {
    const sample = await new SlotScan(link.source, { slot, database, keys }).next(SAMPLE_KEYS);
    const sizes = new Map<number | undefined, number>();
    for (const tag of sample.map(tagChecksumOf)) sizes.set(tag, (sizes.get(tag) ?? 0) + 1);
    sizes.delete(undefined);
    if ((Math.max(0, ...sizes.values()) / sample.length) * keys > HUGE_TAG_KEYS) found.push(slot);
  }
  return sortedSlots(found);
}

/** The slots must be split and locked. */
export async function drainWhileLocked(run: PairRun, slots: readonly number[]): Promise<void> {
  if (slots.length === 0) return;
  const { context, link, start } = run;
  context.report.warn(
    `clients of ${describeSlots(slots)} wait while it moves: a key or hash tag is too large for sync`,
  );
  const limits = { ...start.limits, hasClients: false, asyncBatchKeys: 4 * context.settings.migration.asyncNumKeys };
  try {
    await drainSlots(run, slots, { method: 'semi-async', limits, isLocked: true });
  } catch (error) {
    // The unlock pushes sync routes, which must not meet a transfer in flight.
    await cancelWhileLocked(context, { ...link.groups, slots }).catch(() => undefined);
    throw error;
  }
}

/** A key or hash tag that the target refuses twice may be too large for one command. */
export async function drainInSync(run: PairRun, drain: () => Promise<SlotKeyCounts>): Promise<SlotKeyCounts> {
  const { context, link, watch, hasAsync } = run;
  for (const tried = new Set<number>(); ;) {
    try {
      return await drain();
    } catch (error) {
      const failing = sortedSlots(watch.unconfirmed?.keys.map(slotOfKey) ?? []);
      const isUntried = failing.some((slot) => !tried.has(slot));
      if (!isReplyError(error, /IOERR|migration failed/) || !hasAsync || !isUntried) throw error;
      await allEnded([link.memory.admit(0, 'now'), watch.confirm()]);
      for (const slot of failing) tried.add(slot);
      await context.router.whileLocked(failing, () => drainWhileLocked(run, failing));
    }
  }
}
