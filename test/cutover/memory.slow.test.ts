/** The check's estimate of memory, held to what a run then takes. */
import { afterEach, expect, it } from 'vitest';
import { type Cluster, type ClusterOptions, type Server, startRedis, stopAll, succeeded } from '../support/index.js';
import { follow, startProduct } from './support.js';

afterEach(stopAll);

const usedBy = async (server: Server) => Number(/used_memory:(\d+)/.exec(await server.client().info('memory'))![1]);

async function start(options: ClusterOptions = {}) {
  const product = startProduct({ groups: 1, assign: { 1: '0-1023' }, ...options });
  const [cluster, target] = await Promise.all([product, startRedis()]);
  const fill = (count: number, statement: string, database = 0) =>
    cluster.servers[0]!.client(database).eval(`for n = 1, ${count} do ${statement} end`, 0);
  return { cluster, target, fill };
}

/** The check must refuse a target with a fifth less room than the copy takes, and pass one with a third more. */
async function expectForetold(cluster: Cluster, target: Server, ...flags: string[]): Promise<void> {
  const empty = await usedBy(target);
  const run = await follow(cluster, target.address, ...flags);
  succeeded(await cluster.cli('cutover', 'abort'));
  await run.done;
  const taken = (await usedBy(target)) - empty;
  const isFull = async (share: number) => {
    await target.client().config('SET', 'maxmemory', Math.round(empty + share * taken));
    const { json } = await cluster.cli('cutover', 'check', target.address, '--json', ...flags);
    return json.findings.some(({ code }: any) => code === 'target-full');
  };
  // The copies that are there already need no more room.
  expect(await isFull(1.33)).toBe(false);
  await target.client().flushall();
  expect([await isFull(0.8), await isFull(1.33)]).toEqual([true, false]);
}

it('counts the ledger of keys under few tags', async () => {
  const { cluster, target, fill } = await start({ servers: 'redis' });
  await fill(60_000, "redis.call('SET', '{t' .. n % 40 .. '}' .. n, n)");
  await expectForetold(cluster, target);
});

it('counts only the database that is copied', async () => {
  const { cluster, target, fill } = await start();
  await fill(3000, "redis.call('SET', 'other:' .. n, n)");
  await fill(1, "redis.call('SETRANGE', 'large', 60000000, 'x')");
  await fill(3000, "redis.call('SET', 'key:' .. n, string.rep('x', 1000))", 2);
  await expectForetold(cluster, target, '--database', '2');
});

it('counts hashes as the target stores them', async () => {
  const { cluster, target, fill } = await start({ serverArgs: ['--hash-max-ziplist-entries', '1024'] });
  await fill(200, "for f = 1, 800 do redis.call('HSET', 'hash:' .. n, 'field:' .. f, f) end");
  await expectForetold(cluster, target);
});

it('counts a large key that a sample misses', async () => {
  const { cluster, target, fill } = await start();
  await fill(60_000, "redis.call('SET', 'key:' .. n, n)");
  await fill(2, "redis.call('SET', 'large:' .. n, string.rep('x', 14000000))");
  await expectForetold(cluster, target);
});
