/** The commands that delete. Only this folder may call them, and the linter holds that. */
import { asList, asNumber, asText, isReplyError } from '../../remote/redis.js';
import type { RedisConnection } from '../../remote/redis.js';

export type MemberType = 'hash' | 'set' | 'zset';

const BY_TYPE = {
  hash: { length: 'HLEN', scan: 'HSCAN', remove: 'HDEL', step: 2 },
  set: { length: 'SCARD', scan: 'SSCAN', remove: 'SREM', step: 1 },
  zset: { length: 'ZCARD', scan: 'ZSCAN', remove: 'ZREM', step: 2 },
} as const;

/** About a millisecond of freeing. */
const MEMBERS_AT_ONCE = 2000;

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
  await shrinkBigKeys(server, database, keys);
  await server.callIn(database, ['DEL', ...keys]);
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

/** Redis 3.2 frees a key in one go, and serves nobody meanwhile. */
async function shrinkBigKeys(server: RedisConnection, database: number, keys: readonly Buffer[]): Promise<void> {
  const types = await Promise.all(keys.map((key) => server.callIn(database, ['TYPE', key]).then(asText)));
  const collections = keys.flatMap((key, index) => {
    const type = types[index];
    return type === 'hash' || type === 'set' || type === 'zset' ? [{ key, type } as const] : [];
  });
  const lengths = await Promise.all(
    collections.map(({ key, type }) => server.callIn(database, [BY_TYPE[type].length, key])),
  );
  for (const { key, type } of collections.filter((_, index) => asNumber(lengths[index]) > MEMBERS_AT_ONCE)) {
    const { scan, step } = BY_TYPE[type];
    let cursor = '0';
    do {
      const [next, page] = asList(await server.callIn(database, [scan, key, cursor, 'COUNT', MEMBERS_AT_ONCE]));
      cursor = asText(next);
      const members = (asList(page) as Buffer[]).filter((_, index) => index % step === 0);
      await removeMembers(server, database, key, type, members);
    } while (cursor !== '0');
  }
}
