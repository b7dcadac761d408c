/** Redis 8 counts Lua's heap against `maxmemory`, so a script that leaves its garbage makes a nearly full server evict. */
import { expect, it } from 'vitest';
import { packNames } from '../../src/clients/lua.js';
import { RedisConnection } from '../../src/clients/redis.js';
import { STORE_PACK } from '../../src/transfer/redis/destination.js';
import { onCleanup } from '../support/cleanup.js';
import { hasRedis8, startServer } from '../support/index.js';
import { stat } from './feed-support.js';

it.runIf(hasRedis8)("a move's batches do not pile up in Lua's heap", async () => {
  const redis = await startServer('redis8');
  const server = await RedisConnection.open(redis.address, { auth: '', timeoutMs: 60_000 });
  onCleanup(() => server.close());
  const heaps: number[] = [];
  for (let batch = 0; batch < 10; batch++) {
    const names = Array.from({ length: 64 }, (_, n) => Buffer.from(`key:${batch}:${n};`));
    const strings = names.flatMap((name) => [name, Buffer.alloc(8000, name)]);
    await server.call(['EVAL', STORE_PACK, 0, Buffer.concat([packNames(strings), packNames([])]), 0]);
    heaps.push(await stat(redis, 'used_memory_lua'));
  }
  expect(await redis.client().dbsize()).toBe(640);
  // The last batch stays as the script's argument.
  expect(Math.max(...heaps)).toBeLessThan(1.5 * 64 * 8000);
});
