import { asList, asNumber, asText } from './redis.js';
import type { RedisConnection } from './redis.js';

export interface KeySize {
  readonly key: Buffer;
  /** `none` for a key that is gone. */
  readonly type: string;
  /** Bytes of a string; elements of anything else. */
  readonly length: number;
  /** Estimated memory. */
  readonly bytes: number;
}

/** Redis 3.2 has no MEMORY USAGE, so there a few elements stand for the rest, with the usual overheads. */
const MEASURE = `
local LENGTH = {string='STRLEN', list='LLEN', set='SCARD', zset='ZCARD', hash='HLEN', stream='XLEN'}
local OVERHEAD = {list=4, set=48, zset=96, hash=56}
local function estimate(key, kind, length)
  if kind == 'string' then return length end
  local sample = {}
  if kind == 'list' then sample = redis.call('LRANGE', key, 0, 4)
  elseif kind == 'set' then sample = redis.call('SRANDMEMBER', key, 5)
  elseif kind == 'zset' then sample = redis.call('ZRANGE', key, 0, 4)
  elseif kind == 'hash' then sample = redis.call('HSCAN', key, 0, 'COUNT', 5)[2] end
  local bytes = 0
  for _, element in ipairs(sample) do bytes = bytes + #element end
  local elements = math.max(1, kind == 'hash' and #sample / 2 or #sample)
  local packed = string.find(redis.call('OBJECT', 'ENCODING', key), 'ziplist')
  return math.floor(length * (bytes / elements + (packed and 4 or OVERHEAD[kind] or 0)))
end
local sizes, exact = {}, true
for index, key in ipairs(KEYS) do
  local kind = redis.call('TYPE', key).ok
  local length = LENGTH[kind] and redis.call(LENGTH[kind], key) or 0
  local bytes = 0
  if kind ~= 'none' then
    bytes = exact and redis.pcall('MEMORY', 'USAGE', key)
    exact = type(bytes) == 'number'
    if not exact then bytes = 96 + #key + estimate(key, kind, length) end
  end
  sizes[index] = {kind, length, bytes}
end
return sizes`;

/** Measures keys of the selected database in one read-only script, whose time does not grow with their size. */
export async function measureKeys(connection: RedisConnection, keys: readonly Buffer[]): Promise<KeySize[]> {
  if (keys.length === 0) return [];
  const sizes = asList(await connection.call(['EVAL', MEASURE, keys.length, ...keys]));
  return keys.map((key, index) => {
    const [type, length, bytes] = asList(sizes[index]);
    return { key, type: asText(type), length: asNumber(length), bytes: asNumber(bytes) };
  });
}
