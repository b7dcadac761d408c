import { expect } from 'vitest';
import { xauth } from '../../src/clients/codis-api.js';
import { editBehindTheProxies } from '../health/support.js';
import {
  type Cluster,
  type Proxy,
  type Serve,
  type ServeReply,
  startCluster,
  startProxy,
  startRedis,
  succeeded,
} from '../support/index.js';

export const EVEN = { 1: '0-511', 2: '512-1023' };

/** `PUT /api/topom/VERB/XAUTH/REST`, as a proxy or a script would send it. */
export function put(serve: Serve, { product }: Cluster, verb: string, rest: string, options = {}): Promise<ServeReply> {
  return serve.ask(`/api/topom/${verb}/${xauth(product)}/${rest}`, { method: 'PUT', ...options });
}

export const TOKEN = 'correct-horse-battery-staple';

/** A request as the page makes it. */
export function post(serve: Serve, path: string, body: object, headers = {}): Promise<ServeReply> {
  const options = { method: 'POST', headers: { 'Content-Type': 'application/json', ...headers } };
  return serve.ask(`/api/page/${path}`, options, JSON.stringify(body));
}

export async function metric(serve: Serve, name: string): Promise<number | undefined> {
  const line = (await serve.ask('/metrics')).text.split('\n').find((each) => each.startsWith(`${name} `));
  return line === undefined ? undefined : Number(line.slice(name.length));
}

export const isOnline = async (proxy: Proxy): Promise<boolean> => (await proxy.stats()).online;

export async function lockSlot(proxy: Proxy, slot: number): Promise<void> {
  await proxy.put('fillslots', [{ ...(await proxy.routes())[slot], locked: true }]);
}

/** Waits until this many observations have been made, each of which the watchdog has had the time to see. */
export async function observations(serve: Serve, count = 3): Promise<void> {
  const time = () => metric(serve, 'codis_observed_timestamp_seconds');
  for (let made = 0; made < count; made++) await expect.poll(time).not.toBe(await time());
}

export async function history(cluster: Cluster): Promise<any[]> {
  return (await cluster.cli('history', '--json')).json.entries;
}

/** 40 groups that share the slots, written in one edit, and one proxy. */
export async function startWideCluster(): Promise<Cluster> {
  const cluster = await startCluster({ coordinator: 'filesystem', groups: 0, proxies: 0 });
  cluster.servers.push(...(await Promise.all(Array.from({ length: 40 }, () => startRedis()))));
  await editBehindTheProxies(cluster, (topology) => ({
    ...topology,
    slots: topology.slots.map((slot) => ({ ...slot, group_id: Math.floor((slot.id * 40) / 1024) + 1 })),
    groups: cluster.servers.map(({ address }, index) => ({
      id: index + 1,
      servers: [{ server: address, datacenter: '', action: {}, replica_group: false }],
      promoting: {},
      out_of_sync: false,
    })),
  }));
  cluster.proxies.push(await startProxy({ product: cluster.product }));
  succeeded(await cluster.cli('proxy', 'add', cluster.proxies[0]!.adminAddress));
  return cluster;
}
