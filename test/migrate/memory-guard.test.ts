import { expect, it } from 'vitest';
import { RedisConnection } from '../../src/clients/redis.js';
import { readInfo } from '../../src/clients/server-info.js';
import { MemoryGuard } from '../../src/migrate/memory-guard.js';
import { onCleanup } from '../support/cleanup.js';
import { startRedis, waitFor } from '../support/index.js';

it('an eviction fails each check from then on, since several run side by side and any may be the one reported', async () => {
  const redis = await startRedis();
  const target = await RedisConnection.open(redis.address, { auth: '', timeoutMs: 60_000 });
  onCleanup(() => target.close());
  await redis.client().set('key', 'value');
  const guard = new MemoryGuard(target, await readInfo(target));
  await redis.client().config('SET', 'maxmemory-policy', 'allkeys-lru');
  await redis.client().config('SET', 'maxmemory', 1);
  await waitFor(async () => (await redis.client().dbsize()) === 0);

  await expect(guard.confirmNoEviction()).rejects.toMatchObject({ code: 'target-full' });
  await expect(guard.confirmNoEviction()).rejects.toMatchObject({ code: 'target-full' });
});
