/** `--max-latency`: halves the rate while a server is slow to answer, and raises it again once all are quick. */
import type { Context } from '../clients/context.js';
import type { RedisConnection } from '../clients/redis.js';
import type { Remotes } from '../clients/remotes.js';
import { formatDuration } from '../model/quantities.js';
import type { Steering } from './steering.js';

/** Gives the milliseconds of one round trip. It must not share a connection with the move's own commands. */
export type Ping = () => Promise<number>;

/** The move always goes on, however slow the servers stay. */
const LEAST_RATE = 50;
const SPEED_UP = 1.25;

export class LatencyGovernor {
  private rate: number | undefined;
  /** The rate that it had when it first slowed down. */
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
      if (this.rate === undefined) this.fullRate = Math.max(load, this.fullRate, LEAST_RATE * 10);
      // Half of a limit that an earlier phase reached may be more than this phase uses, and would slow nothing.
      const inUse = Math.min(this.rate ?? this.fullRate, this.steering.rate ?? Infinity, load || Infinity);
      this.setRate(Math.max(LEAST_RATE, inUse / 2));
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

/** A server that fails counts by how long it took to: the failure itself is for the move to report. */
export async function timeRoundTrips(pings: ReadonlyMap<string, Ping>): Promise<Map<string, number>> {
  const timed = [...pings].map(async ([server, ping]) => {
    const since = performance.now();
    return [server, await ping().catch(() => performance.now() - since)] as const;
  });
  return new Map(await Promise.all(timed));
}
