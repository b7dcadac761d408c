import { formatNumber } from '../model/quantities.js';

/** Older figures count for half after each such period. */
const HALF_LIFE_MS = 10_000;

/** How fast keys are written on a source, and how fast they can be copied. */
export class Rates {
  private writes = 0;
  private watchedSince = performance.now();
  private copies = 0;
  private copyingMs = 0;

  addWrite(): void {
    this.writes++;
  }

  addCopies(keys: number, elapsedMs: number): void {
    const watchedMs = performance.now() - this.watchedSince;
    if (watchedMs > 2 * HALF_LIFE_MS) {
      const kept = HALF_LIFE_MS / watchedMs;
      this.watchedSince = performance.now() - HALF_LIFE_MS;
      [this.writes, this.copies, this.copyingMs] = [this.writes * kept, this.copies * kept, this.copyingMs * kept];
    }
    this.copies += keys;
    this.copyingMs += elapsedMs;
  }

  describe(): string {
    const perSecond = (count: number, ms: number): string => formatNumber(Math.round((count * 1000) / Math.max(1, ms)));
    const written = perSecond(this.writes, performance.now() - this.watchedSince);
    return `${written} keys/s are written, and ${perSecond(this.copies, this.copyingMs)} keys/s can be copied`;
  }
}
