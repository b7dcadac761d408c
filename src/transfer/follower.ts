/**
 * Keeps the sink equal to one source while the source serves. The feed starts before the scan, so each key is seen by
 * the scan, the feed, or both. What is copied is a key's state and never a command, so any retry is safe.
 * Call one method at a time: two copies of a key that were under way together could land in the wrong order.
 */
import { sum } from '../model/quantities.js';
import { SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { throwIfStopped } from '../model/stop.js';
import { Backpressure } from './backpressure.js';
import { CopyState } from './copy-state.js';
import type { FollowedKey } from './copy-state.js';
import type { DirtyKeys } from './dirty-keys.js';
import type { CopyResult, Difference, Feed, Page, Source, Throttle, Transfer } from './interfaces.js';
import { inPages, PAGE_KEYS, Pipeline, widthFor } from './pipeline.js';
import type { PipelineOptions, Step, StepResult } from './pipeline.js';
import { Repairs } from './repairs.js';
import { Witness } from './witness.js';

/** The most written keys that are in memory as buffers. */
const BATCH_KEYS = 20_000;
/** A scan takes its turn again after this many written keys. */
const KEYS_PER_TURN = 10_000;
/** A big key's pass can take minutes, so it and the other keys take turns of this length. */
const TURN_MS = 250;
/** A backlog of this size takes one step, so another round would gain nothing. */
const SMALL_BACKLOG = 250;
/** Rounds of one catch-up after which a big key needs a whole pass. Clients can make new ones for ever. */
const MOST_RESTARTS = 5;
const FOLLOW_INTERVAL_MS = 50;
/** Only a barrier shows that an idle feed has broken. */
const BARRIER_INTERVAL_MS = 500;

/** Under a lock there is a deadline and no safe point. */
type Timing = Pick<PipelineOptions, 'deadline'>;

export class Follower<S extends Source> {
  readonly state: CopyState;
  readonly witness: Witness<S>;
  readonly backpressure: Backpressure;
  /** That of the lane in which it works just now. */
  throttle: Throttle;
  /** The feed of the sink, while it has one. */
  sinkFeed: Feed | undefined;
  /** By slot, the keys that the last comparison went through. */
  readonly compared = new Uint32Array(SLOT_COUNT);
  /** By slot, the keys that have been counted as progress. */
  private readonly counted = new Uint32Array(SLOT_COUNT);
  private pacedKeys = 0;
  private readonly repairs: Repairs<S>;
  private lastRoundAt = -Infinity;
  private feed!: Feed;

  constructor(
    private readonly transfer: Transfer<S>,
    readonly source: S,
    dirtyBytes: number,
  ) {
    this.state = new CopyState(dirtyBytes);
    this.witness = new Witness(transfer, this);
    this.repairs = new Repairs(transfer, source);
    this.backpressure = new Backpressure(transfer.clock);
    this.throttle = transfer.throttle;
    this.state.set(source.slots, 'new');
    this.state.set(this.own(transfer.stale ?? []), 'stale');
    this.state.set(this.own(transfer.switched ?? []), 'switched');
  }

  async start(): Promise<void> {
    this.feed = await this.source.watch((write) => this.state.sourceWrote(write) && this.backpressure.addWrite());
  }

  /** The copies of slots that have not switched will be made again, so they are no progress. */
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
      return this.count(keys, since);
    };
    await this.scan(slots, pace, {
      found: (slot) => void (counted[slot] = (counted[slot] ?? 0) + 1),
      step: (page) => this.copyStep(page, false),
    });
  }

  /** Compares each key of the source with its copy. In a stale slot differences are expected, and are copied. */
  async compare(wanted: readonly number[]): Promise<void> {
    const { state, compared, counted, transfer } = this;
    const slots = state.among(wanted, 'stale', 'copying');
    state.set(slots, 'comparing');
    for (const slot of slots) compared[slot] = 0;
    for (const followed of state.bigKeysOf(slots)) {
      followed.big.compare();
      followed.hasWritten = false;
    }
    let fresh = 0;
    const pace = async (keys: number, since: number): Promise<void> => {
      const found = fresh;
      fresh = 0;
      if (found > 0) await this.count(found, since);
      await this.throttle.paceCompared(keys, since, transfer.signal);
    };
    await this.scan(slots, pace, {
      found(slot) {
        const seen = (compared[slot] = (compared[slot] ?? 0) + 1);
        if (!state.isOutdated(slot) || seen <= (counted[slot] ?? 0)) return;
        counted[slot] = seen;
        fresh++;
      },
      step: (page) => this.compareStep(page),
    });
  }

  /** Takes keys that the sink has. It only reads, so it may be called beside any other method. */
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
      await this.round();
      isBehind = this.state.backlogBeforeLock(this.source.slots) > SMALL_BACKLOG;
    }
  }

  /** Copies and compares what was written, round after round, until little is left or the rounds stop shrinking. */
  async catchUp(slots: readonly number[]): Promise<void> {
    const { state } = this;
    await this.barrier();
    for (let before = Infinity, restarts = 0; restarts < MOST_RESTARTS;) {
      await this.finishPasses();
      await this.recopy(slots, {});
      await this.verify(slots, {});
      const left = state.backlogBeforeLock(slots);
      if (left === Infinity) restarts++;
      else if (left <= SMALL_BACKLOG || left >= before * 0.8) return;
      before = left;
    }
  }

  /** For locked slots: copies the last written keys. False if they cannot all be done by the deadline. */
  async copyLastKeys(slots: readonly number[], deadline: number): Promise<boolean> {
    await this.barrier(slots);
    // A whole pass is never begun under a lock.
    if (this.state.backlog(slots) === Infinity) return false;
    return (await this.recopy(slots, { deadline })) && this.state.bigKeysOf(slots).every(({ big }) => !big.backlog);
  }

  /** Compares the keys whose copies have been written. False if one differs, or some were left for lack of time. */
  async verify(slots: readonly number[], timing: Timing): Promise<boolean> {
    const { state } = this;
    await this.sinkFeed?.barrier();
    let isEqual = true;
    const unstarted = await Pipeline.run(this.options(timing), async (pipeline) => {
      for (const keys of state.unverified.takeInBatches(slots, BATCH_KEYS)) {
        for (const { big, hasWritten } of keys.flatMap((key) => state.findBigKeys(slotOfKey(key), key))) {
          if (!hasWritten && !big.isExpiring) big.compare();
        }
        for (const page of this.pagesOf(keys, state.databases)) {
          await pipeline.add(this.compareStep(page, () => (isEqual = false)));
        }
      }
    });
    for (const followed of state.bigKeysOf(slots)) followed.hasWritten = false;
    for (const key of unstarted.flatMap((step) => step.keys)) state.sinkWrote(key);
    return isEqual && unstarted.length === 0;
  }

  /** The keys in each of the databases, without those that go in parts. */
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

  /** A feed may not name the database of a write. Gives the databases that were not known before. */
  async findDatabases(): Promise<number[]> {
    const { databases } = this.state;
    const found = (await this.source.databases()).filter((database) => !databases.has(database));
    for (const database of found) databases.add(database);
    return found;
  }

  /** A key is also gone from a source that has just been flushed, and its copy is then the last. The barrier fails then. */
  async removeCopies(page: Page): Promise<void> {
    await this.barrier();
    await this.transfer.sink.remove(page, this.source);
  }

  /** Gives each key of the slots to a step, unless it waits to be copied again. It advances whatever is written. */
  private async scan(
    slots: readonly number[],
    pace: (keys: number, since: number) => Promise<void>,
    visitor: { found(slot: number): void; step(page: Page): Step },
  ): Promise<void> {
    const { state, transfer } = this;
    if (slots.length === 0) return;
    const size = (): number => this.throttle.batchSize(PAGE_KEYS);
    const width = (): number => (size() < PAGE_KEYS ? 1 : widthFor(this.source.roundTripMs));
    await Pipeline.run({ clock: transfer.clock, width, afterEach: pace }, async (pipeline) => {
      for await (const { database, keys } of this.source.scan(slots)) {
        state.databases.add(database);
        let skipped = 0;
        const due = keys.filter((key) => {
          const slot = slotOfKey(key);
          if (!state.follows(slot)) return false;
          visitor.found(slot);
          const isDue = !state.dirty.has(slot, key) && !state.isBig(database, key);
          if (!isDue) skipped++;
          return isDue;
        });
        for (const some of inPages(due, size)) {
          // A round may have found some of them to be big meanwhile.
          for (const page of this.pagesOf(some, [database])) await pipeline.add(visitor.step(page));
          await this.relieve(pipeline);
        }
        await pace(skipped, transfer.clock.now());
        await this.relieve(pipeline);
        if (!slots.some((slot) => state.follows(slot))) return;
      }
    });
    await this.finishPasses();
  }

  /** Lets the written keys have a turn, if they are many. */
  private async relieve(scan: Pipeline): Promise<void> {
    const { state, transfer } = this;
    const areBigKeysDue = state.hasBigKeys && transfer.clock.now() - this.lastRoundAt > TURN_MS;
    if (!state.isOverHighWater && !areBigKeysDue) return;
    await scan.finish();
    await this.finishPasses();
    const isOver = state.isOverHighWater;
    const since = transfer.clock.now();
    await this.round(isOver ? KEYS_PER_TURN : 0);
    if (isOver && this.backpressure.isStarvedAfter(transfer.clock.now() - since)) state.giveUpBusiestSlots();
  }

  /** Only those that are due now, since others can keep coming. */
  private async finishPasses(): Promise<void> {
    const { state, source } = this;
    const inPass = (): FollowedKey[] => state.bigKeysOf(source.slots).filter(({ big }) => big.backlog === Infinity);
    for (let due = new Set(inPass()); due.size > 0; due = new Set(inPass().filter((key) => due.has(key)))) {
      await this.round(state.isOverHighWater ? KEYS_PER_TURN : 0);
    }
  }

  /** One turn for the big keys, and one for about `mostKeys` others, from the busiest slots. */
  private async round(mostKeys = 5 * KEYS_PER_TURN): Promise<void> {
    const { state, source } = this;
    await this.stepBigKeys(source.slots, {});
    let taken = 0;
    const busiest = state.dirty.busiestSlots().filter((slot) => {
      const fits = taken < mostKeys;
      taken += state.dirty.count([slot]);
      return fits;
    });
    await this.recopyKeys(busiest, {});
    const followed = source.slots.filter((slot) => state.follows(slot));
    if (state.isOverHighWater || state.unverified.count(followed) > PAGE_KEYS) await this.verify(followed, {});
    await this.witness.check();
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
    const unstarted = await Pipeline.run(this.options(timing), async (pipeline) => {
      for (const keys of state.dirty.takeInBatches(slots, BATCH_KEYS)) {
        copied += keys.length;
        const known = [...state.databases];
        // Asked beside the keys, to save a round trip.
        const finding = this.findDatabases();
        finding.catch(() => undefined);
        for (const page of this.pagesOf(keys, known)) await pipeline.add(this.copyStep(page, true));
        await finding;
        const added = [...state.databases].filter((database) => !known.includes(database));
        for (const page of this.pagesOf(keys, added)) await pipeline.add(this.copyStep(page, true));
        // The next batch may have a key of this one again.
        await pipeline.finish();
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
      const isDue = big.backlog === Infinity ? mayPass : big.backlog > 0 && partsLeft > 0 && (isLocked || !big.wholeMs);
      const run = async (): Promise<StepResult> => {
        const { parts, hasWritten } = await big.step(this.feed);
        followed.hasWritten ||= hasWritten;
        if (big.hasEnded) state.endBigKey(followed);
        return { done: parts, next: big.hasEnded ? [] : stepOf(followed, partsLeft - Math.max(1, parts)) };
      };
      return isDue && state.follows(slotOfKey(big.key)) ? [{ keys: [], expectedMs: big.wholeMs, run }] : [];
    };
    const afterEach = (parts: number, since: number): Promise<void> | void =>
      isLocked ? undefined : this.throttle.paceMembers(parts, since, transfer.signal);
    await Pipeline.run({ ...this.options(timing), afterEach }, async (pipeline) => {
      for (const followed of state.bigKeysOf(slots)) {
        const { backlog } = followed.big;
        for (const step of stepOf(followed, isLocked ? Infinity : backlog < Infinity ? backlog : 0)) {
          await pipeline.add(step);
        }
      }
    });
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
        else if (state.follows(slot) && !state.dirty.has(slot, difference.key)) unexplained.push(difference);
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
  private options({ deadline }: Timing): PipelineOptions {
    const { clock, signal } = this.transfer;
    const afterEach = deadline === undefined ? () => this.throttle.checkpoint(signal) : undefined;
    return { clock, width: () => widthFor(this.source.roundTripMs), deadline, afterEach };
  }

  private count(keys: number, since: number): Promise<void> {
    throwIfStopped(this.transfer.signal);
    this.pacedKeys += keys;
    return this.throttle.pace(keys, since, this.transfer.signal);
  }
}

/** For a step on keys that another step has counted. */
function uncounted(step: Step): Step {
  return { ...step, run: async () => ({ done: 0, next: (await step.run()).next?.map(uncounted) }) };
}
