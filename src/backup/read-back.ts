/** The reads that show whether a server has what the commands of a backup build. */
import type { BulkReply, Command } from '../clients/bulk.js';
import { LENGTH_COMMANDS } from '../clients/key-size.js';
import { asList, asNumber, asText } from '../clients/resp.js';
import type { Reply } from '../clients/resp.js';
import { sameElements, sameValue } from '../transfer/redis/compare-by-type.js';
import { PLACEHOLDER_FIELDS } from '../transfer/redis/value-commands.js';
import type { FileCommand } from './file/format.js';
import type { FileRecord } from './file/records.js';

export interface Check {
  readonly read: Command;
  readonly holds: (reply: Reply) => boolean;
}

export function passes({ holds }: Check, reply: BulkReply | undefined): boolean {
  return reply !== undefined && !(reply instanceof Error) && holds(reply);
}

/** For a read right after the command. One that removes shows in the key's length at the end. */
export function checksOfPart(key: Buffer, { name, words }: FileCommand): Check[] {
  const rest = words.slice(name === 'XGROUP' ? 3 : 2);
  const [first, second] = rest as [Buffer, Buffer];
  const pairs = (): [Buffer, Buffer][] =>
    rest.flatMap((word, at) => (at % 2 === 0 ? [[word, rest[at + 1] as Buffer]] : []));
  const gives = (read: Command, expected: Reply): Check[] => [
    { read, holds: (reply) => sameElements(expected, reply) },
  ];
  switch (name) {
    case 'SET':
      // One byte more than it should have, so that a longer value shows and is never read whole.
      return gives(['GETRANGE', key, 0, first.length], first);
    case 'SETRANGE':
      return gives(['GETRANGE', key, first, Number(String(first)) + second.length - 1], second);
    case 'HMSET':
      return gives(
        ['HMGET', key, ...pairs().map(([field]) => field)],
        pairs().map(([, value]) => value),
      );
    case 'SADD':
      return rest.map((member) => ({ read: ['SISMEMBER', key, member], holds: (reply) => reply === 1 }));
    case 'ZADD':
      return pairs().map(([score, member]) => ({
        read: ['ZSCORE', key, member],
        holds: (reply) => Buffer.isBuffer(reply) && sameValue({ key, type: 'zset' }, score, reply),
      }));
    case 'RPUSH':
      return gives(['LRANGE', key, -rest.length, -1], rest);
    case 'LPUSH':
      return gives(['LRANGE', key, 0, rest.length - 1], rest.reverse());
    case 'LSET':
      return gives(['LINDEX', key, first], second);
    case 'XADD':
      return sameElements(PLACEHOLDER_FIELDS, rest.slice(1))
        ? []
        : gives(['XRANGE', key, first, first], [[first, rest.slice(1)]]);
    case 'XCLAIM': {
      const id = rest[3] as Buffer;
      return [
        {
          read: ['XPENDING', key, first, id, id, 1],
          holds: (reply) => sameElements(second, asList(asList(reply)[0])[1]),
        },
      ];
    }
    case 'XGROUP':
      return String(words[1]) === 'SETID' ? [{ read: ['XPENDING', key, first, '-', '+', 1], holds: () => true }] : [];
    default:
      return [];
  }
}

/** For a whole key, at any time. `now` is by the server's clock. */
export function checksOfKey(record: FileRecord, now: number): Check[] {
  const { key, type, commands, hasExpiringFields } = record;
  const ttl = checkOfTtl(key, record.expireAt, now);
  // A hash goes with its last field. The checks of the fields show one that should have stayed.
  const checks: Check[] = [hasExpiringFields ? { ...ttl, holds: (reply) => reply === -2 || ttl.holds(reply) } : ttl];
  let length = 0;
  const expiring = new Set(
    commands.flatMap(({ name, words }) => (name === 'HPEXPIREAT' ? [words[5]?.toString('latin1')] : [])),
  );
  for (const command of commands) {
    const { name, words } = command;
    const count = words.length - 2;
    if (name === 'RPUSH') {
      checks.push({
        read: ['LRANGE', key, length, length + count - 1],
        holds: (reply) => sameElements(words.slice(2), reply),
      });
    } else if (name === 'HMSET' && hasExpiringFields) {
      for (let at = 2; at < words.length; at += 2) {
        const [field, value] = [words[at] as Buffer, words[at + 1] as Buffer];
        const mayBeGone = expiring.has(field.toString('latin1'));
        checks.push({
          read: ['HGET', key, field],
          holds: (reply) => (reply === null ? mayBeGone : sameElements(value, reply)),
        });
      }
    } else for (const check of checksOfPart(key, command)) checks.push(check);
    if (name === 'XADD') length++;
    else if (name === 'XDEL') length -= count;
    else if (name === 'XTRIM') length = Math.min(length, Number(String(words[3])));
    else if (type !== 'stream') length += name === 'HMSET' || name === 'ZADD' ? count / 2 : count;
  }
  if (type !== 'string') checks.push(...checksOfLength(key, type, hasExpiringFields ? null : length));
  return checks;
}

export function checksOfLength(key: Buffer, type: string | undefined, length: number | null | undefined): Check[] {
  const command = LENGTH_COMMANDS[type ?? ''];
  if (command === undefined || typeof length !== 'number') return [];
  return [{ read: [command, key], holds: (reply) => asNumber(reply) === length }];
}

/** Allows for the time of the round trip, and for the error of the clock. */
const TTL_SLACK_MS = 60_000;

/** It also shows that the key exists. */
export function checkOfTtl(key: Buffer, expireAt: string | undefined, now: number): Check {
  if (expireAt === undefined) return { read: ['PTTL', key], holds: neverExpires };
  const wanted = Number(expireAt) - now;
  return {
    read: ['PTTL', key],
    holds: (reply) => asNumber(reply) >= 0 && Math.abs(Number(asText(reply)) - wanted) <= TTL_SLACK_MS,
  };
}

function neverExpires(reply: Reply): boolean {
  return reply === -1;
}
