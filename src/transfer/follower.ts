/**
 * Copies slots from one source to any number of destinations while the source serves, and keeps the copies current.
 * The feed starts before the scan, so each key is seen by the scan, the feed, or both. Call one method at a time: two
 * copies of a key that were under way together could land in the wrong order.
 */
import { setTimeout } from 'node:timers/promises';
import type { Context } from '../live/context.js';
import type { Meter } from '../live/meter.js';
import { describeSlots } from '../model/change.js';
import { failed } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { allEnded, throwIfStopped } from '../model/stop.js';
import { scanDatabase } from '../remote/scan.js';
import { Backlog } from './backlog.js';
import type { BacklogLimits } from './backlog.js';
import { BATCH_KEYS } from './batches.js';
import { Copier } from './copier.js';
import type { Destination } from './destination.js';
import { copyPages } from './first-copy.js';
import type { FirstCopy } from './first-copy.js';
import { KeyReader } from './key-reader.js';
import { Pipeline } from './pipeline.js';
import { Recopier } from './recopier.js';
import { Relief } from './relief.js';
import { readTraits } from './server-traits.js';

/** Some 170,000 names. The heap grows to several times this. */
const LOG_BYTES = 16 * 1024 * 1024;
/** The scan takes its turn again after this many written keys. */
const RELIEF_KEYS = 10_000;
/** A backlog of this size takes one batch, so another round would gain nothing. */
const SMALL_BACKLOG = 250;
const FOLLOW_INTERVAL_MS = 50;

export interface FollowerContext extends Context {
  readonly meter: Pick<Meter, 'pace' | 'batchSize'>;
}

export interface FollowerOptions extends Partial<BacklogLimits> {
  readonly source: string;
  /** A destination may still be opening, beside the source. */
  readonly routes: readonly {
    readonly slots: readonly number[];
    readonly destination: Destination | Promise<Destination>;
  }[];
  /** Only these; all if absent. */
  readonly databases?: readonly number[];
  /** When writes outrun the copy: give up some slots, which `follows` then shows, or fail with `move-stalled`. */
  readonly whenBehind: 'narrow' | 'fail';
  /** Told of each key that the scan finds. */
  readonly onScanned?: (database: number, slot: number, key: Buffer) => void;
}

export class Follower {
  private readonly copiers = new Array<Copier | undefined>(SLOT_COUNT);
  private readonly recopier: Recopier;
  private readonly relief = new Relief();
  /** The longest round trip to a server. */
  readonly farthestMs: number;
  /** All the time that has gone on copying keys again. */
  recopyingMs = 0;
  /** How many keys it has counted on the meter. */
  keysCounted = 0;

  private constructor(
    /** May be replaced between calls. */
    public context: FollowerContext,
    private readonly options: FollowerOptions,
    readonly reader: KeyReader,
    private readonly backlog: Backlog,
    destinations: readonly Destination[],
  ) {
    this.farthestMs = reader.traits.roundTripMs;
    for (const [index, destination] of destinations.entries()) {
      const copier = new Copier(reader, destination, backlog);
      for (const slot of options.routes[index]?.slots ?? []) this.copiers[slot] = copier;
      this.farthestMs = Math.max(this.farthestMs, destination.traitsFor(Buffer.alloc(0)).roundTripMs);
    }
    this.recopier = new Recopier(reader, backlog, this.copiers, options.databases);
  }

  static async start(context: FollowerContext, options: FollowerOptions): Promise<Follower> {
    const connecting = context.remotes.connect(options.source, { exactIntegers: true });
    const reading = connecting.then(
      async (source) => new KeyReader(source, await readTraits(source), context.settings.timeoutMs),
    );
    const slots = options.routes.flatMap((route) => route.slots);
    const starting = [
      reading,
      Backlog.start(context, options.source, slots, { ...options, logBytes: options.logBytes ?? LOG_BYTES }),
      allEnded(options.routes.map(async ({ destination }) => destination)),
    ] as const;
    try {
      await allEnded<unknown>(starting);
      return new Follower(context, options, ...(await Promise.all(starting)));
    } catch (error) {
      await Promise.allSettled([connecting, starting[1]].map(async (each) => (await each).close()));
      throw error;
    }
  }

  /** Scans the source once, and copies each key at the meter's pace. */
  async copyAll(): Promise<void> {
    const { backlog, copiers, reader } = this;
    const pipeline = this.pacedPipeline();
    const copy: FirstCopy = {
      backlog,
      copiers,
      pipeline,
      onScanned: this.options.onScanned,
      batchSize: () => this.context.meter.batchSize(BATCH_KEYS),
      rest: (leftToLog) => this.safePoint(leftToLog).then(() => this.relieve(pipeline)),
    };
    try {
      for (const database of await this.recopier.findDatabases()) {
        await copyPages(copy, database, scanDatabase(reader.source, database, reader.traits.roundTripMs));
        await this.finishPasses();
      }
    } finally {
      await pipeline.abandon();
    }
  }

  /** Copies what was written, round after round, until little is left or the rounds stop shrinking. Gives the last. */
  async catchUp(slots: readonly number[] = [...this.backlog.slots]): Promise<{ keys: number; elapsedMs: number }> {
    const { backlog } = this;
    await this.relieve();
    for (let round = { keys: 0, elapsedMs: 0 }, before = Infinity; ;) {
      await backlog.improveFeed();
      const size = backlog.size(slots);
      const isFirst = round.elapsedMs === 0;
      if (size === 0 || (!isFirst && (size <= SMALL_BACKLOG || size >= before * 0.8))) return round;
      [before, round] = [size, await this.recopy(slots)];
      await this.finishPasses();
    }
  }

  /**
   * For slots that take no writes, because they are locked. Says whether their copies are now equal to the source. It
   * starts nothing that would end after `deadline`, a moment of `performance.now()`, and it has no safe point.
   */
  async drain(slots: readonly number[], deadline: number): Promise<boolean> {
    const { backlog } = this;
    await backlog.barrier();
    backlog.addSilentStreams(slots);
    if (!this.follows(slots) || backlog.size(slots) === Infinity) return false;
    const pipeline = new Pipeline({ width: () => this.width, afterEach: () => undefined, deadline });
    await this.recopier.run(pipeline, slots).finally(() => pipeline.abandon());
    // Keys that expire meanwhile are logged too, and their copies expire by themselves.
    return pipeline.unstarted.length === 0 && backlog.bigKeys.backlog(slots) === 0 && this.follows(slots);
  }

  /** Keeps the copies current until `done` ends. */
  async followUntil<T>(done: Promise<T>): Promise<T> {
    const ended = new AbortController();
    void Promise.allSettled([done]).then(() => ended.abort());
    while (!ended.signal.aborted) {
      await this.relieve();
      await allEnded<unknown>([this.backlog.barrier(), this.recopy([...this.backlog.slots], RELIEF_KEYS * 5)]);
      await this.safePoint(0);
      if (this.backlog.size() > SMALL_BACKLOG) continue;
      await setTimeout(FOLLOW_INTERVAL_MS, undefined, { signal: ended.signal }).catch(() => undefined);
    }
    return done;
  }

  /** Copies some of the log if it is filling up. Long work between calls does this every so often. */
  async relieve(scan?: Pipeline): Promise<void> {
    await this.thinLog(scan);
    await this.finishPasses(scan);
  }

  /** Once this returns, each write that the source has acknowledged has been copied or is pending. */
  barrier(): Promise<void> {
    return this.backlog.barrier();
  }

  follows(slots: readonly number[]): boolean {
    return slots.every((slot) => this.backlog.slots.has(slot));
  }

  /** The source's databases that have had keys. */
  get databases(): ReadonlySet<number> {
    return this.recopier.databases;
  }

  markWritten(key: Buffer): void {
    const slot = slotOfKey(key);
    this.backlog.bigKeys.written(slot, { key, database: undefined });
    this.backlog.add(key, slot);
  }

  /** Whether the key waits to be copied again. One that is being copied at this moment does not. */
  isPending(key: Buffer): boolean {
    const slot = slotOfKey(key);
    return this.backlog.log.has(slot, key) || this.backlog.bigKeys.isBehind(slot, key);
  }

  /** Keys, and members of big keys. Infinity while a big key must be copied whole. */
  pendingKeys(slots?: readonly number[]): number {
    return this.backlog.size(slots);
  }

  /** How long a slot's largest written value takes to copy, where that is much. It is copied whole each time. */
  largeValueMs(slot: number): number {
    return this.backlog.largeValueMs.get(slot) ?? 0;
  }

  get slowestValue(): Backlog['slowestValue'] {
    return this.backlog.slowestValue;
  }

  /** For slots that have switched. Their leftovers on the source still send notices as they expire. */
  forget(slots: readonly number[]): void {
    for (const slot of slots) this.backlog.forget(slot);
  }

  describeRates(): string {
    return this.backlog.rates.describe();
  }

  cannotConverge(slots?: readonly number[]): CodisError {
    const what = slots === undefined ? '' : `${describeSlots(slots)} on `;
    const message = `the copy cannot catch up with the writes to ${what}${this.options.source}: ${this.describeRates()}`;
    return failed('move-stalled', message, {
      hint: 'run it at a quieter time, or on a host nearer the servers; codis-admin key hot shows what is written most',
    });
  }

  async close(): Promise<void> {
    this.reader.source.close();
    await this.backlog.close();
  }

  /** Enough pieces to keep both servers busy for as long as a round trip takes. */
  private get width(): number {
    return Math.min(12, 3 + Math.floor(this.farthestMs / 2));
  }

  private async thinLog(scan?: Pipeline): Promise<void> {
    const { backlog, relief } = this;
    const mayNarrow = this.options.whenBehind === 'narrow';
    const hasFailed = backlog.overflowed && !mayNarrow;
    if (!hasFailed && !backlog.isCrowded) return relief.notCrowded();
    await scan?.finish();
    if (hasFailed) throw this.cannotConverge();
    const busiestFirst = [...backlog.slots].sort((a, b) => backlog.log.bytesOf(b) - backlog.log.bytesOf(a));
    const { elapsedMs } = await this.recopy(busiestFirst, RELIEF_KEYS);
    if (relief.spend(elapsedMs) && mayNarrow) backlog.giveUpBusiestSlots();
    if (relief.isHopeless && !mayNarrow) throw this.cannotConverge();
  }

  /** A big key's pass can take minutes, so it and the log take turns. */
  private async finishPasses(scan?: Pipeline): Promise<void> {
    const { backlog } = this;
    while (backlog.bigKeys.hasInterruptedPass) {
      await scan?.finish();
      if (!backlog.isLogCrowded) {
        this.relief.notCrowded();
        const pipeline = this.pacedPipeline();
        for (const piece of backlog.bigKeys.takeInterruptedPasses()) await pipeline.add(piece);
        await pipeline.finish();
      }
      await this.thinLog();
    }
  }

  private pacedPipeline(): Pipeline {
    return new Pipeline({
      width: () => (this.context.meter.batchSize(BATCH_KEYS) < BATCH_KEYS ? 1 : this.width),
      afterEach: (keys, since) => {
        this.backlog.rates.addCopies(keys, performance.now() - since);
        return this.safePoint(keys, since);
      },
    });
  }

  /** Not held to `--rate`: a copy that falls behind the writes only has more to do. */
  private async recopy(slots: readonly number[], mostKeys?: number): Promise<{ keys: number; elapsedMs: number }> {
    let restedMs = 0;
    const afterEach = async (): Promise<void> => {
      const since = performance.now();
      await this.safePoint(0);
      restedMs += performance.now() - since;
    };
    const since = performance.now();
    const pipeline = new Pipeline({ width: () => this.width, afterEach });
    const keys = await this.recopier.run(pipeline, slots, mostKeys).finally(() => pipeline.abandon());
    const elapsedMs = performance.now() - since - restedMs;
    this.recopyingMs += elapsedMs;
    this.backlog.rates.addCopies(keys, elapsedMs);
    return { keys, elapsedMs };
  }

  private async safePoint(keys: number, since = performance.now()): Promise<void> {
    throwIfStopped(this.context.signal);
    this.keysCounted += keys;
    await this.context.meter.pace(keys, since, this.context.signal);
    await this.backlog.improveFeed();
  }
}
