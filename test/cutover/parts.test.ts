import fc from 'fast-check';
import { beforeAll, describe, expect, it } from 'vitest';
import { PackedStrings } from '../../src/transfer/redis/key-reader.js';
import { packNames } from '../../src/clients/lua.js';
import { RetryBudget } from '../../src/sync/retry-budget.js';
import { RespWriter } from '../../src/clients/resp.js';
import { CLUSTER_SHARDING, hashSlotOf } from '../../src/target/hash-slots.js';
import { bulkRequestOf } from '../../src/clients/bulk.js';
import { RedisConnection } from '../../src/clients/redis.js';
import { formatTargetUrl, parseTargetUrl } from '../../src/target/url.js';
import { failed } from '../../src/model/errors.js';
import { type Server, reservePort, startRedis, startRelay, succeeded } from '../support/index.js';
import { destinations, PATIENT, startProduct } from './support.js';

const names = fc.array(fc.constantFrom(0x7b, 0x7d, 0x61, 0, 0xff), { maxLength: 8 }).map((bytes) => Buffer.from(bytes));

describe("a target's URL", () => {
  it.each([
    ['host:7000', '', { address: 'host:7000', secure: false, auth: '' }],
    ['rediss://host/', 'apart', { address: 'host:6379', secure: true, auth: 'apart' }],
    ['redis://me:p%40ss@[::1]:7000/0', 'apart', { address: '[::1]:7000', user: 'me', auth: 'p@ss' }],
    ['redis://:p@ss/w@host:1', '', { address: 'host:1', user: undefined, auth: 'p@ss/w' }],
    ['redis://me@host:1', 'apart', { user: 'me', auth: 'apart' }],
  ])('%s is read as meant, and shown without its login', (text, apart, expected) => {
    expect(parseTargetUrl(text, apart)).toMatchObject(expected);
    expect(formatTargetUrl(parseTargetUrl(text, apart))).not.toContain('@');
  });

  it.each([
    'http://me:hunter2@host:1',
    'redis://me:hunter2@host:1/3',
    'hunter2',
    'me:hunter2@host:1',
    'redis://me:hunter2%@host:1',
  ])('%s is refused, and not echoed', (text) => {
    expect(() => parseTargetUrl(text)).toThrow(/^that is not the URL(?!.*hunter2)/);
  });
});

describe('beside a real server', () => {
  let server: Server;
  beforeAll(async () => {
    server = await startRedis({ args: ['--cluster-enabled', 'yes', '--cluster-port', `${await reservePort()}`] });
  });

  it('keys hash as Redis Cluster hashes them, also inside a larger buffer', async () => {
    for (const key of fc.sample(names, { seed: 1, numRuns: 300 })) {
      const inside = Buffer.concat([Buffer.from('{a'), key, Buffer.from('b}')]);
      const slot = await server.client().call('CLUSTER', 'KEYSLOT', key);
      expect([hashSlotOf(key), hashSlotOf(inside, 2, 2 + key.length)]).toEqual([slot, slot]);
    }
    for (const slot of [0, 1, 9000, 16383])
      expect(await server.client().call('CLUSTER', 'KEYSLOT', `{${CLUSTER_SHARDING.tagOf(slot)}}`)).toBe(slot);
  });

  it('a call in bulk parses only the replies that are not as expected, however they are cut up', async () => {
    const relay = await startRelay(server.address);
    const connection = await RedisConnection.open(relay.address, { auth: '', timeoutMs: 60_000 });
    await connection.startBulk();
    const echo = (said: string, expected: string) => {
      const [request, reply] = [new RespWriter(said.length + 100), new RespWriter(expected.length + 100)];
      request.command(2);
      request.text('ECHO');
      request.word(Buffer.from(said));
      reply.word(Buffer.from(expected));
      return connection.callInBulk({ frames: request.bytes, size: 1, expected: reply.bytes });
    };
    const long = 'x'.repeat(300_000);
    expect(await Promise.all([echo('a', 'a'), echo(long, long), echo('', '')])).toEqual([[], [], []]);
    const mixed = await Promise.all([
      echo(`${long}a`, `${long}b`),
      connection.callInBulk(bulkRequestOf([['PING']])),
      echo('c', 'd'),
    ]);
    expect(mixed.map(String)).toEqual([`${long}a`, 'PONG', 'c']);
    expect(await echo('e', 'e')).toEqual([]);
    connection.close();
  });

  it('packed strings are read as a script packs them', async () => {
    const words = [0, 31, 32, 255, 256, 70_000].flatMap((length) => [
      Buffer.from(`k${length}`),
      Buffer.alloc(length, 0xdb),
    ]);
    for (const given of [[], words, [...words, ...words]]) {
      const packed = await server
        .client()
        .callBuffer('EVAL', 'return cmsgpack.pack(cmsgpack.unpack(ARGV[1]))', 0, packNames(given));
      const strings = new PackedStrings(packed as Buffer);
      const read = Array.from({ length: strings.count }, (_, index) => [
        strings.key(index),
        strings.value(index),
      ]).flat();
      expect(read.map((word) => word.toString('hex'))).toEqual(given.map((word) => word.toString('hex')));
    }
  });
});

describe('a run', () => {
  const down = failed('server-unreachable', 'down');

  it('rides out a lost server, but not a conflict, and a write that it cannot read only once', () => {
    const budget = new RetryBudget(5000);
    budget.spendRestart(down);
    expect(() => budget.spendRestart(failed('key-conflict', 'theirs'))).toThrow('theirs');
    budget.spendRestart(failed('unknown-write', 'first'));
    expect(() => budget.spendRestart(failed('unknown-write', 'second'))).toThrow('second');
  });

  it('starts again only so often, though each copy is verified, unless one has lasted', () => {
    let now = 0;
    const budget = new RetryBudget(5000, () => now);
    const restartAfter = (ms: number) => {
      budget.endOutage();
      budget.noteVerified();
      now += ms;
      budget.spendRestart(down);
    };
    for (let n = 0; n < 30; n++) restartAfter(3_600_000);
    for (let n = 0; n < 9; n++) restartAfter(1000);
    expect(() => restartAfter(1000)).toThrow('down');
  });

  it('waits for a server only so long', () => {
    let now = 0;
    const budget = new RetryBudget(5000, () => now);
    for (; now <= 120_000; now += 500) budget.spendWait(down);
    expect(() => budget.spendWait(down)).toThrow('down');
  });
});

it('a product goes to a single server, and comes back', async () => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
  await cluster.proxies[0]!.client(3).mset('a', 1, 'empty', '');
  const { stdout } = succeeded(await cluster.cli('cutover', 'run', target.address, '--switch', ...PATIENT));
  expect(stdout).toContain('Copied and compared 2 keys');
  expect([await target.client(3).mget('a', 'empty'), await target.client(3).exists('a', 'empty')]).toEqual([
    ['1', ''],
    2,
  ]);
  expect(await destinations(cluster)).toEqual(['offline']);
  await target.client(3).multi().incr('a').del('empty').exec();
  succeeded(await cluster.cli('cutover', 'undo', '--yes', ...PATIENT));
  expect(await cluster.proxies[0]!.client(3).mget('a', 'empty')).toEqual(['2', null]);
});

it('a whole number is framed as its text', () => {
  for (const value of [0, 9, 10, 1e9 - 1, 1e9, 1e9 + 7, 2 ** 32, 4e15 - 1, 4e15, 2 ** 52 - 1]) {
    const frames = new RespWriter(32);
    frames.wholeNumber(value);
    expect(String(frames.bytes)).toBe(`$${String(value).length}\r\n${value}\r\n`);
  }
});
