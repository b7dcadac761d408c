import { expect } from 'vitest';
import { xauth } from '../../src/remote/codis-api.js';
import type { Cluster, Proxy, Serve, ServeReply } from '../support/index.js';

export const EVEN = { 1: '0-511', 2: '512-1023' };

/** `PUT /api/topom/VERB/XAUTH/REST`, as a proxy or a script would send it. */
export function put(serve: Serve, { product }: Cluster, verb: string, rest: string, options = {}): Promise<ServeReply> {
  return serve.ask(`/api/topom/${verb}/${xauth(product)}/${rest}`, { method: 'PUT', ...options });
}

export async function metric(serve: Serve, name: string): Promise<number | undefined> {
  const line = (await serve.ask('/metrics')).text.split('\n').find((each) => each.startsWith(`${name} `));
  return line === undefined ? undefined : Number(line.slice(name.length));
}

export const isOnline = async (proxy: Proxy): Promise<boolean> => (await proxy.stats()).online;

export async function lockedSlots(proxy: Proxy): Promise<number[]> {
  return (await proxy.routes()).filter(({ locked }) => locked).map(({ id }) => id);
}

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
