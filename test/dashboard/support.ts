import type { ForwardMethod } from '../../src/model/settings.js';
import {
  type Cluster,
  type ClusterOptions,
  type Dashboard,
  hasRealCodis,
  httpCall,
  keyInSlot,
  runInProcess,
  startCluster,
  startDashboard,
  succeeded,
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
