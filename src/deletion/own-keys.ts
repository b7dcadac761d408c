import { ownScript } from '../clients/lua.js';
import type { RedisConnection } from '../clients/redis.js';
import { isOwnKey, SETTINGS_KEY } from '../model/keys.js';
import { removeKeys } from './commands.js';

/** Deletes one of this tool's own keys, which are all in database 0. It needs no permit, and refuses any other key. */
export async function deleteOwnKey(server: RedisConnection, key: Buffer): Promise<void> {
  if (!isOwnKey(key)) throw new RangeError("a user's key cannot be deleted without a permit");
  await server.callInFirstDatabase(['DEL', key]);
}

/** In parts where they are big, since the server may be serving clients. */
export async function deleteStagedKeys(
  server: RedisConnection,
  database: number,
  keys: readonly Buffer[],
): Promise<void> {
  if (!keys.every(isOwnKey)) throw new RangeError("a user's key cannot be deleted without a permit");
  await removeKeys(server, database, keys);
}

/** A full server refuses to store, but not in a script that has begun with a deletion. */
const REPLACE_FIELDS = ownScript(`
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HMSET', KEYS[1], unpack(ARGV))`);

export async function recordSettings(server: RedisConnection, fields: readonly [string, string][]): Promise<void> {
  await server.callInFirstDatabase(['EVAL', REPLACE_FIELDS, 1, SETTINGS_KEY, ...fields.flat()]);
}

export async function forgetSettings(server: RedisConnection, fields: readonly string[]): Promise<void> {
  await server.callInFirstDatabase(['HDEL', SETTINGS_KEY, ...fields]);
}
