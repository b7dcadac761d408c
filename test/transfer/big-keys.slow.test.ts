import type { Redis } from 'ioredis';
import { beforeAll, describe, expect, test, vi } from 'vitest';
import { BigKeyCopy } from '../../src/transfer/big-keys/big-key-copy.js';
import type { WriteFeed } from '../../src/transfer/feeds/feed.js';
import { startReplicationFeed } from '../../src/transfer/feeds/replication.js';
import { readTraits } from '../../src/transfer/server-traits.js';
import type { Argument, RedisConnection } from '../../src/remote/redis.js';
import { type ServerKind, startServer, waitFor } from '../support/index.js';
import { feedContext, KINDS } from './feed-support.js';

const MEMBERS = 20_000;
const REMOVALS = { hash: 'HDEL', set: 'SREM', zset: 'ZREM' };
type Type = keyof typeof REMOVALS;

function seeded(seed: number) {
  return (below: number) => (seed = (seed * 48_271) % 2_147_483_647) % below;
}

async function fill(client: Redis, key: string, type: Type, count = MEMBERS) {
  const words = Array.from(
    { length: count },
    (_, n) => ({ hash: [`m${n}`, n], set: [`m${n}`], zset: [n, `m${n}`] })[type],
  );
  await client.call({ hash: 'HMSET', set: 'SADD', zset: 'ZADD' }[type], [key, ...words.flat()]);
}

async function contents(client: Redis, key: string) {
  const type = await client.type(key);
  if (type === 'hash')
    return Object.entries(await client.hgetall(key))
      .sort()
      .join();
  if (type === 'set') return (await client.smembers(key)).sort().join();
  if (type !== 'zset') return type;
  const words = (await client.call('ZRANGE', key, 0, -1, 'WITHSCORES')) as string[];
  return words.map((word, index) => (index % 2 ? Number(word) : word)).join();
}

describe.each(KINDS)('from %s', (kind: ServerKind) => {
  const copies = new Map<string, BigKeyCopy>();
  let source: Redis, target: Redis, feed: WriteFeed, from: RedisConnection, to: RedisConnection;

  beforeAll(async () => {
    const servers = await Promise.all([startServer(kind), startServer(kind === 'codis' ? 'redis' : kind)]);
    const context = feedContext();
    [source, target] = [servers[0].client(), servers[1].client()];
    from = await context.remotes.connect(servers[0].address, { exactIntegers: true });
    to = await context.remotes.connect(servers[1].address);
    feed = await startReplicationFeed(context, servers[0].address, {
      written: (write) => copies.get(String(write.key))?.written(write),
      flushed: () => {},
    });
  });

  async function startCopy(key: string) {
    const sent = { words: 0, longest: 0 };
    const send = (command: readonly Argument[]) => {
      sent.words += command.length;
      sent.longest = Math.max(sent.longest, command.length);
      return to.call(command);
    };
    const copy = new BigKeyCopy(Buffer.from(key), {
      source: { call: (command) => from.call(command), traits: await readTraits(from) },
      target: { send: (commands) => Promise.all(commands.map(send)), traits: await readTraits(to) },
      deleter: {
        deleteKeys: async (keys) => void (await send(['UNLINK', ...keys])),
        deleteMembers: async (name, type, members) => void (await send([REMOVALS[type], name, ...members])),
      },
      barrier: () => feed.barrier(),
    });
    copies.set(key, copy);
    /** Gives how many steps it took. */
    async function catchUp() {
      await feed.barrier();
      let steps = 0;
      for (; copy.backlog > 0 && steps < 200; steps++) await copy.step();
      expect(copy.backlog).toBe(0);
      if (!copy.isOtherType) expect((await contents(target, key)) === (await contents(source, key))).toBe(true);
      return steps;
    }
    return { copy, sent, catchUp };
  }

  const WRITES: Record<Type, (member: string, n: number) => (string | number)[][]> = {
    hash: (member, n) => [
      ['HINCRBY', member, n],
      ['HDEL', member],
      ['HMSET', member, n, `new${n}`, 1],
    ],
    set: (member, n) => [['SADD', `new${n}`], ['SREM', member], ['SPOP']],
    zset: (member, n) => [
      ['ZINCRBY', 0.1, member],
      ['ZADD', n, `new${n}`],
      ['ZREM', member],
      ['ZREMRANGEBYSCORE', n, n + 1],
      ['ZREMRANGEBYRANK', 0, 1],
    ],
  };

  test.each(['hash', 'set', 'zset'] as const)('a %s under constant writes is copied once', async (type) => {
    await Promise.all([fill(source, type, type), target.set(type, 'stale')]);
    const { copy, sent, catchUp } = await startCopy(type);
    const random = seeded(7);
    const write = () => {
      const choices = WRITES[type](`m${random(MEMBERS)}`, random(MEMBERS));
      const [name, ...words] = choices[random(choices.length)]!;
      return source.call(String(name), type, ...words);
    };
    for (let rounds = 0; rounds < 10; rounds += Number(copy.backlog < Infinity)) {
      await Promise.all([copy.step(), ...Array.from({ length: 40 }, write)]);
    }
    expect(await catchUp()).toBeLessThan(10);
    expect(copy.passes).toBe(1);
    expect(sent.longest).toBeLessThan(MEMBERS / 2);
  });

  test('a range removal anywhere costs no new pass', async () => {
    await fill(source, 'ranges', 'zset');
    const { copy, catchUp } = await startCopy('ranges');
    await catchUp();
    for (const [first, last] of [
      [0, 0],
      [-3, -1],
      [9000, 9000],
      [4000, 9000],
      [123, 130],
    ]) {
      await source.zremrangebyrank('ranges', first!, last!);
      // The lengths are now equal, though the members are not.
      if (first === last) await source.zadd('ranges', 77, `added${first}`);
      expect(await catchUp()).toBeLessThan(8);
    }
    await source.zremrangebyscore('ranges', '(15000', 15_010);
    expect(await catchUp()).toBe(1);
    expect(copy.passes).toBe(1);
  });

  test('a key that is replaced, deleted or given another type is followed', async () => {
    await Promise.all([fill(source, 'replaced', 'hash'), fill(source, 'next', 'set', 50)]);
    const { copy, catchUp } = await startCopy('replaced');
    await copy.step();
    expect(copy.backlog).toBe(Infinity);
    await source.rename('next', 'replaced');
    await catchUp();
    await source.srem('replaced', await source.smembers('replaced'));
    await source.zadd('replaced', 1, 'm1');
    await catchUp();
    await source.del('replaced');
    await catchUp();
    await source.eval("redis.call('HSET', 'replaced', 'by', 'script')", 0);
    await catchUp();
    await source.set('replaced', 'text');
    await catchUp();
    expect([copy.isOtherType, await target.exists('replaced')]).toEqual([true, 0]);
  });

  test('the TTL is kept, and a copy that expires or is changed behind its back is made again', async () => {
    await fill(source, 'expiring', 'hash', 500);
    await source.expire('expiring', 9000);
    const { copy, catchUp } = await startCopy('expiring');
    await catchUp();
    expect(await target.ttl('expiring')).toBeGreaterThan(8000);
    await source.call('PEXPIREAT', 'expiring', '9223372036854775807');
    await catchUp();
    expect(await target.ttl('expiring')).toBeGreaterThan(9e15);
    expect(copy.passes).toBe(1);

    await target.pexpire('expiring', 1);
    await waitFor(async () => !(await target.exists('expiring')));
    await source.expire('expiring', 5000);
    await catchUp();
    expect(await target.ttl('expiring')).toBeGreaterThan(4000);

    await target.hdel('expiring', 'm3');
    await source.persist('expiring');
    await catchUp();
    expect([copy.passes, await target.ttl('expiring')]).toEqual([3, -1]);
  });

  test('a key that expires in the midst of a round leaves no copy that lasts', async () => {
    await fill(source, 'ending', 'hash', 500);
    await source.expire('ending', 9000);
    const { copy, catchUp } = await startCopy('ending');
    await catchUp();
    await source.expire('ending', 8000);
    await feed.barrier();
    // The notice of its end comes too late for this round.
    copies.delete('ending');
    const call = from.call.bind(from);
    const spy = vi.spyOn(from, 'call').mockImplementation((command) => {
      if (command[0] === 'PTTL' || command[0] === 'PEXPIRETIME') void call(['PEXPIREAT', 'ending', 1]);
      return call(command);
    });
    await copy.step().finally(() => spy.mockRestore());
    await catchUp();
    expect([await source.exists('ending'), await target.exists('ending')]).toEqual([0, 0]);
  });

  test.runIf(kind === 'valkey')('the TTLs of fields are kept', async () => {
    await fill(source, 'fields', 'hash', 2000);
    await source.call('HEXPIREAT', 'fields', 4e9, 'FIELDS', 2, 'm1', 'm2');
    const { catchUp } = await startCopy('fields');
    await catchUp();
    await source.call('HPERSIST', 'fields', 'FIELDS', 1, 'm2');
    await source.call('HEXPIREAT', 'fields', 5e9, 'FIELDS', 1, 'm3');
    await catchUp();
    const deadlines = (await target.call('HEXPIRETIME', 'fields', 'FIELDS', 3, 'm1', 'm2', 'm3')) as number[];
    expect(deadlines.map((deadline) => Math.round(deadline / 1000) || deadline)).toEqual([4e6, -1, 5e6]);
  });
});
