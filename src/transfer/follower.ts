/**
 * Keeps the sink equal to one source while the source serves. The feed starts before the scan, so each key is seen by
 * the scan, the feed, or both. What is copied is a key's state and never a command, so any retry is safe.
 * Call one method at a time: two copies of a key that were under way together could land in the wrong order.
 */
import { failed } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { describeKey } from '../model/keys.js';
import { formatNumber, sum } from '../model/quantities.js';
import { SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { allEnded, throwIfStopped } from '../model/stop.js';
import { Backpressure } from './backpressure.js';
import { CopyState } from './copy-state.js';
import type { DirtyKeys, FollowedKey } from './copy-state.js';
import type {
  CopyResult,
  Difference,
  Feed,
  Page,
  Pass,
  ScannedPage,
  Source,
  Throttle,
  Transfer,
} from './interfaces.js';
import { LateWriteDetector } from './late-writes.js';
import { concurrencyFor, inPages, PAGE_KEYS, SETTLED_KEYS, StepQueue } from './step-queue.js';
import type { Step, StepQueueOptions, StepResult } from './step-queue.js';

/** The most written keys that are in memory as buffers. */
const BATCH_KEYS = 20_000;
/** A scan takes its turn again after this many written keys. */
const KEYS_PER_TURN = 10_000;
/** A big key's pass can take minutes, so it and the other keys take turns of this length. */
const TURN_MS = 250;
/** This many dirty keys take one step, so another round would gain nothing. */
const SMALL_DIRTY_COUNT = 250;
/**
 * Rounds of one catch-up after which a big key needs a whole pass. Bounded, since clients can keep causing new passes.
 */
const MAX_RESTARTS = 5;
const FOLLOW_INTERVAL_MS = 50;
/** Only a barrier shows that an idle feed has broken. */
const BARRIER_INTERVAL_MS = 500;

/** Work under a lock has a deadline, and is never paused. */
type Timing = Pick<StepQueueOptions, 'deadline'>;

export class Follower<S extends Source> {
  readonly state: CopyState;
  readonly lateWrites: LateWriteDetector<S>;
  readonly backpressure: Backpressure;
  /** The throttle of the lane in which it is running. */
  throttle: Throttle;
  /** The feed of the sink, while it has one. */
  sinkFeed: Feed | undefined;
  /** By slot, the keys that the last comparison went through. */
  readonly compared = new Uint32Array(SLOT_COUNT);
  /** By slot, the keys that have been counted as progress. */
  private readonly counted = new Uint32Array(SLOT_COUNT);
  private pacedKeys = 0;
  private readonly repairs: RepairPolicy<S>;
  private lastRoundAt = -Infinity;
  private feed!: Feed;

  constructor(
    private readonly transfer: Transfer<S>,
    readonly source: S,
    dirtyBytes: number,
  ) {
    this.state = new CopyState(dirtyBytes);
    this.lateWrites = new LateWriteDetector(transfer, this);
    this.repairs = new RepairPolicy(transfer, source);
    this.backpressure = new Backpressure(transfer.clock);
    this.throttle = transfer.throttle;
    this.state.set(source.slots, 'new');
    this.state.set(this.own(transfer.stale ?? []), 'stale');
    this.state.set(this.own(transfer.switched ?? []), 'switched');
  }

  async start(): Promise<void> {
    this.feed = await this.source.watch((write) => this.state.sourceWrote(write) && this.backpressure.addWrite());
  }

  /** The copies of slots that have not switched will be made again, so they are subtracted from the progress. */
  async close(): Promise<void> {
    const moved = this.state.among(this.source.slots, 'switching', 'switched').map((slot) => this.counted[slot] ?? 0);
    this.transfer.throttle.takeBackKeys(Math.max(0, this.pacedKeys - sum(moved)));
    await (this.feed as Feed | undefined)?.close();
  }

  barrier(slots?: readonly number[]): Promise<void> {
    return this.feed.barrier(slots);
  }

  own(slots: readonly number[]): number[] {
    return slots.filter((slot) => this.state.of(slot) !== undefined);
  }

  /** Gives each key of the new slots its first copy. */
  async copy(wanted: readonly number[]): Promise<void> {
    const { state, counted } = this;
    const slots = state.among(wanted, 'new');
    state.set(slots, 'copying');
    const pace = (keys: number, since: number): Promise<void> => {
      this.backpressure.addCopies(keys, this.transfer.clock.now() - since);
      return this.countProgress(keys, since);
    };
    await this.scan(slots, pace, {
      kind: 'copy',
      found: (slot, keys) => void (counted[slot] = (counted[slot] ?? 0) + keys),
      step: (page) => this.copyStep(page, false),
    });
  }

  /** Compares each key of the source with its copy. In a stale slot differences are expected, and are copied. */
  async compare(wanted: readonly number[]): Promise<void> {
    const { state, compared, counted, transfer } = this;
    const slots = state.among(wanted, 'stale', 'copying');
    if (transfer.sink.isAppendOnly && slots.some((slot) => state.isOutdated(slot))) {
      throw failed(
        'move-stalled',
        `the writes to ${this.source.name} outran the copy: ${this.backpressure.describe()}`,
        {
          hint: 'run it at a quieter time, or to a faster disk; codis-admin key hot shows what is written most',
        },
      );
    }
    state.set(slots, 'comparing');
    for (const slot of slots) compared[slot] = 0;
    for (const followed of state.bigKeysOf(slots)) {
      followed.shouldBeEqual = followed.big.dirtyCount === 0;
      followed.big.compare();
      followed.hasWritten = false;
    }
    let newlyFound = 0;
    const pace = async (keys: number, since: number): Promise<void> => {
      const found = newlyFound;
      newlyFound = 0;
      if (found > 0) await this.countProgress(found, since);
      await this.throttle.paceCompared(keys, since, transfer.signal);
    };
    await this.scan(slots, pace, {
      kind: 'compare',
      found(slot, keys) {
        const seen = (compared[slot] = (compared[slot] ?? 0) + keys);
        if (!state.isOutdated(slot) || seen <= (counted[slot] ?? 0)) return;
        newlyFound += seen - (counted[slot] ?? 0);
        counted[slot] = seen;
      },
      step: (page) => this.compareStep(page),
    });
  }

  /** Checks whether keys of the sink exist on the source. It only reads, so it may run concurrently with any method. */
  async checkForExtras({ database, keys }: Page): Promise<void> {
    const { state } = this;
    state.databases.add(database);
    const absent = { database, keys: await this.source.absent({ database, keys }) };
    for (const key of (await this.transfer.sink.copiesAmong?.(absent)) ?? absent.keys) {
      const slot = slotOfKey(key);
      if (state.isOutdated(slot)) state.markDirty(key, slot);
      else state.sinkWrote(key, slot);
    }
  }

  /** Keeps the copies current until `done` ends. */
  async followUntil<T>(done: Promise<T>): Promise<T> {
    const { clock, signal } = this.transfer;
    const ended = new AbortController();
    void Promise.allSettled([done]).then(() => ended.abort());
    for (let barrierAt = clock.now(), isBehind = false; ;) {
      if (!isBehind) await clock.sleep(FOLLOW_INTERVAL_MS, ended.signal);
      if (ended.signal.aborted) return done;
      await this.throttle.checkpoint(signal);
      if (clock.now() - barrierAt > BARRIER_INTERVAL_MS) {
        await this.barrier();
        barrierAt = clock.now();
      }
      await this.followOnce();
      isBehind = this.state.dirtyCountBeforeLock(this.source.slots) > SMALL_DIRTY_COUNT;
    }
  }

  /** Copies and compares what was written, round after round, until little is left or the rounds stop shrinking. */
  async catchUp(slots: readonly number[]): Promise<void> {
    const { state } = this;
    await this.barrier();
    for (let before = Infinity, restarts = 0; restarts < MAX_RESTARTS;) {
      await this.finishPasses();
      await this.recopy(slots, {});
      await this.verify(slots, {});
      const left = state.dirtyCountBeforeLock(slots);
      if (left === Infinity) restarts++;
      else if (left <= SMALL_DIRTY_COUNT || left >= before * 0.8) return;
      before = left;
    }
  }

  /** For locked slots: copies the last written keys. False if they cannot all be done by the deadline. */
  async copyLastKeys(slots: readonly number[], deadline: number): Promise<boolean> {
    await this.barrier(slots);
    // A whole pass is never begun under a lock.
    if (this.state.dirtyCount(slots) === Infinity) return false;
    return (await this.recopy(slots, { deadline })) && this.state.bigKeysOf(slots).every(({ big }) => !big.dirtyCount);
  }

  /** Copies and compares each written key once, with no lock. False if a big key is left in the middle of a pass. */
  async copyWritten(slots: readonly number[], partsDeadline: number): Promise<boolean> {
    await this.finishPasses();
    await this.stepBigKeys(slots, { deadline: partsDeadline });
    await this.recopyKeys(slots, {});
    const isEqual = await this.verify(slots, {});
    return isEqual && this.state.dirtyCount(slots) < Infinity;
  }

  /** Compares the keys whose copies have been written. False if one differs, or some were left for lack of time. */
  async verify(slots: readonly number[], timing: Timing): Promise<boolean> {
    const { state } = this;
    await this.sinkFeed?.barrier();
    let isEqual = true;
    const unstarted = await StepQueue.run(this.queueOptions(timing), async (queue) => {
      for (const keys of state.unverified.takeInBatches(slots, BATCH_KEYS)) {
        for (const { big, hasWritten } of keys.flatMap((key) => state.findBigKeys(slotOfKey(key), key))) {
          if (!hasWritten && !big.isExpiring) big.compare();
        }
        for (const page of this.pagesOf(keys, state.databases)) {
          await queue.add(this.compareStep(page, () => (isEqual = false)));
        }
      }
    });
    for (const followed of state.bigKeysOf(slots)) followed.hasWritten = false;
    for (const key of unstarted.flatMap((step) => step.keys)) state.sinkWrote(key);
    return isEqual && unstarted.length === 0;
  }

  /** The keys in each of the databases, without those that are copied in parts. */
  *pagesOf(keys: readonly Buffer[], databases: Iterable<number>): Generator<Page> {
    for (const database of [...databases]) {
      const small = this.state.hasBigKeys ? keys.filter((key) => !this.state.isBig(database, key)) : keys;
      for (const some of inPages(small)) yield { database, keys: some };
    }
  }

  /** The keys of these slots, each in the databases in which it may have been written. */
  pagesOfWritten(written: DirtyKeys, slots: readonly number[]): Page[] {
    return [...this.state.databases].flatMap((database) => [
      ...this.pagesOf(written.list(slots, database), [database]),
    ]);
  }

  /** A feed may not name the database of a write. Returns the databases that were not known before. */
  async findDatabases(): Promise<number[]> {
    const { databases } = this.state;
    const found = (await this.source.databases()).filter((database) => !databases.has(database));
    for (const database of found) databases.add(database);
    return found;
  }

  /**
   * The barrier comes first: it fails if the keys are missing because the source was flushed, in which case these are
   * the last copies.
   */
  async removeCopies(page: Page): Promise<void> {
    await this.barrier();
    await this.transfer.sink.remove(page, this.source);
  }

  /**
   * Passes each key of the slots to a step, unless it is already dirty. The scan makes progress under any write load.
   */
  private async scan(
    slots: readonly number[],
    pace: (keys: number, since: number) => Promise<void>,
    visitor: { kind: Pass['kind']; found(slot: number, keys: number): void; step(page: Page): Step },
  ): Promise<void> {
    const { state, transfer } = this;
    if (slots.length === 0) return;
    const size = (): number => this.throttle.batchSize(PAGE_KEYS);
    const concurrency = (): number => (size() < PAGE_KEYS ? 1 : concurrencyFor(this.source.roundTripMs));
    await StepQueue.run({ clock: transfer.clock, concurrency, afterEach: pace }, async (queue) => {
      let askedAt = transfer.clock.now();
      for await (const { database, keys, settled } of this.pagesOfPass(visitor.kind, slots)) {
        state.databases.add(database);
        if (settled !== undefined) {
          const followed = slots.filter((slot) => state.follows(slot));
          for (const slot of followed) visitor.found(slot, settled[slot] ?? 0);
          await pace(sum(followed.map((slot) => settled[slot] ?? 0)), askedAt);
        }
        let skipped = 0;
        const due = keys.filter((key) => {
          const slot = slotOfKey(key);
          if (!state.follows(slot)) return false;
          visitor.found(slot, 1);
          const isDue = !state.dirty.has(slot, key) && !state.isBig(database, key);
          if (!isDue) skipped++;
          return isDue;
        });
        for (const some of inPages(due, size)) {
          // A round may have found some of these keys to be big meanwhile.
          for (const page of this.pagesOf(some, [database])) await queue.add(visitor.step(page));
          await this.yieldToWrittenKeys(queue);
        }
        await pace(skipped, transfer.clock.now());
        await this.yieldToWrittenKeys(queue);
        if (!slots.some((slot) => state.follows(slot))) return;
        askedAt = transfer.clock.now();
      }
    });
    await this.finishPasses();
  }

  private pagesOfPass(kind: Pass['kind'], slots: readonly number[]): AsyncIterable<ScannedPage> {
    const { state, source, transfer } = this;
    const pass: Pass = {
      ...{ kind, slots, maxKeys: () => this.throttle.batchSize(SETTLED_KEYS) },
      bigKeys: () => state.bigKeysOf(slots).map(({ big }) => big),
      outdated: () => slots.filter((slot) => state.follows(slot) && state.isOutdated(slot)),
    };
    return transfer.sink.pass?.(source, pass) ?? source.scan(slots);
  }

  /** Pauses the scan to copy written keys, if they are over the high-water mark or big keys are due. */
  private async yieldToWrittenKeys(scan: StepQueue): Promise<void> {
    const { state, transfer } = this;
    const areBigKeysDue = state.hasBigKeys && transfer.clock.now() - this.lastRoundAt > TURN_MS;
    if (!state.isOverHighWater && !areBigKeysDue) return;
    await scan.finish();
    await this.finishPasses();
    const isOver = state.isOverHighWater;
    const since = transfer.clock.now();
    await this.followOnce(isOver ? KEYS_PER_TURN : 0);
    if (isOver && this.backpressure.isStarvedAfter(transfer.clock.now() - since)) state.markBusiestSlotsStale();
  }

  /** Finishes only the big keys' passes that are due now, since new ones can keep coming. */
  private async finishPasses(): Promise<void> {
    const { state, source } = this;
    const inPass = (): FollowedKey[] => state.bigKeysOf(source.slots).filter(({ big }) => big.dirtyCount === Infinity);
    for (let due = new Set(inPass()); due.size > 0; due = new Set(inPass().filter((key) => due.has(key)))) {
      await this.followOnce(state.isOverHighWater ? KEYS_PER_TURN : 0);
    }
  }

  /** One turn for the big keys, and one for about `maxKeys` others, from the busiest slots. */
  private async followOnce(maxKeys = 5 * KEYS_PER_TURN): Promise<void> {
    const { state, source } = this;
    await this.stepBigKeys(source.slots, {});
    let taken = 0;
    const busiest = state.dirty.busiestSlots().filter((slot) => {
      const fits = taken < maxKeys;
      taken += state.dirty.count([slot]);
      return fits;
    });
    await this.recopyKeys(busiest, {});
    const followed = source.slots.filter((slot) => state.follows(slot));
    if (state.isOverHighWater || state.unverified.count(followed) > PAGE_KEYS) await this.verify(followed, {});
    await this.lateWrites.check();
    this.lastRoundAt = this.transfer.clock.now();
  }

  /** False if some keys were left for lack of time. */
  private async recopy(slots: readonly number[], timing: Timing): Promise<boolean> {
    // First, since a big key that has ended is then among the others.
    await this.stepBigKeys(slots, timing);
    return this.recopyKeys(slots, timing);
  }

  /** Keys stop being dirty before they are read, so that a later write makes them so again. */
  private async recopyKeys(slots: readonly number[], timing: Timing): Promise<boolean> {
    const { state, transfer } = this;
    const since = transfer.clock.now();
    let copied = 0;
    const unstarted = await StepQueue.run(this.queueOptions(timing), async (queue) => {
      for (const keys of state.dirty.takeInBatches(slots, BATCH_KEYS)) {
        copied += keys.length;
        const known = [...state.databases];
        // Sent concurrently with the keys, to save a round trip.
        const finding = this.findDatabases();
        finding.catch(() => undefined);
        for (const page of this.pagesOf(keys, known)) await queue.add(this.copyStep(page, true));
        await finding;
        const added = [...state.databases].filter((database) => !known.includes(database));
        for (const page of this.pagesOf(keys, added)) await queue.add(this.copyStep(page, true));
        // The next batch may have a key of this one again.
        await queue.finish();
      }
    });
    for (const key of unstarted.flatMap((step) => step.keys)) state.markDirty(key);
    if (copied > 0) this.backpressure.addCopies(copied, transfer.clock.now() - since);
    return unstarted.length === 0;
  }

  /** Copies the parts that were written up to now, and does not chase later writes. A pass gets one turn. */
  private async stepBigKeys(slots: readonly number[], timing: Timing): Promise<void> {
    const { state, transfer } = this;
    const turnEndsAt = transfer.clock.now() + TURN_MS;
    const isLocked = timing.deadline !== undefined;
    const stepOf = (followed: FollowedKey, partsLeft: number): Step[] => {
      const { big } = followed;
      const mayPass = !isLocked && transfer.clock.now() < turnEndsAt;
      const isDue =
        big.dirtyCount === Infinity ? mayPass : big.dirtyCount > 0 && partsLeft > 0 && (isLocked || !big.wholeMs);
      const run = async (): Promise<StepResult> => {
        const { parts, hasWritten } = await big.step(this.feed);
        followed.hasWritten ||= hasWritten;
        if (hasWritten) await this.reportRepair(followed);
        if (big.hasEnded) state.endBigKey(followed);
        return { done: parts, next: big.hasEnded ? [] : stepOf(followed, partsLeft - Math.max(1, parts)) };
      };
      return isDue && state.follows(slotOfKey(big.key)) ? [{ keys: [], expectedMs: big.wholeMs, run }] : [];
    };
    const afterEach = (parts: number, since: number): Promise<void> | void =>
      isLocked ? undefined : this.throttle.paceMembers(parts, since, transfer.signal);
    await StepQueue.run({ ...this.queueOptions(timing), afterEach }, async (queue) => {
      for (const followed of state.bigKeysOf(slots)) {
        const { dirtyCount } = followed.big;
        for (const step of stepOf(followed, isLocked ? Infinity : dirtyCount < Infinity ? dirtyCount : 0)) {
          await queue.add(step);
        }
      }
    });
  }

  /** A big key repairs its copy as it compares it. */
  private async reportRepair(followed: FollowedKey): Promise<void> {
    const { database, key, isExpiring } = followed.big;
    if (!followed.shouldBeEqual || isExpiring || this.transfer.onRepair === undefined) return;
    await this.barrier();
    if (followed.shouldBeEqual) await this.repairs.allow(database, [{ key, kind: 'value' }]);
    followed.shouldBeEqual = false;
  }

  private copyStep(page: Page, mayExist: boolean): Step {
    const { state, source, transfer } = this;
    const stepOf = (keys: readonly Buffer[], copy: () => Promise<CopyResult>, expectedMs?: number): Step => ({
      keys,
      expectedMs,
      run: async () => {
        const { copied, absent = [], big = [], rest = [] } = await copy();
        if (mayExist && absent.length > 0) await this.removeCopies({ database: page.database, keys: absent });
        for (const key of big) state.addBigKey(key);
        if (mayExist) for (const key of keys) if (!state.isBig(page.database, key)) state.sinkWrote(key);
        return {
          done: copied + big.length,
          next: rest.map((more) => stepOf(more.keys, () => more.copy(), more.expectedMs)),
        };
      },
    });
    return stepOf(page.keys, () => transfer.sink.copy(source, page, mayExist));
  }

  private compareStep(page: Page, onDifference?: () => void): Step {
    const { state, source, transfer } = this;
    const run = async (): Promise<StepResult> => {
      const found = await transfer.sink.compare(source, page);
      // Nothing is copied meanwhile, so after the barrier a key that was written is dirty.
      if (found.length > 0) await this.barrier([...new Set(found.map(({ key }) => slotOfKey(key)))]);
      const [unexplained, outdated]: [Difference[], Buffer[]] = [[], []];
      for (const difference of found) {
        const slot = slotOfKey(difference.key);
        if (state.isOutdated(slot)) outdated.push(difference.key);
        else if (difference.kind === 'evicted') continue;
        // A write to a namesake in another database explains nothing.
        else if (state.follows(slot) && !state.dirty.has(slot, difference.key, page.database)) {
          unexplained.push(difference);
        }
      }
      if (unexplained.length > 0) {
        await this.repairs.allow(page.database, unexplained);
        for (const { key } of unexplained) state.markDirty(key);
        onDifference?.();
      }
      // Copied here and now. As dirty keys they would count as writes, which the copy cannot catch up with.
      const next = [...this.pagesOf(outdated, [page.database])].map((some) => uncounted(this.copyStep(some, true)));
      return { done: page.keys.length, next };
    };
    return { keys: page.keys, run };
  }

  /** Written keys are not held to the rate: a copy that falls behind the writes only has more to do. */
  private queueOptions({ deadline }: Timing): StepQueueOptions {
    const { clock, signal } = this.transfer;
    const afterEach = deadline === undefined ? () => this.throttle.checkpoint(signal) : undefined;
    return { clock, concurrency: () => concurrencyFor(this.source.roundTripMs), deadline, afterEach };
  }

  private countProgress(keys: number, since: number): Promise<void> {
    throwIfStopped(this.transfer.signal);
    this.pacedKeys += keys;
    return this.throttle.pace(keys, since, this.transfer.signal);
  }
}

/** For a step on keys that another step has counted. */
function uncounted(step: Step): Step {
  return { ...step, run: async () => ({ done: 0, next: (await step.run()).next?.map(uncounted) }) };
}

const MAX_REPAIRS_OF_A_KEY = 3;
const MAX_REMEMBERED_REPAIRS = 100_000;

/**
 * Decides whether to recopy keys that differ from their source though no write explains it: someone else changed them.
 */
class RepairPolicy<S extends Source> {
  private readonly counts = new Map<string, number>();

  constructor(
    private readonly transfer: Transfer<S>,
    private readonly source: S,
  ) {}

  /** Fails unless these copies may be made again. */
  async allow(database: number, differences: readonly Difference[]): Promise<void> {
    const { sink, onRepair } = this.transfer;
    // A flush or an eviction would explain the difference, so it is reported first.
    await allEnded([sink.confirmIntact(differences.map(({ key }) => slotOfKey(key))), this.source.confirmIntact()]);
    if (this.counts.size > MAX_REMEMBERED_REPAIRS) this.counts.clear();
    for (const difference of differences) {
      const name = difference.key.toString('latin1');
      const repairs = (this.counts.get(name) ?? 0) + 1;
      if (onRepair === undefined || repairs > MAX_REPAIRS_OF_A_KEY) {
        throw this.differs(database, difference, differences.length - 1);
      }
      this.counts.set(name, repairs);
      onRepair(difference.key);
    }
  }

  private differs(database: number, { key, kind }: Difference, others: number): CodisError {
    const what = `key ${describeKey(key)} in database ${database}`;
    const cause = {
      missing: `lacks ${what}`,
      evicted: `has evicted ${what}`,
      extra: `has a stray ${what}`,
      type: `has another type for ${what}`,
      value: `has another value for ${what}`,
      ttl: `has another TTL for ${what}`,
    }[kind];
    const more = others > 0 ? `, and differs in at least ${formatNumber(others)} more` : '';
    const sides = `the copy differs from ${this.source.name}, and no write explains it`;
    return failed('copy-differs', `${sides}: ${this.transfer.sink.name} ${cause}${more}`, {
      hint: `the source still serves these slots and has all their keys; stop whatever changes keys on ${this.transfer.sink.name}`,
    });
  }
}
