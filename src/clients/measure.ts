/** Tells the size of a key from inside a script, in bounded time, and without a DUMP. */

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
 * Defines `measure(key, kind, hasMemoryUsage)`, which gives the length and the bytes. One large member can hide among
 * small ones, so all are counted until the value is known to be big. From there on they are a sample.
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
