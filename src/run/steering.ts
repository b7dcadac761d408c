/**
 * The controls of a running move (pause, rate limit, `--max-latency`), and the safe points at which they take effect.
 */
import type { Context } from '../clients/context.js';
import type { RedisConnection } from '../clients/redis.js';
import type { Remotes } from '../clients/remotes.js';
import { formatDuration } from '../model/quantities.js';
import { withoutUnsetLimits } from '../model/run.js';
import type { Pacing } from '../model/settings.js';
import { throwIfStopped } from '../model/stop.js';

/** One concurrent part of a move, such as one pair of groups. */
export interface Lane {
  /** How many of its tasks wait at a safe point. */
  waiting: number;
  /** How many lanes it has started, and waits for. */
  branches: number;
}

export type Hold = 'paused' | 'lending';

/** Timers overflow on long waits. */
const MAX_SLEEP_MS = 60_000;

export class Steering {
  /** Always this one object, changed in place, so that every copy of a context sees a new pace. */
  readonly pacing: Pacing;
  readonly mainLane: Lane = { waiting: 0, branches: 0 };
  private readonly lanes = new Set([this.mainLane]);
  private readonly holds = new Set<Hold>();
  private readonly sleepers = new Set<() => void>();
  private latencyRate: number | undefined;
  private clock = { workedMs: 0, since: performance.now(), isRunning: true };

  constructor(pacing: Pacing) {
    this.pacing = withoutUnsetLimits(pacing);
  }

  /** Keys a second: the operator's limit, or less while the servers are slow. */
  get rate(): number | undefined {
    const rate = Math.min(this.pacing.rate ?? Infinity, this.latencyRate ?? Infinity);
    return rate === Infinity ? undefined : rate;
  }

  /** The rate limit that `--max-latency` has imposed, if any. */
  get slowedToRate(): number | undefined {
    return this.latencyRate && Math.round(this.latencyRate);
  }

  get heldFor(): Hold | undefined {
    return this.holds.has('paused') ? 'paused' : [...this.holds][0];
  }

  /** Whether all the work waits at safe points, so that no slot is locked. Under a hold it stays so. */
  get isAtSafePoint(): boolean {
    return [...this.lanes].every(({ waiting, branches }) => waiting > 0 || branches > 0);
  }

  /** Elapsed time, without the time during which all the work waited at safe points. */
  get workingMs(): number {
    const { workedMs, since, isRunning } = this.clock;
    return workedMs + (isRunning ? performance.now() - since : 0);
  }

  setPacing(pacing: Pacing): void {
    const next = withoutUnsetLimits(pacing);
    for (const limit of Object.keys(this.pacing)) Reflect.deleteProperty(this.pacing, limit);
    Object.assign(this.pacing, next);
    this.wake();
  }

  slowTo(rate: number | undefined): void {
    this.latencyRate = rate;
    this.wake();
  }

  hold(reason: Hold): void {
    this.holds.add(reason);
  }

  release(reason: Hold): void {
    this.holds.delete(reason);
    this.wake();
  }

  async branch<T>(parent: Lane, work: (lane: Lane) => Promise<T>): Promise<T> {
    const lane: Lane = { waiting: 0, branches: 0 };
    this.lanes.add(lane);
    parent.branches++;
    this.setClock();
    try {
      return await work(lane);
    } finally {
      this.lanes.delete(lane);
      parent.branches--;
      this.setClock();
    }
  }

  /** A safe point. It waits while a hold lasts, and until `remainingMs`, asked again at each change of pace, is 0. */
  async safePoint(lane: Lane, signal: AbortSignal, remainingMs: () => number = () => 0): Promise<void> {
    lane.waiting++;
    this.setClock();
    try {
      for (;;) {
        throwIfStopped(signal);
        const waitMs = this.holds.size > 0 ? Infinity : remainingMs();
        if (waitMs < 1) return;
        await this.sleep(Math.min(waitMs, MAX_SLEEP_MS), signal);
      }
    } finally {
      lane.waiting--;
      this.setClock();
    }
  }

  private setClock(): void {
    this.clock = { workedMs: this.workingMs, since: performance.now(), isRunning: !this.isAtSafePoint };
  }

  private sleep(milliseconds: number, signal: AbortSignal): Promise<void> {
    return new Promise((resolve) => {
      const end = (): void => {
        clearTimeout(timer);
        signal.removeEventListener('abort', end);
        this.sleepers.delete(end);
        resolve();
      };
      const timer = setTimeout(end, milliseconds);
      signal.addEventListener('abort', end);
      this.sleepers.add(end);
    });
  }

  private wake(): void {
    for (const end of this.sleepers) end();
  }
}

/** Gives the milliseconds of one round trip. It must not share a connection with the move's own commands. */
export type Ping = () => Promise<number>;

/** The move always goes on, however slow the servers stay. */
const MIN_RATE = 50;
const SPEED_UP = 1.25;

/** `--max-latency`: halves the rate while a server is slow to answer, and raises it again once all are quick. */
export class LatencyGovernor {
  private rate: number | undefined;
  /** The move's rate when it was first slowed down. */
  private fullRate = 0;

  constructor(
    private readonly report: Context['report'],
    private readonly steering: Steering,
  ) {}

  /** Takes one round trip to each server, in milliseconds, and the meter's `load`. */
  adjust(roundTrips: ReadonlyMap<string, number>, load: number): void {
    const limit = this.steering.pacing.maxLatencyMs;
    if (limit === undefined) return this.setRate(undefined);
    const slow = [...roundTrips].find(([, took]) => took > limit);
    if (slow !== undefined) {
      this.report.note(`${slow[0]} answers more slowly than ${formatDuration(limit)}; slowing down while it does`);
      if (this.rate === undefined) this.fullRate = Math.max(load, this.fullRate, MIN_RATE * 10);
      // Half of a limit that an earlier phase reached may be more than this phase uses, and would slow nothing.
      const inUse = Math.min(this.rate ?? this.fullRate, this.steering.rate ?? Infinity, load || Infinity);
      this.setRate(Math.max(MIN_RATE, inUse / 2));
    } else if (this.rate !== undefined) {
      // The limit goes once it no longer holds the move back.
      this.setRate(this.rate > 2 * Math.max(this.fullRate, load) ? undefined : this.rate * SPEED_UP);
    }
  }

  private setRate(rate: number | undefined): void {
    if (rate !== this.rate) this.steering.slowTo((this.rate = rate));
  }
}

const connections = new WeakMap<Remotes, Map<string, RedisConnection>>();

/** Each server gets a connection for this alone, which closes with `remotes`. */
export function pingsOf(remotes: Remotes, servers: Iterable<string>): Map<string, Ping> {
  const open = connections.get(remotes) ?? new Map<string, RedisConnection>();
  connections.set(remotes, open);
  async function ping(server: string): Promise<number> {
    if (!open.get(server)?.isOpen) open.set(server, await remotes.connect(server));
    const since = performance.now();
    await open.get(server)?.call(['PING']);
    return performance.now() - since;
  }
  return new Map([...servers].map((server) => [server, () => ping(server)]));
}

/** A failed ping counts with the time that it took to fail. The move itself reports the failure. */
export async function timeRoundTrips(pings: ReadonlyMap<string, Ping>): Promise<Map<string, number>> {
  const timed = [...pings].map(async ([server, ping]) => {
    const since = performance.now();
    return [server, await ping().catch(() => performance.now() - since)] as const;
  });
  return new Map(await Promise.all(timed));
}
