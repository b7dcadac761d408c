/** Judges whether a copy keeps up with its source's writes, by the time that it spends on thinning its log. */

/** The rates are close if most of such a period goes on written keys. */
const PERIOD_MS = 5000;
const MOST_SHARE = 0.6;
/** How long a copy that must follow all its slots may fail to thin its log. */
const MOST_CROWDED_MS = 20_000;

export class Relief {
  private since = performance.now();
  private spentMs = 0;
  private crowdedMs = 0;

  get isHopeless(): boolean {
    return this.crowdedMs > MOST_CROWDED_MS;
  }

  notCrowded(): void {
    this.crowdedMs = 0;
  }

  /** Says whether a period has just ended in which little else was done. */
  spend(elapsedMs: number): boolean {
    this.spentMs += elapsedMs;
    this.crowdedMs += elapsedMs;
    const periodMs = performance.now() - this.since;
    if (periodMs < PERIOD_MS) return false;
    const tookMost = this.spentMs > periodMs * MOST_SHARE;
    [this.since, this.spentMs] = [performance.now(), 0];
    return tookMost;
  }
}
