/** Runs several steps concurrently, to keep both servers busy and to hide network latency. */
import type { Clock, Page } from './interfaces.js';

/** A bounded amount of work. No two steps that are under way may write different states of one key. */
export interface Step {
  /** The keys that are not done if this step never runs. */
  readonly keys: readonly Buffer[];
  /** How long it takes beyond its round trips, if that is significant. */
  readonly expectedMs?: number;
  run(): Promise<StepResult>;
}

export interface StepResult {
  /** How many keys, or parts of a key, are now done. */
  readonly done: number;
  /** What this step found still to be done. */
  readonly next?: readonly Step[];
}

export interface StepQueueOptions {
  readonly clock: Pick<Clock, 'now'>;
  /** The maximum number of steps in flight. */
  concurrency(): number;
  /** Called for one step at a time. It may wait or throw. */
  afterEach?(done: number, since: number): Promise<void> | void;
  /** No step starts that would end after this moment. */
  readonly deadline?: number;
}

export class StepQueue {
  /** The steps that the deadline kept from starting. */
  readonly unstarted: Step[] = [];
  private readonly waiting: Step[] = [];
  private readonly running: Promise<StepResult>[] = [];
  private since: number;

  private constructor(private readonly options: StepQueueOptions) {
    this.since = options.clock.now();
  }

  /** However `use` ends, no step is under way afterwards, so none lands after a failure was handled. */
  static async run(options: StepQueueOptions, use: (queue: StepQueue) => Promise<void>): Promise<readonly Step[]> {
    const queue = new StepQueue(options);
    try {
      await use(queue);
      await queue.finish();
      return queue.unstarted;
    } finally {
      await Promise.allSettled(queue.running);
    }
  }

  /** Returns once the step has started and there is room for another. */
  add(step: Step): Promise<void> {
    this.waiting.push(step);
    return this.runWhile(() => this.waiting.length > 0 || this.running.length >= this.options.concurrency());
  }

  finish(): Promise<void> {
    return this.runWhile(() => this.running.length > 0);
  }

  private async runWhile(isBusy: () => boolean): Promise<void> {
    for (this.startWaiting(); isBusy(); this.startWaiting()) {
      const { done, next = [] } = await (this.running.shift() as Promise<StepResult>);
      this.waiting.unshift(...next);
      await this.options.afterEach?.(done, this.since);
      this.since = this.options.clock.now();
    }
  }

  private startWaiting(): void {
    const { clock, deadline = Infinity } = this.options;
    while (this.waiting.length > 0 && this.running.length < this.options.concurrency()) {
      const step = this.waiting.shift() as Step;
      if (clock.now() + (step.expectedMs ?? 0) > deadline) {
        this.unstarted.push(step);
        continue;
      }
      const result = step.run();
      // A failure is thrown later, when `runWhile` awaits this step.
      result.catch(() => undefined);
      this.running.push(result);
    }
  }
}

/** Enough steps to keep both servers busy for as long as a round trip takes. */
export function concurrencyFor(roundTripMs: number): number {
  return Math.min(12, 3 + Math.floor(roundTripMs / 2));
}

/** The most keys for one step. A script cannot unpack many more, and the server serves nobody meanwhile. */
export const PAGE_KEYS = 1000;
/** The most keys that a scan deals with by itself for one page. */
export const SETTLED_KEYS = 100 * PAGE_KEYS;
/** The most bytes of key names in one step: well below the lowest limit that a server can put on one argument. */
const PAGE_NAME_BYTES = 256 * 1024;

/** Cuts a list into the keys of one step each. `max` is called for each page, since the throttle may change it. */
export function* inPages(keys: readonly Buffer[], max: () => number = () => PAGE_KEYS): Generator<Buffer[]> {
  for (let start = 0, end = 0; start < keys.length; start = end) {
    const left = keys.length - start;
    const last = start + Math.ceil(left / Math.ceil(left / max()));
    for (let bytes = 0; end < last && bytes < PAGE_NAME_BYTES; end++) bytes += (keys[end] as Buffer).length;
    yield keys.slice(start, end);
  }
}

export function without(page: Page, others: readonly Buffer[]): Page {
  if (others.length === 0) return page;
  const left = new Set(others);
  return { ...page, keys: page.keys.filter((key) => !left.has(key)) };
}
