/** Measures the size of keys without reading their values, and says which count as big. */
import { sum } from '../model/quantities.js';
import { ownScript } from './lua.js';
import { isReplyError } from './redis.js';
import type { RedisConnection } from './redis.js';
import { asList, asNumber, asText } from './resp.js';
import type { Argument, Reply } from './resp.js';

export interface KeySize {
  readonly key: Buffer;
  /** `none` for a key that is gone. */
  readonly type: string;
  /** Bytes of a string; elements of anything else. */
  readonly length: number;
  /** Estimated memory. */
  readonly bytes: number;
  /** Null for a key that never expires. */
  readonly ttlMs: number | null;
}

/**
 * What a server reports of a key. Redis 3.2 has no MEMORY USAGE, so there the size is estimated from a few elements.
 */
type KeyStats = readonly [
  type: string,
  length: number,
  ttlMs: number,
  usage: number,
  sampled: number,
  encoding: string,
];

/** A script blocks the server while it runs. */
const KEYS_AT_ONCE = 100;
const KEY_OVERHEAD = 96;
const PACKED_OVERHEAD = 4;
const TYPES: Readonly<Record<string, { length: string; overhead?: number; sample?: readonly Argument[] }>> = {
  string: { length: 'STRLEN' },
  stream: { length: 'XLEN' },
  list: { length: 'LLEN', overhead: PACKED_OVERHEAD, sample: ['LRANGE', 0, 4] },
  set: { length: 'SCARD', overhead: 64, sample: ['SRANDMEMBER', 5] },
  zset: { length: 'ZCARD', overhead: 112, sample: ['ZRANGE', 0, 4] },
  hash: { length: 'HLEN', overhead: 80, sample: ['HSCAN', 0, 'COUNT', 5] },
};

/** Gives the `KeyStats` of each key, as `readKeyStats` does in more round trips. */
const READ_KEY_STATS = ownScript(`
local types, facts, hasUsage = cjson.decode(ARGV[1]), {}, true
for index, key in ipairs(KEYS) do
  local kind = redis.call('TYPE', key).ok
  local how = types[kind] or {}
  local usage, sampled, encoding = hasUsage and kind ~= 'none' and redis.pcall('MEMORY', 'USAGE', key), 0, ''
  hasUsage = hasUsage and type(usage) ~= 'table'
  if not hasUsage and how.sample then
    local sample = redis.call(how.sample[1], key, unpack(how.sample, 2))
    if kind == 'hash' then sample = sample[2] end
    for _, element in ipairs(sample) do sampled = sampled + #element end
    sampled = sampled / math.max(1, kind == 'hash' and #sample / 2 or #sample)
    encoding = redis.call('OBJECT', 'ENCODING', key)
  end
  local length = how.length and redis.call(how.length, key) or 0
  local ttl = math.min(redis.call('PTTL', key), ${Number.MAX_SAFE_INTEGER})
  facts[index] = {kind, length, ttl, type(usage) == 'number' and usage or 0, sampled, encoding}
end
return facts`);

const lacksScripts = new WeakSet<RedisConnection>();
const lacksUsage = new WeakSet<RedisConnection>();

/** Measures keys, by default of the selected database, in a time that does not grow with their size. It only reads. */
export async function measureKeys(
  connection: RedisConnection,
  keys: readonly Buffer[],
  database?: number,
): Promise<KeySize[]> {
  const sizes: KeySize[] = [];
  for (let start = 0; start < keys.length; start += KEYS_AT_ONCE) {
    const some = keys.slice(start, start + KEYS_AT_ONCE);
    const facts =
      (await readKeyStatsByScript(connection, some, database)) ??
      (await Promise.all(some.map((key) => readKeyStats(connection, key, database))));
    sizes.push(...some.map((key, index) => sizeOf(key, facts[index] as KeyStats)));
  }
  return sizes;
}

function sizeOf(key: Buffer, [type, length, ttl, usage, sampled, encoding]: KeyStats): KeySize {
  const overhead = /ziplist|listpack|intset/.test(encoding) ? PACKED_OVERHEAD : (TYPES[type]?.overhead ?? 0);
  const estimate = KEY_OVERHEAD + key.length + length * (type === 'string' ? 1 : sampled + overhead);
  const bytes = type === 'none' ? 0 : usage || estimate;
  return { key, type, length, bytes, ttlMs: ttl < 0 ? null : Math.min(ttl, Number.MAX_SAFE_INTEGER) };
}

function callIn(connection: RedisConnection, database: number | undefined, command: Argument[]): Promise<Reply> {
  return database === undefined ? connection.call(command) : connection.callIn(database, command);
}

/** Undefined where EVAL is renamed away or not allowed, and on a cluster's node. */
async function readKeyStatsByScript(
  connection: RedisConnection,
  keys: readonly Buffer[],
  database: number | undefined,
): Promise<KeyStats[] | undefined> {
  if (lacksScripts.has(connection)) return undefined;
  try {
    const reply = await callIn(connection, database, [
      'EVAL',
      READ_KEY_STATS,
      keys.length,
      ...keys,
      JSON.stringify(TYPES),
    ]);
    return asList(reply)
      .map(asList)
      .map(([type, length, ttl, usage, sampled, encoding]) => [
        asText(type),
        asNumber(length),
        asNumber(ttl),
        asNumber(usage),
        asNumber(sampled),
        asText(encoding),
      ]);
  } catch (error) {
    if (!isReplyError(error, /unknown command|NOPERM|OOM|CROSSSLOT/i)) throw error;
    lacksScripts.add(connection);
    return undefined;
  }
}

async function readKeyStats(connection: RedisConnection, key: Buffer, database?: number): Promise<KeyStats> {
  // The key can be replaced by one of another type between two calls.
  const call = (...command: Argument[]): Promise<Reply> =>
    callIn(connection, database, command).catch((error: unknown) => {
      if (command[0] === 'MEMORY' && isReplyError(error)) lacksUsage.add(connection);
      else if (!isReplyError(error, /WRONGTYPE/)) throw error;
      return null;
    });
  const [kind, ttl, usage] = await Promise.all([
    call('TYPE', key),
    call('PTTL', key),
    lacksUsage.has(connection) ? null : call('MEMORY', 'USAGE', key),
  ]);
  const type = asText(kind);
  const how = TYPES[type];
  const [sampler, ...range] = (usage === null && how?.sample) || [];
  const [length, reply, encoding] = await Promise.all([
    how ? call(how.length, key) : null,
    sampler ? call(sampler, key, ...range) : null,
    sampler ? call('OBJECT', 'ENCODING', key) : null,
  ]);
  const sample = asList(type === 'hash' ? asList(reply)[1] : reply) as Buffer[];
  const elements = Math.max(1, type === 'hash' ? sample.length / 2 : sample.length);
  const sampled = Math.floor(sum(sample.map((element) => element.length)) / elements);
  return [type, asNumber(length), asNumber(ttl), asNumber(usage), sampled, asText(encoding)];
}

/** A value that is larger, or has more members, is never read, written or freed in one command. */
export const WHOLE_BYTES = 1024 * 1024;
export const WHOLE_MEMBERS = 5000;
/** Any member may be large, so a script asks for no more in one call. */
export const MEMBERS_PER_CALL = 64;

export const LENGTH_COMMANDS: Readonly<Record<string, string>> = {
  string: 'STRLEN',
  hash: 'HLEN',
  set: 'SCARD',
  zset: 'ZCARD',
  list: 'LLEN',
  stream: 'XLEN',
};

/**
 * Defines `measure(key, kind, hasMemoryUsage)`, which gives the length and the bytes from inside a script, in bounded
 * time and without a DUMP. One large member can hide among small ones, so all are counted until the value is known to
 * be big. From there on they are a sample.
 */
export const MEASURE_FUNCTION = `
local lengthCommands = {${Object.entries(LENGTH_COMMANDS)
  .map(([type, command]) => `${type} = '${command}'`)
  .join(', ')}}
local scanCommands = {hash = 'HSCAN', set = 'SSCAN', zset = 'ZSCAN'}

local function measure(key, kind, hasMemoryUsage)
  local length = lengthCommands[kind] and redis.call(lengthCommands[kind], key) or 0
  local isLong = length > ${WHOLE_MEMBERS}
  if kind == 'string' then return length, length end
  if hasMemoryUsage then return length, redis.call('MEMORY', 'USAGE', key, 'SAMPLES', isLong and 16 or 0) or 0 end
  -- Nothing tells the size of any other type.
  if kind ~= 'list' and not scanCommands[kind] then return length, length * 200 end
  local bytes, seen, cursor, count = 0, 0, '0', 1
  repeat
    local page
    if kind == 'list' then
      page = redis.call('LRANGE', key, seen, seen + count - 1)
      cursor = seen + count < length and '' or '0'
    else
      cursor, page = unpack(redis.call(scanCommands[kind], key, cursor, 'COUNT', count))
    end
    for n = 1, #page do bytes = bytes + #page[n] + 4 end
    seen = seen + ((kind == 'hash' or kind == 'zset') and #page / 2 or #page)
    count = math.min(4 * count, ${MEMBERS_PER_CALL})
  until cursor == '0' or bytes > ${WHOLE_BYTES} or (isLong and seen >= 16)
  return length, math.ceil(bytes * math.max(1, length / math.max(1, seen)))
end`;

export function isBig({ type, length, bytes }: { type: string; length: number; bytes: number }): boolean {
  return bytes > WHOLE_BYTES || (type !== 'string' && length > WHOLE_MEMBERS);
}
