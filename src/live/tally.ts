import type { MoveProgress, MoveTotals } from '../model/progress.js';

export type Counts = Pick<MoveProgress, 'slotsDone' | 'slotsTotal' | 'keysDone' | 'keysTotal'>;

const RATE_WINDOW_MS = 5000;
const SAMPLE_INTERVAL_MS = 250;

/** The figures of one move. Its progress counts the whole move, and its totals only what this run did. */
export class Tally {
  phase: MoveProgress['phase'] = 'move';
  evicted: number | undefined;
  private readonly startedAt = performance.now();
  private counts: Counts;
  private slotsByEarlierRuns: number;
  private isCounted = false;
  private keysMoved = 0;
  private samples = [{ at: this.startedAt, keysMoved: 0 }];

  constructor(earlier: Counts = { slotsDone: 0, slotsTotal: 0, keysDone: 0, keysTotal: 0 }) {
    const { slotsDone, slotsTotal, keysDone, keysTotal } = earlier;
    this.counts = { slotsDone, slotsTotal, keysDone, keysTotal };
    this.slotsByEarlierRuns = slotsDone;
  }

  get totals(): MoveTotals {
    const { counts, evicted, keysMoved: keys } = this;
    const slots = Math.max(0, counts.slotsDone - this.slotsByEarlierRuns);
    return { slots, keys, elapsedMs: this.elapsedMs, ...(evicted !== undefined && { evicted }) };
  }

  /** What is done follows from what remains, since work that was cut short may have to be done again. */
  expect(slots: number, keys: number): void {
    const slotsTotal = Math.max(this.counts.slotsTotal, slots);
    const keysTotal = Math.max(this.counts.keysTotal, keys);
    const keysDone = Math.min(this.counts.keysDone, keysTotal - keys);
    this.counts = { slotsTotal, slotsDone: slotsTotal - slots, keysTotal: keysDone + keys, keysDone };
    // The record of a killed run may be a moment behind.
    if (!this.isCounted) this.slotsByEarlierRuns = this.counts.slotsDone;
    this.isCounted = true;
  }

  add(slots: number, keys: number): void {
    this.counts = { ...this.counts, slotsDone: this.counts.slotsDone + slots, keysDone: this.counts.keysDone + keys };
    this.keysMoved += keys;
  }

  expectMore(keys: number): void {
    this.counts = { ...this.counts, keysTotal: this.counts.keysTotal + keys };
  }

  takeBack(keys: number): void {
    this.add(0, -keys);
    this.samples = this.samples.map(({ at, keysMoved }) => ({ at, keysMoved: keysMoved - keys }));
  }

  progress(waiting: MoveProgress['waiting']): MoveProgress {
    const { phase, elapsedMs, counts } = this;
    const keysTotal = phase === 'done' ? counts.keysDone : Math.max(counts.keysTotal, counts.keysDone);
    const figures = { phase, ...counts, keysTotal, elapsedMs };
    if (phase === 'done') {
      return { ...figures, keysPerSecond: perSecond(this.keysMoved, elapsedMs), remainingMs: 0, waiting: null };
    }
    if (waiting === 'paused' || waiting === 'lending') {
      this.samples = [{ at: performance.now(), keysMoved: this.keysMoved }];
      return { ...figures, keysPerSecond: 0, remainingMs: null, waiting };
    }
    const recent = this.recentRate();
    return { ...figures, keysPerSecond: waiting ? 0 : recent, remainingMs: this.remainingMs(recent), waiting };
  }

  private get elapsedMs(): number {
    return Math.round(performance.now() - this.startedAt);
  }

  private recentRate(): number {
    const now = { at: performance.now(), keysMoved: this.keysMoved };
    while ((this.samples[1]?.at ?? now.at) < now.at - RATE_WINDOW_MS) this.samples.shift();
    const [first = now] = this.samples;
    if (now.at - (this.samples.at(-1)?.at ?? 0) >= SAMPLE_INTERVAL_MS) this.samples.push(now);
    return perSecond(now.keysMoved - first.keysMoved, now.at - first.at);
  }

  /** By the keys while some are left, and otherwise by how long this run's slots took. */
  private remainingMs(keysPerSecond: number): number | null {
    const { keysDone, keysTotal, slotsDone, slotsTotal } = this.counts;
    if (keysDone < keysTotal && keysPerSecond > 0) return Math.round(((keysTotal - keysDone) * 1000) / keysPerSecond);
    const { slots, elapsedMs } = this.totals;
    return slots > 0 ? Math.round((elapsedMs * Math.max(0, slotsTotal - slotsDone)) / slots) : null;
  }
}

function perSecond(keys: number, milliseconds: number): number {
  return Math.round((keys * 1000) / Math.max(1, milliseconds));
}
