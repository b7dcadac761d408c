/** The commands that delete. Only this folder may call them, which the linter enforces. */
import { DIGEST_BYTES, DIGEST_FUNCTION, LARGE_MARK, MATCH_GROUPS, matchGroups } from '../clients/compare-scripts.js';
import type { StringGroup } from '../clients/compare-scripts.js';
import { headroomOf } from '../clients/headroom.js';
import { isBig, LENGTH_COMMANDS, MEASURE_FUNCTION, MEMBERS_PER_CALL } from '../clients/key-size.js';
import { evalIfAllowed, ownScript, packNames, REPLICATE_EFFECTS } from '../clients/lua.js';
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { asList, asNumber, asText } from '../clients/resp.js';
import type { Reply } from '../clients/resp.js';
import { sum } from '../model/quantities.js';

export type MemberType = 'hash' | 'set' | 'zset';

const BY_TYPE = {
  hash: { scan: 'HSCAN', remove: 'HDEL', step: 2 },
  set: { scan: 'SSCAN', remove: 'SREM', step: 1 },
  zset: { scan: 'ZSCAN', remove: 'ZREM', step: 2 },
} as const;

/** What one command or script frees: some milliseconds of a server's time. */
const MEMBERS_AT_ONCE = 2000;
const BYTES_AT_ONCE = 4 * 1024 * 1024;
const KEYS_AT_ONCE = 1000;
/** The most bytes in one page of members: in its reply, or in the names that go to replicas. */
const PAGE_BYTES = 512 * 1024;
/** A list is freed by nodes, each of which holds many items. */
const ITEMS_AT_ONCE = 50_000;

/**
 * Takes the packed names. Returns how many it looked at, which can be freed at once but for the big collections among
 * them, and the position, type, length and bytes of each collection.
 */
const MEASURE_KEYS = ownScript(`
${MEASURE_FUNCTION}
local keys, found, done, members, allBytes = cmsgpack.unpack(ARGV[1]), {}, 0, 0, 0
while done < #keys and members < ${5 * MEMBERS_AT_ONCE} and allBytes < ${BYTES_AT_ONCE} do
  done = done + 1
  -- Most keys are strings, and so take one call.
  local bytes = redis.pcall('STRLEN', keys[done])
  if type(bytes) ~= 'number' then
    local kind, length = redis.call('TYPE', keys[done]).ok, 0
    length, bytes = measure(keys[done], kind, false)
    if kind == 'list' or scanCommands[kind] then
      found[#found + 1], members = {done - 1, kind, length, bytes}, members + length
    end
  end
  allBytes = allBytes + bytes
end
return {done, found}`);

/** Takes the commands that scan and remove, the words for each member, a cursor, and the most bytes of names. */
const REMOVE_MEMBERS = ownScript(`
${REPLICATE_EFFECTS}
local cursor, step, count, members, bytes, nameBytes = ARGV[4], tonumber(ARGV[3]), 1, 0, 0, 0
repeat
  local page
  cursor, page = unpack(redis.call(ARGV[1], KEYS[1], cursor, 'COUNT', count))
  local names = {}
  for n = 1, #page, step do names[#names + 1], nameBytes = page[n], nameBytes + #page[n] end
  for n = 1, #page do bytes = bytes + #page[n] end
  for n = 1, #names, 1000 do redis.call(ARGV[2], KEYS[1], unpack(names, n, math.min(#names, n + 999))) end
  members, count = members + count, math.min(4 * count, ${MEMBERS_PER_CALL})
until cursor == '0' or members >= ${MEMBERS_AT_ONCE} or bytes >= ${BYTES_AT_ONCE} or nameBytes >= tonumber(ARGV[5])
return cursor`);

/**
 * Takes the packed names and their digests. Returns how many keys it looked at, the positions of those that differ, and
 * those of the large ones that seem equal, which it leaves.
 */
const REMOVE_IF_EQUAL = ownScript(`
${REPLICATE_EFFECTS}
${DIGEST_FUNCTION}
local keys, equal, others, large, done = cmsgpack.unpack(ARGV[1]), {}, {}, {}, 0
while done < #keys and room > 0 do
  done = done + 1
  local found = digest(keys[done])
  if found == ABSENT then
  elseif found ~= ARGV[2]:sub((done - 1) * ${DIGEST_BYTES} + 1, done * ${DIGEST_BYTES}) then others[#others + 1] = done
  elseif found:byte() == ${LARGE_MARK} then large[#large + 1] = done
  else equal[#equal + 1] = keys[done] end
end
if #equal > 0 then call('DEL', unpack(equal)) end
return {done, others, large}`);

const REMOVE_EQUAL_GROUPS = ownScript(`
${REPLICATE_EFFECTS}
local function onMatch(keys, first, last) redis.call('DEL', unpack(keys, first, last)) end${MATCH_GROUPS}`);

const lacksUnlink = new WeakSet<RedisConnection>();

/** Gets the number of members in each part of a big key that has been removed. */
export type AfterPart = (members: number) => Promise<void>;

/** Deletes keys without blocking the server, however big they are. Returns how many there were. */
export async function removeKeys(
  server: RedisConnection,
  database: number,
  keys: readonly Buffer[],
  afterPart?: AfterPart,
): Promise<number> {
  const unlinked = await unlinkKeys(server, database, keys);
  if (unlinked !== undefined) return unlinked;
  let removed = 0;
  // Redis 3.2 frees what a command deletes in one go, and serves nobody meanwhile.
  for await (const { small, big } of splitBySize(server, database, keys)) {
    for (const each of big) {
      if (each.type === 'list') await shrinkList(server, database, each, afterPart);
      else await shrink(server, database, each, afterPart);
    }
    removed += big.length + (await removeAtOnce(server, database, small));
    await removeAtOnce(
      server,
      database,
      big.map(({ key }) => key),
    );
  }
  return removed;
}

/** Undefined on a server that has no UNLINK. */
export async function unlinkKeys(
  server: RedisConnection,
  database: number,
  keys: readonly Buffer[],
): Promise<number | undefined> {
  if (keys.length === 0) return 0;
  if (lacksUnlink.has(server)) return undefined;
  try {
    return asNumber(await server.callIn(database, ['UNLINK', ...keys]));
  } catch (error) {
    if (!isReplyError(error, /unknown command/i)) throw error;
    lacksUnlink.add(server);
    return undefined;
  }
}

/** Only for keys that `splitBySize` has found small. */
export async function removeAtOnce(
  server: RedisConnection,
  database: number,
  keys: readonly Buffer[],
): Promise<number> {
  return keys.length === 0 ? 0 : asNumber(await server.callIn(database, ['DEL', ...keys]));
}

interface BigCollection {
  readonly key: Buffer;
  readonly type: string;
  readonly length: number;
  readonly bytes: number;
  readonly hasScripts: boolean;
}

/** The keys in batches, each of whose `small` ones can be freed by one command. */
export async function* splitBySize(
  server: RedisConnection,
  database: number,
  keys: readonly Buffer[],
): AsyncGenerator<{ small: Buffer[]; big: BigCollection[] }> {
  for (let start = 0; start < keys.length;) {
    const some = keys.slice(start, start + KEYS_AT_ONCE);
    const measured = await evalIfAllowed(server, database, MEASURE_KEYS, packNames(some));
    const [count, collections] = measured ?? (await measureOneByOne(server, database, some));
    const big = asList(collections)
      .map(asList)
      .map(([at, kind, members, size]) => ({
        key: some[asNumber(at)] as Buffer,
        type: asText(kind),
        length: asNumber(members),
        bytes: asNumber(size),
        hasScripts: measured !== undefined,
      }))
      .filter(isBig);
    yield { small: some.slice(0, asNumber(count)).filter((key) => big.every((each) => each.key !== key)), big };
    start += asNumber(count);
  }
}

/** Returns the keys that exist and were not deleted. A large key's digest covers only its type and length. */
export async function removeIfEqual(
  server: RedisConnection,
  database: number,
  keys: readonly Buffer[],
  digests: Buffer,
): Promise<Buffer[]> {
  const [left, large] = [[] as Buffer[], [] as Buffer[]];
  for (let start = 0; start < keys.length;) {
    const rest = keys.slice(start);
    const reply = await evalIfAllowed(
      server,
      database,
      REMOVE_IF_EQUAL,
      packNames(rest),
      digests.subarray(start * DIGEST_BYTES),
    );
    if (reply === undefined) {
      // Without scripts, every key is digested as a large one.
      rest.forEach((key, index) => (digests[(start + index) * DIGEST_BYTES] === LARGE_MARK ? large : left).push(key));
      break;
    }
    const keysAt = (positions: Reply | undefined): Buffer[] =>
      asList(positions).map((at) => rest[asNumber(at) - 1] as Buffer);
    left.push(...keysAt(reply[1]));
    large.push(...keysAt(reply[2]));
    start += asNumber(reply[0]);
  }
  await removeKeys(server, database, large);
  return left;
}

/** Returns the groups that still had their digests, and so were deleted. */
export function removeEqualGroups(
  server: RedisConnection,
  database: number,
  groups: readonly StringGroup[],
): Promise<StringGroup[]> {
  return matchGroups(server, database, groups, REMOVE_EQUAL_GROUPS);
}

/** Returns 0 if a key that the caller watches on this connection was written meanwhile. */
export async function removeWatchedKeys(server: RedisConnection, keys: readonly Buffer[]): Promise<number> {
  const replies = await Promise.all([server.call(['MULTI']), server.call(['DEL', ...keys]), server.call(['EXEC'])]);
  return asNumber(asList(replies[2])[0]);
}

export async function removeMembers(
  server: RedisConnection,
  database: number,
  key: Buffer,
  type: MemberType,
  members: readonly Buffer[],
): Promise<void> {
  if (members.length > 0) await server.callIn(database, [BY_TYPE[type].remove, key, ...members]);
}

/** `MEASURE_KEYS` for a server without scripts. It reports 0 bytes for each key. */
async function measureOneByOne(server: RedisConnection, database: number, keys: readonly Buffer[]): Promise<Reply[]> {
  const measure = async (key: Buffer, index: number): Promise<Reply[]> => {
    const type = await server.callIn(database, ['TYPE', key]);
    if (asText(type) !== 'list' && !Object.hasOwn(BY_TYPE, asText(type))) return [];
    return [[index, type, await server.callIn(database, [LENGTH_COMMANDS[asText(type)] as string, key]), 0]];
  };
  const some = keys.slice(0, KEYS_AT_ONCE / 10);
  return [some.length, (await Promise.all(some.map(measure))).flat()];
}

async function shrinkList(
  server: RedisConnection,
  database: number,
  { key, length, bytes }: BigCollection,
  afterPart?: AfterPart,
): Promise<void> {
  const step = Math.min(ITEMS_AT_ONCE, Math.ceil((length * BYTES_AT_ONCE) / bytes));
  for (let left = length; left > step; left -= step) {
    await server.callIn(database, ['LTRIM', key, step, -1]);
    await afterPart?.(Math.min(step, MEMBERS_AT_ONCE));
  }
}

/** A script's members never reach a reply, which would count against `maxmemory`. */
async function shrink(
  server: RedisConnection,
  database: number,
  { key, hasScripts, ...collection }: BigCollection,
  afterPart?: AfterPart,
): Promise<void> {
  const type = collection.type as MemberType;
  const { scan, remove, step } = BY_TYPE[type];
  let [cursor, count] = ['0', 4];
  const removePage = async (bytes: number): Promise<Reply | undefined> => {
    if (hasScripts) return server.callIn(database, ['EVAL', REMOVE_MEMBERS, 1, key, scan, remove, step, cursor, bytes]);
    const [next, page] = asList(await server.callIn(database, [scan, key, cursor, 'COUNT', count]));
    const words = asList(page) as Buffer[];
    const fitting = Math.floor((count * bytes) / (1 + sum(words.map(({ length }) => length))));
    count = Math.max(1, Math.min(fitting, 8 * count, MEMBERS_AT_ONCE));
    const members = words.filter((_, index) => index % step === 0);
    await removeMembers(server, database, key, type, members);
    return next;
  };
  do {
    cursor = asText(await headroomOf(server).use(PAGE_BYTES, removePage));
    await afterPart?.(hasScripts ? MEMBERS_AT_ONCE : count);
  } while (cursor !== '0');
}
