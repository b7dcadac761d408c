/** What the tests of moves between codis-servers share. */
import type { Argument } from '../../src/clients/resp.js';
import { type Cluster, type RedisEndpoint, startCluster, startCodisServer, startRelay } from '../support/index.js';
import { succeeded } from '../support/index.js';

export const isAsyncBatch = ([name]: readonly Argument[]) => /^SLOTSMGRT.*-ASYNC$/.test(String(name));

/** Matches the Nth command that moves users' keys, by either method. */
export function nthBatch(n: number) {
  return (args: readonly Argument[]) =>
    /^SLOTSMGRT(TAG)?(ONE|SLOT)/.test(String(args[0])) && !String(args.at(-1)).startsWith('codis-admin:') && --n === 0;
}

export const startCodisCluster: typeof startCluster = (options) =>
  startCluster({ coordinator: 'filesystem', ...options });

/** Group 2's server sits behind a relay, so that what the source sends it can be cut or held. */
export async function clusterWithRelayedTarget(serverArgs: readonly string[] = []) {
  const cluster = await startCodisCluster({ groups: 1, serverArgs });
  const target = await startCodisServer({ args: serverArgs });
  const relay = await startRelay(target.address);
  succeeded(await cluster.cli('group', 'add', 2));
  succeeded(await cluster.cli('server', 'add', relay.address, '--group', 2));
  return { cluster, target, relay, client: cluster.proxies[0].client() };
}

/** Writes strings straight into a server, and gives their names. */
export async function load(server: RedisEndpoint, keys: string[], value = 'v'): Promise<string[]> {
  for (let start = 0; start < keys.length; start += 5000) {
    await server.client().mset(keys.slice(start, start + 5000).flatMap((key) => [key, value]));
  }
  return keys;
}

export const named = (prefix: string, count: number) => Array.from({ length: count }, (_, n) => `${prefix}${n}`);

export async function missingThroughProxy(cluster: Cluster, keys: readonly string[]): Promise<number> {
  let missing = 0;
  for (let start = 0; start < keys.length; start += 500) {
    const values = await cluster.proxies[0].client().mget(keys.slice(start, start + 500));
    missing += values.filter((value) => value === null).length;
  }
  return missing;
}
