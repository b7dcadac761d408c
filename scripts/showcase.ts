/** A throwaway cluster that has something to show: replicas, two proxies, keys and traffic. */
import {
  type Cluster,
  loadMixedKeys,
  startCluster,
  startRedis,
  startTraffic,
  succeeded,
} from '../test/support/index.js';

const KEY_COUNT = 30_000;
/** Group 4 is new, and has no slots yet. */
const ASSIGN = { 1: '0-341', 2: '342-682', 3: '683-1023' };

export const SLOTS_TO_MOVE = '256-341,597-682,939-1023';

export async function startShowcase(coordinator: 'filesystem' | 'zookeeper'): Promise<Cluster> {
  const cluster = await startCluster({
    product: 'orders',
    servers: 'redis',
    groups: 4,
    proxies: 2,
    coordinator,
    assign: ASSIGN,
  });
  const replicas = await Promise.all(cluster.servers.map(() => startRedis()));
  for (const [index, { address }] of replicas.entries()) {
    await cluster.servers[index]?.client().config('SET', 'repl-diskless-sync-delay', '0');
    succeeded(await cluster.cli('server', 'add', address, '--group', index + 1));
  }
  for (const proxy of cluster.proxies.slice(0, 1)) await loadMixedKeys(proxy, KEY_COUNT);
  startTraffic(cluster.proxies, { pauseMs: 20 });
  return cluster;
}
