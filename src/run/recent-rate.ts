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
