/** Backups of Redis 7, Redis 8 and Valkey, and from one kind of server into another. */
import { afterEach, expect, it } from 'vitest';
import { failure } from '../replication/support.js';
import {
  expectKeysInPlace,
  hasRedis8,
  hasValkey,
  keyInSlot,
  loadMixedKeys,
  snapshot,
  startRedis,
  stopAll,
  succeeded,
} from '../support/index.js';
import type { Cluster, Server, ServerKind } from '../support/index.js';
import { contents, fill } from '../transfer/big-values.js';
import { newFile, PATIENT, pipeInto, twoGroups } from './support.js';

afterEach(stopAll);

const start = (servers: ServerKind) => twoGroups({ servers, coordinator: 'filesystem' });
const restore = (cluster: Cluster, ...args: string[]) => cluster.cli('backup', 'restore', ...args, '--json');
const library = (name: string, reply: string): string =>
  `#!lua name=${name}\nredis.register_function('${name}', function() return '${reply}' end)`;
const replyOf = (server: Server, name: string) => server.client().call('FCALL', name, 0);

async function backedUp(cluster: Cluster): Promise<string> {
  const file = newFile();
  succeeded(await cluster.cli('backup', 'create', file, ...PATIENT));
  return file;
}

it.runIf(hasRedis8 && hasValkey)('keys go from Redis 8 to Valkey and back, and on to codis-server', async () => {
  const [redis8, valkey, codis] = await Promise.all([start('redis8'), start('valkey'), start('codis')]);
  const client = redis8.servers[0]!.client();
  const [big, stream, empty, fields] = ['key:big', 'stream', 'empty', 'fields'].map((name) => keyInSlot(1, name));
  await loadMixedKeys(redis8.proxies[0]!, 300);
  await fill(client, big!, 'zset');
  const plain = await snapshot(redis8);
  for (const id of [1, 2, 3]) await client.xadd(stream!, id, 'deleted', '');
  for (const key of [stream!, empty!]) await client.xgroup('CREATE', key, 'group', 0, 'MKSTREAM');
  await client.xreadgroup('GROUP', 'group', 'reader', 'STREAMS', stream!, '>');
  await client.xdel(stream!, 1, 3);
  const expireAt = Date.now() + 86_400_000;
  await client.hset(fields!, 'brief', 1, 'lasting', 2);
  await client.call('HPEXPIREAT', fields!, expireAt, 'FIELDS', 1, 'brief');
  const [keys, entries] = [await snapshot(redis8), await contents(client, stream!)];

  let file = await backedUp(redis8);
  for (const cluster of [valkey, redis8]) {
    for (const server of cluster.servers) await server.client().flushall();
    expect(succeeded(await restore(cluster, file)).json).toMatchObject({ restored: keys.size, changed: { count: 0 } });
    await expectKeysInPlace(cluster, keys);
    const owner = cluster.servers[0]!.client();
    expect(await contents(owner, stream!)).toEqual(entries);
    expect(await owner.call('HPEXPIRETIME', fields!, 'FIELDS', 2, 'brief', 'lasting')).toEqual([expireAt, -1]);
    file = await backedUp(cluster);
  }
  expect(failure(await restore(codis, file))).toEqual([3, 'key-unsupported']);
  succeeded(await restore(codis, file, '--match', 'key:*'));
  await expectKeysInPlace(codis, plain);
});

it("functions come back on every master, but not in place of a master's own, nor with --match", async () => {
  const [cluster, plain] = await Promise.all([start('redis'), startRedis()]);
  const [first, second] = cluster.servers as [Server, Server];
  await first.client().call('FUNCTION', 'LOAD', library('one', 'saved'));
  await second.client().call('FUNCTION', 'LOAD', library('two', 'saved'));
  await cluster.proxies[0]!.client().set('key', 'value');
  const file = await backedUp(cluster);
  expect(succeeded(await cluster.cli('backup', 'verify', file, '--json')).json.libraries).toBe(2);
  expect(pipeInto(plain, file)).toContain('errors: 0');
  expect([await replyOf(plain, 'one'), await replyOf(plain, 'two')]).toEqual(['saved', 'saved']);

  await first.client().call('FUNCTION', 'FLUSH');
  await second.client().call('FUNCTION', 'LOAD', 'REPLACE', library('two', 'newer'));
  succeeded(await restore(cluster, file, '--match', '*'));
  expect(await first.client().call('FUNCTION', 'LIST')).toEqual([]);
  const { json, stderr } = succeeded(await restore(cluster, file));
  expect([json.libraries, stderr]).toEqual([1, expect.stringContaining('its own code is kept')]);
  const replies = [first, second].flatMap((server) => [replyOf(server, 'one'), replyOf(server, 'two')]);
  expect(await Promise.all(replies)).toEqual(['saved', 'saved', 'saved', 'newer']);

  await second.client().call('ACL', 'SETUSER', 'default', '-function');
  expect(failure(await restore(cluster, file))).toEqual([3, 'function-conflict']);
});
