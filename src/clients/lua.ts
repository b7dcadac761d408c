/** What this tool's Lua scripts have in common. */
import { isReplyError } from './redis.js';
import type { RedisConnection } from './redis.js';
import { asList } from './resp.js';
import type { Argument, Reply } from './resp.js';

/** The first line of each script, by which a change feed distinguishes them from a client's scripts. */
export const OWN_SCRIPT = '-- codis-admin';

/** From this version on, `maxmemory` counts what scripts allocate, and Lua lets megabytes of garbage pile up. */
const COUNTS_LUA_MEMORY = '(redis.REDIS_VERSION_NUM or 0) >= 0x070400';
const MAX_GARBAGE_KB = 64;

/**
 * A script that frees its garbage before it ends, so that a nearly full server evicts nothing for it. Its arguments count
 * too: Lua may have freed the last script's meanwhile, which hides as much growth.
 */
export function ownScript(body: string): string {
  return `${OWN_SCRIPT}
local function run()
${body}
end
local before = ${COUNTS_LUA_MEMORY} and collectgarbage('count')
local reply = run()
if before then
  local garbage = math.abs(collectgarbage('count') - before)
  for n = 1, #ARGV do garbage = garbage + #ARGV[n] / 1024 end
  if garbage > ${MAX_GARBAGE_KB} then collectgarbage() end
end
return reply`;
}

export const OWN_SCRIPT_CHANNEL = 'codis-admin:script';

/**
 * The prelude of a script that writes. Without it Redis 3.2 replicates the script's text, and replicas would expire its
 * keys differently. With it a feed sees only the writes, and recognises them by the message published before them.
 */
export const REPLICATE_EFFECTS = `if redis.replicate_commands then redis.replicate_commands() end
redis.pcall('PUBLISH', '${OWN_SCRIPT_CHANNEL}', '')`;

const lacksScripts = new WeakSet<RedisConnection>();

/** Gives the list that the script returns; undefined where EVAL is renamed away, or not allowed. */
export async function evalIfAllowed(
  server: RedisConnection,
  database: number,
  script: string,
  ...args: Argument[]
): Promise<Reply[] | undefined> {
  if (lacksScripts.has(server)) return undefined;
  try {
    return asList(await server.callIn(database, ['EVAL', script, 0, ...args]));
  } catch (error) {
    if (!isReplyError(error, /^(ERR unknown command|NOPERM)/i)) throw error;
    lacksScripts.add(server);
    return undefined;
  }
}

const MSGPACK_ARRAY = 0xdd;
const MSGPACK_STRING = 0xdb;
const HEADER_BYTES = 5;

/** The names as one MessagePack array, since the client library spends more on each argument than the server does. */
export function packNames(keys: readonly Buffer[]): Buffer {
  const pack = Buffer.allocUnsafe(keys.reduce((bytes, key) => bytes + HEADER_BYTES + key.length, HEADER_BYTES));
  pack[0] = MSGPACK_ARRAY;
  let offset = pack.writeUInt32BE(keys.length, 1);
  for (const key of keys) {
    pack[offset] = MSGPACK_STRING;
    offset = pack.writeUInt32BE(key.length, offset + 1);
    pack.set(key, offset);
    offset += key.length;
  }
  return pack;
}
