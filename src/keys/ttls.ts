/** Finds the keys that never expire, and gives them a TTL without ever replacing one that a client has just set. */
import { createHash } from 'node:crypto';
import { evalIfAllowed, ownScript, packNames, REPLICATE_EFFECTS } from '../clients/lua.js';
import type { RedisConnection } from '../clients/redis.js';
import { asList, asNumber } from '../clients/resp.js';
import { sum } from '../model/quantities.js';

/** Each key gets from `ttlMs` to `ttlMs + spreadMs`, by a hash of its name. */
export interface Expiry {
  readonly ttlMs: number;
  readonly spreadMs: number;
}

const FIND_WITHOUT_TTL = ownScript(`
local keys, found = cmsgpack.unpack(ARGV[1]), {}
for n = 1, #keys do if redis.call('PTTL', keys[n]) == -1 then found[#found + 1] = n - 1 end end
return found`);

const EXPIRE_FUNCTION = `local function expire(key)
  if redis.call('PTTL', key) ~= -1 then return 0 end
  local share = ARGV[2] == '0' and 0 or tonumber(redis.sha1hex(key):sub(1, 8), 16) / 2 ^ 32
  return redis.call('PEXPIRE', key, string.format('%.0f', ARGV[1] + share * ARGV[2]))
end`;

const EXPIRE_KEYS = ownScript(`
${REPLICATE_EFFECTS}
${EXPIRE_FUNCTION}
local count = 0
for _, key in ipairs(cmsgpack.unpack(ARGV[3])) do count = count + expire(key) end
return {count}`);

/** Like a client's script: in a split slot a proxy wraps it, and a wrapped script's effects would reach no replica. */
const EXPIRE_KEY = `${EXPIRE_FUNCTION}
return expire(KEYS[1])`;

export async function withoutTtl(
  server: RedisConnection,
  database: number,
  keys: readonly Buffer[],
): Promise<Buffer[]> {
  if (keys.length === 0) return [];
  const positions = await evalIfAllowed(server, database, FIND_WITHOUT_TTL, packNames(keys));
  if (positions !== undefined) return positions.map((at) => keys[asNumber(at)] as Buffer);
  const ttls = await Promise.all(keys.map((key) => server.callIn(database, ['PTTL', key])));
  return keys.filter((_, index) => ttls[index] === -1);
}

/** Returns how many keys got a TTL. */
export async function expireOnServer(
  server: RedisConnection,
  database: number,
  keys: readonly Buffer[],
  expiry: Expiry,
): Promise<number> {
  const reply = await evalIfAllowed(server, database, EXPIRE_KEYS, expiry.ttlMs, expiry.spreadMs, packNames(keys));
  return reply === undefined ? expireWatched(server, database, keys, expiry) : asNumber(reply[0]);
}

export async function expireThroughProxy(
  proxy: RedisConnection,
  database: number,
  keys: readonly Buffer[],
  { ttlMs, spreadMs }: Expiry,
): Promise<number> {
  const replies = keys.map((key) => proxy.callIn(database, ['EVAL', EXPIRE_KEY, 1, key, ttlMs, spreadMs]));
  return sum((await Promise.all(replies)).map(asNumber));
}

/** For a server without scripts. A key that is written meanwhile is left to the next scan. */
async function expireWatched(
  server: RedisConnection,
  database: number,
  keys: readonly Buffer[],
  expiry: Expiry,
): Promise<number> {
  await server.callIn(database, ['WATCH', ...keys]);
  const commands = (await withoutTtl(server, database, keys)).map((key) => {
    const share = createHash('sha1').update(key).digest().readUInt32BE() / 2 ** 32;
    return ['PEXPIRE', key, Math.round(expiry.ttlMs + share * expiry.spreadMs)];
  });
  const result = (
    await Promise.all([['MULTI'], ...commands, ['EXEC']].map((each) => server.callIn(database, each)))
  ).at(-1);
  if (result !== null || keys.length === 1) return sum(asList(result).map(asNumber));
  const half = keys.length >> 1;
  const first = await expireWatched(server, database, keys.slice(0, half), expiry);
  return first + (await expireWatched(server, database, keys.slice(half), expiry));
}
