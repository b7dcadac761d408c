/**
 * A poll of the cluster in Prometheus's text format. docs/serve.md lists the metrics, and contrib/prometheus has rules
 * on them.
 */
import { Counter, Gauge, Registry } from 'prom-client';
import type { ProxyStats } from '../clients/proxy.js';
import type { CoordinatorStatus } from '../model/coordinator.js';
import { problemsOf } from '../model/finding.js';
import { parseSlots, SLOT_COUNT } from '../model/slots.js';
import type { ServerStatus } from '../model/status.js';
import { coordinatorOf } from './status-cache.js';
import type { PollResult, Snapshot } from './status-cache.js';

export const METRICS_TYPE = Registry.PROMETHEUS_CONTENT_TYPE;

/** A proxy counts any command name that a client sends, so the label's cardinality needs a limit. */
const MAX_COMMANDS = 100;
const MOVE_STATES = ['running', 'paused', 'stopped', 'interrupted'];

type Labels = Readonly<Record<string, string | number>>;
/** An unknown value is left out. */
type Value = number | boolean | null | undefined;

/** A name that ends in `_total` is a counter's. */
class Metrics {
  readonly registry = new Registry();

  one(name: string, help: string, value: Value): void {
    this.each(name, help, [value], () => [{}, value]);
  }

  /** Samples with the same labels add up. */
  each<Item>(name: string, help: string, items: readonly Item[], sampleOf: (item: Item) => [Labels, Value]): void {
    const samples = items.map(sampleOf).filter(([, value]) => Number.isFinite(Number(value ?? NaN)));
    if (samples[0] === undefined) return;
    const options = { name: `codis_${name}`, help, labelNames: Object.keys(samples[0][0]), registers: [this.registry] };
    const metric = name.endsWith('_total') ? new Counter(options) : new Gauge(options);
    for (const [labels, value] of samples) metric.labels(labels).inc(Math.max(0, Number(value)));
  }
}

/** After a failed poll there are only `codis_up` and the coordinator's metrics: stale values must not look current. */
export function formatMetrics(snapshot: Partial<Snapshot>, intervalMs?: number): Promise<string> {
  const add = new Metrics();
  const poll = snapshot.failure ? undefined : snapshot.poll;
  add.one('up', 'Whether the metadata could be read.', poll !== undefined);
  add.one('observation_interval_seconds', 'The pause between observations.', intervalMs && intervalMs / 1000);
  addCoordinator(add, coordinatorOf(snapshot));
  if (poll) for (const part of [addHealth, addMove, addGroups, addProxies]) part(add, poll);
  return add.registry.metrics();
}

function addCoordinator(add: Metrics, coordinator: CoordinatorStatus | null): void {
  const members = coordinator?.members ?? [];
  add.one('coordinator_quorum', 'Whether any member of the coordinator serves.', coordinator?.quorum);
  add.each('coordinator_member_up', 'Whether the member answers, and is in a quorum.', members, (each) => [
    { member: each.address },
    each.state === 'up',
  ]);
  add.each('coordinator_member_role', 'The role of a member that is up.', members, ({ address: member, role }) => [
    { member, role: role ?? '' },
    role && 1,
  ]);
  add.each('coordinator_member_latency_seconds', 'How long the member took to answer.', members, (each) => [
    { member: each.address },
    each.latencyMs && each.latencyMs / 1000,
  ]);
}

function addHealth(add: Metrics, { status, seen }: PollResult): void {
  const { slots, sentinels } = status;
  const findings = status.findings.filter(({ running }) => !running);
  const problems = problemsOf(findings).length;
  const locked = slots.locked === '' ? [] : parseSlots(slots.locked);
  add.each('info', 'The product, and how edits reach it.', [status], ({ product, via }) => [{ product, via }, 1]);
  add.one('observed_timestamp_seconds', 'When the cluster was observed.', seen.at.getTime() / 1000);
  add.one('problems', 'Problems that status reports.', problems);
  add.one('warnings', 'Warnings that status reports, other than of work under way.', findings.length - problems);
  add.each('findings', 'Those problems and warnings.', findings, ({ code, severity }) => [{ code, severity }, 1]);
  add.one('slots_unassigned', 'Slots that no group owns.', SLOT_COUNT - slots.assigned);
  add.one('slots_locked', 'Slots that some proxy holds locked.', locked.length);
  add.one('keys', 'Keys that clients can reach.', status.keys);
  add.one('cut_over', 'Whether the product has been cut over.', status.cutover !== null);
  add.each('sentinel_up', 'Whether it answers.', sentinels, (each) => [
    { sentinel: each.address },
    each.state === 'up',
  ]);
}

function addMove(add: Metrics, { status: { moves, move } }: PollResult): void {
  const unswitched = moves.reduce((count, { slotCount, slotsSwitched }) => count + slotCount - slotsSwitched, 0);
  const { slotsDone, slotsTotal, keysDone, keysTotal, remainingMs } = move;
  // A dashboard is handed a wave at a time, so the metadata does not show the whole of such a move.
  const unqueued = move.kind === 'dashboard-move' ? (slotsTotal ?? 0) - (slotsDone ?? 0) : 0;
  add.one('move_slots_remaining', 'Slots that have yet to move.', Math.max(unswitched, unqueued));
  add.each('move_state', 'Whether a move is in this state.', MOVE_STATES, (state) => [{ state }, state === move.state]);
  add.each('move_info', 'The kind of run that the other move metrics are about.', [move], ({ kind, state }) => [
    { kind: kind ?? 'move' },
    state === 'none' ? undefined : 1,
  ]);
  add.one('move_progress_ratio', 'The share of it that is done.', move.percent && move.percent / 100);
  add.one('move_keys_remaining', 'About how many keys have yet to move.', keysTotal && keysTotal - (keysDone ?? 0));
  add.one('move_remaining_seconds', 'About how long the move will take yet.', remainingMs && remainingMs / 1000);
}

function addGroups(add: Metrics, { status: { groups, cutover }, servers: replies }: PollResult): void {
  // After a cutover the old groups' keys are stale copies, which a sum would count twice.
  const current = groups.filter(({ master }) => cutover === null || master?.address === cutover.forward);
  add.each('group_slots', 'Slots that the group owns.', groups, ({ id, slotCount }) => [{ group: id }, slotCount]);
  add.each('group_keys', "Keys on the group's master.", current, ({ id, master }) => [{ group: id }, master?.keys]);
  const members = groups.flatMap(({ id: group, master, replicas }) =>
    (master ? [master, ...replicas] : []).map((server) => ({
      server,
      labels: { group, server: server.address, role: server === master ? 'master' : 'replica' },
    })),
  );
  const each = (name: string, help: string, value: (server: ServerStatus) => Value): void =>
    add.each(name, help, members, ({ labels, server }) => [labels, value(server)]);
  const field = (name: string) => (server: ServerStatus) => Number(replies.get(server.address)?.fields.get(name));
  each('server_up', 'Whether the server answers, and has loaded its data.', ({ state }) => state === 'up');
  each('server_memory_used_bytes', 'Memory that the server uses.', ({ usedMemory }) => usedMemory);
  each('server_memory_max_bytes', "The server's maxmemory; 0 for no limit.", ({ maxMemory }) => maxMemory);
  each('server_commands_total', 'Commands that the server has processed.', field('total_commands_processed'));
  each('server_evicted_keys_total', 'Keys that the server has evicted.', field('evicted_keys'));
  // By the metadata's role, so that the series stays while a replica is dead or detached.
  const replicas = members.filter(({ labels }) => labels.role === 'replica');
  add.each('replica_link_up', "Whether it replicates its group's master.", replicas, ({ labels, server }) => [
    labels,
    server.condition === 'ok',
  ]);
  each('replica_lag_bytes', 'How far the replica is behind its master.', ({ lagBytes }) => lagBytes);
}

function addProxies(add: Metrics, { status, proxies: replies }: PollResult): void {
  const proxies = status.proxies.map(({ adminAddress: proxy, token }) => ({ proxy, stats: replies.get(token) }));
  const each = (name: string, help: string, value: (stats: ProxyStats | undefined) => Value): void =>
    add.each(name, help, proxies, ({ proxy, stats }) => [{ proxy }, value(stats)]);
  each('proxy_online', 'Whether the proxy answers and serves clients.', (stats) => stats?.online === true);
  each('proxy_clients', 'Clients that are connected to the proxy.', (stats) => stats?.sessions.alive);
  each('proxy_commands_total', 'Commands that the proxy has taken.', (stats) => stats?.ops.total);
  each('proxy_errors_total', "Error replies, the proxy's own included.", (stats) => stats?.ops.redis?.errors);
  each('proxy_failures_total', 'Commands and connections that ended with no reply.', (stats) => stats?.ops.fails);
  const commands = proxies.flatMap(({ proxy, stats }) =>
    (stats?.ops.cmd ?? [])
      .toSorted((a, b) => b.calls - a.calls)
      .slice(0, MAX_COMMANDS)
      .map(({ opstr: command, calls, usecs }) => ({ labels: { proxy, command }, calls, seconds: usecs / 1e6 })),
  );
  add.each('proxy_command_calls_total', 'Calls of the command.', commands, ({ labels, calls }) => [labels, calls]);
  add.each('proxy_command_seconds_total', 'Time that they took.', commands, ({ labels, seconds }) => [labels, seconds]);
}
