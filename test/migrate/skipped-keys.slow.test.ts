/** Redis 3.2 can skip keys of the bucket at which a scan resumes, if the table has begun to shrink since the last page. */
import { expect, it, vi } from 'vitest';
import { RedisConnection } from '../../src/clients/redis.js';
import { keyInSlot, succeeded } from '../support/index.js';
import { load, missingThroughProxy, named, startCodisCluster } from './codis-support.js';
import { migrate } from './moments.js';

const [LARGE, SMALL] = [16_384, 2048];
const reversed = (bucket: number) => Number.parseInt([...bucket.toString(2).padStart(14, '0')].reverse().join(''), 2);

/** One step of `dictScan` in Redis 3.2: the buckets of the large table that it lists, and the next cursor. */
function dictScan(cursor: number, size: number) {
  const buckets = [];
  for (let bucket = cursor; bucket < LARGE; bucket += size) buckets.push(bucket);
  return { buckets, next: reversed((reversed(cursor % size) + LARGE / size) % LARGE) };
}

// A server's hash function is seeded at random, so the order of its keys is played here.
it('a move copies the key that a shrinking table hides, though deleted keys make up the count', async () => {
  const cluster = await startCodisCluster();
  const [source] = cluster.servers;
  const keys = await load(source, named(`{${keyInSlot(5)}}`, 1650));
  // The first page ends inside a bucket of the small table, before the key that will be skipped.
  const places = keys.map((_, at) =>
    at < 999 ? 8 * at : at === 999 ? 8 * at + 2 : at === 1000 ? 8 * 999 + 4 : 8 * at,
  );
  const table = new Map(keys.map((key, at) => [reversed(places[at]), key]));
  const deleted = keys.slice(0, 20);
  let size = LARGE;
  const pages: string[][] = [];
  const { call } = RedisConnection.prototype;
  vi.spyOn(RedisConnection.prototype, 'call').mockImplementation(async function (this: RedisConnection, ...args) {
    const [name, , first, , count] = args[0];
    if (name !== 'SLOTSSCAN' || this.address !== source.address) return call.apply(this, args);
    const live = new Set(await source.client().keys('*'));
    const page: string[] = [];
    let cursor = Number(first);
    do {
      const { buckets, next } = dictScan(cursor, size);
      page.push(...buckets.flatMap((bucket) => table.get(bucket) ?? []).filter((key) => live.has(key)));
      cursor = next;
    } while (cursor !== 0 && page.length < Number(count));
    if (pages.push(page) === 1) {
      await cluster.proxies[0].client().del(deleted);
      size = SMALL;
    }
    return [Buffer.from(String(cursor)), page.map((key) => Buffer.from(key))];
  });

  succeeded(await migrate(cluster, '5'));
  expect(keys.filter((key) => !pages[0].includes(key) && !pages[1].includes(key))).toEqual([keys[1000]]);
  expect(await missingThroughProxy(cluster, keys)).toBe(deleted.length);
});
