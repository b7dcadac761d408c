/** Empties the source of split slots, a batch at a time. */
import { describeSlots } from '../../model/change.js';
import { failed } from '../../model/errors.js';
import { counted } from '../../model/quantities.js';
import type { ForwardMethod } from '../../model/settings.js';
import { sortedSlots } from '../../model/slots.js';
import { allEnded, pause } from '../../model/stop.js';
import { sendAsync, sendFromSlot } from './async-transfer.js';
import { inBatches, scanSlots } from './batches.js';
import type { Batch } from './batches.js';
import { MOST_UNREPLICATED_KEYS } from './failover-watch.js';
import { averageKeyBytes, hasExpiries, keysIn, readHolding } from './holding.js';
import type { Holding, SlotInDatabase } from './holding.js';
import type { Stride } from './stride.js';
import { sendSync } from './sync-transfer.js';
import { checkpoint, compare } from './transit.js';
import type { Transit } from './transit.js';

export interface Manner {
  readonly method: ForwardMethod;
  readonly stride: Stride;
  /** Clients run commands of several keys in semi-async, which a hash tag on two servers would break. */
  readonly needsWholeTags?: boolean;
  /** The slots are locked, so no client is in the way and the move cannot rest. */
  readonly isLocked?: boolean;
}

const MOST_IDLE_PASSES = 8;
const IDLE_PAUSE_MS = 100;
const COMPARE_INTERVAL_MS = 200;
/** A batch cannot be paused, so it is kept to a fraction of a second. */
const MOST_BATCH_BYTES = 64 * 1024 ** 2;
const BATCHES_OF_A_SCAN = 8;
/** Longer than a batch takes. The first look goes further, so that the next finds no new keys. */
const SOON_MS = { atFirst: 1000, later: 500 };

/**
 * Returns only once a fresh count finds the source empty in each database, and gives that count. It then stays empty:
 * a proxy writes to the source only while the command's key is there. `known` saves the first count.
 */
export async function drainSlots(
  transit: Transit,
  slots: readonly number[],
  manner: Manner,
  known?: Holding,
): Promise<Holding> {
  const { context, link } = transit;
  const drain = new Drain(transit, manner);
  if (known !== undefined) await drain.pass(known);
  for (let fewest = Infinity, idle = 0; ;) {
    const remaining = await readHolding(link.source, slots);
    const keys = keysIn(remaining);
    if (keys === 0) return remaining;
    idle = keys < fewest ? 0 : idle + 1;
    fewest = Math.min(fewest, keys);
    if (idle === MOST_IDLE_PASSES) {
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
  /** The look at the last batch's expiries on the target, which runs beside the next batch. */
  private mending: Promise<void> = Promise.resolve();

  constructor(
    private readonly transit: Transit,
    private readonly manner: Manner,
  ) {}

  async pass({ slots, info }: Holding): Promise<void> {
    const { link, watch } = this.transit;
    const { method, stride, needsWholeTags, isLocked } = this.manner;
    this.keyBytes = averageKeyBytes(info);
    const mostOfTag = isLocked ? 0 : watch.isNeeded && !needsWholeTags ? MOST_UNREPLICATED_KEYS : undefined;
    for (const database of new Set(slots.map((each) => each.database))) {
      const expires = hasExpiries(info, database);
      // Names bound a batch, and let its expiries be looked at. Small slots go quicker by name too.
      const needsNames = method === 'sync' || mostOfTag !== undefined || expires || stride.hasClients;
      const isNamed = ({ keys }: SlotInDatabase): boolean => needsNames || keys < stride.asyncBatchKeys / 4;
      const here = slots.filter((each) => each.database === database);
      for (const slot of here.filter((each) => !isNamed(each))) await this.emptySlot(slot);
      for await (const names of scanSlots(link.source, here.filter(isNamed), BATCHES_OF_A_SCAN * this.mostKeys)) {
        for (const batch of inBatches(database, names, () => this.batchKeys(), mostOfTag)) {
          await this.sendInParts(batch, expires);
        }
      }
    }
    await this.mending;
  }

  private get mostKeys(): number {
    const { method, stride } = this.manner;
    return method === 'sync' ? stride.syncBatchKeys : stride.asyncBatchKeys;
  }

  private batchKeys(): number {
    const { context, link, watch } = this.transit;
    const fitting = Math.min(MOST_BATCH_BYTES, link.memory.room / 2) / this.keyBytes;
    const most = Math.min(this.mostKeys, fitting, watch.isNeeded ? MOST_UNREPLICATED_KEYS : Infinity);
    const keys = Math.max(1, Math.floor(most));
    return this.manner.isLocked ? keys : context.meter.batchSize(keys);
  }

  private async emptySlot(slot: SlotInDatabase): Promise<void> {
    const { context, link } = this.transit;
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
  private async sendInParts(batch: Batch, expires: boolean): Promise<void> {
    const { method, needsWholeTags, isLocked } = this.manner;
    const isAtRisk = expires && method !== 'sync' && !needsWholeTags && !isLocked;
    for (let rest = batch.keys, soonMs = SOON_MS.atFirst; rest.length > 0; soonMs = SOON_MS.later) {
      await this.guarded(async () => {
        const keys = rest;
        const ending = new Set(
          isAtRisk ? await this.transit.expiries.source.endingWithin(soonMs, batch.database, keys) : [],
        );
        rest = ending.size === 0 ? [] : keys.filter((key) => !ending.has(key));
        if (ending.size === 0) return this.send({ ...batch, keys }, method, expires);
        return this.send({ ...batch, keys: [...ending], withTags: false }, 'sync', expires);
      });
    }
  }

  private async send(batch: Batch, method: ForwardMethod, expires: boolean): Promise<number> {
    const { context, link, watch, expiries } = this.transit;
    const { stride } = this.manner;
    // Straight before the transfer, which keeps writes off its keys, so that no client gets in between.
    const mayExpire = expires || (stride.hasClients && method !== 'sync');
    const madeSafe = mayExpire ? expiries.source.makeSafe(batch.database, batch.keys) : Promise.resolve();
    if (!expiries.source.isOneCall) await madeSafe;
    watch.unconfirmed = batch;
    const sending = (method === 'sync' ? sendSync : sendAsync)(context, link, batch).then((moved) => {
      watch.unconfirmed = { ...batch, moved };
      return moved;
    });
    await allEnded<unknown>([sending, madeSafe, this.mending]);
    if (expires || expiries.source.hasChangedAny) {
      this.mending = expiries.target.makeSafe(batch.database, batch.keys);
      this.mending.catch(() => undefined);
    }
    return sending;
  }

  private async guarded(send: () => Promise<number>): Promise<void> {
    const { transit } = this;
    const { context, link, watch, comparison } = transit;
    const isLocked = this.manner.isLocked === true;
    await checkpoint(transit, isLocked);
    const since = performance.now();
    await allEnded([link.memory.admit(), watch.confirmIfOld()]);
    const moved = await send();
    comparison.addSent(moved);
    const isDue = performance.now() - this.comparedAt > COMPARE_INTERVAL_MS;
    if (isDue) this.comparedAt = performance.now();
    await Promise.all([watch.confirm(() => checkpoint(transit, isLocked)), isDue && compare(transit)]);
    if (isLocked) return context.meter.addKeys(moved);
    await context.meter.pace(moved, since, context.signal);
  }
}
