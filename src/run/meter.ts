import type { MoveProgress, MoveTotals, Phase, Reporter } from '../model/progress.js';
import { RecentRate } from './recent-rate.js';
import { Steering } from './steering.js';
import type { Lane } from './steering.js';
import { NO_COUNTS, Tally } from './tally.js';
import type { Counts } from './tally.js';
import { LIGHT_WORK_PER_KEY } from './work-left.js';

const LOAD_WINDOW_MS = 1000;

/** What the meters of all the lanes of a run have in common. */
interface Shared {
  tally: Tally;
  /** Keys that have moved, and that the rate has yet to allow for, as of `owedAt`. */
  owedKeys: number;
  owedAt: number;
  load: RecentRate;
  laterMoves: number;
  lanesAtWork: number;
  /** When each wait between waves began that lasts now. */
  waitsSince: number[];
  /** When a wait between waves began that was cut short, so that the next one is only the rest of it. */
  cutWaitSince?: number;
}

/**
 * Counts a move, and holds it to its pace. The `pace` methods, `checkpoint` and `betweenWaves` are its safe points:
 * there it may wait for hours, lend the product's lock, or throw `interrupted`. Never call one with a slot locked, or
 * between a check and the deletion that relies on it.
 */
export class Meter {
  constructor(
    private readonly report: Pick<Reporter, 'progress'>,
    private readonly steering = new Steering({}),
    private readonly lane: Lane = steering.mainLane,
    private readonly shared: Shared = {
      tally: new Tally(steering),
      owedKeys: 0,
      owedAt: 0,
      load: new RecentRate(LOAD_WINDOW_MS),
      laterMoves: 0,
      lanesAtWork: 0,
      waitsSince: [],
    },
  ) {}

  get totals(): MoveTotals {
    return this.shared.tally.totals;
  }

  get progress(): MoveProgress {
    const { tally, lanesAtWork, waitsSince } = this.shared;
    const { heldFor, isAtRest, pacing } = this.steering;
    if (heldFor !== undefined && isAtRest) return tally.progress(heldFor);
    const pauseLeftMs = Math.max(0, ...waitsSince.map((since) => since + (pacing.pauseMs ?? 0) - performance.now()));
    return tally.progress(waitsSince.length >= Math.max(1, lanesAtWork) ? 'between-waves' : null, pauseLeftMs);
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
  get hasCutWait(): boolean {
    return this.shared.cutWaitSince !== undefined;
  }

  /** Begins to count another move, or the rest of one that an earlier run took as far as `earlier`. */
  restarted(earlier?: Counts): Meter {
    this.shared.tally = new Tally(this.steering, earlier ?? { ...NO_COUNTS, percent: this.progress.percent });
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

  /** Work that runs beside other work needs a meter of its own: a run is at rest only when each part of it is. */
  async inLane<T>(work: (meter: Meter) => Promise<T>): Promise<T> {
    const { report, steering, shared } = this;
    shared.tally.lanes = ++shared.lanesAtWork;
    try {
      return await steering.branch(this.lane, (lane) => work(new Meter(report, steering, lane, shared)));
    } finally {
      shared.tally.lanes = Math.max(1, --shared.lanesAtWork);
    }
  }

  /**
   * Says which phases the move has, before any key is counted; otherwise it has only `move`. With `follow` it is a
   * cutover, whose slots switch at once. With only `verify`, the compared keys are its `keysDone`.
   */
  expectPhases(phases: readonly Phase[]): void {
    this.shared.tally.phases = phases;
  }

  /** Sets what remains to be done. */
  expect(slots: number, keys: number): void {
    this.shared.tally.expect(slots, keys, this.shared.laterMoves);
    this.publish();
  }

  /** Corrects an estimate, up or down. */
  expectMoreKeys(keys: number): void {
    this.shared.tally.expectMore(keys);
  }

  enter(phase: Phase): void {
    if (this.shared.tally.enter(phase)) this.shared.load.reset();
    this.publish();
  }

  addSlots(slots: number): void {
    this.shared.tally.add('switch', slots);
    this.publish();
  }

  /** Counts keys without waiting, so it may be called with a slot locked. */
  addKeys(keys: number): void {
    this.shared.tally.add('copy', keys);
    this.publish();
  }

  /** Counts compared keys without waiting. */
  addCompared(keys: number): void {
    this.shared.tally.add('compare', keys);
    this.publish();
  }

  /** For keys whose copies were given up, and which will be counted again. */
  takeBackKeys(keys: number): void {
    this.shared.tally.takeBack(keys);
  }

  addEvicted(keys: number): void {
    const { tally } = this.shared;
    tally.evicted = (tally.evicted ?? 0) + keys;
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
    this.shared.tally.add('purge', keys);
    this.publish();
    return this.throttle(keys / LIGHT_WORK_PER_KEY, since, signal);
  }

  /** Holds the members of a big key to ten times the rate. They are not counted: their key is. */
  paceMembers(count: number, since: number, signal: AbortSignal): Promise<void> {
    this.publish();
    return this.throttle(count / LIGHT_WORK_PER_KEY, since, signal);
  }

  /** A safe point for long work that moves no keys. It costs nothing unless the run is held or stopped. */
  checkpoint(signal: AbortSignal): Promise<void> {
    return this.steering.rest(this.lane, signal);
  }

  /** Waits out `--pause`, which may be changed meanwhile. */
  async betweenWaves(signal: AbortSignal): Promise<void> {
    const { steering, shared } = this;
    const since = shared.cutWaitSince ?? performance.now();
    shared.cutWaitSince = undefined;
    shared.tally.endWave();
    if (!steering.pacing.pauseMs) return this.checkpoint(signal);
    shared.waitsSince.push(since);
    try {
      this.publish();
      await steering.rest(this.lane, signal, () => since + (steering.pacing.pauseMs ?? 0) - performance.now());
    } catch (error) {
      shared.cutWaitSince = since;
      throw error;
    } finally {
      shared.waitsSince.splice(shared.waitsSince.indexOf(since), 1);
    }
  }

  publish(): void {
    this.report.progress(this.progress);
  }

  private throttle(keys: number, since: number, signal: AbortSignal): Promise<void> {
    this.payUntil(since);
    this.shared.owedKeys += keys;
    this.shared.load.add(keys);
    return this.steering.rest(this.lane, signal, () => this.payUntil(performance.now()));
  }

  /** Takes off the keys that the rate allows up to `time`, and gives how long the rest will take. */
  private payUntil(time: number): number {
    const { shared } = this;
    const keysPerMs = (this.steering.rate ?? Infinity) / 1000;
    const allowed = keysPerMs === Infinity ? Infinity : Math.max(0, time - shared.owedAt) * keysPerMs;
    shared.owedKeys = Math.max(0, shared.owedKeys - allowed);
    shared.owedAt = Math.max(shared.owedAt, time);
    return shared.owedKeys / keysPerMs;
  }
}
