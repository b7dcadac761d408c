/** Values that go by commands, between real servers whose dumps do not fit. */
import type { Redis } from 'ioredis';
import { beforeAll, describe, expect, test } from 'vitest';
import type { Argument } from '../../src/clients/resp.js';
import type { CopyResult } from '../../src/transfer/interfaces.js';
import { readAsCommands } from '../../src/transfer/redis/command-reader.js';
import { Copier } from '../../src/transfer/redis/copier.js';
import type { Destination } from '../../src/transfer/redis/destination.js';
import { compareServers, ServerKeyspace } from '../../src/transfer/redis/server-keyspace.js';
import { ServerSource } from '../../src/transfer/redis/server-source.js';
import { readTraits } from '../../src/transfer/redis/server-traits.js';
import { findUnsupportedKeys, unsupportedKeysRefusal } from '../../src/transfer/redis/unsupported-keys.js';
import { hasRedis8, hasValkey, startServer } from '../support/index.js';
import type { ServerKind } from '../support/index.js';
import { feedContext } from './feed-support.js';

const repeat = (count: number, text: string) =>
  Array.from({ length: count }, (_, index) => text.replaceAll('#', String(index + 1))).join(' ');
const LATER = Date.now() + 9_000_000;

/** The commands that make each value. `K` is the key. */
const PLAIN = [
  'SET K \xff\x00\r\n',
  'SET K ',
  `SET K v; PEXPIREAT K ${LATER}`,
  'SETRANGE K 50000 \xfe',
  'PFADD K a b c',
  `PFADD K ${repeat(5000, '#')}`,
  'RPUSH K a  \xff\x00 007 7 a',
  `RPUSH K ${repeat(4500, '#')}`,
  `SADD K 1 -2 9223372036854775807; PEXPIREAT K ${LATER}`,
  'SADD K \xfe  x; PEXPIREAT K 9223372036854775807',
  `SADD K ${repeat(4500, 'm#')}`,
  'HMSET K \xff \x00 empty   nameless 1 1.0',
  `HMSET K ${repeat(4500, 'f# #')}; PEXPIREAT K ${LATER}`,
  'ZADD K 0.1 a inf b -inf c 1e-300 d 9007199254740993 e 0.30000000000000004 \xff 1.7976931348623157e308 f 5e-324 g',
  `ZADD K ${repeat(4500, '#.1 m#')}`,
];
const entries = (count: number) => repeat(count, 'XADD K 1-# f \xff# f twice;');
const READ =
  'XGROUP CREATE K g 0; XREADGROUP GROUP g one COUNT 4 STREAMS K >; XREADGROUP GROUP g \xfe COUNT 3 STREAMS K >';
const STREAMS = [
  `${entries(3)} PEXPIREAT K ${LATER}`,
  'XGROUP CREATE K g $ MKSTREAM',
  'XGROUP CREATE K g $ MKSTREAM; XGROUP DESTROY K g',
  `${entries(3)} XTRIM K MAXLEN 0; XSETID K 18446744073709551615-7`,
  `${entries(9)} ${READ}; XACK K g 1-2; XCLAIM K g two 0 1-3; XGROUP CREATECONSUMER K g idle; XGROUP CREATE K other $`,
  `${entries(9)} ${READ}; XTRIM K MAXLEN 7`,
  `${entries(9)} ${READ}; XTRIM K MAXLEN 7; XDEL K 1-5 1-9`,
  `${entries(7)} ${READ}; XDEL K 1-1 1-2 1-3 1-4 1-5 1-6 1-7`,
  `${entries(1500)} ${READ}; XREADGROUP GROUP g one COUNT 1000 STREAMS K >; XDEL K 1-500`,
  `XADD K 1-1 ${repeat(4500, 'f# v')}`,
];
const EXPIRING_FIELDS = [
  `HMSET K a 1 \xff 2 c 3; HPEXPIREAT K ${LATER} FIELDS 1 \xff; HPEXPIREAT K ${LATER + 7} FIELDS 1 c`,
  `HMSET K ${repeat(4500, 'f# #')}; HPEXPIREAT K ${LATER} FIELDS 2 f1 f4400; PEXPIREAT K ${LATER + 9}`,
];

async function fill(client: Redis, prefix: string, values: readonly string[]) {
  const keys = values.map((_, index) => Buffer.from(`\xfe ${prefix} ${index}`, 'latin1'));
  const calls = values.flatMap((script, index) =>
    script.split('; ').map((line) => {
      const [name, ...words] = line.split(' ');
      return client.call(
        name!,
        words.map((word) => (word === 'K' ? keys[index]! : Buffer.from(word, 'latin1'))),
      );
    }),
  );
  await Promise.all(calls);
  return keys;
}

const asText = (reply: any): any =>
  Array.isArray(reply) ? reply.map(asText) : Buffer.isBuffer(reply) ? reply.toString('latin1') : reply;
const pairsOf = (words: any[]) => words.flatMap((word, at) => (at % 2 === 0 ? [[word, words[at + 1]]] : []));
const recordOf = (words: any[]) => Object.fromEntries(pairsOf(words));

/** All that a client can read of a key, without the code under test. */
async function stateOf(client: Redis, key: Buffer) {
  const call = async (name: string, ...words: any[]) => asText(await client.callBuffer(name, ...words));
  const type = await call('TYPE', key);
  const ttl = Number(await call('PTTL', key));
  const state = { type, expiry: ttl < 0 ? ttl : Math.round(Math.min(1e15, Date.now() + ttl - LATER) / 5000) + 1 };
  if (type === 'string') return { ...state, value: await call('GET', key) };
  if (type === 'list') return { ...state, value: await call('LRANGE', key, 0, -1) };
  if (type === 'set') return { ...state, value: (await call('SMEMBERS', key)).sort() };
  if (type === 'zset') {
    const members = pairsOf(await call('ZRANGE', key, 0, -1, 'WITHSCORES'));
    return { ...state, value: members.map(([name, score]) => [name, Number(score.replace('inf', 'Infinity'))]) };
  }
  if (type === 'hash') {
    const fields: string[] = (await call('HKEYS', key)).sort();
    const names = fields.map((field) => Buffer.from(field, 'latin1'));
    const times = await call('HPEXPIRETIME', key, 'FIELDS', names.length, ...names).catch(() => names.map(() => -1));
    return { ...state, fields, times, values: await call('HMGET', key, ...names) };
  }
  if (type !== 'stream') return state;
  const stream = recordOf(await call('XINFO', 'STREAM', key, 'FULL', 'COUNT', 0));
  const groups = stream.groups.map(recordOf).map((group: any) => ({
    position: [group.name, group['last-delivered-id'], group['entries-read'], group.pending],
    consumers: group.consumers.map(recordOf).map((consumer: any) => [consumer.name, consumer.pending]),
  }));
  const counters = ['last-generated-id', 'max-deleted-entry-id', 'entries-added'].map((name) => stream[name]);
  return { ...state, counters, entries: stream.entries, groups };
}

const without = (...commands: string[]) => commands.flatMap((name) => ['--rename-command', name, '']);

interface Setup {
  from: ServerKind;
  to: ServerKind;
  how?: string;
  sourceArgs?: string[];
  targetArgs?: string[];
}

async function startEnds({ from, to, how, sourceArgs, targetArgs }: Setup) {
  const servers = await Promise.all([startServer(from, { args: sourceArgs }), startServer(to, { args: targetArgs })]);
  const context = { ...feedContext(), settings: { timeoutMs: 30_000 } };
  const connection = await context.remotes.connect(servers[1].address);
  const traits = await readTraits(connection);
  const call = (database: number, command: readonly Argument[]) => connection.callIn(database, command);
  const destination: Destination = {
    name: 'the target',
    send: (database, commands) => Promise.all(commands.map((command) => call(database, command))),
    deleteKeys: async (database, keys) => void (await call(database, ['DEL', ...keys])),
    deleteMembers: () => Promise.reject(new Error('no key is big')),
    traitsFor: () => traits,
    direct: how === 'key by key' ? undefined : { call },
  };
  const server = await ServerSource.open(context as any, {
    ...{ address: servers[0].address, slots: [], sinkRoundTripMs: 0 },
    confirmMaster: async () => {},
  });
  const finish = async ({ copied, rest = [], big = [] }: CopyResult): Promise<number> => {
    expect(big).toEqual([]);
    for (const step of rest) copied += await finish(await step.copy());
    return copied;
  };
  const copy = async (keys: Buffer[], database = 0) =>
    finish(await new Copier(server, destination).copy({ database, keys }, true));
  const compare = (keys: Buffer[]) =>
    compareServers(server.keyspace, new ServerKeyspace(connection), { database: 0, keys });
  const find = (selection = {}) => findUnsupportedKeys([server.reader.source], [traits], selection);
  return { servers, source: servers[0].client(), target: servers[1].client(), server, copy, compare, find };
}

const hasBoth = hasRedis8 && hasValkey;
const SETUPS: Setup[] = [
  { from: 'redis', to: 'codis' },
  { from: 'codis', to: 'redis', how: 'without RESTORE', targetArgs: without('RESTORE') },
  { from: 'redis', to: 'redis', how: 'without DUMP', sourceArgs: without('DUMP') },
  ...(hasBoth
    ? ([
        { from: 'valkey', to: 'codis', how: 'key by key' },
        { from: 'redis8', to: 'valkey' },
        { from: 'valkey', to: 'redis8', how: 'key by key' },
        { from: 'redis8', to: 'valkey', how: 'without EVAL', sourceArgs: without('EVAL'), targetArgs: without('EVAL') },
      ] satisfies Setup[])
    : []),
];

describe.each(SETUPS.map((setup) => ({ how: 'in packs', ...setup })))('$from to $to, $how', (setup) => {
  const kinds = [setup.from, setup.to];
  const hasFieldExpiry = kinds.every((kind) => kind === 'redis8' || kind === 'valkey');
  const values = [...PLAIN, ...(kinds.includes('codis') ? [] : STREAMS), ...(hasFieldExpiry ? EXPIRING_FIELDS : [])];
  let ends: Awaited<ReturnType<typeof startEnds>>, keys: Buffer[];

  beforeAll(async () => {
    ends = await startEnds(setup);
    keys = await fill(ends.source, 'key', values);
  });

  async function expectSame() {
    for (const [index, key] of keys.entries()) {
      const [original, copy] = await Promise.all([stateOf(ends.source, key), stateOf(ends.target, key)]);
      expect(copy, values[index]!.slice(-90)).toEqual(original);
    }
    expect(await ends.compare(keys)).toEqual([]);
  }

  test('each value arrives as it is, and replaces whatever was there', async () => {
    expect(await ends.find()).toEqual({ count: 0, keys: [] });
    for (const key of keys.slice(0, 9)) await ends.target.multi().rpush(key, 'old').expire(key, 500).exec();
    expect(await ends.copy(keys)).toBe(keys.length);
    await expectSame();
    await Promise.all([ends.copy(keys), ends.copy(keys)]);
    await expectSame();
  });

  test('the commands that are read build each value', async () => {
    await ends.target.flushall();
    const gone = Buffer.from('gone');
    const absent: Buffer[] = [];
    for await (const batch of readAsCommands(ends.server.reader, { database: 0, keys: [gone, ...keys] })) {
      expect(batch.big).toEqual([]);
      absent.push(...batch.absent);
      for (const { key, commands, expireTime } of batch.values) {
        await Promise.all(commands.map(([name, ...words]) => ends.target.call(name, words)));
        if (expireTime !== 'never') await ends.target.pexpireat(key, String(expireTime));
      }
    }
    expect(absent).toEqual([gone]);
    await expectSame();
  });
});

describe('what the target cannot hold', () => {
  const reasons = async (found: ReturnType<Awaited<ReturnType<typeof startEnds>>['find']>) =>
    Object.fromEntries((await found).keys.map(({ key, reason }) => [key.toString('latin1'), reason.split(',')[0]]));

  test('a stream, and a key of a database that is missing, are named', async () => {
    const ends = await startEnds({ from: 'redis', to: 'codis', targetArgs: ['--databases', '4'] });
    await fill(ends.source, 'plain', PLAIN);
    const streams = await fill(ends.source, 'stream', [STREAMS[2]!, STREAMS[8]!]);
    await ends.servers[0].client(4).set('far', 'v');
    expect(await reasons(ends.find())).toEqual({
      '\xfe stream 0': 'is a stream',
      '\xfe stream 1': 'is a stream',
      far: 'needs a database 4',
    });
    expect(unsupportedKeysRefusal(await ends.find())?.message).toContain('3 keys: key "\\xfe stream ');
    const selection = { filter: (key: Buffer) => !key.includes('stream'), onTarget: () => 0 };
    expect((await ends.find(selection)).count).toBe(0);

    const unsupported = (name: string) => ({ code: 'key-unsupported', message: expect.stringContaining(name) });
    for (const key of streams) await expect(ends.copy([key])).rejects.toMatchObject(unsupported('xfe stream'));
    await expect(ends.copy([Buffer.from('far')], 4)).rejects.toMatchObject(unsupported('far of database 4'));
    expect(await ends.target.dbsize()).toBe(0);
  });

  test.skipIf(!hasRedis8)("fields that expire, and a module's type, are named", async () => {
    const ends = await startEnds({ from: 'redis8', to: 'redis' });
    await fill(ends.source, 'plain', [...PLAIN, STREAMS[0]!]);
    const keys = await fill(ends.source, 'new', [...EXPIRING_FIELDS, 'VADD K VALUES 2 1 1 e']);
    expect(await reasons(ends.find())).toEqual({
      '\xfe new 0': 'has fields that expire',
      '\xfe new 1': 'has fields that expire',
      '\xfe new 2': 'has the type vectorset',
    });
    for (const key of keys) await expect(ends.copy([key])).rejects.toMatchObject({ code: 'key-unsupported' });
    expect(await ends.target.dbsize()).toBe(0);
  });

  test('nothing is scanned where the versions rule such keys out', async () => {
    const ends = await startEnds({ from: 'redis', to: hasValkey ? 'valkey' : 'redis' });
    await fill(ends.source, 'stream', [STREAMS[0]!]);
    expect((await ends.find()).count).toBe(0);
    expect(await ends.source.info('commandstats')).not.toContain('cmdstat_scan');
  });

  test('a key that fails half-way leaves no part, and a full target takes none', async () => {
    const ends = await startEnds({ from: 'redis', to: 'redis', targetArgs: without('RESTORE', 'XCLAIM') });
    const [stream, list] = await fill(ends.source, 'key', [STREAMS[4]!, 'RPUSH K new']);
    await expect(ends.copy([stream!])).rejects.toThrow('key "\\xfe key 0" cannot be built');
    expect(await ends.target.dbsize()).toBe(0);

    await ends.target.rpush(list!, 'old');
    await ends.target.config('SET', 'maxmemory', 1);
    for (const key of [stream!, list!]) await expect(ends.copy([key])).rejects.toThrow('OOM');
    expect(await ends.target.lrange(list!, 0, -1)).toEqual(['old']);
  });
});
