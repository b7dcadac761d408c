/** The figures of the last hour. They are kept in memory only, so they start anew with the process. */
import type { TrendName, Trends } from '../../model/page.js';
import { sum } from '../../model/quantities.js';
import type { ServerStatus } from '../../model/status.js';
import type { ProxyStats } from '../../remote/proxy.js';
import type { Reading } from '../reading.js';

export const TREND_STEP_MS = 5000;
const SPAN_SECONDS = 3600;

type Point = Readonly<Partial<Record<TrendName, number | null>>>;

export class TrendLog {
  readonly trends: Trends = { at: [], commands: [], latency: [], errors: [], clients: [], keys: [], memory: [] };
  private last: Reading | undefined;

  /** With no reading, the plots get a gap. */
  add(reading: Reading | undefined, now = new Date()): void {
    const { at, ...figures } = this.trends;
    const seconds = Math.round(now.getTime() / 1000);
    // A plot needs its times in order, and the clock can be set back.
    const newer = at.findIndex((each) => each >= seconds);
    const columns = [at, ...Object.values(figures)];
    if (newer >= 0) for (const column of columns) column.length = newer;
    const point = reading === undefined ? {} : { ...levels(reading), ...rates(this.last, reading) };
    this.last = reading;
    at.push(seconds);
    for (const [name, column] of Object.entries(figures)) column.push(point[name as TrendName] ?? null);
    const expired = at.findIndex((each) => each > seconds - SPAN_SECONDS);
    for (const column of columns) column.splice(0, expired);
  }
}

function levels({ status: { groups, proxies } }: Reading): Point {
  const masters = groups.flatMap(({ master }) => master ?? []);
  // Without one master, the total would read as a loss of keys.
  const total = (figure: (server: ServerStatus) => number | null): number | null =>
    masters.some((master) => figure(master) === null) ? null : sum(masters.map((master) => figure(master) ?? 0));
  const senders = proxies.length > 0 ? proxies : masters;
  return {
    commands: sum(senders.map(({ opsPerSecond }) => opsPerSecond ?? 0)),
    clients: proxies.length > 0 ? sum(proxies.map(({ clients }) => clients ?? 0)) : null,
    keys: total(({ keys }) => keys),
    memory: total(({ usedMemory }) => usedMemory),
  };
}

function rates(before: Reading | undefined, after: Reading): Point {
  // A proxy's counts start anew when it restarts, or when someone resets them.
  const pairs = [...after.proxies].flatMap(([token, now]) => {
    const then = before?.proxies.get(token);
    return then !== undefined && then.ops.total <= now.ops.total ? [{ then, now }] : [];
  });
  if (before === undefined || before === after || pairs.length === 0) return {};
  const growth = (count: (ops: ProxyStats['ops']) => number): number =>
    sum(pairs.map(({ then, now }) => Math.max(0, count(now.ops) - count(then.ops))));
  const calls = growth(({ cmd = [] }) => sum(cmd.map((each) => each.calls)));
  const microseconds = growth(({ cmd = [] }) => sum(cmd.map((each) => each.usecs)));
  const seconds = (after.begunAtMs - before.begunAtMs) / 1000;
  return {
    latency: calls > 0 ? Math.round(microseconds / calls) / 1000 : null,
    errors: Number((growth(({ fails }) => fails) / seconds).toFixed(2)),
  };
}
