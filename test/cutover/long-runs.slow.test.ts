/** What befalls a run that follows writes for days. */
import { afterEach, expect, it } from 'vitest';
import { keyInSlot, startRedis, stopAll, succeeded, waitFor } from '../support/index.js';
import { failure, follow, keysOn, startProduct } from './support.js';

afterEach(stopAll);

it('switches after the target has closed its idle connections', async () => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
  await cluster.proxies[0]!.client().set('early', 1);
  const run = await follow(cluster, target.address);
  const idle = target.connect();
  await idle.config('SET', 'timeout', 4);
  await waitFor(() => idle.status !== 'ready');
  await target.connect().config('SET', 'timeout', 0);
  succeeded(await cluster.cli('cutover', 'switch'));
  succeeded(await run.done);
  expect(await keysOn(target.connect())).toEqual(['early']);
});

it('waits for a master that restarts and is slow to load its keys', async () => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
  const source = cluster.servers[0]!;
  const tag = keyInSlot(1);
  await source.client().mset(Array.from({ length: 300 }, (_, n) => [`{${tag}}${n}`, `${n}`.repeat(100)]).flat());
  await source.client().save();
  const run = await follow(cluster, target.address);
  await source.client().config('SET', 'key-load-delay', 30_000, 'loading-process-events-interval-bytes', 1024);
  await source.client().config('REWRITE');
  await source.restart();
  await run.waitForStderr(/still loading/);
  succeeded(await cluster.cli('cutover', 'switch'));
  expect((await keysOn(target.client())).length).toBe(300);
});

it('keeps the copies when an empty server takes the place of a master', async () => {
  const [cluster, target, empty] = await Promise.all([startProduct({ servers: 'redis' }), startRedis(), startRedis()]);
  const key = keyInSlot(1);
  await cluster.proxies[0]!.client().set(key, 'last copy');
  const run = await follow(cluster, target.address);
  await cluster.servers[0]!.kill();
  succeeded(await cluster.cli('server', 'add', empty.address, '--group', 1, '--force', '--yes'));
  succeeded(await cluster.cli('server', 'promote', empty.address, '--force', '--yes'));
  expect(failure(await run.done)).toEqual([1, 'source-emptied']);
  expect(await target.client().get(key)).toBe('last copy');
});
