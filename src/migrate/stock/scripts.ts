/**
 * MIGRATE makes source and target take turns, and dumps each key on its own. Small strings, which most keys are, go
 * instead as one packed value that this process hands on unread, so that both servers work at once.
 */

/**
 * Reads KEYS on the source. Gives the number of packed strings, the pack, and for each other key its position, its
 * size and whether it is a stream.
 */
export const READ_KEYS = `
local call, pcall = redis.call, redis.pcall
local small, others = {}, {}
for index, key in ipairs(KEYS) do
  local length = pcall('STRLEN', key)
  if type(length) ~= 'number' then
    local kind = call('TYPE', key).ok
    if kind ~= 'none' then
      others[#others + 1] = {index, call('MEMORY', 'USAGE', key), kind == 'stream' and 1 or 0}
    end
  elseif length > 8192 then others[#others + 1] = {index, length, 0}
  else small[#small + 1] = key end
end
local lasting, expiring = {}, {}
if #small > 0 then
  for index, value in ipairs(call('MGET', unpack(small))) do
    local key = small[index]
    local ttl = value and call('PTTL', key)
    if ttl == -1 then
      local n = #lasting
      lasting[n + 1], lasting[n + 2] = key, value
    elseif ttl and ttl >= 0 then
      expiring[#expiring + 1] = {key, value, string.format('%d', math.max(ttl, 1))}
    end
  end
end
return {#lasting / 2 + #expiring, cmsgpack.pack(lasting, expiring), others}`;

/** Stores a pack on the target. */
export const STORE_PACK = `
local lasting, expiring = cmsgpack.unpack(ARGV[1])
if #lasting > 0 then redis.call('MSET', unpack(lasting)) end
for _, each in ipairs(expiring) do redis.call('SET', each[1], each[2], 'PX', each[3]) end`;
