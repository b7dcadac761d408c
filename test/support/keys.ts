/** Test data, and the proof that none of it was lost. */
import { createHash } from 'node:crypto';
import type { ChainableCommander, Redis } from 'ioredis';
import { slotOfKey } from '../../src/model/slots.js';
import { masterOf, slotOf, type Topology } from '../../src/model/topology.js';
import type { RedisEndpoint, Server } from './servers.js';
import { TRAFFIC_PREFIX } from './traffic.js';

export const DATABASES = [0, 3, 15];

/** Values by `DB/KEY`, with the key's bytes as Latin-1. Equal data gives equal snapshots on any kind of server. */
export type Snapshot = Map<string, string>;

const BATCH = 1000;
const DAY_SECONDS = 86_400;

async function run(pipeline: ChainableCommander): Promise<any[]> {
  return ((await pipeline.exec()) ?? []).map(([error, reply]) => {
    if (error !== null) throw error;
    return reply;
  });
}

function keyName(prefix: string, n: number): Buffer {
  if (n % 11 === 0) return Buffer.concat([Buffer.from(`${prefix}${n}`), Buffer.from([0, 0xff, 0xfe, 13, 10, 44, 32])]);
  if (n % 13 === 0) return Buffer.from(`${prefix}{tag${Math.floor(n / 100)}}:${n}`);
  if (n % 1009 === 1) return Buffer.from(`${prefix}{}:${n}`);
  return Buffer.from(n % 17 === 0 ? `${prefix}订单:${n}` : `${prefix}${n}`);
}

function addKey(pipeline: ChainableCommander, key: Buffer, n: number, streams: boolean): void {
  const type = n % 10;
  if (type === 0) pipeline.hmset(key, 'id', n, 'name', `user ${n}`);
  else if (type === 1) pipeline.rpush(key, n, 'b', 'a', 'b');
  else if (type === 2) pipeline.sadd(key, n, 'x', 'y');
  else if (type === 3) pipeline.zadd(key, n, 'first', -1.5, 'second');
  else if (type === 4 && streams) {
    pipeline.xadd(key, '1-1', 'n', n).xadd(key, '2-1', 'n', n + 1);
    pipeline
      .xgroup('CREATE', key, 'readers', '0')
      .xreadgroup('GROUP', 'readers', 'one', 'COUNT', 1, 'STREAMS', key, '>');
  } else pipeline.set(key, type === 5 ? Buffer.from([0, 0xff, n % 256]) : `value ${n}`);
  if (n % 7 === 0) pipeline.expire(key, DAY_SECONDS);
}

/**
 * Writes `count` keys of every type through a proxy, or straight into a server: binary names, hash tags, TTLs of a
 * day, over databases 0, 3 and 15. `streams` needs a stock server, since codis-proxy hashes XGROUP's wrong argument.
 */
export async function loadMixedKeys(
  into: RedisEndpoint,
  count: number,
  { streams = false, databases = DATABASES, prefix = 'key:' } = {},
): Promise<void> {
  for (const [offset, db] of databases.entries()) {
    for (let n = offset; n < count;) {
      const pipeline = into.client(db).pipeline();
      for (; n < count && pipeline.length < BATCH; n += databases.length)
        addKey(pipeline, keyName(prefix, n), n, streams);
      await run(pipeline);
    }
  }
}

const READERS: Record<string, (key: Buffer) => [string, ...(string | Buffer)[]]> = {
  string: (key) => ['get', key],
  list: (key) => ['lrange', key, '0', '-1'],
  set: (key) => ['smembers', key],
  hash: (key) => ['hgetall', key],
  zset: (key) => ['zrange', key, '0', '-1', 'WITHSCORES'],
  stream: (key) => ['xrange', key, '-', '+'],
};

function asText(reply: unknown): any {
  if (Array.isArray(reply)) return reply.map(asText);
  return Buffer.isBuffer(reply) ? reply.toString('latin1') : reply;
}

/** Servers differ in the order of unordered values, and in how they print a score. */
function canonical(type: string, reply: any): unknown {
  if (type === 'set') return reply.sort();
  if (type === 'zset')
    return reply.map((item: string, index: number) => (index % 2 ? item.replace(/^.*\d.*$/, (n) => `${+n}`) : item));
  if (type !== 'hash') return reply;
  return reply.flatMap((field: string, index: number) => (index % 2 ? [] : [[field, reply[index + 1]]])).sort();
}

async function consumerGroups(client: Redis, key: Buffer): Promise<unknown> {
  // Name, consumers, pending and last delivered id; later fields vary by version.
  return ((await client.xinfo('GROUPS', key)) as unknown[][]).map((group) => group.slice(0, 8));
}

async function describeKeys(client: Redis, keys: Buffer[]): Promise<(string | undefined)[]> {
  const facts = await run(keys.reduce((pipeline, key) => pipeline.type(key).pttl(key), client.pipeline()));
  const described = keys.map(async (key, index) => {
    const type = facts[2 * index];
    const reader = READERS[type];
    if (reader === undefined) return undefined;
    // In capitals, ioredis leaves the reply as it came.
    const [command, ...args] = reader(key);
    const [reply, groups] = await Promise.all([
      client.callBuffer(command.toUpperCase(), args),
      type === 'stream' ? consumerGroups(client, key) : [],
    ]);
    const value = JSON.stringify([canonical(type, asText(reply)), groups].flat());
    const shown = value.length > 200 ? createHash('sha1').update(value).digest('hex') : value;
    return `${type} ${shown}${facts[2 * index + 1] >= 0 ? ' expires' : ''}`;
  });
  client.stream.cork();
  process.nextTick(() => client.stream.uncork());
  return Promise.all(described);
}

/** These stay on a cutover's target, for an undo. */
export const isSwitchReceipt = (name: string): boolean => name.startsWith('codis-admin:cutover:receipt:');

async function readServer(server: RedisEndpoint): Promise<Snapshot> {
  const found: Snapshot = new Map();
  for (const [, db] of (await server.client().info('keyspace')).matchAll(/^db(\d+):/gm)) {
    const client = server.client(Number(db));
    for await (const keys of client.scanBufferStream({ count: BATCH }) as AsyncIterable<Buffer[]>) {
      for (const [index, value] of (await describeKeys(client, keys)).entries()) {
        const name = keys[index]!.toString('latin1');
        if (value !== undefined && !isSwitchReceipt(name)) found.set(`${db}/${name}`, value);
      }
    }
  }
  return found;
}

const keyOf = (entry: string): string => entry.slice(entry.indexOf('/') + 1);
const isTraffic = (entry: string): boolean => keyOf(entry).startsWith(TRAFFIC_PREFIX);

/** Every key of a cluster or of some servers, but for those of `startTraffic`, which checks its own. */
export async function snapshot(of: { servers: readonly Server[] } | readonly Server[]): Promise<Snapshot> {
  const parts = await Promise.all(('servers' in of ? of.servers : of).map(readServer));
  return new Map(parts.flatMap((part) => [...part]).filter(([entry]) => !isTraffic(entry)));
}

/**
 * Throws unless the masters hold exactly the keys of `expected`, unchanged, each only on the master that owns its
 * slot. Keys of `startTraffic` are checked for their place alone.
 */
export async function expectKeysInPlace(
  cluster: { readonly servers: readonly Server[]; topology(): Topology | Promise<Topology> },
  expected: Snapshot,
): Promise<void> {
  const topology = await cluster.topology();
  const masters = new Set(topology.groups.map(({ id }) => masterOf(topology, id)));
  const problems: string[] = [];
  const missing = new Set(expected.keys());
  for (const server of cluster.servers.filter(({ address }) => masters.has(address))) {
    for (const [entry, value] of await readServer(server)) {
      const slot = slotOfKey(Buffer.from(keyOf(entry), 'latin1'));
      const name = `${JSON.stringify(entry)} (slot ${slot}) on ${server.address}`;
      if (masterOf(topology, slotOf(topology, slot).group_id) !== server.address) problems.push(`stray: ${name}`);
      else if (isTraffic(entry)) continue;
      else if (!missing.delete(entry)) problems.push(`unexpected: ${name}`);
      else if (value !== expected.get(entry)) problems.push(`changed: ${name} is ${value}, was ${expected.get(entry)}`);
    }
  }
  for (const entry of missing) problems.push(`lost: ${JSON.stringify(entry)}`);
  if (problems.length > 0) throw new Error(`${problems.length} keys are wrong:\n${problems.slice(0, 10).join('\n')}`);
}

/** The first key named `PREFIX0`, `PREFIX1`, ... that falls in a slot. */
export function keyInSlot(slot: number, prefix = 'k'): string {
  for (let n = 0; ; n++) if (slotOfKey(Buffer.from(`${prefix}${n}`)) === slot) return `${prefix}${n}`;
}
