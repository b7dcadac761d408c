import { expect } from 'vitest';
import { slotOfKey } from '../../src/model/slots.js';
import { type CliArgs, type Cluster, type Snapshot, succeeded } from '../support/index.js';

export const HALVES = { 1: '0-511', 2: '512-1023' };

/** The entries of a snapshot whose key does, or does not, have the prefix. */
export function part(all: Snapshot, prefix: string, has = true): Snapshot {
  return new Map([...all].filter(([entry]) => entry.slice(entry.indexOf('/') + 1).startsWith(prefix) === has));
}

/** As the entries of a snapshot, sorted, with any that comes twice. */
export async function listed(cluster: Pick<Cluster, 'cli'>, ...args: CliArgs): Promise<string[]> {
  const { json } = succeeded(await cluster.cli('key', 'list', '--json', ...args));
  expect(json.count).toBe(json.keys.length);
  return json.keys.map((key: any) => `${key.database}/${Buffer.from(key.keyHex, 'hex').toString('latin1')}`).sort();
}

export const entriesOf = (snapshot: Snapshot): string[] => [...snapshot.keys()].sort();

export async function deleteMatching(cluster: Pick<Cluster, 'cli'>, pattern: string, ...args: CliArgs) {
  return succeeded(await cluster.cli('key', 'delete', '--match', pattern, '--yes', '--json', ...args)).json;
}

export async function expireMatching(cluster: Pick<Cluster, 'cli'>, pattern: string, ...args: CliArgs) {
  return succeeded(await cluster.cli('key', 'expire', '--match', pattern, '--yes', '--json', ...args)).json;
}

export function ownerOf({ servers }: Cluster, key: string) {
  return servers[slotOfKey(Buffer.from(key)) < 512 ? 0 : 1]!;
}

export async function fillHash(cluster: Cluster, key: string, fields: number): Promise<void> {
  const script = `for n = 1, ARGV[1] do redis.call('HSET', KEYS[1], 'field:' .. n, n) end`;
  await cluster.proxies[0]!.client().eval(script, 1, key, fields);
}

export async function trashOf({ servers }: Cluster): Promise<string[]> {
  return (await Promise.all(servers.map((server) => server.client().keys('codis-admin:trash:*')))).flat();
}
