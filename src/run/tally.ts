import type { MoveProgress, MoveTotals, Phase } from '../model/progress.js';
import { RecentRate } from './recent-rate.js';
import type { Steering } from './steering.js';
import { WorkLeft } from './work-left.js';
import type { Amounts, Work } from './work-left.js';

export type Counts = Pick<MoveProgress, 'slotsDone' | 'slotsTotal' | 'keysDone' | 'keysTotal'> &
  Partial<Pick<MoveProgress, 'percent' | 'keysPurged'>>;

export const NO_COUNTS: Counts = { slotsDone: 0, slotsTotal: 0, keysDone: 0, keysTotal: 0 };

const RATE_WINDOW_MS = 5000;

/**
 * The figures of one move. Its progress counts the whole move, and its totals only what this run did.
 *
 * Each piece of work raises `percent` by its share of the time that was left. So a new estimate, a new pace or a copy
 * that starts again changes how fast it rises, and never takes it back.
 */
export class Tally {
  phases: readonly Phase[] = ['move'];
  evicted: number | undefined;
  /** How many parts of the move run side by side. */
  lanes = 1;
  private phase: Phase = 'move';
  private readonly startedAt = performance.now();
  private readonly counts: Record<keyof Counts | 'keysCompared', number>;
  /** Where `percent` will be when this move is done. Unknown until the work has been counted. */
  private lastPercent: number | undefined;
  private slotsByEarlierRuns: number;
  /** A resumed move counts again the slots that had switched and were not yet purged. That is no new work. */
  private mostSlotsDone: number;
  private keysMoved = 0;
  private readonly rate = new RecentRate(RATE_WINDOW_MS);
  private readonly work: WorkLeft;

  constructor(steering: Steering, earlier: Counts = NO_COUNTS) {
    const { slotsDone, slotsTotal, keysDone, keysTotal, percent = 0, keysPurged } = earlier;
    const counts = { slotsDone, slotsTotal, keysDone, keysTotal };
    this.counts = { ...counts, percent: Math.min(percent, 99), keysCompared: keysDone, keysPurged: keysPurged ?? 0 };
    this.slotsByEarlierRuns = this.mostSlotsDone = slotsDone;
    this.work = new WorkLeft(steering);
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
    this.work.skipTime();
  }

  expectMore(keys: number): void {
    this.counts.keysTotal += keys;
  }

  /** Says whether that is a change. */
  enter(phase: Phase): boolean {
    const before = this.phase;
    this.phase = phase;
    if (phase === 'done') this.counts.percent = this.lastPercent ?? 100;
    if (before === 'follow') {
      this.work.skipTime();
      if (phase === 'verify') this.counts.keysCompared = 0;
    }
    return phase !== before;
  }

  add(work: Work, units: number): void {
    const { counts } = this;
    const fresh = work === 'switch' ? Math.min(units, counts.slotsDone + units - this.mostSlotsDone) : units;
    if (work === 'switch') counts.slotsDone += units - Math.max(0, fresh);
    if (fresh <= 0) return;
    this.work.count(work, fresh);
    const share = this.work.shareOf(work, fresh, this.left, this.lanes);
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
    this.work.endWave();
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
    const isKnown = !isOpenEnded && this.work.isMeasured;
    const remainingMs = isKnown ? Math.round(pauseLeftMs + this.work.remainingMs(this.left, this.lanes)) : null;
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
