/** Runs every write command that a server lists, and holds both feeds to the changes that a snapshot shows. */
import { isDeepStrictEqual } from 'node:util';
import type { Redis } from 'ioredis';
import { beforeAll, describe, expect, test } from 'vitest';
import type { WriteFeed } from '../../src/transfer/feeds/feed.js';
import { startReplicationFeed } from '../../src/transfer/feeds/replication.js';
import { startTrackingFeed } from '../../src/transfer/feeds/server-feed.js';
import { slotOfKey } from '../../src/model/slots.js';
import { hasRealCodis, portOf, type Server, startServer, waitFor } from '../support/index.js';
import { feedContext, KINDS, recorder } from './feed-support.js';

const lines = (text: string) => text.split(/\s*[;\n]\s*/).filter(Boolean);

const FIXTURE = lines(`
  SET s 10; SET s2 ab; SET ttl v EX 36000; HMSET h a 1 b 2; RPUSH l 3 1 2; RPUSH l2 x; SADD set a b c; SADD set2 c d
  ZADD z 1 a 2 b 3 c; ZADD z2 5 c; GEOADD geo 13 38 p 15 37 q; PFADD hll a; PFADD hll2 b; SET dest old`);
const STREAM_FIXTURE = lines(`
  XADD x 1-1 f v; XADD x 2-1 f v; XADD x 3-1 f v; XGROUP CREATE x g 0; XREADGROUP GROUP g one COUNT 2 STREAMS x >`);

/** `$peer` is another server's host and port, `$slot` the slot of `s`, `$dump` its dump, and `$far` a far moment. */
const EVERYWHERE = lines(`
  APPEND s x; BITFIELD s SET u8 0 7; BITOP AND dest s s2; BITOP AND dest no no2; BLPOP no l 1; BRPOP l 1
  BRPOPLPUSH l l2 1; DECR s; DECRBY s 2; DEL s h; EXPIRE h 7200; EXPIRE h -1; EXPIREAT s $far; FLUSHALL; FLUSHDB
  GEOADD geo 1 1 r; GEORADIUS geo 15 37 900 km STORE dest; GEORADIUS geo 15 37 900 km STOREDIST dest
  GEORADIUS geo 0 0 1 km STORE dest; GEORADIUSBYMEMBER geo p 900 km STORE dest; GETSET s x; HDEL h a; HDEL h a b
  HINCRBY h a 1; HINCRBYFLOAT h b 0.5; HMSET h c 3 a 9; HSET h a 2; HSETNX h c 1; INCR s; INCRBY s 2; INCRBYFLOAT s 0.1
  LINSERT l BEFORE 1 x; LPOP l; LPUSH l x; LPUSHX l x; LREM l 0 1; LSET l 0 x; LTRIM l 1 0; MIGRATE $peer s 0 9000 REPLACE
  MIGRATE $peer '' 0 9000 REPLACE KEYS s h; MOVE h 1; MSET s 1 new 2; MSETNX new 1 new2 2; PERSIST ttl; PEXPIRE s 7200000
  PEXPIREAT s $far000; PFADD hll z; PFCOUNT hll; PFDEBUG TODENSE hll; PFMERGE hll hll2; PSETEX s 7200000 x; RENAME h dest
  RENAMENX h new; RESTORE h 0 $dump REPLACE; RESTORE-ASKING new 0 $dump; RPOP l; RPOPLPUSH l l2; RPUSH l x; RPUSHX l x
  SADD set x y; SDIFFSTORE dest set set2; SDIFFSTORE dest set set; SET s x; SET ttl v; SETBIT s 0 1; SETEX s 7200 x
  SETNX new x; SETRANGE s 1 x; SINTERSTORE dest set set2; SINTERSTORE dest set no; SMOVE set set2 a; SORT l STORE dest
  SORT no STORE dest; SORT l BY w* GET # STORE dest; SPOP set; SPOP set 2; SPOP set 9; SREM set a b; SUNIONSTORE dest set set2
  ZADD z 9 a 8 x; ZADD z XX CH 9 a; ZADD z INCR 1 b; ZINCRBY z 1 a; ZINTERSTORE dest 2 z z2; ZINTERSTORE dest 2 z no
  ZREM z a; ZREMRANGEBYLEX z - +; ZREMRANGEBYRANK z 0 1; ZREMRANGEBYSCORE z (1 2; ZUNIONSTORE dest 2 z z2 WEIGHTS 1 2
  EVAL redis.call('SET','undeclared',1)redis.call('HDEL',KEYS[1],'a') 1 h; EVAL redis.call('SELECT',1)redis.call('SET','s',1) 0`);
const ON_CODIS = lines(`
  SLOTSDEL $slot; SLOTSMGRT-EXEC-WRAPPER h HSET h a 5; SLOTSMGRTONE $peer 9000 s; SLOTSMGRTTAGONE $peer 9000 s
  SLOTSMGRTSLOT $peer 9000 $slot; SLOTSMGRTTAGSLOT $peer 9000 $slot; SLOTSMGRTONE-ASYNC $peer 9000 99 9999 s h
  SLOTSMGRTTAGONE-ASYNC $peer 9000 99 9999 s; SLOTSMGRTSLOT-ASYNC $peer 9000 99 9999 $slot 9
  SLOTSMGRTTAGSLOT-ASYNC $peer 9000 99 9999 $slot 9; SLOTSRESTORE new 0 $dump h 0 $dump; SLOTSRESTORE-ASYNC delete h
  SLOTSRESTORE-ASYNC string new 0 v; SLOTSRESTORE-ASYNC expire h 7200000; SLOTSRESTORE-ASYNC list l 0 0 x`);
/** Tracking says nothing of these, and its users compare streams themselves. */
const OF_STREAM_GROUPS = lines(`
  XACK x g 1-1; XAUTOCLAIM x g two 0 0; XCLAIM x g two 0 1-1; XGROUP CREATE x g2 0; XGROUP CREATECONSUMER x g two
  XGROUP DELCONSUMER x g one; XGROUP DESTROY x g; XGROUP SETID x g 0; XREADGROUP GROUP g one STREAMS x >
  XREADGROUP GROUP g one NOACK STREAMS x >; XSETID x 9-9`);
const ON_STOCK = lines(`
  BLMOVE l l2 LEFT RIGHT 1; BLMPOP 1 2 no l LEFT; BZMPOP 1 2 no z MIN; BZPOPMAX z 1; BZPOPMIN no z 1; COPY h dest REPLACE
  COPY h h DB 1; GEOSEARCHSTORE dest geo FROMMEMBER p BYRADIUS 900 km; GETDEL s; GETEX s EX 7200; GETEX ttl PERSIST
  LMOVE l l2 LEFT RIGHT; LMPOP 2 no l LEFT COUNT 2; SWAPDB 0 1; UNLINK s h; XADD x MAXLEN 1 * f v; XDEL x 1-1
  XTRIM x MAXLEN 1; XGROUP CREATE new g 0 MKSTREAM; ZDIFFSTORE dest 2 z z2; ZMPOP 2 no z MAX COUNT 2; ZPOPMAX z; ZPOPMIN z 2
  ZRANGESTORE dest z 0 1; ZADD z GT 9 a; HSET h c 3 d 4; SET s x GET; RESTORE h 1 $dump REPLACE ABSTTL; FCALL write 0`);
/** Each runs where the server lists it. */
const ON_NEWER = lines(`
  DELIFEQ s 10; HEXPIRE h 7200 FIELDS 1 a; HEXPIRE h 0 FIELDS 1 a; HEXPIREAT h $far FIELDS 1 a; HGETDEL h FIELDS 1 a
  HGETEX h EX 7200 FIELDS 1 a; HPERSIST expiring FIELDS 1 a; HPEXPIRE h 7200000 FIELDS 1 a; HPEXPIREAT h $far000 FIELDS 1 a
  HSETEX h EX 7200 FIELDS 2 a 5 c 6; MSETEX 2 s 1 new 2 EX 7200`);
/** Functions are no keys, a Codis server is no cluster, and the acknowledgement runs as a part of each ASYNC move. */
const NOT_RUN = /^(FUNCTION\b|CLUSTER\b|SLOTSRESTORE-ASYNC-ACK)/;

async function snapshot(server: Server) {
  const keys = new Map<string, { state: unknown; members: Map<string, string> }>();
  for (const database of [0, 1]) {
    const client = server.client(database);
    const read = async (key: string) => {
      const [dump, ttl, type] = await Promise.all([client.dumpBuffer(key), client.pttl(key), client.type(key)]);
      const members = new Map<string, string>();
      if (type === 'set') for (const member of await client.smembers(key)) members.set(member, '');
      if (type === 'hash' || type === 'zset') {
        const [, words] = (await client.call(`${type[0]}scan`, key, 0)) as [string, string[]];
        for (let at = 0; at < words.length; at += 2) members.set(words[at]!, words[at + 1]!);
      }
      keys.set(`${database} ${key}`, { state: [dump, Math.round(ttl / 3_600_000)], members });
    };
    await Promise.all((await client.keys('*')).map(read));
  }
  return keys;
}

async function writeCommandsOf(client: Redis): Promise<string[]> {
  const commands = ((await client.call('COMMAND')) as any[]).flatMap((entry) => [entry, ...(entry[9] ?? [])]);
  return commands.filter((entry) => entry[2].includes('write')).map(([name]) => name.toUpperCase().replace('|', ' '));
}

// The stand-in lists the commands of the Redis behind it.
describe.each(KINDS.filter((kind) => kind !== 'codis' || hasRealCodis))('on %s', (kind) => {
  const heard = { replication: recorder(), tracking: recorder() };
  const feeds: WriteFeed[] = [];
  let server: Server, peer: Server, listed: string[], dump: Buffer, cases: string[];

  function run(line: string, client = server.client()) {
    const filled = line
      .replace('$peer', `127.0.0.1 ${portOf(peer.address)}`)
      .replace('$slot', String(slotOfKey(Buffer.from('s'))))
      .replace('$far', '4000000000');
    const [name, ...words] = filled.split(' ');
    return client.call(name!, ...words.map((word) => (word === '$dump' ? dump : word.replace(/^''$/, ''))));
  }

  async function expectNoticed(what: string, change: () => Promise<unknown>) {
    const fixture = [...FIXTURE, ...(kind === 'codis' ? [] : STREAM_FIXTURE)];
    if (listed.includes('HSETEX')) fixture.push('HSETEX expiring EX 7200 FIELDS 1 a 1');
    await Promise.all([peer.client().flushall(), ...['FLUSHALL', ...fixture].map((line) => run(line))]);
    const [before] = await Promise.all([snapshot(server), ...feeds.map((feed) => feed.barrier())]);
    for (const each of Object.values(heard)) each.clear();
    await change();
    await Promise.all(feeds.map((feed) => feed.barrier()));
    const told = feeds.map((feed) => ({ feed: feed.kind, ...heard[feed.kind] }));
    const after = await snapshot(server);

    const names = [...new Set([...before.keys(), ...after.keys()])];
    const changed = names.filter((name) => !isDeepStrictEqual(before.get(name), after.get(name)));
    expect.soft(changed, `${what} changes something`).not.toEqual([]);
    for (const { feed, writes, flushes } of told) {
      expect.soft(flushes > 0, `${feed} calls ${what} a flush`).toBe(/^(FLUSH|SWAPDB|SLOTSDEL)/.test(what));
      // PFDEBUG changes only the encoding of a count.
      const isExempt = feed === 'tracking' && (OF_STREAM_GROUPS.includes(what) || what.startsWith('PFDEBUG'));
      if (flushes > 0 || isExempt) continue;
      if (feed === 'replication') {
        // A key that is gone needs no further pass.
        const twice = writes.filter(
          ({ key, command }) =>
            !command && after.has(`0 ${key}`) && writes.some((other) => other.key === key && other.command),
        );
        expect.soft(twice, `${what} is not reported again without its command`).toEqual([]);
      }
      for (const name of changed) {
        const [database, key] = name.split(' ');
        const notices = writes.filter((write) => write.key === key && (write.database ?? +database!) === +database!);
        expect.soft(notices, `${feed} tells of ${key} after ${what}`).not.toEqual([]);
        if (notices.some(({ members }) => !members)) continue;
        const [old, now] = [before, after].map((keys) => keys.get(name)?.members ?? new Map<string, string>());
        const unnamed = [...old!.keys(), ...now!.keys()]
          .filter((member) => old!.get(member) !== now!.get(member))
          .filter(
            (member) => !notices.some((n) => n.members?.includes(member) || (n.removesRange && !now!.has(member))),
          );
        expect.soft(unnamed, `${feed} names the members of ${what}`).toEqual([]);
      }
    }
  }

  beforeAll(async () => {
    [server, peer] = await Promise.all([startServer(kind), startServer(kind)]);
    listed = await writeCommandsOf(server.client());
    await run('SET s dumped');
    dump = await server.client().dumpBuffer('s');
    const newer = ON_NEWER.filter((line) => listed.includes(line.split(' ')[0]!));
    cases = [...EVERYWHERE, ...(kind === 'codis' ? ON_CODIS : [...ON_STOCK, ...OF_STREAM_GROUPS, ...newer])];
    feeds.push(await startReplicationFeed(feedContext(), server.address, heard.replication));
    if (kind === 'codis') return;
    feeds.push(await startTrackingFeed(feedContext(), server.address, heard.tracking));
    const library = "#!lua name=lib\nredis.register_function('write', function() redis.call('SET', 'new', 1) end)";
    await server.client().call('FUNCTION', 'LOAD', library);
  });

  test('every write command has a case', () => {
    const hasCase = (name: string) => cases.some((line) => `${line} `.startsWith(`${name} `));
    expect(listed.length).toBeGreaterThan(80);
    expect(listed.filter((name) => !hasCase(name) && !NOT_RUN.test(name))).toEqual([]);
  });

  test('no command changes a key unnoticed', async () => {
    for (const line of cases) await expectNoticed(line, () => run(line));
  });

  test('nor does a transaction, a cached script, an expiry or a client that was blocked', async () => {
    const client = server.client();
    await expectNoticed('MULTI', () => client.multi().incr('s').hset('h', 'a', 7).exec());
    const sha = await client.script('LOAD', "redis.call('SADD', 'undeclared', 1)");
    await expectNoticed('EVALSHA', () => run(`EVALSHA ${sha} 0`));
    await expectNoticed('an expiry', async () => {
      await run('PEXPIRE h 50');
      await Promise.all(feeds.map((feed) => feed.barrier()));
      await waitFor(async () => !(await client.exists('h')));
    });
    expect(heard.replication.writes).toContainEqual(
      expect.objectContaining({ key: 'h', database: 0, isRemoval: true }),
    );
    await expectNoticed('a blocked BRPOPLPUSH', async () => {
      const blocked = run('BRPOPLPUSH empty l2 0', server.connect());
      await waitFor(async () => (await client.info('clients')).includes('blocked_clients:1'));
      await Promise.all([run('LPUSH empty v'), blocked]);
    });
  });
});
