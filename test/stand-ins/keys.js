import { crc32 } from 'node:zlib';

export const SLOT_COUNT = 1024;

/** Undefined for a key without one. An empty tag counts. */
export function tagOf(key) {
  return /^[^{]*\{([^}]*)\}/.exec(key)?.[1];
}

export function slotOf(key) {
  return crc32(Buffer.from(tagOf(key) ?? key, 'latin1')) % SLOT_COUNT;
}

const READS = `BITCOUNT BITPOS DUMP EXISTS GET GETBIT GETRANGE HEXISTS HGET HGETALL HKEYS HLEN HMGET HSTRLEN HVALS LINDEX
  LLEN LRANGE MGET PTTL SCARD SDIFF SINTER SISMEMBER SMEMBERS SRANDMEMBER STRLEN SUNION TTL TYPE ZCARD ZCOUNT ZRANGE
  ZRANGEBYSCORE ZRANK ZREVRANGE ZREVRANGEBYSCORE ZREVRANK ZSCORE`;

export const wordSet = (words) => new Set(words.split(/\s+/));

export const READ_COMMANDS = wordSet(READS);
