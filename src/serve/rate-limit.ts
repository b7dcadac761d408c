/** Past this many, the caller that was heard from longest ago is forgotten. */
const MOST_CALLERS = 4096;

/** A token bucket for each caller. */
export class RateLimit {
  private readonly buckets = new Map<string, { tokens: number; atMs: number }>();

  constructor(
    private readonly perSecond: number,
    private readonly burst: number,
  ) {}

  admits(caller: string, nowMs = performance.now()): boolean {
    const last = this.buckets.get(caller) ?? { tokens: this.burst, atMs: nowMs };
    const tokens = Math.min(this.burst, last.tokens + ((nowMs - last.atMs) / 1000) * this.perSecond);
    // A map keeps the order of insertion, so this puts the caller last.
    this.buckets.delete(caller);
    this.buckets.set(caller, { tokens: tokens >= 1 ? tokens - 1 : tokens, atMs: nowMs });
    const [oldest = caller] = this.buckets.keys();
    if (this.buckets.size > MOST_CALLERS) this.buckets.delete(oldest);
    return tokens >= 1;
  }
}
