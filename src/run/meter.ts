import type { MoveProgress, MoveTotals, Phase, Reporter } from '../model/progress.js';
import { LIGHT_WORK_PER_KEY, NO_COUNTS, ProgressTracker, RecentRate } from './progress.js';
import type { ProgressCounts } from './progress.js';
import { Steering } from './steering.js';
import type { Lane } from './steering.js';

const LOAD_WINDOW_MS = 1000;

/** What the meters of all the lanes of a run have in common. */
interface Shared {
  tracker: ProgressTracker;
  /** A leaky bucket: the keys that have moved ahead of the rate limit, as of `drainedAt`. */
  bucketKeys: number;
  drainedAt: number;
  load: RecentRate;
  laterMoves: number;
  activeLanes: number;
  /** The start of each wait between waves that is in progress. */
  waitsSince: number[];
  /** The start of a wait between waves that was interrupted. The next wait lasts only for the remainder. */
  interruptedWaitSince?: number;
}

/**
 * Counts the progress of a move, and throttles it. The `pace` methods, `checkpoint` and `betweenWaves` are its safe
 * points: there it may wait for hours, lend the product's lock, or throw `interrupted`. Never call one with a slot
 * locked, or between a check and the deletion that relies on it.
 */
export class Meter {
  constructor(
    private readonly report: Pick<Reporter, 'progress'>,
    private readonly steering = new Steering({}),
    private readonly lane: Lane = steering.mainLane,
    private readonly shared: Shared = {
      tracker: new ProgressTracker(steering),
      bucketKeys: 0,
      drainedAt: 0,
      load: new RecentRate(LOAD_WINDOW_MS),
      laterMoves: 0,
      activeLanes: 0,
      waitsSince: [],
    },
  ) {}

  get totals(): MoveTotals {
    return this.shared.tracker.totals;
  }

  get progress(): MoveProgress {
    const { tracker, activeLanes, waitsSince } = this.shared;
    const { heldFor, isAtSafePoint, pacing } = this.steering;
    if (heldFor !== undefined && isAtSafePoint) return tracker.progress(heldFor);
    const pauseLeftMs = Math.max(0, ...waitsSince.map((since) => since + (pacing.pauseMs ?? 0) - performance.now()));
    return tracker.progress(waitsSince.length >= Math.max(1, activeLanes) ? 'between-waves' : null, pauseLeftMs);
  }

  /** The lowest `--rate` that would allow the present phase's speed. */
  get load(): number {
    return this.shared.load.perSecond;
  }

  /** Whether the next safe point will wait for someone else. */
  get isHeld(): boolean {
    return this.steering.heldFor !== undefined;
  }

  /** Whether a failure has cut a wait between waves short. `betweenWaves` then waits out the rest. */
  get hasInterruptedWait(): boolean {
    return this.shared.interruptedWaitSince !== undefined;
  }

  /** Begins to count another move, or the rest of one that an earlier run took as far as `earlier`. */
  restarted(earlier?: ProgressCounts): Meter {
    this.shared.tracker = new ProgressTracker(
      this.steering,
      earlier ?? { ...NO_COUNTS, percent: this.progress.percent },
    );
    return this;
  }

  /** Runs a move that `count` others will follow, so that `percent` leaves room for them. */
  async beforeOtherMoves<T>(count: number, move: () => Promise<T>): Promise<T> {
    this.shared.laterMoves += count;
    try {
      return await move();
    } finally {
      this.shared.laterMoves -= count;
    }
  }

  /** Concurrent work needs a meter of its own: a run is at a safe point only when each of its lanes is. */
  async inLane<T>(work: (meter: Meter) => Promise<T>): Promise<T> {
    const { report, steering, shared } = this;
    shared.tracker.lanes = ++shared.activeLanes;
    try {
      return await steering.branch(this.lane, (lane) => work(new Meter(report, steering, lane, shared)));
    } finally {
      shared.tracker.lanes = Math.max(1, --shared.activeLanes);
    }
  }

  /**
   * Says which phases the move has, before any key is counted; otherwise it has only `move`. With `follow` it is a
   * cutover, whose slots switch at once. With only `verify`, the compared keys are its `keysDone`.
   */
  expectPhases(phases: readonly Phase[]): void {
    this.shared.tracker.phases = phases;
  }

  /** Sets what remains to be done. */
  expect(slots: number, keys: number): void {
    this.shared.tracker.expect(slots, keys, this.shared.laterMoves);
    this.publish();
  }

  /** Corrects an estimate, up or down. */
  expectMoreKeys(keys: number): void {
    this.shared.tracker.expectMore(keys);
  }

  enter(phase: Phase): void {
    if (this.shared.tracker.enter(phase)) this.shared.load.reset();
    this.publish();
  }

  addSlots(slots: number): void {
    this.shared.tracker.add('switch', slots);
    this.publish();
  }

  /** Counts keys without waiting, so it may be called with a slot locked. */
  addKeys(keys: number): void {
    this.shared.tracker.add('copy', keys);
    this.publish();
  }

  /** Counts compared keys without waiting. */
  addCompared(keys: number): void {
    this.shared.tracker.add('compare', keys);
    this.publish();
  }

  /** For keys whose copies were given up, and which will be counted again. */
  takeBackKeys(keys: number): void {
    this.shared.tracker.takeBack(keys);
  }

  addEvicted(keys: number): void {
    const { tracker } = this.shared;
    tracker.evicted = (tracker.evicted ?? 0) + keys;
  }

  /** Under a rate, a batch is a tenth of a second's worth, so that the load is even. Ask again for each batch. */
  batchSize(most: number): number {
    const { rate } = this.steering;
    return rate === undefined ? most : Math.max(1, Math.min(most, Math.floor(rate / 10)));
  }

  /** Counts a batch that began at `since`, and waits out its share of the rate. */
  pace(keys: number, since: number, signal: AbortSignal): Promise<void> {
    this.addKeys(keys);
    return this.throttle(keys, since, signal);
  }

  /** As `pace`, for keys that were compared. They go at up to ten times the rate. */
  paceCompared(keys: number, since: number, signal: AbortSignal): Promise<void> {
    this.addCompared(keys);
    return this.throttle(keys / LIGHT_WORK_PER_KEY, since, signal);
  }

  /** As `paceCompared`, for keys that were deleted from the source. */
  pacePurged(keys: number, since: number, signal: AbortSignal): Promise<void> {
    this.shared.tracker.add('purge', keys);
    this.publish();
    return this.throttle(keys / LIGHT_WORK_PER_KEY, since, signal);
  }

  /** Limits the members of a big key to ten times the rate. They are not counted: their key is. */
  paceMembers(count: number, since: number, signal: AbortSignal): Promise<void> {
    this.publish();
    return this.throttle(count / LIGHT_WORK_PER_KEY, since, signal);
  }

  /** A safe point for long work that moves no keys. It costs nothing unless the run is held or stopped. */
  checkpoint(signal: AbortSignal): Promise<void> {
    return this.steering.safePoint(this.lane, signal);
  }

  /** Waits out `--pause`, which may be changed meanwhile. */
  async betweenWaves(signal: AbortSignal): Promise<void> {
    const { steering, shared } = this;
    const since = shared.interruptedWaitSince ?? performance.now();
    shared.interruptedWaitSince = undefined;
    shared.tracker.endWave();
    if (!steering.pacing.pauseMs) return this.checkpoint(signal);
    shared.waitsSince.push(since);
    try {
      this.publish();
      await steering.safePoint(this.lane, signal, () => since + (steering.pacing.pauseMs ?? 0) - performance.now());
    } catch (error) {
      shared.interruptedWaitSince = since;
      throw error;
    } finally {
      shared.waitsSince.splice(shared.waitsSince.indexOf(since), 1);
    }
  }

  publish(): void {
    this.report.progress(this.progress);
  }

  private throttle(keys: number, since: number, signal: AbortSignal): Promise<void> {
    this.drainBucket(since);
    this.shared.bucketKeys += keys;
    this.shared.load.add(keys);
    return this.steering.safePoint(this.lane, signal, () => this.drainBucket(performance.now()));
  }

  /** Drains the bucket at the rate limit up to `time`, and returns the milliseconds until it is empty. */
  private drainBucket(time: number): number {
    const { shared } = this;
    const keysPerMs = (this.steering.rate ?? Infinity) / 1000;
    const allowed = keysPerMs === Infinity ? Infinity : Math.max(0, time - shared.drainedAt) * keysPerMs;
    shared.bucketKeys = Math.max(0, shared.bucketKeys - allowed);
    shared.drainedAt = Math.max(shared.drainedAt, time);
    return shared.bucketKeys / keysPerMs;
  }
}
