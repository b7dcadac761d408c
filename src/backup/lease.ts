/**
 * A restore writes only while it holds the product's lock, so that no move of this tool's can begin under it. It gives
 * the lock up every few seconds, so that it keeps nobody waiting, and when it is paused.
 */
import { pause } from '../model/stop.js';
import type { ProductLock } from './product-lock.js';

const TERM_MS = 4000;
/** Longer than those who wait for the lock take between two tries. */
const GAP_MS = 250;
/** A dashboard queues a slot before it moves it. Where scripts run, they catch what gets past this check. */
const CHECK_LIFETIME_MS = 50;

interface Term {
  readonly lock: ProductLock;
  readonly endsAt: number;
  readonly timer: NodeJS.Timeout;
  readonly writes: Set<Promise<unknown>>;
}

export class Lease {
  private term: Term | undefined;
  private check = { at: -Infinity, passed: Promise.resolve() };
  private renewing: Promise<void> | undefined;
  private released: Promise<number> = Promise.resolve(-Infinity);

  constructor(
    private readonly take: () => Promise<ProductLock>,
    private readonly signal: AbortSignal,
  ) {}

  async use<T>(write: () => Promise<T>): Promise<T> {
    // By the clock too, since a timer runs late in a process that was frozen.
    while (this.term === undefined || performance.now() > this.term.endsAt) {
      await (this.renewing ??= this.renew().finally(() => (this.renewing = undefined)));
    }
    const { writes } = this.term;
    const writing = this.confirmSlots(this.term).then(write);
    writes.add(writing);
    return writing.finally(() => writes.delete(writing));
  }

  /** Returns once the lock is free. Never fails. */
  async end(): Promise<void> {
    const { term } = this;
    this.term = undefined;
    if (term !== undefined) {
      clearTimeout(term.timer);
      const ended = (): number => performance.now();
      this.released = Promise.allSettled(term.writes).then(() => term.lock.release().then(ended, ended));
    }
    await this.released;
  }

  private confirmSlots({ lock }: Term): Promise<void> {
    if (performance.now() - this.check.at > CHECK_LIFETIME_MS) {
      this.check = { at: performance.now(), passed: lock.confirmSlots?.() ?? Promise.resolve() };
    }
    return this.check.passed;
  }

  private async renew(): Promise<void> {
    await this.end();
    await pause(Math.max(0, (await this.released) + GAP_MS - performance.now()), this.signal);
    const lock = await this.take();
    this.term = {
      lock,
      endsAt: performance.now() + TERM_MS,
      timer: setTimeout(() => void this.end(), TERM_MS),
      writes: new Set(),
    };
  }
}
