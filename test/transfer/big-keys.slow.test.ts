/** One big key, copied in parts between real servers while it is written. */
import type { Redis } from 'ioredis';
import { beforeAll, describe, expect, onTestFinished, test, vi } from 'vitest';
import type { Argument } from '../../src/clients/resp.js';
import { BigKeyCopy } from '../../src/transfer/big-keys/big-key-copy.js';
import { PassBudget } from '../../src/transfer/big-keys/big-key-copy.js';
import { Copier } from '../../src/transfer/redis/copier.js';
import type { Destination } from '../../src/transfer/redis/destination.js';
import type { Feed } from '../../src/transfer/interfaces.js';
import { ServerSource } from '../../src/transfer/redis/server-source.js';
import { readTraits } from '../../src/transfer/redis/server-traits.js';
import { hasRedis8, hasValkey, onCleanup, seededRandom, startServer, waitFor } from '../support/index.js';
import type { ServerKind } from '../support/index.js';
import { type BigType, contents, fill, type Line, MEMBERS, randomWrite } from './big-values.js';
import { feedContext } from './feed-support.js';

const REMOVALS = { hash: 'HDEL', set: 'SREM', zset: 'ZREM' };
/** `BIG_KEY_SEEDS=100` tries more sequences. */
const SEEDS = Number(process.env.BIG_KEY_SEEDS ?? 2);

interface Setup {
  from: ServerKind;
  to: ServerKind;
  /** The target is reached only by commands that name a key, as a cluster is. */
  byKey?: boolean;
  sourceArgs?: string[];
}

async function startEnds({ from, to, byKey, sourceArgs }: Setup, wantsCommands = true) {
  const servers = await Promise.all([startServer(from, { args: sourceArgs }), startServer(to)]);
  const context = { ...feedContext(), settings: { timeoutMs: 30_000 } };
  const [source, target] = [servers[0].client(), servers[1].client()];
  const connection = await context.remotes.connect(servers[1].address);
  const traits = await readTraits(connection);
  const sent = { bytes: 0, longest: 0 };
  const send = (command: readonly Argument[]) => {
    const isWrite = !/^(EVAL|EXISTS|PTTL|.*LEN|.CARD|.*RANGE|XINFO|XPENDING)$/.test(String(command[0]));
    const bytes = command.reduce<number>((total, word) => total + String(word).length, 0);
    if (isWrite || command[0] === 'SETRANGE') sent.bytes += bytes;
    sent.longest = Math.max(sent.longest, bytes);
    return connection.call(command);
  };
  const destination: Destination = {
    name: 'the target',
    send: (_, commands) => Promise.all(commands.map(send)),
    deleteKeys: async (_, keys) => void (await send(['DEL', ...keys])),
    deleteMembers: async (_, key, type, members) => void (await send([REMOVALS[type], key, ...members])),
    traitsFor: () => traits,
    direct: byKey ? undefined : { call: (_, command) => send(command) },
  };
  const server = await ServerSource.open(context as any, {
    ...{ address: servers[0].address, slots: [], sinkRoundTripMs: 0, feed: { wantsCommands } },
    confirmMaster: async () => {},
  });
  const copies = new Map<string, BigKeyCopy>();
  const feed: Feed = await server.watch((write) => copies.get(String(write.key))?.written(write));
  onCleanup(() => feed.close());

  async function startCopy(key: string) {
    await feed.barrier();
    const { big } = await new Copier(server, destination).copy({ database: 0, keys: [Buffer.from(key)] }, true);
    const copy = big![0] as BigKeyCopy;
    copies.set(key, copy);
    Object.assign(sent, { bytes: 0, longest: 0 });
    /** Gives how many steps it took, and whether any wrote. */
    async function catchUp() {
      const result = { steps: 0, hasWritten: false };
      await feed.barrier();
      for (; copy.dirtyCount > 0 && result.steps < 300; result.steps++) {
        if ((await copy.step(feed)).hasWritten) result.hasWritten = true;
      }
      expect(copy.dirtyCount).toBe(0);
      if (!copy.hasEnded) expect(await contents(target, key)).toEqual(await contents(source, key));
      return result;
    }
    return { copy, catchUp, step: () => copy.step(feed) };
  }
  return { source, target, feed, sent, startCopy, server };
}

const run = (client: Redis, [name, ...words]: Line) =>
  client.call(String(name), ...words).catch((error: Error) => {
    if (!/out of range|NOGROUP|BUSYGROUP|requires the key/.test(error.message)) throw error;
  });

describe.each<Setup>([
  { from: 'codis', to: 'codis' },
  { from: 'redis', to: 'redis', byKey: true },
  ...(hasValkey ? [{ from: 'valkey', to: 'valkey' } as const] : []),
  ...(hasRedis8 ? [{ from: 'redis8', to: 'redis8' } as const] : []),
])('from $from to $to', (setup) => {
  const types: BigType[] = [
    'hash',
    'set',
    'zset',
    'string',
    'list',
    ...(setup.from === 'codis' ? [] : ['stream' as const]),
  ];
  const isOld = setup.from === 'codis' || setup.from === 'redis';
  let ends: Awaited<ReturnType<typeof startEnds>>;
  beforeAll(async () => void (ends = await startEnds(setup)));

  describe.each(types)('a %s', (type) => {
    test('ends equal under any sequence of writes, and is copied once', async () => {
      const { source, target, startCopy, sent } = ends;
      for (let seed = 1; seed <= (isOld ? SEEDS : SEEDS / 2); seed++) {
        const [key, random] = [`${type}:${seed}`, seededRandom(seed)];
        await Promise.all([fill(source, key, type), target.set(key, 'stale')]);
        const { copy, catchUp, step } = await startCopy(key);
        const isWild = (type === 'list' || type === 'stream') && seed % 2 === 0;
        const write = () => run(source, randomWrite(key, type, random, isWild));
        for (const phase of ['copy', 'compare']) {
          if (phase === 'compare') copy.compare();
          for (let rounds = 0; rounds < 6; rounds += Number(copy.dirtyCount < Infinity)) {
            await Promise.all([step(), ...Array.from({ length: 20 }, write)]);
          }
          await catchUp();
        }
        if (!isWild) expect(copy.passes, `seed ${seed}`).toBe(1);
        expect(sent.longest).toBeLessThan(600_000);
      }
    });

    test.runIf(isOld)('costs what a write changed, and nothing to compare while it is equal', async () => {
      const { source, startCopy, sent } = ends;
      const [key, random] = [`cost:${type}`, seededRandom(3)];
      await fill(source, key, type);
      const { copy, catchUp } = await startCopy(key);
      await catchUp();
      copy.compare();
      expect(copy.dirtyCount).toBe(Infinity);
      expect((await catchUp()).hasWritten).toBe(false);
      sent.bytes = 0;
      for (let turn = 0; turn < 10; turn++) await run(source, randomWrite(key, type, random));
      expect((await catchUp()).hasWritten).toBe(true);
      expect([copy.passes, sent.bytes < 20_000]).toEqual([1, true]);
    });

    test.runIf(isOld)('is repaired by its comparison, whatever was changed on the target', async () => {
      const { source, target, startCopy } = ends;
      const key = `changed:${type}`;
      await fill(source, key, type);
      await source.expire(key, 9000);
      const { copy, catchUp } = await startCopy(key);
      await catchUp();
      const changes: Record<BigType, Line[]> = {
        hash: [
          ['HSET', key, 'm77', 'wrong'],
          ['HSET', key, 'extra', 1],
        ],
        set: [['EVAL', "redis.call('SREM', KEYS[1], 'm77') redis.call('SADD', KEYS[1], 'extra')", 1, key]],
        zset: [['ZADD', key, -5, 'm77']],
        string: [
          ['SETRANGE', key, 1_000_000, 'wrong'],
          ['APPEND', key, 'extra'],
        ],
        list: [['LSET', key, 4000, 'wrong']],
        stream: [
          ['XDEL', key, '77-1'],
          ['XACK', key, 'readers', '5-1'],
          ['XGROUP', 'SETID', key, 'readers', '9-1'],
        ],
      };
      // Comparisons in quick succession would leave the key for the lock.
      const spy = vi.spyOn(PassBudget.prototype, 'isExhausted', 'get').mockReturnValue(false);
      onTestFinished(() => spy.mockRestore());
      for (const change of [...changes[type], ['EXPIRE', key, 100], ['PERSIST', key]]) {
        await run(target, change);
        copy.compare();
        expect((await catchUp()).hasWritten, String(change)).toBe(true);
        expect(await target.ttl(key)).toBeGreaterThan(8000);
      }
    });
  });

  test('a range removal anywhere in a sorted set costs a few steps, however many there are', async () => {
    const { source, startCopy } = ends;
    await fill(source, 'ranges', 'zset', 30_000);
    const { copy, catchUp } = await startCopy('ranges');
    await catchUp();
    const scattered = Array.from({ length: 100 }, (_, n) => [200 * n + 50, 200 * n + 51]);
    for (const ranges of [[[0, 0]], [[-3, -1]], [[9000, 9000]], [[4000, 9000]], [[123, 130]], scattered]) {
      for (const [first, last] of ranges) await source.zremrangebyrank('ranges', first!, last!);
      // The lengths can now be equal, though the members are not.
      await source.zadd('ranges', 77, `added${ranges[0]}`);
      expect((await catchUp()).steps).toBeLessThan(4);
    }
    await source.zremrangebyscore('ranges', '(15000', 15_010);
    expect([(await catchUp()).steps, copy.passes]).toEqual([1, 1]);
  });

  test('a key that is replaced is followed, and ends once it is small or gone', async () => {
    const { source, target, startCopy } = ends;
    await Promise.all([
      fill(source, 'replaced', 'hash'),
      fill(source, 'next', 'list'),
      fill(source, 'emptied', 'list'),
    ]);
    const { copy, catchUp } = await startCopy('replaced');
    await catchUp();
    await source.rename('next', 'replaced');
    await catchUp();
    expect(copy.hasEnded).toBe(false);
    await source.set('replaced', 'text');
    await catchUp();
    expect([copy.hasEnded, await target.exists('replaced')]).toEqual([true, 0]);

    const emptied = await startCopy('emptied');
    await emptied.catchUp();
    await source.ltrim('emptied', 1, 0);
    await emptied.catchUp();
    expect([emptied.copy.hasEnded, await target.exists('emptied')]).toEqual([true, 0]);
  });

  test('the TTL is kept, and a copy that expires is made again', async () => {
    const { source, target, startCopy } = ends;
    await fill(source, 'expiring', 'hash');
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
    const { source, target, startCopy, server, feed } = ends;
    await fill(source, 'ending', 'hash');
    const { copy, catchUp, step } = await startCopy('ending');
    await catchUp();
    await source.expire('ending', 8000);
    await feed.barrier();
    const connection = server.reader.source;
    const call = connection.call.bind(connection);
    const spy = vi.spyOn(connection, 'call').mockImplementation((command) => {
      if (command[0] === 'PTTL' || command[0] === 'PEXPIRETIME') void call(['PEXPIREAT', 'ending', 1]);
      return call(command);
    });
    await step().finally(() => spy.mockRestore());
    expect([copy.hasEnded, await source.exists('ending'), await target.exists('ending')]).toEqual([true, 0, 0]);
  });

  test.runIf(setup.from === 'valkey' || setup.from === 'redis8')('the TTLs of fields are kept', async () => {
    const { source, target, startCopy } = ends;
    await fill(source, 'ttls', 'hash');
    await source.call('HEXPIREAT', 'ttls', 4e9, 'FIELDS', 2, 'm1', 'm2');
    const { copy, catchUp, step } = await startCopy('ttls');
    await catchUp();
    copy.compare();
    await source.call('HPERSIST', 'ttls', 'FIELDS', 1, 'm2');
    await source.call('HEXPIREAT', 'ttls', 5e9, 'FIELDS', 1, 'm3');
    await source.call('HSETEX', 'ttls', 'PXAT', 6e12, 'FIELDS', 1, 'm4', 'new');
    await catchUp();
    const deadlines = (await target.call('HEXPIRETIME', 'ttls', 'FIELDS', 4, 'm1', 'm2', 'm3', 'm4')) as number[];
    expect(deadlines.map((deadline) => Math.round(deadline / 1000) || deadline)).toEqual([4e6, -1, 5e6, 6e6]);
    expect(copy.passes).toBe(1);

    // A field that expires leaves nothing to copy, and one that a client deletes does.
    await source.call('HPEXPIRE', 'ttls', 1500, 'FIELDS', 1, 'm5');
    await ends.feed.barrier();
    await step();
    await waitFor(async () => (await source.hlen('ttls')) < MEMBERS);
    await ends.feed.barrier();
    expect(copy.dirtyCount).toBe(0);
    await source.hdel('ttls', 'm1');
    await ends.feed.barrier();
    expect(copy.dirtyCount).toBe(1);
  });
});

test.each(['hash', 'list', 'string', 'stream'] as const)(
  'a written %s waits for the lock where the feed has no commands, and then goes in one step of small reads',
  async (type) => {
    const sourceArgs = ['EVAL', 'PSYNC'].flatMap((name) => ['--rename-command', name, '']);
    const { source, startCopy, sent, feed } = await startEnds({ from: 'redis', to: 'redis', sourceArgs }, false);
    await fill(source, type, type);
    const { copy, catchUp } = await startCopy(type);
    await catchUp();
    await run(source, type === 'stream' ? ['XADD', type, '*', 'f', 1] : randomWrite(type, type, () => 0));
    await feed.barrier();
    await waitFor(() => copy.wholeMs > 0);
    copy.compare();
    expect(copy.dirtyCount).toBe(1);
    expect(await catchUp()).toEqual({ steps: 1, hasWritten: true });
    expect(sent.longest).toBeLessThan(600_000);
    expect(await source.info('commandstats')).not.toMatch(/cmdstat_dump:calls=[1-9]/);
  },
);

test('a key that is rewritten during each pass waits for the lock, until it has come to rest', async () => {
  const { source, startCopy, feed } = await startEnds({ from: 'redis', to: 'redis' });
  await fill(source, 'rewritten', 'set', 3 * MEMBERS);
  const { copy, catchUp, step } = await startCopy('rewritten');
  while (copy.wholeMs === 0) {
    await step();
    await source.sunionstore('rewritten', 'rewritten');
    await feed.barrier();
  }
  expect(copy.dirtyCount).toBe(1);
  await waitFor(() => copy.wholeMs === 0);
  expect(copy.dirtyCount).toBe(Infinity);
  await catchUp();
});
