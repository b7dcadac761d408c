/** The original's stdout. */
import type { DashboardStats, PolledStats } from '../../dashboard/legacy-checks.js';
import { formatCodisJson, isJsonObject } from '../../model/codis-json.js';
import { slotRuns } from '../../model/slots.js';
import { escapeControls, printable } from '../../terminal/printable.js';
import type { Line } from './line.js';

/** A dashboard and a proxy show these in their config, although they hide `product_auth`. */
const PASSWORDS = ['coordinator_auth', 'jodis_auth'];

export function printLines({ terminal }: Line, lines: readonly string[]): void {
  terminal.showResult({ json: {}, verbatim: true, text: () => lines.map(printable).join('\n') });
}

export function printJson({ terminal }: Line, value: unknown, label = ''): void {
  terminal.showResult({
    json: {},
    verbatim: true,
    text: () => label + escapeControls(formatCodisJson(redactedInGoOrder(value))),
  });
}

/** As Go prints JSON that it has read without a type. */
export function withSortedKeys(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(withSortedKeys);
  if (!isJsonObject(value)) return value;
  return Object.fromEntries(
    Object.keys(value)
      .sort()
      .map((key) => [key, withSortedKeys(value[key])]),
  );
}

function redactedInGoOrder(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(redactedInGoOrder);
  if (!isJsonObject(value)) return value;
  const shown: Record<string, unknown> = Object.fromEntries(
    Object.entries(value).map(([key, field]) => [
      key,
      PASSWORDS.includes(key) && field ? '***' : redactedInGoOrder(field),
    ]),
  );
  // Go sorts a map's keys as text, where JavaScript puts numbers first and in order of size.
  const keys = Object.keys(shown);
  return keys.some((key) => /^\d+$/.test(key)) ? new Proxy(shown, { ownKeys: () => keys.sort() }) : shown;
}

export function proxyStatus({ proxy: { models, stats } }: DashboardStats): string[] {
  const idWidth = widest(models.map(({ id }) => id));
  const adminWidth = widest(models.map(({ admin_addr }) => admin_addr));
  const proxyWidth = widest(models.map(({ proxy_addr }) => proxy_addr));
  return models.map(
    ({ id, token, admin_addr, proxy_addr }) =>
      `[${statusMark(stats[token]) ?? ' '}] proxy-${padded(id, idWidth)} [T] ${token}` +
      ` [A] ${admin_addr.padEnd(adminWidth)} [P] ${proxy_addr.padEnd(proxyWidth)}`,
  );
}

export function groupStatus({ group: { models, stats } }: DashboardStats): string[] {
  const rows = models.flatMap(({ id, servers }) =>
    servers.map(({ server }, index) => ({ id, index, server, master: servers[0]?.server })),
  );
  const idWidth = widest(models.map(({ id }) => id));
  const indexWidth = widest(rows.map(({ index }) => index));
  const serverWidth = widest(rows.map(({ server }) => server));
  return rows.map(({ id, index, server, master }) => {
    const name = `group-${padded(id, idWidth)} [${padded(index, indexWidth)}] ${server.padEnd(serverWidth)}`;
    const trouble = statusMark(stats[server]);
    if (trouble !== undefined) return `[${trouble}] ${name}`;
    const { master_addr, master_link_status = '' } = stats[server]?.stats ?? {};
    const follows = master_addr === undefined ? 'NO:ONE' : `${master_addr}:${master_link_status}`;
    return `[${follows === (index === 0 ? 'NO:ONE' : `${master}:up`) ? ' ' : 'X'}] ${name}      ==> ${follows}`;
  });
}

/** `targets` gives each moving slot's new group. */
export function rebalancePlan(targets: Readonly<Record<string, number>>): string[] {
  const slots = Object.keys(targets).map(Number);
  if (slots.length === 0) return ['nothing changes'];
  const runs = [...new Set(Object.values(targets))].flatMap((group) =>
    slotRuns(slots.filter((slot) => targets[slot] === group)).map(
      ([from, to]) => `[${padded(from, 4)},${padded(to, 4)}] => ${group}`,
    ),
  );
  return [...runs.sort(), 'done'];
}

function statusMark(sighting: PolledStats<object> | undefined): string | undefined {
  if (!sighting) return '?';
  if (sighting.error) return 'E';
  return sighting.timeout || !sighting.stats ? 'T' : undefined;
}

function widest(values: readonly (string | number)[]): number {
  return Math.max(0, ...values.map((value) => String(value).length));
}

function padded(value: number, width: number): string {
  return String(value).padStart(width, '0');
}
