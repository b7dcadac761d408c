/** How long the rest of a move will take, from what each kind of work has cost so far and from the pace. */
import { sum } from '../model/quantities.js';
import type { Steering } from './steering.js';

/** Keys to copy, to compare and to purge, and slots to switch. */
export type Work = 'copy' | 'compare' | 'purge' | 'switch';
export type Amounts = Readonly<Record<Work, number>>;

/** Comparing or purging a key, or copying one member of a big key, costs a server far less than copying a key. */
export const LIGHT_WORK_PER_KEY = 10;

const ALL_WORK: readonly Work[] = ['copy', 'compare', 'purge', 'switch'];
/** Until there are measurements. They are near to what a local network gives. */
const ASSUMED = { msPerKey: 0.01, msPerSlot: 0.5, waveSlots: 64 };
/** A measurement loses most of its weight in this much working time. */
const MEMORY_MS = 30_000;

export class WorkLeft {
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
    const weight = Math.exp(-ms / MEMORY_MS);
    this.measured.set(work, { units: before.units * weight + units, ms: before.ms * weight + ms });
    if (work === 'switch') this.slotsInWave += units;
  }

  endWave(): void {
    const { batch } = this.steering.pacing;
    const { count, slots } = this.waves.batch === batch ? this.waves : { count: 0, slots: 0 };
    if (this.slotsInWave > 0) this.waves = { batch, count: count + 1, slots: slots + this.slotsInWave };
    this.slotsInWave = 0;
  }

  /** Without what remains of a `--pause` that has begun. */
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
