/** `--max-latency`: halves the rate while a server is slow to answer, and raises it again once all are quick. */
import { formatDuration } from '../model/quantities.js';
import type { Context } from './context.js';
import type { Steering } from './steering.js';

/** Resolves once the server has answered. It must not share a connection with the move's own commands. */
export type Ping = () => Promise<unknown>;

/** The move always goes on, however slow the servers stay. */
const LEAST_RATE = 50;
const SPEED_UP = 1.25;
/** A route can change for good, so the quickest answer is forgotten after one or two such spans. */
const DISTANCE_SPAN_MS = 300_000;

export class LatencyGovernor {
  private readonly distances = new Map<string, { since: number; now: number; before: number }>();
  private rate: number | undefined;
  /** The rate that it had when it first slowed down. */
  private fullRate = 0;

  constructor(
    private readonly report: Context['report'],
    private readonly steering: Steering,
  ) {}

  /** Takes one round trip to each server, in milliseconds, and how fast keys have moved of late. */
  adjust(roundTrips: ReadonlyMap<string, number>, keysPerSecond: number): void {
    const limit = this.steering.pacing.maxLatencyMs;
    if (limit === undefined) return this.setRate(undefined);
    const [slow] = [...roundTrips].filter(([server, took]) => took - this.distanceTo(server, took) > limit);
    if (slow !== undefined) {
      this.report.note(`${slow[0]} answers more slowly than ${formatDuration(limit)}; slowing down while it does`);
      if (this.rate === undefined) this.fullRate = Math.max(keysPerSecond, this.fullRate, LEAST_RATE * 10);
      this.setRate(Math.max(LEAST_RATE, Math.min(this.rate ?? this.fullRate, this.steering.rate ?? Infinity) / 2));
    } else if (this.rate !== undefined) {
      // The limit goes once it no longer holds the move back.
      this.setRate(this.rate > 2 * Math.max(this.fullRate, keysPerSecond) ? undefined : this.rate * SPEED_UP);
    }
  }

  private setRate(rate: number | undefined): void {
    if (rate !== this.rate) this.steering.slowTo((this.rate = rate));
  }

  /** The quickest answer is the time of the network, which is not the server's doing and no slowing would mend. */
  private distanceTo(server: string, took: number): number {
    const at = performance.now();
    let distance = this.distances.get(server) ?? { since: at, now: took, before: took };
    if (at - distance.since > DISTANCE_SPAN_MS) distance = { since: at, now: took, before: distance.now };
    distance.now = Math.min(distance.now, took);
    this.distances.set(server, distance);
    return Math.min(distance.now, distance.before);
  }
}

/** A server that fails to answer is left out: that is for the move itself to report. */
export async function timeRoundTrips(pings: ReadonlyMap<string, Ping>): Promise<Map<string, number>> {
  const timed = [...pings].map(async ([server, ping]): Promise<[string, number][]> => {
    const since = performance.now();
    return ping().then(
      () => [[server, performance.now() - since]],
      () => [],
    );
  });
  return new Map((await Promise.all(timed)).flat());
}
