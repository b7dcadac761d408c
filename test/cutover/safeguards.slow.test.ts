/** What a cutover must not harm: the target's own keys, the last copies, and the clients. */
import { afterEach, expect, it, vi } from 'vitest';
import { ProxyClient } from '../../src/clients/proxy.js';
import { keyInSlot, type Server, startRedis, startRelay, stopAll, succeeded, waitFor } from '../support/index.js';
import { failure, follow, keysOn, PATIENT, startCounters, startProduct } from './support.js';
import { startTargetCluster } from './targets.js';

afterEach(stopAll);
afterEach(() => vi.restoreAllMocks());

const SWITCH = ['--switch', '--json', ...PATIENT];
const startCache = () => startRedis({ args: ['--maxmemory-policy', 'allkeys-random'] });

it("--allow-eviction harms none of the target's own keys", async () => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startCache()]);
  await target.client().set('theirs', 'kept');
  const refusal = await cluster.cli('cutover', 'run', target.address, '--allow-eviction', ...SWITCH);
  expect(failure(refusal)).toEqual([3, 'target-not-empty']);
  await target.client().del('theirs');

  const run = await follow(cluster, target.address, '--allow-eviction');
  const codis = cluster.proxies[0]!.client();
  await target.client().mset('{a}deleted', 'theirs', '{a}written', 'theirs');
  await codis.eval("redis.call('SET', KEYS[1], 1) redis.call('DEL', KEYS[1])", 1, '{a}deleted');
  await codis.set('{a}later', 1);
  await waitFor(async () => (await target.client().exists('{a}later')) === 1);
  await codis.set('{a}written', 'ours');
  expect(failure(await run.done)).toEqual([1, 'key-conflict']);
  expect(await target.client().mget('{a}deleted', '{a}written')).toEqual(['theirs', 'theirs']);
});

it.for([
  ['SET', 'shared', 'ours'],
  ['HSET', 'shared', 'field', 'ours'],
] as const)('a key that appears on the target after the checks is never claimed for a %s', async ([name, ...args]) => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
  await cluster.proxies[0]!.client().call(name, ...args);
  let hasAppeared = false;
  const relay = await startRelay(target.address, async ({ from, text }) => {
    if (from === 'server' || !text.includes('shared')) return 'pass';
    if (!hasAppeared) await target.client().set('shared', 'theirs');
    hasAppeared = true;
    // A claim that lands could then not be withdrawn.
    return text.includes('SADD') ? 'pass-then-cut' : 'pass';
  });

  const result = await cluster.cli('cutover', 'run', relay.address, ...SWITCH);
  expect([...failure(result), hasAppeared]).toEqual([1, 'key-conflict', true]);
  expect(await target.client().get('shared')).toBe('theirs');
});

it('--allow-eviction keeps a copy current whose claim was evicted', async () => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startCache()]);
  const [codis, cache] = [cluster.proxies[0]!.client(), target.client()];
  await codis.mset('written', 'old', 'deleted', 'old');
  const run = await follow(cluster, target.address, '--allow-eviction');
  // Evicts everything, then puts the two copies back without their claims.
  await cache.config('SET', 'maxmemory', 1);
  await waitFor(async () => (await cache.dbsize()) === 0);
  await cache.config('SET', 'maxmemory', 0);
  await cache.mset('written', 'old', 'deleted', 'old');
  await codis.set('written', 'new');
  await codis.del('deleted');
  succeeded(await cluster.cli('cutover', 'switch'));
  expect(succeeded(await run.done).json.evicted).toBeGreaterThan(0);
  expect(await cache.mget('written', 'deleted')).toEqual(['new', null]);
});

it('a product that is created again does not take the old data, until an undo', async () => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
  const [first, second] = cluster.servers;
  const cli = (line: string) => cluster.cli(...line.split(' '), '--yes', '--json');
  await cluster.proxies[0]!.client().mset(keyInSlot(1), 'old', keyInSlot(600), 'old');
  succeeded(await cluster.cli('cutover', 'run', target.address, ...SWITCH));
  succeeded(await cli(`product remove ${cluster.product} --force`));
  for (const line of [`product create ${cluster.product}`, 'group add 1', 'group add 2']) succeeded(await cli(line));
  const refusal = await cli(`server add ${first!.address} --group 1 --force`);
  expect([...failure(refusal), refusal.json.error.hint]).toEqual([
    3,
    'cut-over',
    expect.stringContaining('cutover undo'),
  ]);

  // An emptied server is welcome, but not once its old keys are back.
  await second!.client().flushall();
  succeeded(await cli(`server add ${second!.address} --group 2`));
  await second!.client().set(keyInSlot(600), 'old');
  expect(failure(await cli('slot-init --slots 512-1023 --group 2 --force'))).toEqual([3, 'cut-over']);

  succeeded(await cli('cutover undo --discard-writes'));
  succeeded(await cli(`server add ${first!.address} --group 1 --force`));
  succeeded(await cli('slot-init --slots 512-1023 --group 2 --force'));
});

it("gives every master of the target each group's functions, and replaces none", async () => {
  const [cluster, target] = await Promise.all([
    startProduct({ servers: 'redis' }),
    startTargetCluster({ replicas: 0 }),
  ]);
  const load = (server: Server, name: string, result: number) =>
    server
      .client()
      .function(
        'LOAD',
        'REPLACE',
        `#!lua name=${name}\nredis.register_function('${name}', function() return ${result} end)`,
      );
  const [first, second] = cluster.servers as [Server, Server];
  async function expectConflict(): Promise<void> {
    const { code, json } = await cluster.cli('cutover', 'check', target.url, '--json');
    expect([code, json.findings]).toMatchObject([5, [{ code: 'function-conflict', severity: 'problem' }]]);
  }
  await Promise.all([load(first, 'one', 1), load(second, 'one', 0), load(second, 'two', 2)]);
  await expectConflict();
  await Promise.all([load(second, 'one', 1), load(target.nodes[2]!, 'two', 0)]);
  await expectConflict();
  await load(target.nodes[2]!, 'two', 2);
  succeeded(await cluster.cli('cutover', 'run', target.url, ...SWITCH));
  for (const node of target.nodes) {
    expect([await node.client().fcall('one', 0), await node.client().fcall('two', 0)]).toEqual([1, 2]);
  }
});

it('lets the clients of one proxy go while another is slow to lock, whatever --timeout is', async () => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis', proxies: 2 }), startRedis()]);
  const [prompt, slow] = cluster.proxies;
  const counters = startCounters(cluster);
  await counters.progress();
  let lags = 0;
  const { fill } = ProxyClient.prototype;
  vi.spyOn(ProxyClient.prototype, 'fill').mockImplementation(async function (this: any, routes) {
    // Twice, it answers only after the other proxy was locked and has served a client again.
    if (routes[0]!.locked && this.peer.address === slow!.adminAddress && lags < 2) {
      await waitFor(async () => (await prompt!.routes())[0]!.locked === true);
      await prompt!.client().set('served', ++lags);
    }
    return fill.call(this, routes);
  });
  const patience = ['--timeout', '20m', '--max-hold', '4s'];
  const { stderr } = succeeded(await cluster.cli('cutover', 'run', target.address, '--switch', ...patience));
  expect(stderr).toContain('a proxy did not lock its slots in time');
  expect(await target.client().get('served')).toBe('2');
  await counters.expectIn(target.client());
});

it.for(['restart', 'flush', 'flush during the run'])(
  'keeps the last copies after a %s, unless told not to',
  async (event) => {
    const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
    const [source, lost, deleted] = [cluster.servers[0]!, keyInSlot(1), keyInSlot(600)];
    await cluster.proxies[0]!.client().mset(lost, 'last copy', deleted, 'old');
    const run = await follow(cluster, target.address);
    if (event === 'flush during the run') {
      await source.client().flushall();
      expect(failure(await run.done)).toEqual([1, 'source-emptied']);
    } else {
      run.kill('SIGKILL');
      await run.done;
      await (event === 'flush' ? source.client().flushall() : source.restart());
    }
    // A group that clients have emptied is no cause to stop.
    await cluster.servers[1]!.client().del(deleted);
    const { json } = await cluster.cli('cutover', 'check', target.address, '--json');
    expect(json.findings).toMatchObject([
      { code: 'source-emptied', count: 1, examples: [expect.stringContaining(lost)] },
    ]);
    const refusal = await cluster.cli('cutover', 'run', target.address, ...SWITCH);
    expect([...failure(refusal), refusal.json.error.hint]).toEqual([
      3,
      'source-emptied',
      expect.stringContaining('--allow-emptied'),
    ]);
    expect(await target.client().get(lost)).toBe('last copy');
    succeeded(await cluster.cli('cutover', 'run', target.address, '--allow-emptied', ...SWITCH));
    expect(await keysOn(target.client())).toEqual([]);
  },
);
