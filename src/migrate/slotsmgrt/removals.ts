/** What a codis-server's own counters say of the keys that have come and gone. Each `info` must have every section. */
import type { ServerInfo } from '../../clients/server-info.js';
import { sum } from '../../model/quantities.js';

/**
 * Through a proxy each removes one key at most: it splits a DEL. What a proxy runs in a split slot is counted as its
 * wrapper.
 */
const REMOVING_COMMANDS = `
  del expire expireat pexpire pexpireat hdel lpop rpop rpoplpush lrem ltrim spop srem smove zrem zremrangebylex
  zremrangebyrank zremrangebyscore sdiffstore sinterstore sunionstore zinterstore zunionstore sort bitop georadius
  georadiusbymember rename renamenx slotsmgrt-exec-wrapper`
  .trim()
  .split(/\s+/);

/** Each can make a key that does not exist. A script's own commands are counted too. */
const CREATING_COMMANDS = `
  set setex psetex setnx mset msetnx getset append setrange setbit bitfield bitop incr incrby incrbyfloat decr decrby
  hset hsetnx hmset hincrby hincrbyfloat lpush rpush rpoplpush sadd smove sdiffstore sinterstore sunionstore sort zadd
  zincrby zinterstore zunionstore geoadd georadius georadiusbymember pfadd pfmerge rename renamenx move`
  .trim()
  .split(/\s+/);

export function callsOf({ fields }: ServerInfo, ...commands: string[]): number {
  return sum(commands.map((name) => Number(/calls=(\d+)/.exec(fields.get(`cmdstat_${name}`) ?? '')?.[1] ?? 0)));
}

export function creationsOf(info: ServerInfo): number {
  return callsOf(info, ...CREATING_COMMANDS);
}

export function flushesOf(info: ServerInfo): number {
  return callsOf(info, 'flushall', 'flushdb', 'slotsdel');
}

/** With no `before`, since the server started. CONFIG RESETSTAT leaves the number open. */
export function expiredOrEvicted(now: ServerInfo, before?: ServerInfo): number {
  return growth(now, before, (info) => Number(info.fields.get('expired_keys') ?? 0) + info.evictedKeys);
}

/** The most keys that clients can have deleted. `ownScripts` is how many of the scripts were this tool's. */
export function mostDeleted(now: ServerInfo, before?: ServerInfo, ownScripts = 0): number {
  const scripts =
    growth(now, before, (info) => callsOf(info, 'eval', 'evalsha', 'slotsmgrt-exec-wrapper')) - ownScripts;
  const deletions = growth(now, before, (info) => callsOf(info, ...REMOVING_COMMANDS));
  // A script can name any number of keys in one DEL, and a wrapper may hold a script.
  return scripts > 0 && deletions > 0 ? Infinity : deletions;
}

function growth(now: ServerInfo, before: ServerInfo | undefined, read: (info: ServerInfo) => number): number {
  if (before === undefined) return read(now);
  const commands = (info: ServerInfo): number => Number(info.fields.get('total_commands_processed'));
  return commands(now) < commands(before) || read(now) < read(before) ? Infinity : read(now) - read(before);
}
