/** Redis 8 counts Lua's heap against `maxmemory`, so a script that leaves its garbage makes a nearly full server evict. */
import { expect, it } from 'vitest';
import { RedisConnection } from '../../src/clients/redis.js';
import { storeKeys } from '../../src/deletion/restored-keys.js';
import { onCleanup } from '../support/cleanup.js';
import { hasRedis8, startServer } from '../support/index.js';
import { stat } from './feed-support.js';

it.runIf(hasRedis8)("a restore's batches do not pile up in Lua's heap", async () => {
  const redis = await startServer('redis8');
  const server = await RedisConnection.open(redis.address, { auth: '', timeoutMs: 60_000 });
  onCleanup(() => server.close());
  const heaps: number[] = [];
  for (let batch = 0; batch < 10; batch++) {
    const names = Array.from({ length: 64 }, (_, n) => Buffer.from(`key:${batch}:${n};`));
    const strings = names.flatMap((name) => [name, Buffer.alloc(8000, name)]);
    await storeKeys(
      { server, slotTransfers: 0, replaces: false },
      0,
      strings,
      [],
      Buffer.from('codis-admin:restore:aside'),
    );
    heaps.push(await stat(redis, 'used_memory_lua'));
  }
  expect(await redis.client().dbsize()).toBe(640);
  // The last batch stays as the script's argument, and as the values that it read back.
  expect(Math.max(...heaps)).toBeLessThan(2.5 * 64 * 8000);
});
