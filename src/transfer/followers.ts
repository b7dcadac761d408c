/**
 * The followers of all the sources of a transfer. While one does a phase's work, the others keep their copies current.
 */
import pLimit from 'p-limit';
import { hasCode } from '../model/errors.js';
import { sum } from '../model/quantities.js';
import { SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import type { SlotState } from './copy-state.js';
import { Follower } from './follower.js';
import type { BigKey, CopyStatus, Feed, Source, Transfer } from './interfaces.js';
import { concurrencyFor, inPages, SETTLED_KEYS, StepQueue } from './step-queue.js';
import { slowestKey } from './switch-wave.js';

/** Memory for the names of dirty keys: about 170,000 for one source. The heap grows to several times this. */
const DIRTY_BYTES = { ofAllSources: 48 * 1024 * 1024, ofOne: 16 * 1024 * 1024, minimum: 4 * 1024 * 1024 };
/** How long the end of a transfer chases the writes to a big key. */
const LAST_PARTS_MS = 2000;
const HIGH_WATER_POLL_MS = 10;
/** Clients can keep the dirty keys over the mark for ever, and the scan must still end. */
const MAX_HIGH_WATER_WAIT_MS = 1000;

export class Followers<S extends Source> implements CopyStatus {
  readonly all: readonly Follower<S>[];
  /** The transfer, with a signal that also aborts when any follower fails. */
  readonly transfer: Transfer<S>;
  private readonly failure = new AbortController();
  private readonly bySlot = new Array<Follower<S> | undefined>(SLOT_COUNT).fill(undefined);
  private sinkFeed: Feed | undefined;

  private constructor(given: Transfer<S>) {
    const { sources } = given;
    const { ofAllSources, ofOne, minimum } = DIRTY_BYTES;
    const dirtyBytes = given.dirtyBytes ?? Math.min(ofOne, Math.max(minimum, ofAllSources / sources.length));
    this.transfer = { ...given, signal: AbortSignal.any([given.signal, this.failure.signal]) };
    this.all = sources.map((source) => new Follower(this.transfer, source, dirtyBytes));
    for (const follower of this.all) for (const slot of follower.source.slots) this.bySlot[slot] = follower;
  }

  static async start<S extends Source>(transfer: Transfer<S>): Promise<Followers<S>> {
    const followers = new Followers(transfer);
    await allEnded(followers.all.map((follower) => follower.start())).catch(async (error: unknown) => {
      await followers.close();
      throw error;
    });
    return followers;
  }

  remaining(): number[] {
    return this.slotsThatAre('new', 'stale', 'copying', 'comparing', 'ready');
  }

  ready(): number[] {
    return this.slotsThatAre('ready').filter((slot) => this.areReady([slot]));
  }

  stale(): number[] {
    return this.slotsThatAre('stale');
  }

  areReady(slots: readonly number[]): boolean {
    return slots.every(
      (slot) =>
        this.bySlot[slot] !== undefined && this.all.every(({ state }) => (state.of(slot) ?? 'ready') === 'ready'),
    );
  }

  compared(): number {
    return sum(this.all.map(({ compared }) => sum(compared)));
  }

  dirtyCount(slots?: readonly number[]): number {
    return sum(this.all.map(({ state, source }) => state.dirtyCount(slots ?? source.slots)));
  }

  slowestKey(slots: readonly number[]): BigKey | undefined {
    return slowestKey(this.all.map((follower) => ({ follower, slots })));
  }

  describeRates(): string {
    const busy = this.all.find(({ state, source }) => state.among(source.slots, 'stale').length > 0) ?? this.all[0];
    return busy === undefined ? '' : `on ${busy.source.name}, ${busy.backpressure.describe()}`;
  }

  copy(slots: readonly number[]): Promise<void> {
    return this.forEachFollower((follower) => follower.copy(slots));
  }

  /** Both ways: each key of a source against its copy, and each key of the sink against its source. */
  async compare(wanted: readonly number[]): Promise<void> {
    const slots = [...new Set(this.all.flatMap(({ state }) => state.among(wanted, 'stale', 'copying')))];
    if (slots.length === 0) return;
    await this.forEachFollower((follower) => follower.compare(slots));
    await this.catchUp(slots);
    await this.followWhile(() => this.findExtras(slots));
    await this.catchUp(slots);
    for (const { state } of this.all) state.set(state.among(slots, 'comparing'), 'ready');
  }

  forgetComparison(): void {
    for (const { state, source } of this.all) state.set(state.among(source.slots, 'ready'), 'copying');
  }

  catchUp(slots: readonly number[]): Promise<void> {
    return this.forEachFollower((follower) => follower.catchUp(follower.own(slots)), Infinity);
  }

  /** For a transfer with no switch. Says whether the sink now has every write that was acknowledged before the call. */
  async copyLastWrites(): Promise<boolean> {
    const { clock } = this.transfer;
    await this.catchUp(this.remaining());
    const finish = async (follower: Follower<S>): Promise<boolean> => {
      const { slots } = follower.source;
      await follower.barrier(slots);
      return follower.copyWritten(slots, clock.now() + LAST_PARTS_MS);
    };
    return !(await allEnded(this.all.map(finish))).includes(false) && this.areReady(this.remaining());
  }

  /** Call it before the comparison, so that a copy which is changed after it is compared again. */
  async watchSink(slots: readonly number[]): Promise<void> {
    this.setSinkFeed(
      await this.transfer.sink.watch?.([...new Set([...slots, ...this.ready()])], ({ key, database }) => {
        const slot = slotOfKey(key);
        for (const { state } of this.all) state.sinkWrote(key, slot, database);
      }),
    );
  }

  async unwatchSink(): Promise<void> {
    if (this.sinkFeed === undefined) return;
    this.forgetComparison();
    await this.sinkFeed.close();
    this.setSinkFeed(undefined);
  }

  /** Keeps the copies current while a task runs. The task must not write to the sink. */
  async followWhile<T>(task: () => Promise<T>): Promise<T> {
    const result = task();
    await this.allOrAbort([
      result,
      ...this.all.map((follower) => this.inLane(follower, () => follower.followUntil(result))),
    ]);
    return result;
  }

  /** Throws only to report a late write, which matters more than whatever else has ended the transfer. */
  async checkLateWrites(): Promise<void> {
    for (const check of await Promise.allSettled(this.all.map(({ lateWrites }) => lateWrites.finalCheck()))) {
      if (check.status === 'rejected' && hasCode(check.reason, 'late-write')) throw check.reason;
    }
  }

  async close(): Promise<void> {
    await Promise.allSettled([this.sinkFeed?.close(), ...this.all.map((follower) => follower.close())]);
  }

  /** One scan of the sink serves all the sources. */
  private async findExtras(slots: readonly number[]): Promise<void> {
    const { sink, clock, throttle, signal } = this.transfer;
    const concurrency = (): number => concurrencyFor(Math.max(...this.all.map(({ source }) => source.roundTripMs)));
    const afterEach = async (keys: number, since: number): Promise<void> => {
      await throttle.paceMembers(keys, since, signal);
      const until = clock.now() + MAX_HIGH_WATER_WAIT_MS;
      while (this.all.some(({ state }) => state.isOverHighWater) && clock.now() < until) {
        await clock.sleep(HIGH_WATER_POLL_MS);
        await throttle.checkpoint(signal);
      }
    };
    const outdated = slots.filter((slot) => this.all.some(({ state }) => state.isOutdated(slot)));
    const maxKeys = (): number => throttle.batchSize(SETTLED_KEYS);
    await StepQueue.run({ clock, concurrency, afterEach }, async (queue) => {
      let askedAt = clock.now();
      for await (const { database, keys: found, settled } of sink.scan(slots, maxKeys, outdated)) {
        if (settled !== undefined) await afterEach(sum(settled), askedAt);
        for (const keys of inPages(found)) {
          const run = async (): Promise<{ done: number }> => {
            const shares = [...this.byFollower(database, keys)];
            await allEnded(shares.map(([owner, own]) => owner.checkForExtras({ database, keys: own })));
            return { done: keys.length };
          };
          await queue.add({ keys, run });
        }
        await throttle.checkpoint(signal);
        askedAt = clock.now();
      }
    });
  }

  private byFollower(database: number, keys: readonly Buffer[]): Map<Follower<S>, readonly Buffer[]> {
    if (this.all.length === 1) return new Map([[this.all[0] as Follower<S>, keys]]);
    const { sourceOf } = this.transfer;
    const bySource = new Map(this.all.map((follower) => [follower.source, follower]));
    const shares = new Map<Follower<S>, Buffer[]>();
    for (const key of keys) {
      const follower = sourceOf ? bySource.get(sourceOf(database, key)) : this.bySlot[slotOfKey(key)];
      if (follower !== undefined && !shares.get(follower)?.push(key)) shares.set(follower, [key]);
    }
    return shares;
  }

  /** Each follower does the work once. It follows while it waits for its turn, and for the others. */
  private async forEachFollower(
    work: (follower: Follower<S>) => Promise<void>,
    max = this.transfer.parallel,
  ): Promise<void> {
    const [only] = this.all;
    if (this.all.length === 1 && only !== undefined) return work(only);
    const limit = pLimit(max ?? Infinity);
    const turns = this.all.map((follower) => {
      let [begin, end] = [(): void => undefined, (): void => undefined];
      const [begun, ended] = [new Promise<void>((done) => (begin = done)), new Promise<void>((done) => (end = done))];
      void limit(() => (begin(), ended));
      return { follower, begun, ended, end };
    });
    const allDone = Promise.all(turns.map(({ ended }) => ended));
    const take = async ({ follower, begun, end }: (typeof turns)[number]): Promise<void> => {
      await follower.followUntil(begun);
      await work(follower);
      end();
      await follower.followUntil(allDone);
    };
    await this.allOrAbort(turns.map((turn) => this.inLane(turn.follower, () => take(turn))));
  }

  /** A run counts as paused only when all its lanes are, so each concurrent task needs its own lane. */
  private async inLane<T>(follower: Follower<S>, work: () => Promise<T>): Promise<T> {
    const { throttle } = this.transfer;
    if (this.all.length === 1) return work();
    try {
      return await throttle.inLane((lane) => {
        follower.throttle = lane;
        return work();
      });
    } finally {
      follower.throttle = throttle;
    }
  }

  /**
   * After one task fails, the others stop at their next checkpoint. The first failure is thrown once all have ended.
   */
  private async allOrAbort(tasks: readonly Promise<unknown>[]): Promise<void> {
    const errors: unknown[] = [];
    const stopOthers = (error: unknown): void => {
      errors.push(error);
      this.failure.abort('a failure');
    };
    await Promise.all(tasks.map((task) => task.catch(stopOthers)));
    if (errors.length > 0) throw errors[0];
  }

  private setSinkFeed(feed: Feed | undefined): void {
    this.sinkFeed = feed;
    for (const follower of this.all) follower.sinkFeed = feed;
  }

  private slotsThatAre(...states: SlotState[]): number[] {
    return [...new Set(this.all.flatMap(({ state, source }) => state.among(source.slots, ...states)))];
  }
}
