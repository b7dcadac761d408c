import type { MoveProgress, MoveTotals, Reporter } from '../model/progress.js';
import { Steering, type Lane } from './steering.js';
import { Tally, type Counts } from './tally.js';

/** What the meters of all the lanes of a run have in common. */
interface Shared {
  tally: Tally;
  /** Keys that have moved, and that the rate has yet to allow for, as of `owedAt`. */
  owedKeys: number;
  owedAt: number;
  lanesAtWork: number;
  lanesBetweenWaves: number;
  /** When a wait between waves began that was cut short, so that the next one is only the rest of it. */
  cutWaitSince?: number;
}

/**
 * Counts a move, and holds it to its pace. `pace`, `checkpoint` and `betweenWaves` are its safe points: there it may
 * wait for hours, lend the product's lock, or throw `interrupted`. Never call one with a slot locked, or between a
 * check and the deletion that relies on it.
 */
export class Meter {
  constructor(
    private readonly report: Pick<Reporter, 'progress'>,
    private readonly steering = new Steering({}),
    private readonly lane: Lane = steering.mainLane,
    private readonly shared: Shared = {
      tally: new Tally(),
      owedKeys: 0,
      owedAt: 0,
      lanesAtWork: 0,
      lanesBetweenWaves: 0,
    },
  ) {}

  get totals(): MoveTotals {
    return this.shared.tally.totals;
  }

  get progress(): MoveProgress {
    const { tally, lanesAtWork, lanesBetweenWaves } = this.shared;
    const { heldFor, isAtRest } = this.steering;
    if (heldFor !== undefined && isAtRest) return tally.progress(heldFor);
    return tally.progress(lanesBetweenWaves >= Math.max(1, lanesAtWork) ? 'between-waves' : null);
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
    this.shared.tally = new Tally(earlier);
    return this;
  }

  /** Work that runs beside other work needs a meter of its own: a run is at rest only when each part of it is. */
  async inLane<T>(work: (meter: Meter) => Promise<T>): Promise<T> {
    const { report, steering, shared } = this;
    shared.lanesAtWork++;
    try {
      return await steering.branch(this.lane, (lane) => work(new Meter(report, steering, lane, shared)));
    } finally {
      shared.lanesAtWork--;
    }
  }

  /** Sets what remains to be done. */
  expect(slots: number, keys: number): void {
    this.shared.tally.expect(slots, keys);
    this.publish();
  }

  /** Corrects an estimate, up or down. */
  expectMoreKeys(keys: number): void {
    this.shared.tally.expectMore(keys);
  }

  enter(phase: MoveProgress['phase']): void {
    this.shared.tally.phase = phase;
    this.publish();
  }

  addSlots(slots: number): void {
    this.shared.tally.add(slots, 0);
    this.publish();
  }

  /** Counts keys without waiting, so it may be called with a slot locked. */
  addKeys(keys: number): void {
    this.shared.tally.add(0, keys);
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
  async pace(keys: number, since: number, signal: AbortSignal): Promise<void> {
    this.addKeys(keys);
    this.payUntil(since);
    this.shared.owedKeys += keys;
    await this.steering.rest(this.lane, signal, () => this.payUntil(performance.now()));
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
    if (!steering.pacing.pauseMs) return this.checkpoint(signal);
    shared.lanesBetweenWaves++;
    try {
      this.publish();
      await steering.rest(this.lane, signal, () => since + (steering.pacing.pauseMs ?? 0) - performance.now());
    } catch (error) {
      shared.cutWaitSince = since;
      throw error;
    } finally {
      shared.lanesBetweenWaves--;
    }
  }

  publish(): void {
    this.report.progress(this.progress);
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
