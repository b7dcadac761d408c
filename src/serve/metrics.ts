/** A reading in Prometheus's text format. docs/serve.md lists these, and contrib/prometheus has rules on them. */
import { Counter, Gauge, Registry } from 'prom-client';
import { parseSlots, SLOT_COUNT } from '../model/slots.js';
import type { ServerStatus } from '../model/status.js';
import type { CommandStats, ProxyStats } from '../remote/proxy.js';
import type { Reading } from './reading.js';

export const METRICS_TYPE = Registry.PROMETHEUS_CONTENT_TYPE;

/** A proxy counts whatever name a client sends, so their number has no bound of its own. */
const MOST_COMMANDS = 100;
const MOVE_STATES = ['running', 'paused', 'stopped', 'interrupted'];

type Labels = Readonly<Record<string, string | number>>;
/** An unknown value is left out. */
type Value = number | boolean | null | undefined;
type Samples = readonly (readonly [Labels, Value])[];
type Add = (name: string, help: string, samples: Samples | Value) => void;

/** With no reading there is only `codis_up`: old figures must not pass for the present. */
export function formatMetrics(reading: Reading | undefined): Promise<string> {
  const registry = new Registry();
  const add: Add = (name, help, given) => {
    const all: Samples = typeof given === 'object' && given !== null ? given : [[{}, given]];
    const samples = all.filter(([, value]) => Number.isFinite(Number(value ?? NaN)));
    if (samples[0] === undefined) return;
    const options = { name: `codis_${name}`, help, labelNames: Object.keys(samples[0][0]), registers: [registry] };
    const metric = name.endsWith('_total') ? new Counter(options) : new Gauge(options);
    for (const [labels, value] of samples) metric.labels(labels).inc(Math.max(0, Number(value)));
  };
  add('up', 'Whether the metadata could be read.', reading !== undefined);
  if (reading) for (const part of [addHealth, addMove, addGroups, addProxies]) part(add, reading);
  return registry.metrics();
}

function addHealth(add: Add, { status, seen }: Reading): void {
  const { product, via, slots, sentinels } = status;
  const findings = status.findings.filter(({ running }) => !running);
  const problems = findings.filter(({ severity }) => severity === 'problem');
  add('info', 'The product, and whether edits go through the coordinator or a dashboard.', [[{ product, via }, 1]]);
  add('observed_timestamp_seconds', 'When the cluster was observed.', seen.at.getTime() / 1000);
  add('problems', 'Problems that status reports.', problems.length);
  add('warnings', 'Warnings that status reports, other than of work under way.', findings.length - problems.length);
  add(
    'findings',
    'Those problems and warnings, by code.',
    findings.map(({ code, severity }) => [{ code, severity }, 1]),
  );
  add('slots_unassigned', 'Slots that no group owns.', SLOT_COUNT - slots.assigned);
  add('slots_locked', 'Slots that some proxy holds locked.', slots.locked === '' ? 0 : parseSlots(slots.locked).length);
  add('cut_over', 'Whether the product has been cut over.', status.cutover !== null);
  add(
    'sentinel_up',
    'Whether the sentinel answers.',
    sentinels.map(({ address, state }) => [{ sentinel: address }, state === 'up']),
  );
}

function addMove(add: Add, { status: { slots, move } }: Reading): void {
  const { state, slotsDone, slotsTotal, keysDone, keysTotal, remainingMs } = move;
  // A dashboard is handed a wave at a time, so the metadata does not show the whole of such a move.
  const unqueued = move.kind === 'dashboard-move' ? (slotsTotal ?? 0) - (slotsDone ?? 0) : 0;
  add('move_slots_remaining', 'Slots that have yet to move.', Math.max(slots.moving, unqueued));
  add(
    'move_state',
    'Whether a move is in this state.',
    MOVE_STATES.map((each) => [{ state: each }, each === state]),
  );
  add(
    'move_keys_remaining',
    'About how many keys have yet to move.',
    keysTotal === null ? null : keysTotal - (keysDone ?? 0),
  );
  add(
    'move_remaining_seconds',
    'About how long the move will take yet.',
    remainingMs === null ? null : remainingMs / 1000,
  );
}

function addGroups(add: Add, { status: { groups }, servers: replies }: Reading): void {
  add(
    'group_slots',
    'Slots that the group owns.',
    groups.map(({ id, slotCount }) => [{ group: id }, slotCount]),
  );
  add(
    'group_keys',
    "Keys on the group's master.",
    groups.map(({ id, master }) => [{ group: id }, master?.keys]),
  );
  const members = groups.flatMap(({ id: group, master, replicas }) =>
    (master ? [master, ...replicas] : []).map((server) => {
      const labels = { group, server: server.address, role: server === master ? 'master' : 'replica' };
      return [labels, server] as const;
    }),
  );
  const each = (name: string, help: string, value: (server: ServerStatus) => Value): void =>
    add(
      name,
      help,
      members.map(([labels, server]) => [labels, value(server)]),
    );
  const field = (name: string) => (server: ServerStatus) => Number(replies.get(server.address)?.fields.get(name));
  each('server_up', 'Whether the server answers, and has loaded its data.', ({ state }) => state === 'up');
  each('server_memory_used_bytes', 'Memory that the server uses.', ({ usedMemory }) => usedMemory);
  each('server_memory_max_bytes', "The server's maxmemory; 0 for no limit.", ({ maxMemory }) => maxMemory);
  each('server_commands_total', 'Commands that the server has processed.', field('total_commands_processed'));
  each('server_evicted_keys_total', 'Keys that the server has evicted.', field('evicted_keys'));
  each('replica_link_up', "Whether the replica's link to its master is up.", ({ link }) => link && link === 'up');
  each('replica_lag_bytes', 'How far the replica is behind its master.', ({ lagBytes }) => lagBytes);
}

function addProxies(add: Add, { status, proxies: replies }: Reading): void {
  const proxies = status.proxies.map(({ adminAddress: proxy, token }) => ({ proxy, stats: replies.get(token) }));
  const each = (name: string, help: string, value: (stats: ProxyStats | undefined) => Value): void =>
    add(
      name,
      help,
      proxies.map(({ proxy, stats }) => [{ proxy }, value(stats)]),
    );
  each('proxy_online', 'Whether the proxy answers and serves clients.', (stats) => stats?.online === true);
  each('proxy_clients', 'Clients that are connected to the proxy.', (stats) => stats?.sessions.alive);
  each('proxy_commands_total', 'Commands that the proxy has taken.', (stats) => stats?.ops.total);
  each('proxy_failures_total', 'Commands that the proxy could not get an answer to.', (stats) => stats?.ops.fails);
  const commands = proxies.flatMap(({ proxy, stats }) =>
    (stats?.ops.cmd ?? [])
      .toSorted((a, b) => b.calls - a.calls)
      .slice(0, MOST_COMMANDS)
      .map((counts) => [{ proxy, command: counts.opstr }, counts] as const),
  );
  const byCommand = (value: (counts: CommandStats) => number): Samples =>
    commands.map(([labels, counts]) => [labels, value(counts)]);
  add(
    'proxy_command_calls_total',
    'Calls of the command.',
    byCommand(({ calls }) => calls),
  );
  add(
    'proxy_command_seconds_total',
    'Time that those calls took.',
    byCommand(({ usecs }) => usecs / 1e6),
  );
}
