import type { MoveProgress, MoveTotals, Reporter } from '../model/progress.js';
import { pause } from '../model/stop.js';

/** Counts a move for its progress and its summary, and holds it to `--rate`. */
export class Meter {
  private readonly startedAt = performance.now();
  private phase: MoveProgress['phase'] = 'move';
  private slotsDone = 0;
  private slotsTotal = 0;
  private keysDone = 0;
  private keysTotal = 0;
  /** When the keys moved so far will have been paid for. */
  private paidUntil = 0;

  constructor(
    private readonly report: Reporter,
    private readonly rate: number | undefined,
  ) {}

  get totals(): MoveTotals {
    return { slots: this.slotsDone, keys: this.keysDone, elapsedMs: Math.round(performance.now() - this.startedAt) };
  }

  restarted(): Meter {
    return new Meter(this.report, this.rate);
  }

  /** Sets what remains to be done. */
  expect(slots: number, keys: number): void {
    this.slotsTotal = this.slotsDone + slots;
    this.keysTotal = this.keysDone + keys;
    this.publish();
  }

  enter(phase: MoveProgress['phase']): void {
    this.phase = phase;
    this.publish();
  }

  addSlots(slots: number): void {
    this.slotsDone += slots;
    this.publish();
  }

  /** Under a rate, a batch is a tenth of a second's worth, so that the load is even. */
  batchSize(most: number): number {
    return this.rate === undefined ? most : Math.max(1, Math.min(most, Math.floor(this.rate / 10)));
  }

  /** Counts a batch that began at `since`, and waits out its share of the rate. Never call it with a slot locked. */
  async pace(keys: number, since: number, signal: AbortSignal): Promise<void> {
    this.keysDone += keys;
    this.publish();
    if (this.rate === undefined) return;
    this.paidUntil = Math.max(this.paidUntil, since) + (keys * 1000) / this.rate;
    await pause(Math.max(0, this.paidUntil - performance.now()), signal);
  }

  private publish(): void {
    const { phase, slotsDone, slotsTotal, keysDone } = this;
    const keysTotal = phase === 'done' ? keysDone : Math.max(this.keysTotal, keysDone);
    this.report.progress({ phase, slotsDone, slotsTotal, keysDone, keysTotal, elapsedMs: this.totals.elapsedMs });
  }
}
