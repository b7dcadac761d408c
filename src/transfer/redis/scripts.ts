/**
 * Most keys are small, and a command for each would cost more than its bytes. So a script reads a batch of them, and
 * where the destination runs scripts too, they travel as one packed value that this process hands on unread.
 */
import { OWN_SCRIPT, REPLICATE_EFFECTS } from '../../clients/lua.js';
import { LENGTH_COMMANDS, MEASURE_FUNCTION, WHOLE_MEMBERS } from '../../clients/measure.js';

export { LENGTH_COMMANDS };

/** A key with its name up to this size is read by the script. */
const SMALL_BYTES = 8192;
/** A script ends once it has gone through this many members, which takes some milliseconds. */
const SCRIPT_MEMBERS = 4 * WHOLE_MEMBERS;
/** As many bytes take as long as a member. */
const MEMBER_BYTES = 200;
/** Lua's numbers are exact only up to 2^53, so a longer time to live is left to `readDeadline`. */
const LONGEST_TTL_MS = 2 ** 50;

/**
 * Takes the packed names, the database, three flags, and the bytes after which to stop. The flags say that the server
 * has MEMORY USAGE, that it has PEXPIRETIME, and what to pack (1 for all, 2 for the strings that never expire). Gives:
 * 1. how many keys it read;
 * 2. the strings that never expire, as name and value, and the rest, as name, value, deadline or 0, and 1 for a dump;
 * 3. the positions of the keys that do not exist;
 * 4. for each key that it left: position, type, length and bytes;
 * 5. the positions of the streams;
 * 6. how many keys it looked at.
 */
export const READ_KEYS = `${OWN_SCRIPT}
${MEASURE_FUNCTION}
local call, pcall = redis.call, redis.pcall
local keys = cmsgpack.unpack(ARGV[1])
local lasting, rest, absent, left, streams = {}, {}, {}, {}, {}
local room, members, seen = tonumber(ARGV[6]), 0, #keys
local keyspace = pcall('INFO', 'keyspace')
local noneExpire = type(keyspace) == 'string' and keyspace:find('db' .. ARGV[2] .. ':keys=%d+,expires=0,')

local function keep(index, value, kind)
  local key = keys[index]
  local ttl = noneExpire and -1 or call('PTTL', key)
  if not value or ttl == -2 then
    absent[#absent + 1] = index
  elseif ttl > ${LONGEST_TTL_MS} then
    left[#left + 1] = {index, kind, 0, #value}
  elseif ttl == -1 and kind == 'string' then
    local n = #lasting
    lasting[n + 1], lasting[n + 2] = key, value
  else
    local n, deadline = #rest, 0
    if ttl >= 0 and ARGV[4] == '1' then
      deadline = call('PEXPIRETIME', key)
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
  local length, bytes = measure(key, kind, ARGV[3] == '1')
  if bytes + #key <= ${SMALL_BYTES} and length <= ${WHOLE_MEMBERS} then
    local dump = call('DUMP', key)
    room = room - #key - (dump and #dump or 0)
    keep(index, dump, kind)
  else
    left[#left + 1] = {index, kind, length, bytes}
  end
  members = members + math.min(${WHOLE_MEMBERS}, ARGV[3] == '1' and length or length + bytes / ${MEMBER_BYTES})
  if members > ${SCRIPT_MEMBERS} then room = 0 end
end

for index = 1, #keys do
  local key = keys[index]
  -- One lookup gives a small string whole, and only the start of a large one.
  local value = pcall('GETRANGE', key, '0', '${SMALL_BYTES}')
  if type(value) ~= 'string' then
    readOther(index, key)
  elseif #value + #key > ${SMALL_BYTES} then
    local length = call('STRLEN', key)
    left[#left + 1] = {index, 'string', length, length}
  else
    room = room - #value - #key
    keep(index, (value ~= '' or call('EXISTS', key) == 1) and value, 'string')
  end
  if room <= 0 then
    seen = index
    break
  end
end
local read = ARGV[5] == '1' and cmsgpack.pack(lasting, rest) or {ARGV[5] == '2' and cmsgpack.pack(lasting) or lasting, rest}
return {#lasting / 2 + #rest / 4, read, absent, left, streams, seen}`;

/** Takes a key, and the flag for MEMORY USAGE. Gives its type, length and bytes. */
export const MEASURE_KEY = `${OWN_SCRIPT}
${MEASURE_FUNCTION}
local kind = redis.call('TYPE', KEYS[1]).ok
return {kind, measure(KEYS[1], kind, ARGV[1] == '1')}`;

/** Takes the same, and the most bytes. Gives nothing for a key that has outgrown them since it was measured. */
export const DUMP_KEY = `${OWN_SCRIPT}
${MEASURE_FUNCTION}
local _, bytes = measure(KEYS[1], redis.call('TYPE', KEYS[1]).ok, ARGV[1] == '1')
return bytes <= tonumber(ARGV[2]) and redis.call('DUMP', KEYS[1])`;

/** Takes a pack, and the milliseconds to add to each deadline. */
export const STORE_PACK = `${OWN_SCRIPT}
${REPLICATE_EFFECTS}
local call = redis.call
local lasting, rest = cmsgpack.unpack(ARGV[1])
local shift = tonumber(ARGV[2])
if #lasting > 0 then call('MSET', unpack(lasting)) end
for n = 1, #rest, 4 do
  if rest[n + 3] == 1 then call('RESTORE', rest[n], 0, rest[n + 1], 'REPLACE') else call('SET', rest[n], rest[n + 1]) end
  if rest[n + 2] > 0 then call('PEXPIREAT', rest[n], string.format('%.0f', rest[n + 2] + shift)) end
end`;
