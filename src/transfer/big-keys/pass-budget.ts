/** Bounds the passes over a key that is rewritten faster than a pass can follow. */

const MOST_PASSES = 3;
/** A feed that lacks the commands is given this long to get them. */
const LEAST_TRYING_MS = 1000;
/** A key has come to rest once it has not been rewritten for the time of this many passes. */
const RESTING_PASSES = 4;
const LEAST_RESTING_MS = 2000;

export class PassBudget {
  /** About how long a pass takes. */
  passMs = 0;
  private lostPasses = 0;
  private firstAt = -Infinity;
  private lastAt = -Infinity;
  private isHopeless = false;

  /** Another pass would be lost too, so the key must wait until nothing can write it. */
  get isSpent(): boolean {
    if (this.hasRested) return false;
    return this.isHopeless || (this.lostPasses >= MOST_PASSES && this.lastAt - this.firstAt >= LEAST_TRYING_MS);
  }

  /** Takes each write that parts cannot follow, and anything else that calls for a new pass. */
  addSetback(hasLostPass: boolean): void {
    if (this.hasRested) [this.lostPasses, this.firstAt, this.isHopeless] = [0, performance.now(), false];
    this.lastAt = performance.now();
    if (hasLostPass) this.lostPasses++;
  }

  /** For when every write will cost a pass. */
  spend(): void {
    this.isHopeless = true;
  }

  /** Time that goes on a pass is no rest, however slow the pass is. */
  addWork(milliseconds: number): void {
    if (!this.hasRested) this.lastAt = Math.min(performance.now(), this.lastAt + milliseconds);
  }

  private get hasRested(): boolean {
    return performance.now() - this.lastAt > Math.max(LEAST_RESTING_MS, RESTING_PASSES * this.passMs);
  }
}
