/**
 * How a restore gives a key its name. A live key goes only if the operator has asked to replace it, and in the same
 * step in which the restored one takes its place.
 */
import { LENGTH_COMMANDS, WHOLE_MEMBERS } from '../clients/key-size.js';
import { evalIfAllowed, ownScript, packNames, REPLICATE_EFFECTS } from '../clients/lua.js';
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { asList, asNumber } from '../clients/resp.js';
import type { Reply } from '../clients/resp.js';
import { failed } from '../model/errors.js';
import { isOwnKey } from '../model/keys.js';
import { removeKeys } from './commands.js';

/** One master, on a connection of the caller's own. */
export interface RestoreTarget {
  readonly server: RedisConnection;
  /** From `countSlotTransfers`, before the slots were seen to be at rest. Undefined where there are no scripts. */
  readonly slotTransfers: number | undefined;
  readonly replaces: boolean;
}

/** What happens to a key. `big` is to be replaced, but too big to free in one step. */
export type Placement = 'created' | 'replaced' | 'kept' | 'big';
const PLACEMENTS = ['created', 'replaced', 'kept', 'big'] as const;

/** A key that a killed restore was building goes by itself after this. */
export const STAGING_TTL_MS = 3_600_000;

const TRANSFERS_FUNCTION = `
local function slotTransfers()
  local stats, count = redis.pcall('INFO', 'commandstats'), 0
  if type(stats) ~= 'string' then return 0 end
  for calls in stats:gmatch('cmdstat_slotsmgrt[^:]*:calls=(%d+)') do count = count + calls end
  return count
end`;

/**
 * A dashboard can begin to move a slot at any time. A key that has left looks absent, and one written in its place would
 * be sent after it and overwrite it. So nothing is written once the server has been asked to send any key.
 */
const PRELUDE = `${REPLICATE_EFFECTS}${TRANSFERS_FUNCTION}
if slotTransfers() ~= tonumber(ARGV[1]) then return {} end
local call, replaces = redis.call, ARGV[2] == '1'
local lengthCommands = {${Object.entries(LENGTH_COMMANDS)
  .filter(([type]) => type !== 'string')
  .map(([type, command]) => `${type} = '${command}'`)
  .join(', ')}}
local function membersOf(key)
  local command = lengthCommands[call('TYPE', key).ok]
  return command and call(command, key) or 0
end`;

/**
 * Takes a pack of names and values of strings that never expire, and a pack of other keys: each as its name and the
 * number of its commands, and each command as its number of words and the words. Returns a digit for each key, and of
 * those that it has stored the strings' values and the commands' replies. A key is built aside if it replaces another, so
 * that a command which fails costs no key.
 */
const STORE_KEYS = ownScript(`${PRELUDE}
local strings, words, placed, room = cmsgpack.unpack(ARGV[3]), cmsgpack.unpack(ARGV[4]), {}, ${4 * WHOLE_MEMBERS}
local function placement(key)
  if call('EXISTS', key) == 0 then return '0' end
  if not replaces then return '2' end
  local members = membersOf(key)
  if members > math.min(room, ${WHOLE_MEMBERS}) then return '3' end
  room = room - members
  return '1'
end
local stored = {}
if #strings > 0 and call('MSETNX', unpack(strings)) == 1 then
  placed[1] = string.rep('0', #strings / 2)
  for n = 1, #strings / 2 do stored[n] = strings[2 * n - 1] end
else
  for n = 1, #strings, 2 do
    placed[#placed + 1] = placement(strings[n])
    if placed[#placed] < '2' then
      call('SET', strings[n], strings[n + 1])
      stored[#stored + 1] = strings[n]
    end
  end
end
local at, replies = 1, #stored > 0 and call('MGET', unpack(stored)) or {}
while at <= #words do
  local key, commands = words[at], tonumber(words[at + 1])
  local place = placement(key)
  local built = place == '1' and ARGV[5] or key
  placed[#placed + 1], at = place, at + 2
  for _ = 1, commands do
    local last = at + words[at]
    if place < '2' then
      words[at + (words[at + 1] == 'XGROUP' and 3 or 2)] = built
      local reply = redis.pcall(unpack(words, at + 1, last))
      if type(reply) == 'table' and reply.err then
        call('DEL', built)
        return {table.concat(placed), replies, reply.err}
      end
      replies[#replies + 1] = reply
    end
    at = last + 1
  end
  if place == '1' and call('EXISTS', built) == 1 then call('RENAME', built, key) end
end
return {table.concat(placed), replies}`);

/** Takes the staged key, its name, a name for the key that it replaces, and its expire time or nothing. Reads its TTL back. */
const PUBLISH_KEY = ownScript(`${PRELUDE}
local place = call('EXISTS', ARGV[4]) == 0 and '0' or replaces and '1' or '2'
if place == '2' then return {place} end
if call('EXISTS', ARGV[3]) == 0 then return {place, {}, 'the key that was being built has gone'} end
if place == '1' then
  call('RENAME', ARGV[4], ARGV[5])
  call('PEXPIRE', ARGV[5], ${STAGING_TTL_MS})
end
call('RENAME', ARGV[3], ARGV[4])
if ARGV[6] == '' then call('PERSIST', ARGV[4]) else call('PEXPIREAT', ARGV[4], ARGV[6]) end
return {place, {call('PTTL', ARGV[4])}}`);

export async function countSlotTransfers(server: RedisConnection): Promise<number | undefined> {
  const reply = await evalIfAllowed(server, 0, ownScript(`${TRANSFERS_FUNCTION}\nreturn {slotTransfers()}`));
  return reply && asNumber(reply[0]);
}

export interface StoreResult {
  /** For the strings, and then for the other keys. */
  readonly placements: readonly Placement[];
  /** What was read back, in order, of the keys that were stored. */
  readonly replies: readonly Reply[];
  /** The server's answer to a command of the last of those keys, which was not stored. */
  readonly error: string | undefined;
}

/** Stores small keys in one step. `aside` is a name of this tool's own. */
export function storeKeys(
  target: RestoreTarget,
  database: number,
  strings: readonly Buffer[],
  others: readonly Buffer[],
  aside: Buffer,
): Promise<StoreResult> {
  requireOwn(aside);
  return run(target, database, STORE_KEYS, [packNames(strings), packNames(others), aside]);
}

/** Gives a key that was built under a name of this tool's own its real name, and frees whichever key is left over. */
export async function publishKey(
  target: RestoreTarget,
  database: number,
  staged: Buffer,
  key: Buffer,
  expireAt: string | undefined,
): Promise<StoreResult> {
  requireOwn(staged);
  const { server, replaces } = target;
  const old = Buffer.concat([staged, Buffer.from(':old')]);
  const renameOnly = async (): Promise<StoreResult> => {
    await server.callIn(database, expireAt === undefined ? ['PERSIST', staged] : ['PEXPIREAT', staged, expireAt]);
    const result = { replies: [await server.callIn(database, ['PTTL', staged])], error: undefined };
    try {
      if (asNumber(await server.callIn(database, ['RENAMENX', staged, key])) === 1)
        return { ...result, placements: ['created'] };
      if (replaces) await server.callIn(database, ['RENAME', staged, key]);
      return { ...result, placements: [replaces ? 'replaced' : 'kept'] };
    } catch (error) {
      // It has expired just now.
      if (expireAt !== undefined && isReplyError(error, /no such key/)) return { ...result, placements: [] };
      throw error;
    }
  };
  const result = await (target.slotTransfers === undefined
    ? renameOnly()
    : run(target, database, PUBLISH_KEY, [staged, key, old, expireAt ?? '']));
  if (result.placements[0] !== 'created') await removeKeys(server, database, [staged, old]);
  return result;
}

export async function dropStagedKey(server: RedisConnection, database: number, staged: Buffer): Promise<void> {
  requireOwn(staged);
  await removeKeys(server, database, [staged]);
}

async function run(
  { server, slotTransfers = 0, replaces }: RestoreTarget,
  database: number,
  script: string,
  args: readonly (Buffer | string)[],
): Promise<StoreResult> {
  const [digits, replies, error] = asList(
    await server.callIn(database, ['EVAL', script, 0, slotTransfers, Number(replaces), ...args]),
  );
  if (!Buffer.isBuffer(digits)) {
    throw failed('sources-changed', `${server.address} has begun to send keys to another group`, {
      hint: 'run the command again when that move has ended',
    });
  }
  return {
    placements: [...digits].map((digit) => PLACEMENTS[digit - 48] as Placement),
    replies: asList(replies),
    error: error?.toString(),
  };
}

function requireOwn(key: Buffer): void {
  if (!isOwnKey(key)) throw new RangeError("a user's key cannot be deleted as one of this tool's");
}
