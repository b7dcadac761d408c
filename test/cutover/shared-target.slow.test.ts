/** A target that others use too. */
import { afterEach, describe, expect, it } from 'vitest';
import {
  loadMixedKeys,
  type Server,
  snapshot,
  startRedis,
  stopAll,
  succeeded,
  tempDir,
  waitFor,
} from '../support/index.js';
import { failure, follow, loadFirstDatabase, PATIENT, startProduct } from './support.js';
import { startTargetCluster, targetSnapshot } from './targets.js';

afterEach(stopAll);

const SWITCH = ['--switch', '--json', ...PATIENT];
const library = (name: string) => `#!lua name=${name}\nredis.register_function('${name}', function() return 1 end)`;
const libraries = async (server: Server) =>
  ((await server.client().call('FUNCTION', 'LIST')) as string[][]).map(([, name]) => name).sort();

it('two sites with one product name stay apart, and neither verifies the keys of the other as extra', async () => {
  const startSite = () =>
    startProduct({ servers: 'redis', product: 'codis-demo', coordinator: { kind: 'filesystem', address: tempDir() } });
  const [east, west, target] = await Promise.all([startSite(), startSite(), startRedis()]);
  await Promise.all([loadFirstDatabase(east, 200, 'east:'), loadFirstDatabase(west, 200, 'west:')]);
  const merged = new Map([...(await snapshot(east)), ...(await snapshot(west))]);
  const first = await follow(east, target.address);
  const second = await follow(west, target.address);
  const verify = (site = east) => site.cli('cutover', 'verify', target.address, '--json');
  expect(succeeded(await verify()).json).toMatchObject({ extra: 0, others: 200 });
  for (const site of [east, west]) succeeded(await site.cli('cutover', 'switch'));
  for (const run of [first, second]) expect(succeeded(await run.done).stderr).not.toContain('trying again');

  expect(await snapshot([target])).toEqual(merged);
  for (const site of [east, west]) expect(succeeded(await verify(site)).json).toMatchObject({ extra: 0, others: 200 });
});

it('verify counts a copy whose original is gone as extra, and any new key on a target that had none', async () => {
  const [cluster, shared, empty] = await Promise.all([startProduct({ servers: 'redis' }), startRedis(), startRedis()]);
  await cluster.proxies[0]!.client().mset('gone', 1, 'kept', 1, 'also', 1);
  await shared.client().set('theirs', 1);
  for (const target of [shared, empty]) {
    const run = await follow(cluster, target.address);
    succeeded(await cluster.cli('cutover', 'abort'));
    await run.done;
  }
  await Promise.all([cluster.proxies[0]!.client().del('gone'), empty.client().set('early', 1)]);
  const verify = ({ address }: Server) => cluster.cli('cutover', 'verify', address, '--json');
  expect(await verify(shared)).toMatchObject({ code: 5, json: { extra: 1, others: 1, examples: [{ key: 'gone' }] } });
  expect(await verify(empty)).toMatchObject({ code: 5, json: { extra: 2, others: 0 } });

  await empty.client().del('early');
  succeeded(await cluster.cli('cutover', 'run', empty.address, ...SWITCH));
  await empty.client().set('later', 1);
  expect(await verify(empty)).toMatchObject({ code: 5, json: { extra: 1, others: 0 } });
});

it('names a big key that someone has changed on the target, as it names a small one', async () => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
  const codis = cluster.proxies[0]!.client();
  const fields = Array.from({ length: 6000 }, (_, n) => [`field:${n}`, n]).flat();
  await Promise.all([codis.hmset('changed', fields), codis.hmset('busy', fields), codis.set('small', 1)]);
  const run = await follow(cluster, target.address);
  await Promise.all([target.client().hset('changed', 'field:7', 'early'), target.client().set('small', 'early')]);
  await codis.hset('busy', 'field:7', 'later');
  const { json } = succeeded(await cluster.cli('cutover', 'switch', '--json'));
  expect([json.repaired.count, json.repaired.examples.sort()]).toEqual([2, ['changed', 'small']]);
  expect(succeeded(await run.done).stderr).toContain('someone has changed key changed on the target');
  expect(await target.client().hget('changed', 'field:7')).toBe('7');
});

it.for(['strings', 'hashes', 'one big value'])(
  'a burst of %s stops the run before the target evicts a key of its own',
  async (kind) => {
    const [cluster, target] = await Promise.all([
      startProduct({ servers: 'redis' }),
      startRedis({ args: ['--maxmemory-policy', 'allkeys-lru', '--maxmemory', '12mb'] }),
    ]);
    await target.client().mset(Array.from({ length: 4000 }, (_, n) => [`theirs:${n}`, 'x'.repeat(1000)]).flat());
    const run = await follow(cluster, target.address);
    // These compress well, so their dumps say little of their size.
    const write = {
      strings: "for n = 1, 2000 do redis.call('SET', KEYS[1] .. n, string.rep('x', 10000)) end",
      hashes: "for n = 1, 200 do redis.call('HSET', KEYS[1] .. n, 'field', string.rep('x', 100000)) end",
      'one big value': "redis.call('SETRANGE', KEYS[1], 20000000, 'x')",
    }[kind]!;
    await cluster.proxies[0]!.client().eval(write, 1, '{burst}');
    expect(failure(await run.done)).toEqual([1, 'target-full']);
    expect(await target.client().info('stats')).toContain('evicted_keys:0\r');
    expect(await target.client().keys('theirs:*')).toHaveLength(4000);
  },
);

describe('cutover abort --clean', () => {
  it('ends a run, and leaves a cluster as it was found', async () => {
    const [cluster, target] = await Promise.all([startProduct(), startTargetCluster({ replicas: 0 })]);
    await loadFirstDatabase(cluster, 1500);
    await target.client().set('theirs', 'kept');
    const [before, found] = [await snapshot(cluster), await targetSnapshot(target)];
    const run = await follow(cluster, target.nodes[0]!.address);

    const planned = succeeded(await cluster.cli('cutover', 'abort', '--clean', '--dry-run', '--json')).json;
    expect(planned).toMatchObject({ changed: false, cleaned: { keys: 1500, kept: 1 } });
    const { json } = succeeded(await cluster.cli('cutover', 'abort', '--clean', '--json'));
    expect(json).toMatchObject({ changed: true, cleaned: { keys: 1500, kept: 1 } });
    expect((await run.done).code).toBe(130);
    expect([await targetSnapshot(target), await snapshot(cluster)]).toEqual([found, before]);
    for (const node of target.nodes) expect(await node.client().keys('codis-admin:*')).toEqual([]);
    expect(succeeded(await cluster.cli('cutover', 'abort', '--clean', '--json')).json.changed).toBe(false);
  });

  it('removes every database and the functions after a plain abort, but nothing of another product', async () => {
    const start = () => startProduct({ servers: 'redis' });
    const [cluster, other, target] = await Promise.all([start(), start(), startRedis({ password: 'secret' })]);
    const url = `redis://:secret@${target.address}`;
    await Promise.all([loadMixedKeys(cluster.proxies[0]!, 300), loadFirstDatabase(other, 100, 'other:')]);
    for (const name of ['ours', 'both']) await cluster.servers[0]!.client().call('FUNCTION', 'LOAD', library(name));
    await target.client().call('FUNCTION', 'LOAD', library('both'));
    await follow(other, url);
    const [found, names] = [await snapshot([target]), (await target.client().keys('*')).sort()];
    // The functions are copied just before the switch, for which this hold is too short.
    const rehearsal = await cluster.cli('cutover', 'run', url, '--switch', '--max-hold', '0.01ms', '--json');
    expect([failure(rehearsal), await libraries(target)]).toEqual([
      [1, 'switch-too-slow'],
      ['both', 'ours'],
    ]);
    succeeded(await cluster.cli('cutover', 'abort'));

    expect(failure(await cluster.cli('cutover', 'abort', '--clean', '--json'))).toEqual([3, 'auth-failed']);
    succeeded(await cluster.cli('cutover', 'abort', '--clean', url));
    expect([await snapshot([target]), (await target.client().keys('*')).sort()]).toEqual([found, names]);
    expect([await target.client(3).dbsize(), await libraries(target)]).toEqual([0, ['both']]);
  });

  it('keeps what may be the last copies, unless it is forced', async () => {
    const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
    await loadFirstDatabase(cluster, 100);
    const run = await follow(cluster, target.address);
    run.kill('SIGKILL');
    await run.done;
    await cluster.servers[0]!.client().flushall();
    const copies = await target.client().dbsize();
    expect(failure(await cluster.cli('cutover', 'abort', '--clean', '--json'))).toEqual([3, 'source-emptied']);
    expect(await target.client().dbsize()).toBe(copies);
    succeeded(await cluster.cli('cutover', 'abort', '--clean', '--force'));
    expect(await target.client().dbsize()).toBe(0);
  });

  it('lets no cutover begin meanwhile, and is finished by another after a kill', async () => {
    const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
    await cluster.proxies[0]!.client().mset(Array.from({ length: 3000 }, (_, n) => [`key:${n}`, n]).flat());
    await follow(cluster, target.address);
    const cleaning = cluster.spawn('cutover', 'abort', '--clean', '--rate', 1);
    await waitFor(async () => (await target.client().keys('key:*')).length < 3000);
    expect(failure(await cluster.cli('cutover', 'run', target.address, ...SWITCH))).toEqual([4, 'cutover-running']);
    cleaning.kill('SIGKILL');
    await cleaning.done;
    succeeded(await cluster.cli('cutover', 'abort', '--clean'));
    expect(await target.client().dbsize()).toBe(0);
  });
});
