/** What `serve` mends by itself, what it leaves alone, and what it outlasts. */
import { afterEach, expect, test } from 'vitest';
import { withSlotsCutOver } from '../../src/model/cutover.js';
import { ALL_SLOTS } from '../../src/model/slots.js';
import { withGroup, withJournal } from '../../src/model/topology.js';
import { editBehindTheProxies, misroute, whileLocked } from '../health/support.js';
import { lockedSlots } from '../migrate/moments.js';
import { addReplica, addSentinels, expectServing, failOver, groupOf } from '../replication/support.js';
import {
  type ClusterOptions,
  expectKeysInPlace,
  hasRealCodis,
  keyInSlot,
  loadMixedKeys,
  type Proxy,
  sharedZooKeeper,
  snapshot,
  spawnCli,
  startCluster,
  startDashboard,
  startProxy,
  startRelay,
  startServe,
  stopAll,
  succeeded,
  waitFor,
} from '../support/index.js';
import { EVEN, history, isOnline, lockSlot, metric, observations, put } from './support.js';

const QUICKLY = ['--interval', '200ms'];

afterEach(stopAll);

async function start(options: ClusterOptions = {}) {
  const cluster = await startCluster({ coordinator: 'filesystem', servers: 'redis', assign: EVEN, ...options });
  return { cluster, proxy: cluster.proxies[0]! };
}

test('it frees the slots of a run that has died, without waiting for an observation, and resumes nothing', async () => {
  const { cluster, proxy } = await start({ servers: 'codis' });
  await loadMixedKeys(proxy, 500);
  const before = await snapshot(cluster);
  const serve = await startServe(cluster, '--interval', '1h');
  const move = cluster.spawn('slot-migrate', '--slots', '0-19', '--target', 2, '--batch', 5, '--pause', '1h');
  await waitFor(async () => (await cluster.cli('move', 'status', '--json')).json.waiting === 'between-waves');
  await lockSlot(proxy, 5);
  const answer = proxy.client().get(keyInSlot(5));
  expect(await lockedSlots(proxy)).toEqual([5]);

  move.kill('SIGKILL');
  expect(await answer).toBeNull();
  await serve.waitForStderr(/done: push all routes/);
  expect((await history(cluster))[0]).toMatchObject({ reason: 'watchdog: a run ended with slots locked', exitCode: 0 });
  expect((await cluster.cli('move', 'status', '--json')).json).toMatchObject({ state: 'interrupted', slotsDone: 5 });
  expect((await cluster.topology()).slots[19]).toMatchObject({ group_id: 1 });
  succeeded(await cluster.cli('slot-migrate', '--abort'));
  await expectKeysInPlace(cluster, before);
});

test("it leaves a live run's locks alone, and two at once mend a thing once", async () => {
  const { cluster, proxy } = await start();
  const [serve] = await Promise.all([startServe(cluster, ...QUICKLY), startServe(cluster, ...QUICKLY)]);
  await whileLocked(cluster, async () => {
    await lockSlot(proxy, 7);
    await observations(serve);
    expect(await lockedSlots(proxy)).toEqual([7]);
  });
  await expect.poll(() => lockedSlots(proxy)).toEqual([]);
  await observations(serve);
  expect((await history(cluster)).filter(({ reason }) => reason?.startsWith('watchdog'))).toHaveLength(1);
});

test('it frees slots beside a dead proxy and a frozen server', async () => {
  const { cluster, proxy } = await start({ proxies: 2 });
  const serve = await startServe(cluster);
  await cluster.proxies[1]!.kill();
  cluster.servers[1]!.freeze();
  await lockSlot(proxy, 7);
  await expect.poll(() => lockedSlots(proxy)).toEqual([]);
  await expect.poll(() => metric(serve, 'codis_problems')).toBe(2);
});

test('it finishes a promotion that has left slots locked, and records a failover', async () => {
  const { cluster, proxy } = await start({
    groups: 1,
    assign: { 1: '0-1023' },
    serverArgs: ['--repl-diskless-sync-delay', '0'],
  });
  const [first, second] = [cluster.servers[0]!, await addReplica(cluster, 'redis')];
  await second.client().config('SET', 'repl-diskless-sync-delay', '0');
  await proxy.client().set('kept', 'yes');
  const serve = await startServe(cluster, ...QUICKLY);
  await whileLocked(cluster, async (writer) => {
    await proxy.put(
      'fillslots',
      (await proxy.routes()).map((route) => ({ ...route, locked: true })),
    );
    await writer.update((topology) =>
      withGroup(topology, 1, (group) => ({ ...group, promoting: { index: 1, state: 'prepared' } })),
    );
  });
  await serve.waitForStderr(/done: promote/);
  await expectServing(cluster, second);
  expect(await proxy.client().get('kept')).toBe('yes');

  const [sentinel] = await addSentinels(cluster, 1);
  await second.kill();
  await failOver(cluster, sentinel!, first);
  await serve.waitForStderr(/done: record .* \(watchdog: Sentinel has replaced a master\)/);
  expect((await groupOf(cluster)).servers[0]!.server).toBe(first.address);
});

test('it never reopens a product that has been cut over', async () => {
  const { cluster, proxy } = await start();
  const owners = [1, 2].map((group) => ({ group, slots: ALL_SLOTS.slice(512 * (group - 1), 512 * group) }));
  const cutover = { target: 'redis://target.example:6379', switched_at: new Date().toISOString(), owners };
  const serve = await startServe(cluster, ...QUICKLY);
  const openSlots = async (each: Proxy) => (await each.routes()).filter((route) => route.backend_addr || route.locked);
  // As a switch that dies just after it has stored its result.
  await whileLocked(cluster, async (writer) => {
    await proxy.put(
      'fillslots',
      (await proxy.routes()).map((route) => ({ ...route, locked: true })),
    );
    await writer.update((topology) => withJournal(topology, { cutover }));
  });
  await expect.poll(() => openSlots(proxy)).toEqual([]);

  await editBehindTheProxies(cluster, (topology) => withSlotsCutOver(topology, cutover));
  await proxy.restart();
  await expect.poll(() => isOnline(proxy)).toBe(true);
  const newcomer = await startProxy(cluster);
  expect(await put(serve, cluster, 'proxy/online', newcomer.adminAddress)).toMatchObject({ json: 'OK' });
  expect([await openSlots(proxy), await openSlots(newcomer)]).toEqual([[], []]);
  expect(await metric(serve, 'codis_cut_over')).toBe(1);
});

test('it gives no proxy the routes of metadata that looks stale', async () => {
  const { cluster, proxy } = await start({ proxies: 2 });
  const [restarted, newcomer] = [cluster.proxies[1]!, await startProxy(cluster)];
  await misroute(proxy, 7, cluster.servers[1]!);
  await proxy.client().set(keyInSlot(7), 'only on group 2');
  await restarted.restart();
  const serve = await startServe(cluster, ...QUICKLY);
  expect(await put(serve, cluster, 'proxy/online', newcomer.adminAddress)).toMatchObject({ status: 800 });
  await observations(serve, 6);
  expect([await isOnline(restarted), await isOnline(newcomer)]).toEqual([false, false]);
  expect(await proxy.client().get(keyInSlot(7))).toBe('only on group 2');
});

test('it only reads under --read-only, and while a dashboard is there', async () => {
  const { cluster, proxy } = await start({ servers: 'codis' });
  await lockSlot(proxy, 7);
  await observations(await startServe(cluster, '--read-only', ...QUICKLY));
  expect(await lockedSlots(proxy)).toEqual([7]);

  const serve = await startServe(cluster, ...QUICKLY);
  await serve.waitForStderr(/done: push all routes/);
  const dashboard = await startDashboard(cluster);
  await expect.poll(() => metric(serve, `codis_info{product="${cluster.product}",via="dashboard"}`)).toBe(1);
  await lockSlot(proxy, 8);
  await observations(serve);
  expect(await lockedSlots(proxy)).toEqual([8]);
  expect((await put(serve, cluster, 'proxy/remove', `${proxy.token}/1`)).json.Cause).toContain(
    'a dashboard is in charge',
  );

  await dashboard.stop();
  await expect.poll(() => lockedSlots(proxy)).toEqual([]);
});

test('it starts without its coordinator, outlasts the loss of it, and brings a restarted proxy back', async () => {
  const [zooKeeper, { cluster }] = [await sharedZooKeeper(), await start({ coordinator: 'zookeeper', proxies: 0 })];
  const proxy = await startProxy({ ...cluster, flags: hasRealCodis ? [`--zookeeper=${zooKeeper}`] : [] });
  succeeded(await cluster.cli('proxy', 'add', proxy.adminAddress));
  const relay = await startRelay(zooKeeper);
  await relay.stop();
  const env = { ...cluster.env, CODIS_ZOOKEEPER: relay.address };
  const serve = await startServe({ spawn: (...args) => spawnCli(args, { env }) }, '--timeout', '2s');

  for (const round of [1, 2]) {
    await expect.poll(() => metric(serve, 'codis_up')).toBe(0);
    expect(await metric(serve, 'codis_problems')).toBeUndefined();
    expect([(await serve.ask('/healthz')).status, (await serve.ask('/topom/stats')).status]).toEqual([200, 800]);
    await proxy.restart();
    await relay.restart();
    await expect.poll(() => isOnline(proxy)).toBe(true);
    await expect.poll(() => metric(serve, 'codis_problems')).toBe(0);
    if (round === 1) await relay.stop();
  }
  serve.kill('SIGTERM');
  expect(await serve.done).toMatchObject({ code: 143, stderr: expect.stringContaining('can be observed again') });
});
