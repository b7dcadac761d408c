/** The copy of one group's slots. It works by itself, copying and then following, until it is held, fails or stops. */
import { once } from 'node:events';
import type { LimitFunction } from 'p-limit';
import { Follower } from '../../transfer/follower.js';
import type { Context } from '../../live/context.js';
import type { Meter } from '../../live/meter.js';
import { throwIfStopped } from '../../model/stop.js';
import type { Source } from '../sources.js';
import type { TargetDestination } from '../target/destination.js';

export interface CopyContext extends Context {
  readonly meter: Meter;
}

export interface SourceCopyOptions {
  readonly destination: TargetDestination;
  readonly logBytes: number;
  /** Limits how many groups are scanned at once. */
  readonly inTurn: LimitFunction;
  /** Called when every key has been copied once, and on a failure. */
  changed(): void;
}

/** With no more pending keys than one batch takes, the copy counts as caught up. */
const CAUGHT_UP_KEYS = 1000;

/** A switch locks every slot at once, and compares each key that it copies then. */
const MOST_SILENT_STREAMS = 50;

export class SourceCopy {
  isCopied = false;
  /** Once it is set, a write may have been missed, and only a new copy can be trusted. */
  failure: Error | undefined;
  private follower: Follower | undefined;
  private work: Promise<unknown>;
  private caughtUpAt = performance.now();
  private holding = new AbortController();
  private readonly stopping = new AbortController();
  private readonly context: CopyContext;

  constructor(
    context: CopyContext,
    readonly source: Source,
    private readonly options: SourceCopyOptions,
  ) {
    this.context = { ...context, signal: AbortSignal.any([context.signal, this.stopping.signal]) };
    this.work = this.inBackground(async () => this.follow(await options.inTurn(() => this.copy())));
  }

  /** Keys that wait to be copied again, and for how long the copy has been more than one batch behind. */
  get behind(): { keys: number; ms: number } {
    const pending = this.follower?.pendingKeys() ?? 0;
    if (this.isCopied && pending <= CAUGHT_UP_KEYS) this.caughtUpAt = performance.now();
    return { keys: Number.isFinite(pending) ? pending : 1, ms: Math.round(performance.now() - this.caughtUpAt) };
  }

  /** Stops following, even during a pause. Until `resume`, it writes to the target only through `use`. */
  async hold(): Promise<void> {
    this.holding.abort();
    await this.work;
  }

  /** Only while it is held. The follower has no safe points then, since others wait for it. */
  async use<T>(job: (follower: Follower) => T | Promise<T>): Promise<T> {
    const { follower, context, failure } = this;
    if (failure !== undefined) throw failure;
    if (follower === undefined) throw new RangeError('the copy has not begun');
    follower.context = { ...context, meter: { pace: () => Promise.resolve(), batchSize: (most) => most } };
    try {
      return await job(follower);
    } catch (error) {
      throw (this.failure ??= error as Error);
    }
  }

  resume(): void {
    const { follower } = this;
    if (this.failure !== undefined || follower === undefined) return;
    this.holding = new AbortController();
    this.work = this.inBackground(() => this.follow(follower));
  }

  /** Once this returns, none of its writes is under way. */
  async stop(): Promise<void> {
    this.stopping.abort('a new copy');
    await this.work;
    await this.follower?.close();
  }

  private copy(): Promise<Follower> {
    const { context, source, options } = this;
    const { destination, logBytes } = options;
    const { only } = destination.databases;
    return context.meter.inLane(async (meter) => {
      throwIfStopped(context.signal);
      this.follower = await Follower.start(
        { ...context, meter },
        {
          source: source.master,
          routes: [{ slots: source.slots, destination }],
          databases: only === undefined ? undefined : [only],
          whenBehind: 'fail',
          logBytes,
          silentStreams: MOST_SILENT_STREAMS,
        },
      );
      await this.follower.copyAll();
      this.isCopied = true;
      meter.addSlots(source.slots.length);
      options.changed();
      return this.follower;
    });
  }

  private follow(follower: Follower): Promise<unknown> {
    const { context } = this;
    const held = this.holding.signal;
    const stoppedOrHeld = AbortSignal.any([context.signal, held]);
    return context.meter.inLane((lane) => {
      const pace = (): Promise<void> => lane.checkpoint(stoppedOrHeld).catch(() => throwIfStopped(context.signal));
      follower.context = { ...context, meter: { pace, batchSize: (most) => most } };
      return follower.followUntil(held.aborted ? Promise.resolve([]) : once(held, 'abort'));
    });
  }

  private inBackground(work: () => Promise<unknown>): Promise<unknown> {
    return work().catch((error: unknown) => {
      this.failure ??= error as Error;
      this.options.changed();
    });
  }
}
