/** Whether a copy keeps up with the writes to its source. */
import { formatNumber } from '../model/quantities.js';
import type { Clock } from './interfaces.js';

/** The rates decay with this half-life. */
const HALF_LIFE_MS = 10_000;
/** A scan is starved if recopying written keys takes most of a period of this length. */
const PERIOD_MS = 5000;
const MAX_BUSY_FRACTION = 0.6;

export class Backpressure {
  private writes = 0;
  private watchedSince: number;
  private copies = 0;
  private copyingMs = 0;
  private period: { since: number; spentMs: number };

  constructor(private readonly clock: Pick<Clock, 'now'>) {
    this.watchedSince = clock.now();
    this.period = { since: clock.now(), spentMs: 0 };
  }

  addWrite(): void {
    this.writes++;
  }

  addCopies(keys: number, elapsedMs: number): void {
    const watchedMs = this.clock.now() - this.watchedSince;
    if (watchedMs > 2 * HALF_LIFE_MS) {
      const kept = HALF_LIFE_MS / watchedMs;
      this.watchedSince = this.clock.now() - HALF_LIFE_MS;
      [this.writes, this.copies, this.copyingMs] = [this.writes * kept, this.copies * kept, this.copyingMs * kept];
    }
    this.copies += keys;
    this.copyingMs += elapsedMs;
  }

  /**
   * Records time that a scan spent on written keys. Returns whether a period has just ended in which it was starved.
   */
  isStarvedAfter(elapsedMs: number): boolean {
    const periodMs = this.clock.now() - this.period.since;
    const spentMs = (this.period.spentMs += elapsedMs);
    if (periodMs < PERIOD_MS) return false;
    this.period = { since: this.clock.now(), spentMs: 0 };
    return spentMs > periodMs * MAX_BUSY_FRACTION;
  }

  describe(): string {
    const perSecond = (count: number, ms: number): string => formatNumber(Math.round((count * 1000) / Math.max(1, ms)));
    const written = perSecond(this.writes, this.clock.now() - this.watchedSince);
    return `${written} keys/s are written, and ${perSecond(this.copies, this.copyingMs)} keys/s can be copied`;
  }
}
