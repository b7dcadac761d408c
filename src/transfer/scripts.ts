/**
 * Most keys are small, and a command for each would cost more than its bytes. So a script reads a batch of them, and
 * where the destination runs scripts too, they travel as one packed value that this process hands on unread.
 */
import { OWN_SCRIPT, REPLICATE_EFFECTS } from '../remote/lua.js';

/** A key with its name up to this size is read by the script. */
const SMALL_BYTES = 8192;
/** Half of the lowest value that `proto-max-bulk-len` can have. */
const PACK_BYTES = 512 * 1024;
/** Where a server cannot tell a key's size, one with more members is not dumped to find out. */
export const MOST_MEMBERS_DUMPED = 5000;
/** Lua's numbers are exact only up to 2^53, so a longer time to live is left to `readDeadline`. */
const LONGEST_TTL_MS = 2 ** 50;

export const LENGTH_COMMANDS: Readonly<Record<string, string>> = {
  string: 'STRLEN',
  hash: 'HLEN',
  set: 'SCARD',
  zset: 'ZCARD',
  list: 'LLEN',
  stream: 'XLEN',
};

/**
 * Takes the packed names, the database, and three flags: the server has MEMORY USAGE, it has PEXPIRETIME, and what
 * to pack (1 for all, 2 for the strings that never expire). Gives:
 * 1. how many keys it read;
 * 2. the strings that never expire, as name and value, and the rest, as name, value, deadline or 0, and 1 for a dump;
 * 3. the positions of the keys that do not exist;
 * 4. for each key that it left: position, type, length, and bytes or -1;
 * 5. the positions of the streams.
 */
export const READ_KEYS = `${OWN_SCRIPT}
local call, pcall = redis.call, redis.pcall
local keys = cmsgpack.unpack(ARGV[1])
local lengthCommands = {${Object.entries(LENGTH_COMMANDS)
  .map(([type, command]) => `${type} = '${command}'`)
  .join(', ')}}
local lasting, rest, absent, left, streams, room = {}, {}, {}, {}, {}, ${PACK_BYTES}
local keyspace = pcall('INFO', 'keyspace')
local noneExpire = type(keyspace) == 'string' and keyspace:find('db' .. ARGV[2] .. ':keys=%d+,expires=0,')

local function keep(index, value, kind)
  local key = keys[index]
  local ttl = noneExpire and -1 or call('PTTL', key)
  if not value or ttl == -2 then absent[#absent + 1] = index
  elseif ttl > ${LONGEST_TTL_MS} then left[#left + 1] = {index, kind, 0, #value}
  elseif ttl == -1 and kind == 'string' then
    local n = #lasting
    lasting[n + 1], lasting[n + 2] = key, value
  else
    local n, deadline = #rest, 0
    if ttl >= 0 and ARGV[4] == '1' then deadline = call('PEXPIRETIME', key)
    elseif ttl >= 0 then
      local time = call('TIME')
      deadline = time[1] * 1000 + math.floor(time[2] / 1000) + ttl
    end
    rest[n + 1], rest[n + 2], rest[n + 3], rest[n + 4] = key, value, deadline, kind == 'string' and 0 or 1
  end
end

local function readOther(index, key)
  local kind = call('TYPE', key).ok
  if kind == 'none' then return keep(index, false) end
  if kind == 'stream' then streams[#streams + 1] = index end
  local length = lengthCommands[kind] and call(lengthCommands[kind], key) or 0
  local bytes = ARGV[3] == '1' and call('MEMORY', 'USAGE', key) or -1
  if bytes <= ${SMALL_BYTES} and length <= ${MOST_MEMBERS_DUMPED} and room > 0 then
    local dump = call('DUMP', key)
    bytes = #key + (dump and #dump or 0)
    room = room - bytes
    if bytes <= ${SMALL_BYTES} then return keep(index, dump, kind) end
  end
  left[#left + 1] = {index, kind, length, bytes}
end

for index = 1, #keys do
  local key = keys[index]
  -- One lookup gives a small string whole, and only the start of a large one.
  local value = pcall('GETRANGE', key, '0', room > 0 and '${SMALL_BYTES}' or '0')
  if type(value) ~= 'string' then readOther(index, key)
  elseif #value + #key > ${SMALL_BYTES} or room <= 0 then
    local length = call('STRLEN', key)
    left[#left + 1] = {index, 'string', length, length}
  else
    room = room - #value - #key
    keep(index, (value ~= '' or call('EXISTS', key) == 1) and value, 'string')
  end
end
local read = ARGV[5] == '1' and cmsgpack.pack(lasting, rest) or {ARGV[5] == '2' and cmsgpack.pack(lasting) or lasting, rest}
return {#lasting / 2 + #rest / 4, read, absent, left, streams}`;

/**
 * Takes a pack, the milliseconds to add to each deadline, and a flag to read the keys back. Gives the names of those
 * that are missing though their time has not come.
 */
export const STORE_PACK = `${OWN_SCRIPT}
${REPLICATE_EFFECTS}
local call = redis.call
local lasting, rest = cmsgpack.unpack(ARGV[1])
local shift = tonumber(ARGV[2])
if #lasting > 0 then call('MSET', unpack(lasting)) end
for n = 1, #rest, 4 do
  if rest[n + 3] == 1 then call('RESTORE', rest[n], 0, rest[n + 1], 'REPLACE') else call('SET', rest[n], rest[n + 1]) end
  if rest[n + 2] > 0 then call('PEXPIREAT', rest[n], string.format('%.0f', rest[n + 2] + shift)) end
end
local missing = {}
if ARGV[3] == '1' then
  local soon = (call('TIME')[1] + 2) * 1000 - shift
  local function readBack(key) if call('EXISTS', key) == 0 then missing[#missing + 1] = key end end
  for n = 1, #lasting, 2 do readBack(lasting[n]) end
  for n = 1, #rest, 4 do if rest[n + 2] == 0 or rest[n + 2] > soon then readBack(rest[n]) end end
end
return missing`;
