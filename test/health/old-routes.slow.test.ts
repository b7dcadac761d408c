/** Metadata is restored to before a move, and no proxy is left to show it. Only the keys can. */
import { afterEach, describe, expect, test } from 'vitest';
import { withOwner } from '../../src/model/moves.js';
import { ALL_SLOTS } from '../../src/model/slots.js';
import { withJournal, withSlots } from '../../src/model/topology.js';
import { addReplica, failure } from '../replication/support.js';
import { EVEN, isOnline, put } from '../serve/support.js';
import {
  type CliResult,
  type Cluster,
  keyInSlot,
  runInProcess,
  type ServerKind,
  startCluster,
  startDashboard,
  startProxy,
  startServe,
  stopAll,
  succeeded,
  waitFor,
} from '../support/index.js';
import { editBehindTheProxies } from './support.js';

const KEYS = Array.from({ length: 4000 }, (_, index) => `key:${index}`);
const UPPER_HALF = ALL_SLOTS.slice(512);

afterEach(stopAll);

async function startLoaded(servers: ServerKind) {
  const cluster = await startCluster({ coordinator: 'filesystem', servers, assign: EVEN });
  const proxy = cluster.proxies[0]!;
  await proxy.client().mset(KEYS.flatMap((key) => [key, 'x']));
  return { cluster, proxy };
}

/** As after a move of the upper half to group 2. */
async function startRestored(servers: ServerKind) {
  const { cluster, proxy } = await startLoaded(servers);
  await editBehindTheProxies(cluster, (topology) => withOwner(topology, UPPER_HALF, 1));
  await proxy.restart();
  return { cluster, proxy };
}

function expectRefused({ code, json }: CliResult): void {
  expect([code, json.error?.code]).toEqual([3, 'metadata-stale']);
}

async function expectAllKeys({ proxies: [proxy] }: Cluster): Promise<void> {
  const client = proxy!.client();
  await expect.poll(async () => (await client.mget(KEYS)).filter((value) => value === 'x').length).toBe(KEYS.length);
}

describe.each(['codis', 'redis'] as const)('on %s', (servers) => {
  test('nothing brings a proxy online with the old routes, and a rebuild mends them', async () => {
    const { cluster, proxy } = await startRestored(servers);
    const newcomer = await startProxy(cluster);
    for (const line of [
      ['proxy', 'add', proxy.adminAddress],
      ['proxy', 'add', newcomer.adminAddress],
      ['proxy', 'resync'],
      ['proxy', 'resync', '--dry-run'],
      ['slot-init', '--group', 1],
      ['slot-migrate', '--slots', 0, '--target', 2],
    ])
      expectRefused(await cluster.cli(...line, '--json'));
    const fixed = await cluster.cli('check', '--fix', '--yes', '--json');
    expect(fixed).toMatchObject({
      code: 5,
      json: { changes: [], skipped: [{ reason: expect.stringContaining('routes may be old') }] },
    });

    const serve = await startServe(cluster, '--interval', '200ms');
    await serve.waitForStderr(/cannot be mended yet: .* which has 0 keys of them while \S+ has (about )?[\d,]+ keys/);
    expect((await put(serve, cluster, 'proxy/online', newcomer.adminAddress)).json.Cause).toContain('config rebuild');
    expect([await isOnline(proxy), await isOnline(newcomer)]).toEqual([false, false]);
    expect((await cluster.topology()).proxies).toHaveLength(1);

    succeeded(await cluster.cli('config', 'rebuild', '--yes'));
    await expectAllKeys(cluster);
  });

  test("strays, a move's copies and a dead server keep no proxy offline", async () => {
    const { cluster, proxy } = await startLoaded(servers);
    const script = "redis.call('SET', KEYS[1], 1) redis.call('SET', KEYS[2], 1)";
    const client = proxy.client();
    await Promise.all(KEYS.slice(0, 200).map((key) => client.eval(script, 2, `payments:${key}`, `balance:${key}`)));
    // Slot 1 is being copied to group 2. Slot 600 has come from group 1, and its keys have been deleted since.
    const tagged = (slot: number) => KEYS.slice(0, 100).flatMap((key) => [`{${keyInSlot(slot)}}${key}`, 'x']);
    await cluster.servers[0]!.client().mset([...tagged(1), ...tagged(600)]);
    await cluster.servers[1]!.client().mset(tagged(1));
    await editBehindTheProxies(cluster, (topology) =>
      withJournal(topology, { copies: [{ source: 1, target: 2, slots: [1, 600] }] }),
    );
    await proxy.restart();
    expect(succeeded(await cluster.cli('proxy', 'add', proxy.adminAddress)).stderr).toBe('');
    await expectAllKeys(cluster);

    await Promise.all([proxy.restart(), cluster.servers[1]!.kill()]);
    expect(succeeded(await cluster.cli('proxy', 'add', proxy.adminAddress)).stderr).toContain('are not checked');
  });
});

test('a silent master is counted on its replica, and with no group counted the proxy waits', async () => {
  const { cluster, proxy } = await startLoaded('redis');
  const replica = await addReplica(cluster, 'redis', 2);
  await editBehindTheProxies(cluster, (topology) => withOwner(topology, UPPER_HALF, 1));
  await Promise.all([proxy.restart(), cluster.servers[1]!.kill()]);
  const add = (...flags: string[]) => cluster.cli('proxy', 'add', proxy.adminAddress, '--json', ...flags);
  expect((await add()).json.error.message).toMatch(`while ${cluster.servers[1]!.address} has`);

  await Promise.all([replica.kill(), cluster.servers[0]!.kill()]);
  expect(failure(await add())).toEqual([3, 'slots-unverified']);
  expect(await isOnline(proxy)).toBe(false);
  expect(succeeded(await add('--force')).stderr).toContain('are not checked');
});

test('nor does a dashboard, for a new command or an old line; --force does', async () => {
  const { cluster, proxy } = await startRestored('codis');
  // A dashboard brings a registered proxy online by itself.
  await editBehindTheProxies(cluster, (topology) => ({ ...topology, proxies: [] }));
  const dashboard = await startDashboard(cluster);
  expectRefused(await cluster.cli('proxy', 'add', proxy.adminAddress, '--json'));
  for (const form of [
    ['--online-proxy', '--addr', proxy.adminAddress],
    ['--create-proxy', '--addr', proxy.adminAddress],
    ['--reinit-proxy', '--token', proxy.token],
  ]) {
    const result = await runInProcess([`--dashboard=${dashboard.address}`, ...form]);
    expect(result).toMatchObject({ code: 3, stderr: expect.stringContaining('routes may be old') });
  }
  expect(await isOnline(proxy)).toBe(false);

  const forced = succeeded(await cluster.cli('proxy', 'add', proxy.adminAddress, '--force'));
  expect(forced.stderr).toContain('key strays --return');
  // Another proxy with the same routes hides nothing more.
  succeeded(await cluster.cli('proxy', 'add', (await startProxy(cluster)).adminAddress));
});

test("the original's --start checks the table that the proxy was given", async () => {
  const { cluster, proxy } = await startRestored('redis');
  const fill = (lowerSlots: number) =>
    proxy.put(
      'fillslots',
      ALL_SLOTS.map((id) => ({ id, backend_addr: cluster.servers[id < lowerSlots ? 0 : 1]!.address })),
    );
  await fill(700);
  expect((await runInProcess([`--proxy=${proxy.adminAddress}`, '--start'])).code).toBe(3);
  await fill(512);
  succeeded(await runInProcess([`--proxy=${proxy.adminAddress}`, '--start']));
  await expectAllKeys(cluster);
});

test.each([
  ['older than the group that has the keys', (t: any) => ({ ...t, groups: t.groups.slice(0, 1) })],
  [
    'from the middle of the move',
    (t: any) => withSlots(t, UPPER_HALF, (slot) => ({ ...slot, action: { state: 'pending', target_id: 2, index: 1 } })),
  ],
])('metadata that is %s is refused', async (_, edit) => {
  const { cluster, proxy } = await startRestored('codis');
  await editBehindTheProxies(cluster, edit);
  expectRefused(await cluster.cli('proxy', 'add', proxy.adminAddress, '--json'));
});

test('a move does not bring a proxy online while the keys contradict its routes', async () => {
  const { cluster, proxy } = await startLoaded('codis');
  const move = cluster.spawn('slot-migrate', '--slots', '0-1', '--target', 2, '--batch', 1, '--pause', '1h');
  await waitFor(async () => (await cluster.cli('move', 'status', '--json')).json.waiting === 'between-waves');
  await cluster.servers[1]!.client().mset(KEYS.flatMap((key) => [`{${keyInSlot(300)}}${key}`, 'x']));
  await proxy.restart();
  await cluster.cli('move', 'pace', '--pause', '1ms');
  expect(await move.done).toMatchObject({ code: 1, stderr: expect.stringContaining('routes may be old') });
  expect(await isOnline(proxy)).toBe(false);
});

test('a move is refused while any route is old, since it would give that to a proxy that restarts', async () => {
  const { cluster } = await startLoaded('redis');
  await editBehindTheProxies(cluster, (topology) => withOwner(topology, ALL_SLOTS.slice(900), 1));
  expectRefused(await cluster.cli('slot-migrate', '--slots', 600, '--target', 1, '--json'));
});

test('a large stock server is sampled, not scanned', async () => {
  const cluster = await startCluster({
    ...{ coordinator: 'filesystem', servers: 'redis', assign: { 1: '0-15', 2: '16-1023' } },
    serverArgs: ['--enable-debug-command', 'yes'],
  });
  const [server, proxy] = [cluster.servers[0]!.client(), cluster.proxies[0]!];
  await server.call('DEBUG', 'POPULATE', 200_000);
  await server.config('RESETSTAT');
  await proxy.restart();
  const result = await cluster.cli('proxy', 'add', proxy.adminAddress, '--json');
  expect(result.json.error).toMatchObject({ code: 'metadata-stale', message: expect.stringContaining('has about') });
  expect(Number(/cmdstat_scan:calls=(\d+)/.exec(await server.info('commandstats'))?.[1])).toBeLessThan(6);
});
