/** The time series of the last hour, for the page's plots. They are kept in memory only, so a restart clears them. */
import type { ProxyStats } from '../clients/proxy.js';
import { servingMasters } from '../health/status.js';
import { factsOf } from '../model/observation.js';
import type { TrendName, Trends } from '../model/page.js';
import { sum } from '../model/quantities.js';
import type { PollResult } from './status-cache.js';

export const TREND_INTERVAL_MS = 5000;
const SPAN_SECONDS = 3600;

type Point = Readonly<Partial<Record<TrendName, number | null>>>;

export class TrendLog {
  readonly trends: Trends = { at: [], commands: [], latency: [], errors: [], clients: [], keys: [], memory: [] };
  private last: { readonly poll: PollResult; readonly point: Point } | undefined;

  /** With no poll, the plots get a gap. */
  add(poll: PollResult | undefined, now = new Date()): void {
    const { at, ...figures } = this.trends;
    const seconds = Math.round(now.getTime() / 1000);
    // A plot needs its times in order, and the clock can be set back.
    const newer = at.findIndex((each) => each >= seconds);
    const columns = [at, ...Object.values(figures)];
    if (newer >= 0) for (const column of columns) column.length = newer;
    // With a long `--interval`, one poll stands for several points.
    if (poll !== this.last?.poll)
      this.last = poll && { poll, point: { ...levels(poll), ...rates(this.last?.poll, poll) } };
    const point = this.last?.point ?? {};
    at.push(seconds);
    for (const [name, column] of Object.entries(figures)) column.push(point[name as TrendName] ?? null);
    const expired = at.findIndex((each) => each > seconds - SPAN_SECONDS);
    for (const column of columns) column.splice(0, expired);
  }
}

function levels({ seen, status: { keys, proxies } }: PollResult): Point {
  const masters = servingMasters(seen).map((address) => factsOf(seen, address));
  // A dead proxy serves no clients. A busy one, which only fails to report its stats, may serve many.
  const running = proxies.filter(({ state, busy }) => state !== 'unreachable' || busy);
  return {
    commands: total((proxies.length > 0 ? running : masters).map((sender) => sender?.opsPerSecond)),
    clients: total(running.map(({ clients }) => clients)),
    keys,
    memory: total(masters.map((master) => master?.usedMemory)),
  };
}

/** Unknown if any part is, since the rest would read as a drop. */
function total(figures: readonly (number | null | undefined)[]): number | null {
  const known = figures.filter((figure) => typeof figure === 'number');
  return known.length > 0 && known.length === figures.length ? sum(known) : null;
}

function rates(before: PollResult | undefined, after: PollResult): Point {
  // A proxy's counts start anew when it restarts, or when someone resets them.
  const pairs = [...after.proxies].flatMap(([token, now]) => {
    const then = before?.proxies.get(token);
    return then !== undefined && then.ops.total <= now.ops.total ? [{ then, now }] : [];
  });
  if (before === undefined || pairs.length === 0) return {};
  const growth = (count: (ops: ProxyStats['ops']) => number): number =>
    sum(pairs.map(({ then, now }) => Math.max(0, count(now.ops) - count(then.ops))));
  const calls = growth(({ cmd = [] }) => sum(cmd.map((each) => each.calls)));
  const microseconds = growth(({ cmd = [] }) => sum(cmd.map((each) => each.usecs)));
  const seconds = (after.startedAtMs - before.startedAtMs) / 1000;
  return {
    latency: calls > 0 ? Math.round(microseconds / calls) / 1000 : null,
    errors: Number((growth(({ fails, redis }) => fails + (redis?.errors ?? 0)) / seconds).toFixed(2)),
  };
}
