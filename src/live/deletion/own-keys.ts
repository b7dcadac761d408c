import { isOwnKey } from '../../model/own-keys.js';
import type { RedisConnection } from '../../remote/redis.js';

/** Deletes one of this tool's own keys, which are all in database 0. It needs no permit, and refuses any other key. */
export async function deleteOwnKey(server: RedisConnection, key: Buffer): Promise<void> {
  if (!isOwnKey(key)) throw new RangeError("a user's key cannot be deleted without a permit");
  await server.callInFirstDatabase(['DEL', key]);
}
