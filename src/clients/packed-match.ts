/** Compares a server's keys with strings that are at hand in a pack. That costs it a third of what digests do. */
import { OWN_SCRIPT } from './lua.js';
import { asList, asNumber } from './redis.js';
import type { Argument, RedisConnection, Reply } from './redis.js';
import { roomOf } from './room.js';

export interface PackedMatch {
  readonly database: number;
  /** Its first MessagePack array has the names and values of strings that never expire. */
  readonly pack: Buffer;
  /** For each string, 1 if it is to be looked at. A match sets those that differ to 0. */
  readonly wanted: Uint8Array;
  /** Clients may have made any of them huge, so no more is read of each than it should have. */
  readonly mayHaveGrown?: boolean;
}

/** Takes what `matchPack` gives it. Defines `equal`, with names, and `others`, with positions in the pack. */
export const MATCH_PACK = `
local call = redis.call
local strings, names, places, equal, others = cmsgpack.unpack(ARGV[1]), {}, {}, {}, {}
for n = 1, #strings / 2 do
  if ARGV[2]:byte(n) == 1 then names[#names + 1], places[#names + 1] = strings[2 * n - 1], n end
end
local keyspace = redis.pcall('INFO', 'keyspace')
local noneExpire = type(keyspace) == 'string' and keyspace:find('db' .. ARGV[3] .. ':keys=%d+,expires=0,')
local values = ARGV[4] == '0' and call('MGET', unpack(names))
for n = 1, #names do
  local expected, value = strings[2 * places[n]]
  if values then value = values[n] else value = redis.pcall('GETRANGE', names[n], '0', tostring(#expected)) end
  -- GETRANGE also answers for a key that does not exist, and PTTL tells.
  if value == expected and ((noneExpire and value ~= '') or call('PTTL', names[n]) == -1) then
    equal[#equal + 1] = names[n]
  else
    others[#others + 1] = places[n]
  end
end`;

const COMPARE_PACK = `${OWN_SCRIPT}${MATCH_PACK}
return others`;

/** `script` must end by returning `others`. */
export async function matchPack(server: RedisConnection, match: PackedMatch, script = COMPARE_PACK): Promise<void> {
  const { database, pack, wanted, mayHaveGrown = false } = match;
  if (!wanted.includes(1)) return;
  const command: Argument[] = ['EVAL', script, 0, pack, Buffer.from(wanted), database, Number(mayHaveGrown)];
  const others: Reply = await roomOf(server).use(pack.length, () => server.callIn(database, command));
  for (const position of asList(others)) wanted[asNumber(position) - 1] = 0;
}
