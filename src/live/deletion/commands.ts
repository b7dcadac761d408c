/** The commands that delete. Only this folder may call them, and the linter holds that. */
import { DIGEST_BYTES, DIGEST_FUNCTION, LARGE_MARK } from '../../remote/digest.js';
import { evalIfAllowed, OWN_SCRIPT, packNames, REPLICATE_EFFECTS } from '../../remote/lua.js';
import { asList, asNumber, asText, isReplyError } from '../../remote/redis.js';
import type { RedisConnection, Reply } from '../../remote/redis.js';

export type MemberType = 'hash' | 'set' | 'zset';

const BY_TYPE = {
  hash: { length: 'HLEN', scan: 'HSCAN', remove: 'HDEL', step: 2 },
  set: { length: 'SCARD', scan: 'SSCAN', remove: 'SREM', step: 1 },
  zset: { length: 'ZCARD', scan: 'ZSCAN', remove: 'ZREM', step: 2 },
} as const;

/** About a millisecond of freeing. */
const MEMBERS_AT_ONCE = 2000;
const KEYS_AT_ONCE = 5000;

/** Gives the position, type and length of each hash, set and sorted set among its arguments. */
const FIND_COLLECTIONS = `${OWN_SCRIPT}
local lengths, found = {hash = 'HLEN', set = 'SCARD', zset = 'ZCARD'}, {}
for index, key in ipairs(ARGV) do
  local kind = redis.call('TYPE', key).ok
  if lengths[kind] then found[#found + 1] = {index - 1, kind, redis.call(lengths[kind], key)} end
end
return found`;

/**
 * Takes the packed names and their digests. Gives how many keys it looked at, the positions of those that differ, and
 * those of the large ones that seem equal, which it leaves.
 */
const REMOVE_IF_EQUAL = `${OWN_SCRIPT}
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
return {done, others, large}`;

const lacksUnlink = new WeakSet<RedisConnection>();

/** Deletes keys without blocking the server, however big they are. */
export async function removeKeys(server: RedisConnection, database: number, keys: readonly Buffer[]): Promise<void> {
  if (keys.length === 0) return;
  if (!lacksUnlink.has(server)) {
    try {
      return void (await server.callIn(database, ['UNLINK', ...keys]));
    } catch (error) {
      if (!isReplyError(error, /unknown command/i)) throw error;
      lacksUnlink.add(server);
    }
  }
  // Redis 3.2 frees what a command deletes in one go, and serves nobody meanwhile.
  const collections = await findCollections(server, database, keys);
  let [group, members] = [[] as Buffer[], 0];
  for (const [index, key] of keys.entries()) {
    const { type, length = 0 } = collections.get(index) ?? {};
    if (type !== undefined && length > MEMBERS_AT_ONCE) await shrink(server, database, key, type);
    else members += length;
    if (group.push(key) < KEYS_AT_ONCE && members < MEMBERS_AT_ONCE * 5 && index < keys.length - 1) continue;
    await server.callIn(database, ['DEL', ...group]);
    [group, members] = [[], 0];
  }
}

/** Gives the keys that it left, but for absent ones. A large key is known only by its type and length. */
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

/** Gives 0 if a key that the caller watches on this connection was written meanwhile. */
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

/** By position among the keys. */
async function findCollections(
  server: RedisConnection,
  database: number,
  keys: readonly Buffer[],
): Promise<Map<number, { type: MemberType; length: number }>> {
  const askOneByOne = async (key: Buffer, index: number): Promise<Reply[]> => {
    const type = await server.callIn(database, ['TYPE', key]);
    if (!Object.hasOwn(BY_TYPE, asText(type))) return [];
    return [[index, type, await server.callIn(database, [BY_TYPE[asText(type) as MemberType].length, key])]];
  };
  const found = await server.callIn(database, ['EVAL', FIND_COLLECTIONS, 0, ...keys]).catch(async (error: unknown) => {
    if (!isReplyError(error)) throw error;
    return (await Promise.all(keys.map(askOneByOne))).flat();
  });
  return new Map(
    asList(found)
      .map(asList)
      .map(([index, type, length]) => [
        asNumber(index),
        { type: asText(type) as MemberType, length: asNumber(length) },
      ]),
  );
}

async function shrink(server: RedisConnection, database: number, key: Buffer, type: MemberType): Promise<void> {
  const { scan, step } = BY_TYPE[type];
  let cursor = '0';
  do {
    const [next, page] = asList(await server.callIn(database, [scan, key, cursor, 'COUNT', MEMBERS_AT_ONCE]));
    cursor = asText(next);
    const members = (asList(page) as Buffer[]).filter((_, index) => index % step === 0);
    await removeMembers(server, database, key, type, members);
  } while (cursor !== '0');
}
