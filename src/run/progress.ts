/** The progress of a move: its counts, its percentage and the time that is left. */
import type { MoveProgress, MoveTotals, Phase } from '../model/progress.js';
import { sum } from '../model/quantities.js';
import type { Steering } from './steering.js';

export type ProgressCounts = Pick<MoveProgress, 'slotsDone' | 'slotsTotal' | 'keysDone' | 'keysTotal'> &
  Partial<Pick<MoveProgress, 'percent' | 'keysPurged'>>;

export const NO_COUNTS: ProgressCounts = { slotsDone: 0, slotsTotal: 0, keysDone: 0, keysTotal: 0 };

const RATE_WINDOW_MS = 5000;

/**
 * The figures of one move. Its progress counts the whole move, and its totals only what this run did.
 *
 * Each piece of work raises `percent` by its share of the time that was left. So a new estimate, a new pace or a copy
 * that starts again changes how fast it rises, and never takes it back.
 */
export class ProgressTracker {
  phases: readonly Phase[] = ['move'];
  evicted: number | undefined;
  /** How many parts of the move run side by side. */
  lanes = 1;
  private phase: Phase = 'move';
  private readonly startedAt = performance.now();
  private readonly counts: Record<keyof ProgressCounts | 'keysCompared', number>;
  /** Where `percent` will be when this move is done. Unknown until the work has been counted. */
  private lastPercent: number | undefined;
  private slotsByEarlierRuns: number;
  /** A resumed move counts again the slots that had switched and were not yet purged. That is no new work. */
  private mostSlotsDone: number;
  private keysMoved = 0;
  private readonly rate = new RecentRate(RATE_WINDOW_MS);
  private readonly estimator: TimeEstimator;

  constructor(steering: Steering, earlier: ProgressCounts = NO_COUNTS) {
    const { slotsDone, slotsTotal, keysDone, keysTotal, percent = 0, keysPurged } = earlier;
    const counts = { slotsDone, slotsTotal, keysDone, keysTotal };
    this.counts = { ...counts, percent: Math.min(percent, 99), keysCompared: keysDone, keysPurged: keysPurged ?? 0 };
    this.slotsByEarlierRuns = this.mostSlotsDone = slotsDone;
    this.estimator = new TimeEstimator(steering);
  }

  get totals(): MoveTotals {
    const { counts, evicted, keysMoved: keys } = this;
    const slots = Math.max(0, counts.slotsDone - this.slotsByEarlierRuns);
    return { slots, keys, elapsedMs: this.elapsedMs, ...(evicted !== undefined && { evicted }) };
  }

  /** What is done follows from what remains, since work that was cut short may have to be done again. */
  expect(slots: number, keys: number, laterMoves: number): void {
    const { counts } = this;
    counts.slotsTotal = Math.max(counts.slotsTotal, slots);
    counts.slotsDone = counts.slotsTotal - slots;
    counts.keysDone = Math.min(counts.keysDone, Math.max(0, counts.keysTotal - keys));
    counts.keysTotal = counts.keysDone + keys;
    this.forgetRecopiedKeys();
    // The record of a killed run may be a moment behind.
    if (this.lastPercent === undefined) this.slotsByEarlierRuns = counts.slotsDone;
    this.lastPercent ??= 100 - ((100 - counts.percent) * laterMoves) / (laterMoves + 1);
    this.estimator.skipTime();
  }

  expectMore(keys: number): void {
    this.counts.keysTotal += keys;
  }

  /** Returns whether the phase changed. */
  enter(phase: Phase): boolean {
    const before = this.phase;
    this.phase = phase;
    if (phase === 'done') this.counts.percent = this.lastPercent ?? 100;
    if (before === 'follow') {
      this.estimator.skipTime();
      if (phase === 'verify') this.counts.keysCompared = 0;
    }
    return phase !== before;
  }

  add(work: Work, units: number): void {
    const { counts } = this;
    const fresh = work === 'switch' ? Math.min(units, counts.slotsDone + units - this.mostSlotsDone) : units;
    if (work === 'switch') counts.slotsDone += units - Math.max(0, fresh);
    if (fresh <= 0) return;
    this.estimator.count(work, fresh);
    const share = this.estimator.shareOf(work, fresh, this.left, this.lanes);
    counts.percent += share * ((this.lastPercent ?? counts.percent) - counts.percent);
    if (work === 'switch') this.mostSlotsDone = counts.slotsDone += fresh;
    if (work === 'compare') counts.keysCompared += units;
    if (work === 'purge') counts.keysPurged += units;
    if (work !== (this.copiesKeys ? 'copy' : 'compare')) return;
    counts.keysDone += units;
    this.keysMoved += units;
    this.rate.add(units);
  }

  takeBack(keys: number): void {
    this.counts.keysDone -= keys;
    this.keysMoved -= keys;
    this.forgetRecopiedKeys();
  }

  endWave(): void {
    this.estimator.endWave();
  }

  /** `pauseLeftMs` is what remains of a wait between waves that has begun. */
  progress(waiting: MoveProgress['waiting'], pauseLeftMs = 0): MoveProgress {
    const { phase, phases, elapsedMs, counts } = this;
    const { slotsDone, slotsTotal, keysDone } = counts;
    const keysTotal = phase === 'done' ? keysDone : Math.max(counts.keysTotal, keysDone);
    const figures = {
      phase,
      percent: Math.min(Math.floor(counts.percent), phase === 'done' ? 100 : 99),
      ...{ slotsDone, slotsTotal, keysDone, keysTotal },
      keysCompared: phases.includes('verify') ? Math.min(counts.keysCompared, keysTotal) : null,
      keysPurged: phases.includes('clean') ? Math.min(counts.keysPurged, keysTotal) : null,
      elapsedMs,
    };
    if (phase === 'done') {
      const keysPerSecond = Math.round((this.keysMoved * 1000) / Math.max(1, elapsedMs));
      return { ...figures, keysPerSecond, remainingMs: 0, waiting: null };
    }
    if (waiting !== null) this.rate.reset();
    // Nobody knows when a hold will end, or when the switch will be asked for.
    const isOpenEnded = waiting === 'paused' || waiting === 'lending' || phase === 'follow';
    const isKnown = !isOpenEnded && this.estimator.isMeasured;
    const remainingMs = isKnown ? Math.round(pauseLeftMs + this.estimator.remainingMs(this.left, this.lanes)) : null;
    return { ...figures, keysPerSecond: this.rate.perSecond, remainingMs, waiting };
  }

  private get elapsedMs(): number {
    return Math.round(performance.now() - this.startedAt);
  }

  /** A run that only compares counts the compared keys as `keysDone`. */
  private get copiesKeys(): boolean {
    return this.phases.includes('copy') || this.phases.includes('move');
  }

  private get left(): Amounts {
    const { phases, counts } = this;
    const keysAfter = (done: number): number => Math.max(0, Math.max(counts.keysTotal, counts.keysDone) - done);
    const slots = Math.max(0, counts.slotsTotal - counts.slotsDone);
    const isCutover = phases.includes('follow');
    // The keys are an estimate, and the slots are not.
    const hasSwitched = counts.slotsTotal > 0 && slots === 0 && !isCutover;
    return {
      copy: this.copiesKeys && !hasSwitched ? keysAfter(counts.keysDone) : 0,
      compare: phases.includes('verify') && !hasSwitched ? keysAfter(counts.keysCompared) : 0,
      purge: phases.includes('clean') ? keysAfter(counts.keysPurged) : 0,
      // A cutover switches all its slots in one moment.
      switch: isCutover ? 0 : slots,
    };
  }

  /** A key that will be copied again will be compared and purged after that. */
  private forgetRecopiedKeys(): void {
    const { counts } = this;
    counts.keysCompared = Math.min(counts.keysCompared, counts.keysDone);
    counts.keysPurged = Math.min(counts.keysPurged, counts.keysDone);
  }
}

/** Keys to copy, to compare and to purge, and slots to switch. */
type Work = 'copy' | 'compare' | 'purge' | 'switch';
type Amounts = Readonly<Record<Work, number>>;

/** Comparing or purging a key, or copying one member of a big key, costs a server far less than copying a key. */
export const LIGHT_WORK_PER_KEY = 10;

const ALL_WORK: readonly Work[] = ['copy', 'compare', 'purge', 'switch'];
/** Used until there are measurements. They are typical of a local network. */
const ASSUMED = { msPerKey: 0.01, msPerSlot: 0.5, waveSlots: 64 };
/** A measurement loses most of its weight in this much working time. */
const DECAY_MS = 30_000;

/** Estimates how long the rest of a move will take, from the pace and from what each kind of work has cost so far. */
class TimeEstimator {
  private readonly measured = new Map<Work, { units: number; ms: number }>();
  private countedAt: number;
  private slotsInWave = 0;
  /** The waves that have ended since `--batch` was last changed. */
  private waves: { batch?: number; count: number; slots: number } = { count: 0, slots: 0 };

  constructor(private readonly steering: Steering) {
    this.countedAt = steering.workingMs;
  }

  get isMeasured(): boolean {
    return this.measured.size > 0;
  }

  /** Keeps the time since the last count out of the measurements. */
  skipTime(): void {
    this.countedAt = this.steering.workingMs;
  }

  /** All the working time since the last count goes to this work, which shares it out fairly among parallel lanes. */
  count(work: Work, units: number): void {
    const ms = this.steering.workingMs - this.countedAt;
    this.countedAt += ms;
    const before = this.measured.get(work) ?? { units: 0, ms: 0 };
    const weight = Math.exp(-ms / DECAY_MS);
    this.measured.set(work, { units: before.units * weight + units, ms: before.ms * weight + ms });
    if (work === 'switch') this.slotsInWave += units;
  }

  endWave(): void {
    const { batch } = this.steering.pacing;
    const { count, slots } = this.waves.batch === batch ? this.waves : { count: 0, slots: 0 };
    if (this.slotsInWave > 0) this.waves = { batch, count: count + 1, slots: slots + this.slotsInWave };
    this.slotsInWave = 0;
  }

  /** The time that the work left will take, not counting the rest of a `--pause` that has begun. */
  remainingMs(left: Amounts, lanes: number): number {
    const waves = left.switch === 0 ? 0 : Math.ceil((left.switch + this.slotsInWave) / (this.waveSlots * lanes));
    const pausesMs = Math.max(0, waves - 1) * (this.steering.pacing.pauseMs ?? 0);
    return pausesMs + sum(ALL_WORK.map((work) => left[work] * this.msFor(work)));
  }

  /** What part of all that is `left` this work is, by time. A slot carries its share of the `--pause`. */
  shareOf(work: Work, units: number, left: Amounts, lanes: number): number {
    const pauseMsPerSlot = (this.steering.pacing.pauseMs ?? 0) / (this.waveSlots * lanes);
    const cost = (each: Work): number => this.msFor(each) + (each === 'switch' ? pauseMsPerSlot : 0);
    const whole = sum(ALL_WORK.map((each) => left[each] * cost(each)));
    return whole > 0 ? (Math.min(units, left[work]) * cost(work)) / whole : 0;
  }

  private get waveSlots(): number {
    const { batch, count, slots } = this.waves;
    const asked = this.steering.pacing.batch;
    return count > 0 && batch === asked ? slots / count : (asked ?? ASSUMED.waveSlots);
  }

  /** For one key or slot: what it takes at full speed, or what the rate allows if that is longer. */
  private msFor(work: Work): number {
    if (work === 'switch') return this.measuredMs(work) ?? ASSUMED.msPerSlot;
    const allowedMs = 1000 / (this.steering.rate ?? Infinity);
    const copyMs = this.measuredMs('copy') ?? ASSUMED.msPerKey;
    if (work === 'copy') return Math.max(copyMs, allowedMs);
    // Under a rate the copy's batches are small, and their cost says little of other work.
    const guessMs = allowedMs > 0 ? ASSUMED.msPerKey : copyMs;
    return Math.max(this.measuredMs(work) ?? guessMs, allowedMs / LIGHT_WORK_PER_KEY);
  }

  private measuredMs(work: Work): number | undefined {
    const measured = this.measured.get(work);
    return measured && measured.ms / measured.units;
  }
}

const SAMPLES_PER_WINDOW = 20;

/** How fast a count has grown over a sliding window. */
export class RecentRate {
  private total = 0;
  private samples = [{ at: performance.now(), total: 0 }];

  constructor(private readonly windowMs: number) {}

  get perSecond(): number {
    const now = this.sample();
    const [first = now] = this.samples;
    return Math.round(((now.total - first.total) * 1000) / Math.max(1, now.at - first.at));
  }

  add(count: number): void {
    this.total += count;
    this.sample();
  }

  reset(): void {
    this.samples = [{ at: performance.now(), total: this.total }];
  }

  private sample(): { at: number; total: number } {
    const now = { at: performance.now(), total: this.total };
    while ((this.samples[1]?.at ?? now.at) < now.at - this.windowMs) this.samples.shift();
    if (now.at - (this.samples.at(-1)?.at ?? 0) >= this.windowMs / SAMPLES_PER_WINDOW) this.samples.push(now);
    return now;
  }
}
