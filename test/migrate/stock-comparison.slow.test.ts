/** Before a slot switches, its copy is compared with the source. */
import type { Redis } from 'ioredis';
import { beforeAll, describe, expect, it, vi } from 'vitest';
import { DIGEST_FUNCTION, MATCH_GROUPS } from '../../src/clients/compare-scripts.js';
import { RedisConnection } from '../../src/clients/redis.js';
import { expectKeysInPlace, hasValkey, keyInSlot, snapshot, startTraffic, succeeded } from '../support/index.js';
import { load, missingThroughProxy, named } from './codis-support.js';
import { beforeCommand, beforePush, fillSlots, locks, migrate, storesKeys } from './moments.js';
import { callsOf, expectError, keepWriting, startPair } from './stock-support.js';

describe('a target that someone else changes', () => {
  let pair: Awaited<ReturnType<typeof startPair>>;
  let nextSlot = 0;
  beforeAll(async () => void (pair = await startPair('redis', 'redis')));

  const changes = {
    'lacks key': (key: string) => pair.target.client(3).del(key),
    'has a stray key': (key: string) => pair.target.client(3).set(`{${key}}stray`, 1),
    'has another value for key': (key: string) => pair.target.client(3).set(key, 'other'),
  };

  it.for([
    ['lacks key', 'the copy'],
    ['has a stray key', 'the copy'],
    ['lacks key', 'the waves'],
    ['has a stray key', 'the waves'],
    ['has another value for key', 'the waves'],
  ] as const)('stops the move, with the source intact, if it %s after %s', async ([what, when]) => {
    const { cluster, source, target, proxy } = pair;
    const [first, second] = [nextSlot++, nextSlot++];
    const key = keyInSlot(second);
    await fillSlots(cluster, [first, second], 3);
    await source.client(3).mset(key, 'v', `{${key}}other`, 'v');
    const before = await snapshot(cluster);
    let hasStored = false;
    const endsCopy = (args: readonly any[]) => (hasStored ||= storesKeys(args)) && args[1] === 'TRACKING';
    if (when === 'the copy') beforeCommand(endsCopy, () => changes[what](key));
    else beforePush(locks(second), () => changes[what](key));

    const result = await migrate(cluster, `${first}-${second}`, '--batch', 1);
    expect(expectError(result, 1, 'copy-differs').message).toContain(`${target.address} ${what}`);
    expect((await cluster.topology()).slots[second]).toMatchObject({ group_id: 1, action: {} });
    expect(await proxy.client(3).get(key)).toBe('v');
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    await expectKeysInPlace(cluster, before);
  });
});

it('explains the keys that clients add, delete and let expire meanwhile', async () => {
  const { cluster, source, proxy } = await startPair('redis', 'redis');
  const keys = await load(source, named('key:', 10_000));
  const client = proxy.connect();
  const stop = keepWriting((n) =>
    Promise.all([
      client.set(`brief:${n}`, n, 'PX', 1 + (n % 200)),
      client.set(`new:${n}`, n),
      client.del(`new:${n - 50}`),
    ]),
  );
  const traffic = startTraffic(cluster.proxies, { scripts: true });
  const { stderr } = succeeded(await migrate(cluster, '0-511', '--rate', 5000));
  const turns = await stop();
  expect(stderr).not.toContain('again');
  expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
  expect(await missingThroughProxy(cluster, keys)).toBe(0);
  expect(await missingThroughProxy(cluster, named('new:', turns))).toBe(turns - 50);
});

describe.for([
  ['redis', 'redis'],
  ['codis', hasValkey ? 'valkey' : 'redis'],
] as const)('from %s to %s', ([from, to]) => {
  it.for([
    ['with', []],
    ['without', ['--rename-command', 'EVAL', '']],
  ] as const)('deadlines are kept exactly, %s scripts', async ([, serverArgs], { skip }) => {
    skip(serverArgs.length > 0 && from === 'codis', 'a codis-server without scripts cannot be followed');
    const { cluster, source, target } = await startPair(from, to, { serverArgs, proxies: 0 });
    const deadlines = ['9223372036854775807', '9007199254740993', `${Date.now() + 86_400_000}`];
    const keys = deadlines.flatMap((at) => ['string', 'hash', 'large'].map((kind) => ({ kind, at, name: kind + at })));
    for (const { kind, at, name } of keys) {
      if (kind === 'hash') await source.client().hset(name, 'field', 'value');
      else await source.client().setrange(name, kind === 'large' ? 3_000_000 : 0, 'x');
      await source.client().pexpireat(name, at);
    }
    succeeded(await migrate(cluster, '0-1023', '--batch', 1024));
    const exact = target.connect().duplicate({ stringNumbers: true });
    const kept = await Promise.all(keys.map(({ name }) => exact.call('PEXPIRETIME', name))).finally(() =>
      exact.disconnect(),
    );
    // Redis 3.2 tells only a time to live, so the moment is as exact as its clock stood still.
    const slack = from === 'codis' ? 50n : 0n;
    for (const [index, { at, name }] of keys.entries()) {
      const error = BigInt(kept[index] as string) - BigInt(at);
      expect(error >= -slack && error <= slack, `${name} expires at ${kept[index]}`).toBe(true);
    }
    expect(await source.client().dbsize()).toBe(0);
  });
});

describe('a key above the limit of the target', () => {
  const incompressible = Buffer.concat(Array.from({ length: 32 }, () => crypto.getRandomValues(Buffer.alloc(65_536))));

  it('is named by the dry run, or else by the move, and moves once the limit is raised', async () => {
    const { cluster, source, target } = await startPair('redis', 'redis', {
      targetArgs: ['--proto-max-bulk-len', '1mb'],
    });
    const [large, compressible] = [keyInSlot(5, 'large'), keyInSlot(5, 'zeroes')];
    await source.client().setrange(compressible, 2_000_000, 'x');
    succeeded(await migrate(cluster, '5', '--dry-run'));
    beforePush(locks(5), () => source.client().set(large, incompressible));
    for (const [exitCode, ...flags] of [[1], [3, '--dry-run']] as const) {
      const { message, hint } = expectError(await migrate(cluster, '5', ...flags), exitCode, 'key-too-large');
      expect(message).toMatch(new RegExp(`${large}.* proto-max-bulk-len .* ${target.address}`));
      expect(hint).toContain('CONFIG SET proto-max-bulk-len');
    }
    await target.client().config('SET', 'proto-max-bulk-len', '8mb');
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    expect((await target.client().getBuffer(large))!.equals(incompressible)).toBe(true);
    expect(await target.client().strlen(compressible)).toBe(2_000_001);
  });
});

describe('a target that fills', () => {
  async function start(policy: string) {
    const pair = await startPair('redis', 'redis', { targetArgs: ['--maxmemory-policy', policy] });
    const keys = await load(pair.source, named('key:', 8000), 'x'.repeat(1000));
    return { ...pair, keys, fill: () => pair.target.client().config('SET', 'maxmemory', '3mb') };
  }

  it('evicts with --allow-eviction, and the result says how much', async () => {
    const { cluster, source, target, fill } = await start('allkeys-lru');
    await fill();
    expectError(await migrate(cluster, '0-1023'), 3, 'target-full');
    const { json } = succeeded(await migrate(cluster, '0-1023', '--allow-eviction', '--batch', 512));
    const evicted = Number(/evicted_keys:(\d+)/.exec(await target.client().info('stats'))![1]);
    expect(json.moved.evicted).toBeGreaterThan(4000);
    expect(json.moved.evicted).toBeLessThanOrEqual(evicted);
    expect([await source.client().dbsize(), await callsOf(source, 'flushall')]).toEqual([0, 0]);
  });

  it.for(['noeviction', 'allkeys-lru'])('under %s stops the move, and lets it be aborted', async (policy) => {
    const { cluster, source, target, keys, fill } = await start(policy);
    beforePush(locks(0), fill);
    expectError(await migrate(cluster, '0-1023'), 1, 'target-full');
    // The receipt is the first key that a cache evicts, and the copies are soon out of date.
    if (policy !== 'noeviction') await target.client().del(`codis-admin:receipt:${cluster.product}:1`);
    await load(source, keys, 'newer');
    succeeded(await cluster.cli('slot-migrate', '--abort'));
    expect([await missingThroughProxy(cluster, keys), await target.client().dbsize()]).toEqual([0, 0]);
  });
});

describe.for(['redis', 'codis'] as const)('strings that were copied from a %s server in one page', (kind) => {
  const changes = {
    value: (client: Redis, key: string) => client.set(key, 'other'),
    TTL: (client: Redis, key: string) => client.expire(key, 3600),
  };
  const keys = named(`{${keyInSlot(5)}}`, 100);
  const changed = keys[40]!;
  const matchesGroupsOn =
    (server: { address: string }) =>
    ([name, script]: readonly unknown[], address: string) =>
      name === 'EVAL' && String(script).includes(MATCH_GROUPS) && address === server.address;

  it('are read once there, whatever their sizes, and never digested one by one', async () => {
    const { cluster, source, target } = await startPair(kind, 'redis');
    const values = keys.map((_, at) => Buffer.alloc([0, 31, 32, 255, 256, 30_000][at % 6]!, at));
    await source.client().mset(new Map(keys.map((key, at) => [key, values[at]!])));
    const calls = vi.spyOn(RedisConnection.prototype, 'call');
    succeeded(await migrate(cluster, '5'));
    expect(calls.mock.calls.filter(([[, script]]) => String(script).includes(DIGEST_FUNCTION))).toEqual([]);
    expect(await target.client().mgetBuffer(keys)).toEqual(values);
    expect(await source.client().exists(keys)).toBe(0);
  });

  it.for(['value', 'TTL'] as const)('stop the move if a copy has another %s', async (what) => {
    const { cluster, source, target } = await startPair(kind, 'redis');
    await load(source, keys);
    let hasStored = false;
    const endsCopy = (args: readonly any[]) => (hasStored ||= storesKeys(args)) && args[1] === 'TRACKING';
    beforeCommand(endsCopy, () => changes[what](target.client(), changed));
    const { message } = expectError(await migrate(cluster, '5'), 1, 'copy-differs');
    expect(message).toContain(`has another ${what} for key`);
    expect(await source.client().exists(keys)).toBe(keys.length);
  });

  it('keep one that is written just before its deletion', async () => {
    const { cluster, source } = await startPair(kind, 'redis');
    await load(source, keys);
    beforeCommand(matchesGroupsOn(source), () => changes.value(source.client(), changed));
    expect(expectError(await migrate(cluster, '5'), 1, 'late-write').message).toContain(changed);
    expect(await source.client().exists(changed)).toBe(1);
  });
});
