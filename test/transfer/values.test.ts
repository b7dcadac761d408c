import type { Redis } from 'ioredis';
import { beforeAll, describe, expect, test } from 'vitest';
import { ValueComparer, type Verdict } from '../../src/transfer/redis/value-comparer.js';
import { serverSide, type ValueSide } from '../../src/transfer/redis/value-comparer.js';
import { hasRedis8, hasValkey, type Server, type ServerKind, startServer } from '../support/index.js';
import { feedContext } from './feed-support.js';

const DATABASE = 2;
const NEWEST: ServerKind = hasValkey ? 'valkey' : 'redis';
/** So that the same value has another encoding on the second server. */
const UNPACKED = ['hash-max-ziplist-entries', 'zset-max-ziplist-entries', 'set-max-intset-entries'].flatMap((name) => [
  `--${name}`,
  '0',
]);
const numbers = (count: number) => Array.from({ length: count }, (_, index) => index).join(' ');
const pairs = (count: number) => numbers(count).replace(/\d+/g, '$& $&');

/** The verdict, what both servers run, and what only the second runs. `K` is the key. */
type Case = [Verdict, string, string?];
const CASES: Case[] = [
  ['gone', ''],
  ['only-first', 'SET K v', 'DEL K'],
  ['only-second', '', 'SADD K v'],
  ['same', 'SET K \xff\x00'],
  ['same', 'SET K v; SET K '],
  ['value', 'SET K v', 'SET K w'],
  ['type', 'SET K v', 'DEL K; RPUSH K v'],
  ['type', 'SADD K v', 'DEL K; RPUSH K v'],
  ['same', 'SET K v EX 9000'],
  ['ttl', 'SET K v EX 9000', 'PERSIST K'],
  ['ttl', 'HSET K f v; EXPIRE K 9000', 'EXPIRE K 5000'],
  ['value', 'HSET K f v; EXPIRE K 9000', 'EXPIRE K 5000; HSET K f w'],
  ['same', 'SET K v; PEXPIREAT K 9223372036854775807'],
  ['ttl', 'SET K v; PEXPIREAT K 9223372036854775807', 'PEXPIREAT K 8223372036854775807'],
  ['same', 'SETRANGE K 600000 x'],
  ['value', 'SETRANGE K 600000 x', 'SETRANGE K 599999 x'],
  ['value', 'SETRANGE K 4095 x', 'APPEND K y'],
  ['same', 'SETRANGE K 32767 x'],
  ['value', 'SETRANGE K 32767 x', 'APPEND K y'],
  ['value', 'SETRANGE K 600000 x', 'SETRANGE K 32768 x'],
  ['same', 'HMSET K a 1 b 2', 'HDEL K a; HSET K a 1'],
  ['value', 'HMSET K a 1 b 2', 'HSET K c 3'],
  ['value', 'HMSET K a 1 b 2', 'HDEL K a; HSET K c 1'],
  ['same', `HMSET K ${pairs(3000)}`],
  ['value', `HMSET K ${pairs(3000)}`, 'HSET K 1234 x'],
  ['same', `SADD K ${numbers(400)}`],
  ['value', `SADD K ${numbers(3000)}`, 'SREM K 1234; SADD K x'],
  ['same', 'ZADD K 0.1 a inf b -inf c 1e-300 d 9007199254740993 e'],
  ['value', 'ZADD K 0.1 a', 'ZADD K 0.10000000000000002 a'],
  ['value', 'ZADD K inf a', 'ZADD K -inf a'],
  ['same', `ZADD K ${pairs(3000)}`],
  ['same', `RPUSH K ${numbers(3000)}`],
  ['value', `RPUSH K ${numbers(3000)}`, 'LSET K -1 x'],
  ['value', `RPUSH K ${numbers(32)}`, 'RPUSH K x'],
  ['value', 'RPUSH K a b', 'RPOPLPUSH K K'],
  ['same', 'PFADD K a b c', 'PFCOUNT K'],
  ['same', `PFADD K ${numbers(5000)}`, 'PFCOUNT K'],
  ['value', 'PFADD K a b c', 'PFADD K d; PFCOUNT K'],
  ['value', 'SET K HYLLHYLL12345678', 'SETRANGE K 9 x'],
];
const entries = numbers(70).replace(/(\d+) ?/g, 'XADD K 1-$1 f v; ');
const STREAM = `${entries}XGROUP CREATE K g 0; XREADGROUP GROUP g one COUNT 60 STREAMS K >`;
const STREAM_CASES: Case[] = [
  ['same', STREAM],
  ['value', entries, `DEL K; ${entries.replace('1-68 f v', '1-68 f w')}`],
  ...[
    'XACK K g 1-55',
    'XCLAIM K g one 0 1-55',
    'XGROUP CREATE K other 0',
    'XGROUP CREATECONSUMER K g two',
    'XGROUP SETID K g 1-69',
    'XSETID K 5-0',
  ].map((change): Case => ['value', STREAM, change]),
];
const FIELD_CASES: Case[] = [
  ['same', 'HSETEX K EX 9000 FIELDS 1 f v'],
  ['value', 'HSETEX K EX 9000 FIELDS 1 f v', 'HPERSIST K FIELDS 1 f'],
  ['value', 'HSET K a 1; HSETEX K EX 9000 FIELDS 1 f v', 'HDEL K f'],
  ['value', 'HSET K a 1; HSETEX K EX 9000 FIELDS 1 f v', 'HSET K b 1'],
];

const VECTORS = numbers(700).replace(/(\d+) ?/g, 'VADD K VALUES 2 $1 1 e$1; ');
const VECTOR_CASES: Case[] = [
  ['same', VECTORS],
  ['value', VECTORS, 'VREM K e650; VADD K VALUES 2 1 1 e650'],
  ['value', 'VADD K VALUES 2 1 1 e SETATTR {}', 'VSETATTR K e {"n":1}'],
];

function run(client: Redis, key: Buffer, script = '') {
  const commands = script.split('; ').filter(Boolean);
  const argument = (word: string) => (word === 'K' ? key : Buffer.from(word, 'latin1'));
  return Promise.all(
    commands.map((line) => line.split(' ')).map(([name, ...words]) => client.call(name!, words.map(argument))),
  );
}

describe.each<[ServerKind, ServerKind, Case[]]>([
  ['codis', NEWEST, CASES],
  ['redis', 'codis', CASES],
  ['redis', NEWEST, [...CASES, ...STREAM_CASES]],
  ...(hasValkey ? [['valkey', 'valkey', FIELD_CASES] as [ServerKind, ServerKind, Case[]]] : []),
  ...(hasRedis8 ? [['redis8', 'redis8', [...FIELD_CASES, ...VECTOR_CASES]] as [ServerKind, ServerKind, Case[]]] : []),
])('%s against %s', (firstKind, secondKind, cases) => {
  const keys = cases.map((_, index) => Buffer.from(`\xfe key ${index}`, 'latin1'));
  let servers: Server[], sides: [ValueSide, ValueSide];

  beforeAll(async () => {
    servers = await Promise.all([startServer(firstKind), startServer(secondKind, { args: UNPACKED })]);
    const [first, second] = servers.map((server) => server.client(DATABASE));
    for (const [index, [, both, change]] of cases.entries()) {
      await Promise.all([run(first!, keys[index]!, both), run(second!, keys[index]!, both)]);
      await run(second!, keys[index]!, change);
    }
    const { remotes } = feedContext();
    sides = [
      serverSide(await remotes.connect(servers[0]!.address, { exactIntegers: true }), DATABASE),
      serverSide(await remotes.connect(servers[1]!.address), DATABASE),
    ];
  });

  test.each([true, false])('each verdict is right (with scripts: %s)', async (isOneServer) => {
    const verdicts = await new ValueComparer({ ...sides[0], isOneServer }, { ...sides[1], isOneServer }).compare(keys);
    const label = (verdict: string, index: number) =>
      `${verdict}: ${cases[index]![1].slice(0, 30)} / ${cases[index]![2]?.slice(0, 30)}`;
    expect(verdicts.map(label)).toEqual(cases.map(([verdict], index) => label(verdict, index)));
  });

  test.runIf(firstKind === secondKind)('a field that is about to expire need not be on both', async () => {
    const [some, all] = [Buffer.from('some'), Buffer.from('all')];
    for (const server of servers) await run(server.client(DATABASE), some, 'HSET K a 1');
    for (const key of [some, all]) await run(servers[0]!.client(DATABASE), key, 'HSETEX K PX 900 FIELDS 1 f v');
    expect(await new ValueComparer(...sides).compare([some, all])).toEqual(['same', 'gone']);
    expect(await new ValueComparer(sides[1], sides[0]).compare([some, all])).toEqual(['same', 'gone']);
  });

  test('small strings take one round trip, and a big key is read in pages', async () => {
    const sent: string[] = [];
    const counted: ValueSide = {
      ...sides[0],
      send: (commands) => (sent.push(String(commands[0]?.[0])), sides[0].send(commands)),
    };
    const comparer = new ValueComparer(counted, sides[1]);
    const names = numbers(1000).split(' ');
    const key = Buffer.from('big');
    for (const server of servers)
      await run(server.client(DATABASE), key, `MSET ${pairs(1000)}; HMSET K ${pairs(5000)}`);
    expect(new Set(await comparer.compare(names.map((name) => Buffer.from(name))))).toEqual(new Set(['same']));
    expect(sent).toEqual(['EVAL']);

    await run(servers[1]!.client(DATABASE), key, 'HDEL K 7; HSET K extra 1');
    const differing: Buffer[] = [];
    for await (const page of comparer.differingMembers({ key, type: 'hash' })) differing.push(...page);
    expect(differing.map(String)).toEqual(['7', 'extra']);
    expect(sent.filter((name) => name === 'EVAL').length).toBeGreaterThan(4);
    await run(servers[1]!.client(DATABASE), key, 'HSET K 7 7');
    expect((await comparer.compareMembers({ key, type: 'hash' }, differing)).map(String)).toEqual(['extra']);
  });
});
