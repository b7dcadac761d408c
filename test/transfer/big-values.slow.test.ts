/** What a move of big and hot values costs the two servers, and that it ends. */
import { readFileSync } from 'node:fs';
import { describe, expect, it } from 'vitest';
import { PATIENT, startProduct } from '../cutover/support.js';
import { startTargetCluster } from '../cutover/targets.js';
import { load, named } from '../migrate/codis-support.js';
import { beforeCommand, migrate } from '../migrate/moments.js';
import { callsOf, expectError, keepWriting, startPair } from '../migrate/stock-support.js';
import { hasRealCodis, hasRedis8, keyInSlot, seededRandom, succeeded } from '../support/index.js';
import type { Server, ServerKind } from '../support/index.js';
import { contents, fill, MEMBERS } from './big-values.js';
import { stat } from './feed-support.js';

const MB = 1024 * 1024;
const key = keyInSlot(5);
const start = (from: ServerKind, to: ServerKind = from, targetArgs?: string[]) => startPair(from, to, { targetArgs });

/** Builds a value on the server, so that no large command passes through its buffers. */
const build = (server: Server, count: number, body: string, name = key) =>
  server.client().eval(`local key = KEYS[1] for n = 1, ${count} do ${body} end`, 1, name);

describe.each(['codis', 'redis'] as const)('between %s servers', (kind) => {
  it('a hot list, bitmap, sorted set and stream are each copied once, and lose no write', async () => {
    const { cluster, source, target, proxy } = await start(kind);
    const [list, bitmap, zset, stream] = ['list', 'bitmap', 'zset', 'stream'].map((name) => keyInSlot(5, name));
    const hasStreams = kind === 'redis';
    await Promise.all([
      fill(source.client(), list, 'list', 60_000),
      fill(source.client(), zset, 'zset', 30_000),
      source.client().setbit(bitmap, 8 * 8 * MB, 0),
      hasStreams && fill(source.client(), stream, 'stream'),
    ]);
    const [client, random, bits] = [proxy.connect(), seededRandom(1), new Set<number>()];
    const stop = keepWriting((n) => {
      const [bit, rank] = [random(8 * 8 * MB), 5000 + random(20_000)];
      bits.add(bit);
      return Promise.all([
        client.lpush(list, n),
        client.rpop(list),
        client.setbit(bitmap, bit, 1),
        client.zremrangebyrank(zset, rank, rank),
        client.zadd(zset, random(30_000), `new${n}`),
        hasStreams && client.xadd(stream, '*', 'n', n),
      ]);
    });
    const { stderr } = succeeded(await migrate(cluster, '5'));
    const writes = await stop();

    const copy = target.client();
    const items = [...named('', writes).reverse(), ...named('m', 60_001).slice(1)].slice(0, 60_000);
    expect((await copy.lrange(list, 0, -1)).join() === items.join()).toBe(true);
    expect([await copy.bitcount(bitmap), await copy.zcard(zset)]).toEqual([bits.size, 30_000]);
    if (hasStreams) expect(await copy.xlen(stream)).toBe(MEMBERS - 4 + writes);
    expect(stderr).not.toContain('whole');
    // Only the trial before the move dumps a key. A feed that must first ask for commands costs the start of one pass.
    expect(await callsOf(source, 'dump')).toBeLessThanOrEqual(1);
    expect(await stat(target, 'total_net_input_bytes')).toBeLessThan(2 * 11 * MB + writes * 3000);
    expect(await source.client().dbsize()).toBe(0);
  });

  // The stand-in reads replies as fast as they come, and has a stock server's commands in scripts.
  it.runIf(kind === 'redis' || hasRealCodis)('a source at 95% of maxmemory evicts nothing', async () => {
    const { cluster, source, target } = await start(kind);
    const [list, hash, skewed, text] = ['list', 'hash', 'skewed', 'text'].map((name) => keyInSlot(5, name));
    await load(source, named(`{${key}}small:`, 5000), 'x'.repeat(1000));
    await load(source, named(`{${key}}medium:`, 100), 'x'.repeat(60_000));
    await build(source, 8000, "redis.call('RPUSH', key, string.rep(redis.sha1hex(n), 25))", list);
    await build(source, 160, "redis.call('HSET', key, n, string.rep(redis.sha1hex(n), 1250))", hash);
    await build(source, 1000, "redis.call('HSET', key, n, string.rep('x', n % 50 == 0 and 200000 or 1))", skewed);
    await source.client().setrange(text, 6 * MB, 'x');
    const names = [list, hash, skewed, text];
    const [before, keys] = [await Promise.all(names.map((name) => contents(source.client(), name))), 5104];
    await source.client().config('SET', 'maxmemory-policy', 'allkeys-lru');
    const used = await stat(source, 'used_memory');
    await source.client().config('SET', 'maxmemory', Math.round(used / 0.95));
    await target.client().config('SET', 'maxmemory-policy', 'allkeys-lru');
    await target.client().config('SET', 'maxmemory', Math.round(used / 0.85));

    succeeded(await migrate(cluster, '5'));
    expect([await stat(source, 'evicted_keys'), await stat(target, 'evicted_keys')]).toEqual([0, 0]);
    // Redis 3.2 has no UNLINK, so the purge shrinks a big value before it deletes it.
    if (kind === 'codis')
      expect(Math.min(await callsOf(source, 'ltrim'), await callsOf(source, 'hdel'))).toBeGreaterThan(0);
    expect((await target.client().keys('*')).filter((name) => !name.startsWith('codis-admin:'))).toHaveLength(keys);
    // These reads are not bounded.
    await target.client().config('SET', 'maxmemory', 0);
    expect(await Promise.all(names.map((name) => contents(target.client(), name)))).toEqual(before);
    expect(await callsOf(source, 'dump')).toBeLessThanOrEqual(1);
  });
});

it('big values of every type reach a cluster in parts', async () => {
  const [cluster, target] = await Promise.all([
    startProduct({ servers: 'redis', groups: 1, assign: { 1: '0-1023' } }),
    startTargetCluster(),
  ]);
  const source = cluster.servers[0];
  const types = ['hash', 'set', 'zset', 'string', 'list', 'stream'] as const;
  await Promise.all(types.map((type) => fill(source.client(), type, type)));
  succeeded(await cluster.cli('cutover', 'run', target.nodes[0].address, '--switch', ...PATIENT));
  for (const type of types) {
    // Any other node redirects.
    const copies = await Promise.all(target.nodes.map((node) => contents(node.client(), type).catch(() => undefined)));
    expect(copies).toContainEqual(await contents(source.client(), type));
  }
  expect(await callsOf(source, 'dump')).toBeLessThanOrEqual(1);
});

it('a member that the source has no room to send is named, and nothing is evicted', async () => {
  const { cluster, source } = await start('redis');
  await load(source, named('small:', 5000), 'x'.repeat(1000));
  await build(source, 2, `redis.call('HSET', key, n, string.rep('x', ${4 * MB}))`);
  await source.client().config('SET', 'maxmemory-policy', 'allkeys-lru');
  await source.client().config('SET', 'maxmemory', (await stat(source, 'used_memory')) + 3 * MB);
  const { message, hint } = expectError(await migrate(cluster, '5'), 1, 'key-too-large');
  expect([message, hint]).toEqual([expect.stringContaining(key), expect.stringContaining('maxmemory')]);
  expect(await stat(source, 'evicted_keys')).toBe(0);
});

it.runIf(process.platform === 'linux')('the tool never holds a long string in its memory', async () => {
  const { cluster, source, target } = await start('redis');
  await source.client().setrange(key, 300 * MB, 'x');
  const move = cluster.spawn('slot-migrate', '--slots', 5, '--target', 2);
  let peakKb = 0;
  const watcher = setInterval(() => {
    try {
      peakKb = Math.max(
        peakKb,
        Number(/VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${move.pid}/status`, 'utf8'))?.[1] ?? 0),
      );
    } catch {
      // It has ended.
    }
  }, 20);
  succeeded(await move.done.finally(() => clearInterval(watcher)));
  expect(await target.client().strlen(key)).toBe(300 * MB + 1);
  expect(peakKb).toBeGreaterThan(0);
  expect(peakKb / 1024).toBeLessThan(300);
});

it('a big value that is changed on the target while it is copied is repaired', async () => {
  const { cluster, source, target } = await start('redis');
  await fill(source.client(), key, 'string');
  const before = await contents(source.client(), key);
  beforeCommand(
    ([name, , offset]) => name === 'SETRANGE' && offset === 512 * 1024,
    () => target.client().setrange(key, 7, 'wrong'),
  );
  succeeded(await migrate(cluster, '5'));
  expect(await contents(target.client(), key)).toEqual(before);
});

it('a big key that is rewritten all the time goes under the lock, and is named', async () => {
  const { cluster, source, target, proxy } = await start('redis');
  await fill(source.client(), key, 'set', 30_000);
  const client = proxy.connect();
  const stop = keepWriting((n) => Promise.all([client.sadd(key, `new${n}`), client.sunionstore(key, key)]));
  expect(succeeded(await migrate(cluster, '5')).stderr).toMatch(new RegExp(`${key}.* travels whole`));
  expect(30_000 + (await stop())).toBe(await target.client().scard(key));
  expect(await callsOf(source, 'dump')).toBeLessThanOrEqual(1);
});

it.runIf(hasRedis8)(
  'vector sets, and hashes whose fields expire within moments, move between Redis 8 servers',
  async () => {
    const { cluster, source, target, proxy } = await start('redis8');
    const [small, large, big] = ['small', 'large', 'big'].map((name) => keyInSlot(5, name));
    const addVector =
      "redis.call('VADD', key, 'VALUES', 3, n % 17, n % 5, n, 'e' .. n, 'SETATTR', '{\"n\":' .. n .. '}')";
    await build(source, 20, addVector, small);
    await build(source, 3000, addVector, large);
    await fill(source.client(), big, 'hash');
    const [client, random] = [proxy.connect(), seededRandom(1)];
    const script =
      "redis.call('HSET', KEYS[1], ARGV[1], 1) redis.call('HPEXPIRE', KEYS[1], ARGV[2], 'FIELDS', 1, ARGV[1])";
    const stop = keepWriting((n) =>
      Promise.all(
        [`{${key}}${random(200)}`, big].map((name) => client.eval(script, 1, name, `f${n % 7}`, 1 + random(300))),
      ),
    );
    succeeded(await migrate(cluster, '5'));
    await stop();
    const copy = target.client();
    expect(await Promise.all([small, large].map((name) => copy.call('VCARD', name)))).toEqual([20, 3000]);
    expect([await copy.call('VGETATTR', large, 'e7'), await copy.hget(big, 'm7')]).toEqual(['{"n":7}', '7']);
    expect(await source.client().dbsize()).toBe(0);
  },
);
