/** Moves and cutovers whose passes run in worker threads. CODIS_THREADS gives them threads at any size. */
import { afterEach, expect, it } from 'vitest';
import { failure, loadFirstDatabase, PATIENT, startCounters, startProduct } from '../cutover/support.js';
import { copiedKeys, makeCertificates, startTargetCluster } from '../cutover/targets.js';
import {
  type CliArgs,
  type CliProcess,
  type Cluster,
  expectKeysInPlace,
  keyInSlot,
  loadMixedKeys,
  snapshot,
  spawnCli,
  startCluster,
  startRedis,
  startTraffic,
  stopAll,
  succeeded,
  waitFor,
} from '../support/index.js';

afterEach(stopAll);

const inThreads = (cluster: Cluster, ...args: CliArgs): CliProcess =>
  spawnCli([...args, '--json', '--verbose'], { env: { ...cluster.env, CODIS_THREADS: '2' } });

/** A value that goes in several steps, and one that goes in parts. */
async function loadLargeKeys(cluster: Cluster): Promise<void> {
  const proxy = cluster.proxies[0]!.client();
  await proxy.set(keyInSlot(3, 'medium'), 'm'.repeat(50_000));
  await proxy.rpush(keyInSlot(4, 'big'), ...Array.from({ length: 20_000 }, (_, n) => `item ${n}`));
}

it('cuts over by TLS under writes, with strays, and counts the keys that the target had', async () => {
  const certificates = makeCertificates();
  const tls = ['--tls-ca', certificates.cert, '--tls-cert', certificates.cert, '--tls-key', certificates.key];
  const [cluster, target] = await Promise.all([
    startProduct({ auth: 'secret' }),
    startTargetCluster({ replicas: 0, certificates }),
  ]);
  await loadFirstDatabase(cluster, 3000);
  await loadLargeKeys(cluster);
  await cluster.servers[0]!.client().set(keyInSlot(600, 'stray'), 'kept');
  await target.client().set('theirs', 'untouched');
  const before = await snapshot(cluster);
  const counters = startCounters(cluster, 2);

  const run = inThreads(cluster, 'cutover', 'run', target.url, '--switch', '--strays', 'copy', ...tls, ...PATIENT);
  const { json, stderr } = succeeded(await run.done);

  for (const { address } of cluster.servers) expect(stderr).toContain(`a worker thread copies the keys of ${address}`);
  expect(json).toMatchObject({ strays: 1, verified: { extra: 1, missing: 0 }, repaired: { count: 0 } });
  expect(json.verified.compared).toBeGreaterThanOrEqual(before.size);
  await counters.expectIn(target.client());
  expect(await target.client().getdel('theirs')).toBe('untouched');
  expect(await copiedKeys(target)).toEqual(before);
});

it('goes on after a kill: it copies what is missing or changed, and deletes what is gone', async () => {
  const [cluster, target] = await Promise.all([startProduct(), startRedis()]);
  const proxy = cluster.proxies[0]!.client();
  const names = Array.from({ length: 2000 }, (_, n) => `key:${n}`);
  await Promise.all(names.map((name, n) => (n % 2 ? proxy.set(name, n) : proxy.hset(name, 'field', n))));
  const first = inThreads(cluster, 'cutover', 'run', target.address, '--rate', 50, ...PATIENT);
  await waitFor(async () => (await target.client().keys('key:*')).length >= 20);
  first.kill('SIGKILL');
  await first.done;
  const copied = await target.client().keys('key:*');
  expect(copied.length).toBeLessThan(names.length);
  await proxy.del(copied[0]!);
  await proxy.set(copied[1]!, 'changed');

  const rerun = inThreads(cluster, 'cutover', 'run', target.address, '--switch', '--rate', 1_000_000, ...PATIENT);
  const { json, stderr } = succeeded(await rerun.done);

  expect(stderr).toContain('a worker thread compares');
  expect(json.verified).toMatchObject({ compared: names.length - 1, extra: 0 });
  expect(await snapshot([target])).toEqual(await snapshot(cluster));
});

it("fails with a thread's own error, and leaves Codis serving", async () => {
  const [cluster, target] = await Promise.all([startProduct(), startRedis()]);
  await loadFirstDatabase(cluster, 2000);
  const run = inThreads(cluster, 'cutover', 'run', target.address, '--switch', '--rate', 50, ...PATIENT);
  await run.waitForStderr(/a worker thread copies/);
  await target.client().config('SET', 'maxmemory', '1');

  expect(failure(await run.done)).toEqual([1, 'target-full']);
  expect(await cluster.proxies[0]!.client().set('still', 'served')).toBe('OK');
});

it.for(['codis', 'redis'] as const)('moves slots of %s servers to two groups under writes', async (servers) => {
  const cluster = await startCluster({
    coordinator: 'filesystem',
    servers,
    groups: 3,
    assign: { 1: '0-7', 2: '8-515', 3: '516-1023' },
  });
  const source = cluster.servers[0]!;
  for (let slot = 0; slot < 8; slot++)
    await loadMixedKeys(source, 150, { prefix: `{${keyInSlot(slot)}}`, streams: servers === 'redis' });
  await loadLargeKeys(cluster);
  const before = await snapshot(cluster);
  const traffic = startTraffic(cluster.proxies, { slots: [0, 3, 7], clients: 2, pauseMs: 10 });

  const { stderr } = succeeded(await inThreads(cluster, 'group', 'drain', 1, '--yes', '--timeout', '30s').done);

  expect(stderr).toContain(`a worker thread copies the keys of ${source.address}`);
  expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
  await expectKeysInPlace(cluster, before);
});
