/** What was written on a source since it was copied, for the slots that are followed, in bounded memory. */
import type { Context } from '../live/context.js';
import { isOwnKey } from '../model/own-keys.js';
import { slotOfKey } from '../model/slots.js';
import { BigKeySet } from './big-key-set.js';
import type { CopyEnds } from './big-key-set.js';
import type { SpecialKeys } from './copier.js';
import type { KeyWrite } from './feeds/feed.js';
import type { Piece } from './pipeline.js';
import { Rates } from './rates.js';
import { ServerFeed } from './server-feed.js';
import { WriteLog } from './write-log.js';

/** Up to some 20,000 small streams, or this much of larger ones, copying them again beats a replication feed's fork. */
const MOST_STREAM_LOG_BYTES = 2_000_000;
const MOST_LARGE_STREAM_BYTES = 8 * 1024 * 1024;
/** Past this, a big key's written members are copied without waiting for its wave. */
const MANY_MEMBERS = 20_000;

export interface BacklogLimits {
  readonly logBytes: number;
  /** Tracking is given up past this many streams, each of which it must copy again under the lock. */
  readonly silentStreams?: number;
}

export class Backlog implements SpecialKeys {
  readonly log = new WriteLog();
  readonly rates = new Rates();
  readonly bigKeys: BigKeySet;
  readonly slots: Set<number>;
  /** By slot, how long the largest value that had to be copied again takes. */
  readonly largeValueMs = new Map<number, number>();
  /** Of those values, the one that takes longest. */
  slowestValue: { readonly key: Buffer; readonly expectedMs: number } | undefined;
  /** Slots have been given up because the log was full. */
  overflowed = false;
  /** The streams whose changes the feed may not report. */
  private readonly streams = new WriteLog();
  private feed!: ServerFeed;
  private largeStreamBytes = 0;
  private needsDetail = false;

  private constructor(
    context: Context,
    slots: readonly number[],
    private readonly limits: BacklogLimits,
  ) {
    this.slots = new Set(slots);
    this.bigKeys = new BigKeySet({
      barrier: () => this.barrier(),
      improve: () => this.improveFeed(),
      isCrowded: () => this.isLogCrowded,
      warn: (message) => context.report.warn(message),
    });
  }

  static async start(
    context: Context,
    address: string,
    slots: readonly number[],
    limits: BacklogLimits,
  ): Promise<Backlog> {
    const backlog = new Backlog(context, slots, limits);
    backlog.feed = await ServerFeed.start(context, address, (write) => backlog.record(write));
    return backlog;
  }

  /** It is time to copy some of it, well before the log is full. */
  get isCrowded(): boolean {
    const members = this.bigKeys.backlog(this.slots);
    return this.isLogCrowded || (members > MANY_MEMBERS && members < Infinity);
  }

  get isLogCrowded(): boolean {
    return this.log.bytes > this.limits.logBytes / 2;
  }

  /** Keys and members. */
  size(slots: Iterable<number> = this.slots): number {
    return this.log.count(slots) + this.bigKeys.backlog(slots);
  }

  add(key: Buffer, slot = slotOfKey(key)): void {
    if (!this.slots.has(slot)) return;
    this.log.add(slot, key);
    if (this.log.bytes <= this.limits.logBytes) return;
    this.overflowed = true;
    this.giveUpBusiestSlots();
  }

  /** Tracking is silent on XACK and the like, so a stream counts as written whenever it matters. */
  addSilentStreams(slots: Iterable<number>): void {
    for (const slot of slots) {
      for (const key of this.streams.list(slot)) this.add(key, slot);
      if (this.feed.isDetailed) this.streams.take(slot);
    }
  }

  /** Stops following the slots that make up half of the log. Their copies are stale from now on. */
  giveUpBusiestSlots(): void {
    const half = this.log.bytes / 2;
    for (const slot of [...this.slots].sort((a, b) => this.log.bytesOf(b) - this.log.bytesOf(a))) {
      if (this.log.bytes <= half) return;
      this.forget(slot);
    }
  }

  forget(slot: number): void {
    this.slots.delete(slot);
    this.log.take(slot);
    this.streams.take(slot);
    this.bigKeys.forget(slot);
  }

  /** Changes to a feed that says more, if a key has called for one. It may take long, so no slot may be locked. */
  async improveFeed(): Promise<void> {
    if (!this.needsDetail || this.feed.isDetailed) return;
    await this.feed.becomeDetailed();
    if (this.feed.isDetailed) this.addSilentStreams(this.slots);
  }

  barrier(): Promise<void> {
    return this.feed.barrier();
  }

  close(): Promise<void> {
    return this.feed.close();
  }

  isByMembers(database: number, key: Buffer): boolean {
    return this.bigKeys.has(database, key);
  }

  copyByMembers(database: number, key: Buffer, ends: CopyEnds, asWhole: Piece, again: boolean): Piece | undefined {
    // Under tracking, each further write would cost a whole pass.
    this.needsDetail ||= again;
    return this.bigKeys.add(database, key, ends, asWhole);
  }

  foundLargeValueWritten(key: Buffer, expectedMs: number): void {
    const slot = slotOfKey(key);
    this.largeValueMs.set(slot, Math.max(expectedMs, this.largeValueMs.get(slot) ?? 0));
    if (expectedMs > (this.slowestValue?.expectedMs ?? 0)) this.slowestValue = { key: Buffer.from(key), expectedMs };
  }

  foundStreams(keys: readonly Buffer[], largeBytes: number): void {
    if (this.feed.isDetailed) return;
    for (const key of keys) this.streams.add(slotOfKey(key), key);
    this.largeStreamBytes += largeBytes;
    const areMany = keys.length > 0 && this.streams.count(this.slots) > (this.limits.silentStreams ?? Infinity);
    this.needsDetail ||=
      areMany || this.largeStreamBytes > MOST_LARGE_STREAM_BYTES || this.streams.bytes > MOST_STREAM_LOG_BYTES;
  }

  private record(write: KeyWrite): void {
    const slot = slotOfKey(write.key);
    if (!this.slots.has(slot) || isOwnKey(write.key)) return;
    this.rates.addWrite();
    const isBig = this.bigKeys.written(slot, write);
    this.needsDetail ||= isBig;
    // Another database may have a small key of the same name.
    if (!isBig || write.database === undefined) this.add(write.key, slot);
  }
}
