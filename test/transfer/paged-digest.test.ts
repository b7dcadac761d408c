import type { Redis } from 'ioredis';
import { beforeAll, expect, it } from 'vitest';
import { RedisConnection } from '../../src/clients/redis.js';
import { PageReader } from '../../src/transfer/redis/page-reader.js';
import { haveSameDigest } from '../../src/transfer/redis/paged-digest.js';
import { hasValkey, onCleanup, type Server, startCodisServer, startServer } from '../support/index.js';

let servers: Server[];
let readers: [PageReader, PageReader];

async function readerOf({ address }: Server): Promise<PageReader> {
  const connection = await RedisConnection.open(address, { auth: '', timeoutMs: 60_000 });
  onCleanup(() => connection.close());
  return new PageReader((command) => connection.call(command));
}

beforeAll(async () => {
  servers = await Promise.all([startCodisServer(), startServer(hasValkey ? 'valkey' : 'redis')]);
  readers = [await readerOf(servers[0]!), await readerOf(servers[1]!)];
});

const numbers = Array.from({ length: 3000 }, (_, n) => n);
type Edit = (client: Redis, key: string) => Promise<unknown>;

it.for<[string, Edit, Edit]>([
  ['string', (c, key) => c.set(key, 'x'.repeat(1_200_000)), (c, key) => c.setrange(key, 1_100_000, 'y')],
  ['list', (c, key) => c.rpush(key, ...numbers), (c, key) => c.multi().lset(key, 7, 2900).lset(key, 2900, 7).exec()],
  ['set', (c, key) => c.sadd(key, ...numbers), (c, key) => c.multi().srem(key, 7).sadd(key, -7).exec()],
  ['hash', (c, key) => c.hmset(key, ...numbers), (c, key) => c.multi().hdel(key, '10').hset(key, '101', '1').exec()],
  [
    'zset',
    (c, key) => c.zadd(key, 'inf', 'top', ...numbers.flatMap((n) => [n / 10, n])),
    (c, key) => c.zincrby(key, 1e-9, 7),
  ],
])('a large %s has one digest on any server, and another after the least change', async ([type, build, change]) => {
  await Promise.all(servers.map((server) => build(server.client(), type)));
  expect(await haveSameDigest(readers, Buffer.from(type), type)).toBe(true);
  await change(servers[1]!.client(), type);
  expect(await haveSameDigest(readers, Buffer.from(type), type)).toBe(false);
});

it.skipIf(!hasValkey)('a digest proves nothing of a hash whose fields expire', async () => {
  await Promise.all(servers.map((server) => server.client().hmset('expiring', ...numbers)));
  await servers[1]!.client().call('HEXPIRE', 'expiring', 9000, 'FIELDS', 1, 10);
  expect(await haveSameDigest(readers, Buffer.from('expiring'), 'hash')).toBe(false);
});
