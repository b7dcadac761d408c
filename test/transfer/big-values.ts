/** Big values of every type, and the writes that applications make to them. */
import { createHash } from 'node:crypto';
import type { Redis } from 'ioredis';

export type BigType = 'hash' | 'set' | 'zset' | 'string' | 'list' | 'stream';
export type Line = (string | number)[];

export const MEMBERS = 6000;
const STRING_BYTES = 1_500_000;

/** A stream gets a group with pending entries, some of which have been trimmed or deleted. */
export async function fill(client: Redis, key: string, type: BigType, count = MEMBERS): Promise<void> {
  if (type === 'string') {
    return void (await client.set(key, createHash('shake256', { outputLength: STRING_BYTES }).digest()));
  }
  for (let first = 1; first <= count; first += 5000) {
    const numbers = Array.from({ length: Math.min(5000, count - first + 1) }, (_, n) => first + n);
    if (type === 'stream') {
      await numbers.reduce((pipeline, n) => pipeline.xadd(key, `${n}-1`, 'n', n), client.pipeline()).exec();
      continue;
    }
    const words = numbers.flatMap(
      (n) => ({ hash: [`m${n}`, n], zset: [n, `m${n}`], set: `m${n}`, list: `m${n}` })[type],
    );
    await client.call({ hash: 'HMSET', set: 'SADD', zset: 'ZADD', list: 'RPUSH' }[type], [key, ...words]);
  }
  if (type !== 'stream') return;
  await client.xgroup('CREATE', key, 'readers', '0');
  await client.xgroup('CREATECONSUMER', key, 'readers', 'two');
  await client.xreadgroup('GROUP', 'readers', 'one', 'COUNT', 2500, 'STREAMS', key, '>');
  await client.call('XTRIM', key, 'MINID', '3-1');
  await client.xdel(key, '20-1', '3000-1');
}

/** What a client can read of a key, in a form that is short to print. */
export async function contents(client: Redis, key: string): Promise<unknown> {
  const type = await client.type(key);
  const sha = (value: string | Buffer) => createHash('sha1').update(value).digest('hex');
  const summary = (items: unknown[]) => [type, items.length, sha(JSON.stringify(items))];
  if (type === 'string') return [await client.strlen(key), sha((await client.getBuffer(key))!)];
  if (type === 'hash') return summary(Object.entries(await client.hgetall(key)).sort());
  if (type === 'set') return summary((await client.smembers(key)).sort());
  if (type === 'list') return summary(await client.lrange(key, 0, -1));
  if (type === 'zset') {
    const words = (await client.call('ZRANGE', key, 0, -1, 'WITHSCORES')) as string[];
    return summary(words.map((word, index) => (index % 2 ? Number(word) : word)));
  }
  if (type !== 'stream') return type;
  const fields = async (...words: string[]) => (await client.call('XINFO', ...words)) as any[];
  const pick = (record: any[], ...names: string[]) => names.map((name) => record[record.indexOf(name) + 1]);
  const groups = (await fields('GROUPS', key)).map(async (group) => {
    const pending = (await client.call('XPENDING', key, group[1], '-', '+', 1e6)) as any[][];
    return [
      pick(group, 'name', 'last-delivered-id', 'entries-read'),
      (await fields('CONSUMERS', key, group[1])).map((consumer) => pick(consumer, 'name', 'pending')),
      summary(pending.map(([id, consumer, , deliveries]) => [id, consumer, deliveries])),
    ];
  });
  const counters = pick(await fields('STREAM', key), 'last-generated-id', 'entries-added', 'max-deleted-entry-id');
  return [summary(await client.xrange(key, '-', '+')), counters, await Promise.all(groups)];
}

/** `isWild` adds the writes that can cost a pass: some edits of a list, and the end of a stream's group. */
export function randomWrite(key: string, type: BigType, random: (below: number) => number, isWild = false): Line {
  const n = random(MEMBERS);
  const [member, fresh, id] = [`m${n}`, `new${random(1e9)}`, `${random(3500)}-1`];
  const offset = random(STRING_BYTES + 20_000);
  const choices: Record<BigType, Line[]> = {
    hash: [
      ['HINCRBY', member, n + 1],
      ['HDEL', member],
      ['HMSET', member, n, fresh, 1],
      ['HSETNX', fresh, 1],
    ],
    set: [['SADD', fresh], ['SREM', member], ['SPOP']],
    zset: [
      ['ZINCRBY', 0.1, member],
      ['ZADD', 'CH', n, fresh],
      ['ZREM', member],
      ['ZREMRANGEBYSCORE', n, n + 1],
      ['ZREMRANGEBYRANK', n, n + 2],
      ['ZREMRANGEBYRANK', 0, 1],
    ],
    string: [
      ['APPEND', fresh],
      ['SETRANGE', offset, fresh.repeat(1 + random(60))],
      ['SETBIT', 8 * offset + random(8), random(2)],
      ['BITFIELD', 'INCRBY', 'i64', 8 * offset + 3, n, 'GET', 'u8', 0, 'SET', 'u16', `#${offset >> 1}`, n],
    ],
    list: [
      ['LPUSH', fresh, `${fresh}b`],
      ['RPUSH', fresh],
      ['LPUSHX', fresh],
      ['LPOP'],
      ['RPOP'],
      ['LTRIM', random(4), -1 - random(4)],
      ['LSET', random(2) ? n : -n, fresh],
      ['RPOPLPUSH', `{${key}}other`],
      ...(isWild
        ? [
            ['RPOPLPUSH', key],
            ['LREM', random(3) - 1, member],
            ['LINSERT', 'AFTER', member, 'm5'],
            ['LREM', 2, 'm5'],
          ]
        : random(2)
          ? [
              ['LREM', 1, member],
              ['LINSERT', 'BEFORE', member, fresh],
            ]
          : []),
    ],
    stream: [
      ['XADD', '*', 'n', fresh],
      ['XADD', 'MAXLEN', MEMBERS - 50, '*', 'n', fresh],
      ['XDEL', id],
      ['XACK', 'readers', id, `${random(3500)}-1`],
      ['XCLAIM', 'readers', 'two', 0, id],
      ['XREADGROUP', 'GROUP', 'readers', random(2) ? 'one' : 'two', 'COUNT', 1 + random(20), 'STREAMS', key, '>'],
      ['XGROUP', isWild && random(2) ? 'DESTROY' : 'CREATE', key, `group${random(2)}`, id],
    ],
  };
  const [name, ...words] = [...choices[type], ['EXPIRE', 9000 + n]][random(choices[type].length + 1)]!;
  if (name === 'XGROUP') return [name, ...words.slice(0, words[0] === 'CREATE' ? 4 : 3)];
  return name === 'XREADGROUP' ? [name, ...words] : [name!, key, ...words];
}
