import type { Cluster as ClusterClient, Redis } from 'ioredis';
import { expect } from 'vitest';
import {
  type CliArgs,
  type CliProcess,
  type CliResult,
  type Cluster,
  type ClusterOptions,
  isSwitchReceipt,
  loadMixedKeys,
  onCleanup,
  type Snapshot,
  snapshot,
  startCluster,
  succeeded,
  waitFor,
} from '../support/index.js';

/** Long enough that a busy machine causes no fault of its own. */
export const PATIENT = ['--timeout', '30s', '--max-hold', '20s'];

/** Two groups with half the slots each. */
export function startProduct(options: ClusterOptions = {}): Promise<Cluster> {
  return startCluster({ coordinator: 'filesystem', assign: { 1: '0-511', 2: '512-1023' }, ...options });
}

export function loadFirstDatabase(cluster: Cluster, count: number, prefix?: string): Promise<void> {
  return loadMixedKeys(cluster.proxies[0]!, count, { databases: [0], prefix });
}

export async function moveStatus(cluster: Cluster): Promise<any> {
  return succeeded(await cluster.cli('move', 'status', '--json')).json;
}

/** Starts a run, and returns once it has a verified copy. */
export async function follow(cluster: Cluster, ...args: CliArgs): Promise<CliProcess> {
  const run = cluster.spawn('cutover', 'run', ...args, ...PATIENT, '--json');
  await run.waitForStderr(/following writes; next/);
  return run;
}

export function failure({ code, json }: CliResult): [number | null, string | undefined] {
  return [code, json?.error?.code];
}

/** Where each proxy sends its slots: addresses, `offline` or `locked`. */
export async function destinations(cluster: Cluster): Promise<string[]> {
  const routes = (await Promise.all(cluster.proxies.map((proxy) => proxy.routes()))).flat();
  return [
    ...new Set(routes.map(({ locked, backend_addr }) => (locked ? 'locked' : (backend_addr ?? 'offline')))),
  ].sort();
}

export interface Counters {
  /** Resolves after this many more acknowledged writes. */
  progress(writes?: number): Promise<void>;
  /** Ends the writes. `reader` must then have every one that was acknowledged, and none that was not sent. */
  expectIn(reader: Redis | ClusterClient): Promise<void>;
}

let writers = 0;

/** Clients that count up through the proxies, and go on trying when the slots are offline. */
export function startCounters(cluster: Cluster, clients = 4): Counters {
  const prefix = `traffic:counter:${writers++}:`;
  const counts = new Map<string, { acknowledged: number; unknown: number }>();
  let [stopping, total] = [false, 0];
  onCleanup(() => (stopping = true));
  const work = async (id: number) => {
    const proxy = cluster.proxies[id % cluster.proxies.length]!;
    for (let n = 0, client = proxy.connect(); !stopping; n++) {
      const key = `${prefix}${id}:${n % 25}`;
      const count = counts.get(key) ?? { acknowledged: 0, unknown: 0 };
      counts.set(key, count);
      try {
        await client.incr(key);
        [count.acknowledged, total] = [count.acknowledged + 1, total + 1];
        await new Promise((resolve) => setTimeout(resolve, 3));
      } catch (error) {
        if (!/slot is not ready/.test(String(error))) count.unknown++;
        await new Promise((resolve) => setTimeout(resolve, 50));
        if (client.status === 'end') client = proxy.connect();
      }
    }
  };
  const finished = Promise.all(Array.from({ length: clients }, (_, id) => work(id)));
  return {
    async progress(writes = 50) {
      const goal = total + writes;
      await waitFor(() => total >= goal);
    },
    async expectIn(reader) {
      stopping = true;
      await finished;
      const found = await Promise.all([...counts.keys()].map(async (key) => Number(await reader.get(key))));
      const wrong = [...counts]
        .map(([key, count], index) => ({ key, ...count, found: found[index]! }))
        .filter(({ acknowledged, unknown, found }) => found < acknowledged || found > acknowledged + unknown);
      expect(wrong).toEqual([]);
      expect(total).toBeGreaterThan(0);
    },
  };
}

/** For while a run is under way, whose feeds keep a record on the servers. */
export async function snapshotOfUsers(cluster: Cluster): Promise<Snapshot> {
  return new Map([...(await snapshot(cluster))].filter(([entry]) => !entry.includes('/codis-admin:')));
}

/** `login` is as in a URL, with its `@`. */
export function productUrl({ coordinator, product }: Cluster, login = ''): string {
  return `${coordinator.kind}://${login}${coordinator.address}/${product}`;
}

/** The names in one database of a target, sorted, without the receipts that a switch leaves. */
export async function keysOn(client: Redis): Promise<string[]> {
  return (await client.keys('*')).filter((name) => !isSwitchReceipt(name)).sort();
}
