/** Other kinds of source and target, and what befalls a source. */
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, expect, it } from 'vitest';
import { addReplica, addSentinels } from '../replication/support.js';
import {
  hasValkey,
  keyInSlot,
  loadMixedKeys,
  snapshot,
  startDashboard,
  startRedis,
  startRelay,
  startTraffic,
  stopAll,
  succeeded,
  runInProcess,
  waitFor,
} from '../support/index.js';
import {
  destinations,
  failure,
  follow,
  keysOn,
  loadFirstDatabase,
  PATIENT,
  startCounters,
  startProduct,
} from './support.js';
import { makeCertificates, startTargetCluster, TARGET_PASSWORD, targetSnapshot } from './targets.js';

afterEach(stopAll);

it.skipIf(!hasValkey)(
  'goes from mixed groups to a Valkey Cluster over TLS, with streams and big keys under writes',
  async () => {
    const certificates = makeCertificates();
    const [cluster, target, stock] = await Promise.all([
      startProduct({ groups: 1, assign: { 1: '0-511' } }),
      startTargetCluster({ kind: 'valkey', certificates }),
      startRedis(),
    ]);
    cluster.servers.push(stock);
    for (const line of ['group add 2', `server add ${stock.address} --group 2`, 'slot-init --slots 512-1023 --group 2'])
      succeeded(await cluster.cli(...line.split(' ')));
    await loadFirstDatabase(cluster, 1000);
    const codis = cluster.proxies[0]!.client();
    const [hash, zset, stream] = [keyInSlot(1, 'hash'), keyInSlot(1000, 'zset'), keyInSlot(1001, 'stream')];
    const members = Array.from({ length: 12_000 }, (_, n) => [n, `m${n}`]).flat();
    await Promise.all([
      codis.hmset(hash, ...members),
      codis.zadd(zset, ...members),
      codis.set('large', 'x'.repeat(3 << 20)),
    ]);
    await stock
      .client()
      .multi()
      .xadd(stream, '1-1', 'a', 1)
      .xgroup('CREATE', stream, 'readers', '0')
      .xreadgroup('GROUP', 'readers', 'one', 'STREAMS', stream, '>')
      .exec();

    const url = target.url.replace(/:[^:]*@/, '@');
    const env = { ...cluster.env, CODIS_CUTOVER_AUTH: TARGET_PASSWORD };
    const tls = ['--tls-ca', certificates.cert, '--tls-cert', certificates.cert, '--tls-key', certificates.key];
    const untrusted = await runInProcess(['cutover', 'check', url, '--json'], { env });
    expect([untrusted.code, untrusted.json.findings[0].hint]).toEqual([5, expect.stringContaining('--tls-ca')]);

    let writing = true;
    const writer = (async () => {
      for (let n = 0; writing; n++)
        await Promise.all([codis.hincrby(hash, `hot${n % 20}`, 1), codis.zincrby(zset, 1, `m${n % 20}`)]);
    })().catch((error) => expect(String(error)).toContain('slot is not ready'));
    const run = runInProcess(['cutover', 'run', url, ...tls, ...PATIENT], { env });
    await waitFor(async () => (await cluster.cli('move', 'status', '--json')).json.phase === 'follow');
    await stock.client().xack(stream, 'readers', '1-1');
    const verified = await runInProcess(['cutover', 'verify', url, ...tls, '--json'], { env });
    expect(verified).toMatchObject({ code: verified.json.changing > 0 ? 5 : 0, json: { missing: 0, different: 0 } });
    succeeded(await cluster.cli('cutover', 'switch'));
    succeeded(await run);
    writing = false;
    await writer;
    expect(await targetSnapshot(target)).toEqual(await snapshot(cluster));
  },
);

it('forwards to a single server with no client error, in every database, and can be undone', async () => {
  const [cluster, target, other] = await Promise.all([
    startProduct({ servers: 'redis', proxies: 2, auth: 'secret', coordinator: 'zookeeper' }),
    startRedis({ password: 'secret' }),
    startRedis({ password: 'secret' }),
  ]);
  await loadMixedKeys(cluster.proxies[0]!, 1500);
  const [before, topology] = [await snapshot(cluster), await cluster.topology()];
  const traffic = startTraffic(cluster.proxies, { scripts: true });
  const run = await follow(cluster, `redis://:secret@${target.address}`);
  for (const { address } of [other, cluster.servers[0]!])
    expect(failure(await cluster.cli('cutover', 'switch', '--forward', address, '--json'))).toEqual([
      3,
      'forward-unusable',
    ]);
  expect(await other.client().dbsize()).toBe(0);

  const { json } = succeeded(await cluster.cli('cutover', 'switch', '--forward', target.address, '--json'));
  expect(json).toMatchObject({ changed: true, forward: target.address });
  succeeded(await run.done);
  await traffic.progress();
  expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
  expect(await destinations(cluster)).toEqual([target.address]);
  expect(await snapshot([target])).toEqual(before);
  succeeded(await cluster.cli('check'));

  const unasked = await cluster.cli('cutover', 'undo', '--discard-writes');
  expect([unasked.code, unasked.stderr]).toEqual([2, expect.stringContaining('gives up every write')]);
  succeeded(await cluster.cli('cutover', 'undo', '--discard-writes', '--yes'));
  expect(await cluster.topology()).toEqual(topology);
  expect(await destinations(cluster)).toEqual(cluster.servers.map(({ address }) => address).sort());
  expect(await snapshot([target])).toEqual(before);
});

it('survives a promotion and a Sentinel failover on Codis, and stops when a master comes back empty', async () => {
  const [cluster, target] = await Promise.all([startProduct(), startRedis()]);
  const [promoted, elected] = [await addReplica(cluster, 'codis', 1), await addReplica(cluster, 'codis', 2)];
  await loadFirstDatabase(cluster, 500);
  const run = await follow(cluster, target.address);
  const lastWrites = [keyInSlot(1, 'last'), keyInSlot(1000, 'last')];

  succeeded(await cluster.cli('server', 'promote', promoted.address, '--yes'));
  await cluster.proxies[0]!.client().set(lastWrites[0]!, 'promoted');
  await expect.poll(() => target.client().get(lastWrites[0]!)).toBe('promoted');

  const [sentinel] = await addSentinels(cluster, 1);
  await cluster.servers[1]!.kill();
  await sentinel!.client().call('SENTINEL', 'remove', `${cluster.product}-2`);
  await elected.client().slaveof('NO', 'ONE');
  await elected.client().config('REWRITE');
  await sentinel!.client().call('SENTINEL', 'monitor', `${cluster.product}-2`, '127.0.0.1', elected.port, 2);
  await elected.client().set(lastWrites[1]!, 'elected');
  await expect.poll(() => target.client().get(lastWrites[1]!)).toBe('elected');

  await elected.kill();
  rmSync(join(elected.dir, 'dump.rdb'), { force: true });
  await elected.restart();
  expect(failure(await run.done)).toEqual([1, 'source-emptied']);
  expect(await target.client().get(lastWrites[1]!)).toBe('elected');
});

it('copies beside a dashboard, and says at the start that the switch needs it stopped', async () => {
  const [cluster, target] = await Promise.all([startProduct(), startRedis()]);
  await loadFirstDatabase(cluster, 300);
  const dashboard = await startDashboard({ ...cluster, method: 'sync' });
  expect(failure(await cluster.cli('cutover', 'run', target.address, '--switch', '--json'))).toEqual([
    3,
    'dashboard-running',
  ]);
  expect(await target.client().dbsize()).toBe(0);

  const run = await follow(cluster, target.address);
  await run.waitForStderr(/only with no dashboard/);
  succeeded(await cluster.cli('slot-migrate', '--slots', '0-3', '--target', 2));
  await cluster.proxies[0]!.client().set(keyInSlot(2), 'moved');
  expect(failure(await cluster.cli('cutover', 'switch', '--json'))).toEqual([3, 'dashboard-running']);
  await dashboard.stop();
  succeeded(await cluster.cli('cutover', 'switch'));
  succeeded(await run.done);
  expect(await snapshot([target])).toEqual(await snapshot(cluster));
});

it('lets the clients go when the target stalls under the lock, and switches at a later try', async () => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
  const relay = await startRelay(target.address);
  const counters = startCounters(cluster);
  const run = await follow(cluster, relay.address);
  let hasStalled = false;
  relay.intercept(async () => {
    if (hasStalled || !(await cluster.proxies[0]!.routes())[0]!.locked) return 'pass';
    hasStalled = true;
    return 'hold';
  });
  const switching = cluster.cli('cutover', 'switch', '--max-hold', '3s');
  await waitFor(() => hasStalled);
  await counters.progress();
  expect((await cluster.topology()).journal.cutover).toBeUndefined();
  relay.release();
  succeeded(await switching);
  expect(succeeded(await run.done).stderr).toContain('not switched yet');
  await counters.expectIn(target.client());
});

it('goes on following when a proxy is down at the switch', async () => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis', proxies: 2 }), startRedis()]);
  const run = await follow(cluster, target.address);
  await cluster.proxies[1]!.kill();
  const { code, json } = await cluster.cli('cutover', 'switch', '--json');
  expect([code, json.error.hint]).toEqual([3, expect.stringContaining('proxy remove')]);
  await cluster.proxies[0]!.client().set('later', 1);
  succeeded(await cluster.cli('proxy', 'remove', cluster.proxies[1]!.adminAddress, '--force', '--yes'));
  succeeded(await cluster.cli('cutover', 'switch'));
  succeeded(await run.done);
  expect(await keysOn(target.client())).toEqual(['later']);
});

it('stops when the target evicts, unless it is a cache', async () => {
  const [cluster, target] = await Promise.all([
    startProduct({ servers: 'redis' }),
    startRedis({ args: ['--maxmemory-policy', 'allkeys-random'] }),
  ]);
  const run = await follow(cluster, target.address);
  const used = Number(/used_memory:(\d+)/.exec(await target.client().info('memory'))![1]);
  await target.client().config('SET', 'maxmemory', used + (8 << 20));
  for (let n = 0; n < 800; n++) await cluster.proxies[0]!.client().set(`cached:${n}`, 'x'.repeat(20_000), 'EX', 9000);
  expect([
    [1, 'target-evicts'],
    [1, 'copy-differs'],
    [1, 'target-full'],
  ]).toContainEqual(failure(await run.done));
  await target.client().flushall();
  const again = ['cutover', 'run', target.address, '--switch', '--json', ...PATIENT];
  expect(failure(await cluster.cli(...again))).toEqual([3, 'target-full']);
  expect(succeeded(await cluster.cli(...again, '--allow-eviction')).json.evicted).toBeGreaterThan(0);
});
