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

/** Deletes keys of the selected database without blocking the server, however big they are. */
export async function removeKeys(server: RedisConnection, keys: readonly Buffer[]): Promise<void> {
  if (keys.length === 0) return;
  if (!lacksUnlink.has(server)) {
    try {
      return void (await server.call(['UNLINK', ...keys]));
    } catch (error) {
      if (!isReplyError(error, /unknown command/i)) throw error;
      lacksUnlink.add(server);
    }
  }
  await shrinkBigKeys(server, keys);
  await server.call(['DEL', ...keys]);
}

export async function removeMembers(
  server: RedisConnection,
  key: Buffer,
  type: MemberType,
  members: readonly Buffer[],
): Promise<void> {
  if (members.length > 0) await server.call([BY_TYPE[type].remove, key, ...members]);
}

/** Redis 3.2 frees a key in one go, and serves nobody meanwhile. */
async function shrinkBigKeys(server: RedisConnection, keys: readonly Buffer[]): Promise<void> {
  const types = await Promise.all(keys.map((key) => server.text(['TYPE', key])));
  const collections = keys.flatMap((key, index) => {
    const type = types[index];
    return type === 'hash' || type === 'set' || type === 'zset' ? [{ key, type } as const] : [];
  });
  const lengths = await Promise.all(collections.map(({ key, type }) => server.call([BY_TYPE[type].length, key])));
  for (const { key, type } of collections.filter((_, index) => asNumber(lengths[index]) > MEMBERS_AT_ONCE)) {
    const { scan, step } = BY_TYPE[type];
    let cursor = '0';
    do {
      const [next, page] = asList(await server.call([scan, key, cursor, 'COUNT', MEMBERS_AT_ONCE]));
      cursor = asText(next);
      const members = (asList(page) as Buffer[]).filter((_, index) => index % step === 0);
      await removeMembers(server, key, type, members);
    } while (cursor !== '0');
  }
}
