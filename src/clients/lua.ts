/** What this tool's Lua scripts have in common. */
import { asList, isReplyError } from './redis.js';
import type { Argument, RedisConnection, Reply } from './redis.js';

/** Their first line, by which a feed tells them from a client's. */
export const OWN_SCRIPT = '-- codis-admin';

export const OWN_SCRIPT_CHANNEL = 'codis-admin:script';

/**
 * For a script that writes. Redis 3.2 would else replicate its text, and replicas would expire its keys differently.
 * A feed then has only its writes, and knows them by the message before them.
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
