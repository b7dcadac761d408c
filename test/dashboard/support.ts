import { expect } from 'vitest';
import type { ForwardMethod } from '../../src/model/settings.js';
import { AdminApi } from '../../src/clients/codis-api.js';
import {
  type Chunk,
  type CliArgs,
  type Cluster,
  type ClusterOptions,
  type Dashboard,
  hasRealCodis,
  httpCall,
  keyInSlot,
  runInProcess,
  startCluster,
  startDashboard,
  startRelay,
  succeeded,
  type Verdict,
} from '../support/index.js';

export interface DashboardCluster extends Cluster {
  readonly dashboard: Dashboard;
  /** Runs a command that is given the dashboard and the password, and nothing else. */
  viaFlag: Cluster['cli'];
  /** A line in the original's syntax that must succeed. */
  original(line: string): Promise<void>;
  /** The dashboard's own view. */
  stats(): Promise<any>;
}

/** The stand-in dashboard knows only the filesystem. */
export async function startBesideDashboard({
  method,
  ...options
}: ClusterOptions & { method?: ForwardMethod } = {}): Promise<DashboardCluster> {
  const cluster = await startCluster({ coordinator: hasRealCodis ? 'zookeeper' : 'filesystem', ...options });
  const dashboard = await startDashboard({ ...cluster, method });
  const flag = `--dashboard=${dashboard.address}`;
  return {
    ...cluster,
    dashboard,
    viaFlag: (...args) => runInProcess([flag, ...args], { env: { CODIS_AUTH: cluster.auth } }),
    original: async (line) => void succeeded(await runInProcess([flag, ...line.split(' ')])),
    stats: async () => (await httpCall('GET', dashboard.address, '/topom/stats')).json,
    stop: () => dashboard.kill().then(cluster.stop),
  };
}

/** A cluster whose commands reach the dashboard through a relay, so that a test can act at each call to it. */
export async function startRelayed(options: Parameters<typeof startBesideDashboard>[0] = {}) {
  const cluster = await startBesideDashboard(options);
  const relay = await startRelay(cluster.dashboard.address);
  const move = (slots: string, ...more: CliArgs): CliArgs => [
    ...['--dashboard', relay.address, 'slot-migrate', '--slots', slots, '--target', 2, '--json', ...more],
  ];
  /** Judges the first assignment, and says whether there has been one. */
  function atAssignment(judge: (call: Chunk) => Verdict | Promise<Verdict>): () => boolean {
    let hasFired = false;
    relay.intercept((chunk) => {
      if (hasFired || !chunk.text.includes('/slots/assign/')) return 'pass';
      hasFired = true;
      return judge(chunk);
    });
    return () => hasFired;
  }
  return { cluster, relay, move, atAssignment };
}

/** Has the dashboard push a group's slots, which ends any lock that it does not know of. */
export async function resyncGroup(cluster: DashboardCluster, group: number): Promise<void> {
  const api = await AdminApi.open({ role: 'dashboard', address: cluster.dashboard.address, timeoutMs: 60_000 });
  await api.put('group/resync', [group]);
}

export async function lockedSlots({ proxies }: Cluster): Promise<number[]> {
  const routes = (await Promise.all(proxies.map((proxy) => proxy.routes()))).flat();
  return [...new Set(routes.filter(({ locked }) => locked).map(({ id }) => id))];
}

/** Nothing is journalled, queued, locked or marked, and `check --deep` finds no problem. */
export async function expectAtRest(cluster: Cluster): Promise<void> {
  const { journal, groups } = await cluster.topology();
  expect([journal.copies, await queuedSlots(cluster), await lockedSlots(cluster)]).toEqual([[], [], []]);
  expect(groups.filter(({ out_of_sync }) => out_of_sync)).toEqual([]);
  succeeded(await cluster.cli('check', '--deep'));
}

export async function ownersOf(cluster: Cluster, from: number, to: number): Promise<number[]> {
  return [...new Set((await cluster.topology()).slots.slice(from, to + 1).map((slot) => slot.group_id))];
}

export async function queuedSlots(cluster: Cluster): Promise<number[]> {
  return (await cluster.topology()).slots.filter(({ action }) => action.state).map(({ id }) => id);
}

/** Fills a slot on a server with keys that share no hash tag, so that a sync move takes one call for each. */
export async function fillSlot(server: Cluster['servers'][number], slot: number, count: number): Promise<void> {
  const keys = Array.from({ length: count }, (_, n) => keyInSlot(slot, `fill${n}:`));
  await server.client().mset(...keys.flatMap((key) => [key, 'value']));
}
