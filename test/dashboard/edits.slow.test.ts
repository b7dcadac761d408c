import { beforeAll, expect, test } from 'vitest';
import {
  hasRealCodis,
  keyInSlot,
  runInProcess,
  startCodisServer,
  startProxy,
  startRedis,
  startSentinel,
  succeeded,
  waitFor,
} from '../support/index.js';
import { type DashboardCluster, ownersOf, startBesideDashboard } from './support.js';

let cluster: DashboardCluster;
beforeAll(async () => void (cluster = await startBesideDashboard({ auth: 'test-password' })));

const groupIds = async () => (await cluster.stats()).group.models.map(({ id }: any) => id);

test('--dashboard alone names the product, and another product is refused', async () => {
  expect(succeeded(await cluster.viaFlag('product', 'list')).stdout).toBe(`${cluster.product}\n`);
  expect(await cluster.viaFlag('--product', 'other', 'group', 'add', 9)).toMatchObject({ code: 3 });
  expect((await cluster.cli('product', 'remove', cluster.product, '--force', '--yes')).code).toBe(4);
  expect(await groupIds()).toEqual([1, 2]);
});

test('groups and servers come and go in the dashboard itself', async () => {
  const [master, replica] = await Promise.all([1, 2].map(() => startCodisServer({ password: cluster.auth })));
  succeeded(await cluster.viaFlag('group', 'add', 3));
  succeeded(await cluster.viaFlag('server', 'add', master!.address, '--group', 3, '--datacenter', 'east 1'));
  await master!.client().set('copied', 'yes');
  succeeded(await cluster.viaFlag('server', 'add', replica!.address, '--group', 3));
  expect(await replica!.client().get('copied')).toBe('yes');
  expect((await cluster.stats()).group.models[2].servers).toMatchObject([
    { server: master!.address, datacenter: 'east 1' },
    { server: replica!.address, action: { state: 'synced' } },
  ]);
  succeeded(await cluster.viaFlag('group', 'remove', 3, '--yes'));
  expect(await groupIds()).toEqual([1, 2]);
  expect(await replica!.connect().info('replication')).toContain('role:master');
});

test('a stock server is refused, also in a dry run', async () => {
  const { address } = await startRedis({ password: cluster.auth });
  const result = await cluster.cli('server', 'add', address, '--group', 2, '--dry-run');
  expect(result).toMatchObject({ code: 3, stderr: expect.stringContaining('a dashboard would not add it') });
});

test('a proxy is added, resynced and shut down', async () => {
  const proxy = await startProxy(cluster);
  succeeded(await cluster.viaFlag('proxy', 'add', proxy.adminAddress));
  await proxy.put('fillslots', [{ id: 5, locked: true }]);
  succeeded(await cluster.viaFlag('proxy', 'resync'));
  expect(await proxy.client().get(keyInSlot(5))).toBeNull();
  succeeded(await cluster.viaFlag('proxy', 'remove', proxy.adminAddress, '--yes'));
  await waitFor(() => !proxy.running);
  expect((await cluster.stats()).proxy.models).toHaveLength(1);
});

test('empty slots are assigned and taken offline, and slots with keys are not', async () => {
  await cluster.proxies[0]!.client().set(keyInSlot(100), 'kept');
  expect((await cluster.viaFlag('slot-init', '--slots', '100-109', '--group', 2, '--yes')).code).toBe(3);
  succeeded(await cluster.viaFlag('slot-init', '--slots', '101-109', '--group', 2, '--yes'));
  succeeded(await cluster.viaFlag('slot-init', '--slots', '109', '--offline', '--yes'));
  const routes = (await cluster.proxies[0]!.routes()).slice(100, 110);
  expect(routes.map((route) => route.backend_addr_group_id)).toEqual([1, 2, 2, 2, 2, 2, 2, 2, 2, undefined]);
  expect(routes.filter((route) => route.locked)).toEqual([]);
  expect((await cluster.stats()).group.models[1].out_of_sync).toBe(false);
});

test("the original's --slots-assign strands no key without --force", async () => {
  await cluster.proxies[0]!.client(3).set(keyInSlot(200), 'kept');
  const assign = (slot: number, ...more: string[]) =>
    runInProcess([
      `--dashboard=${cluster.dashboard.address}`,
      ...`--slots-assign --beg=${slot} --end=${slot} --gid=2 --confirm`.split(' '),
      ...more,
    ]);
  const login = `--auth=${cluster.auth}`;
  expect(await assign(200)).toMatchObject({ code: 3, stderr: expect.stringMatching(/^error: .*CODIS_AUTH.*\n$/) });
  expect(await assign(200, login)).toMatchObject({ code: 3, stderr: expect.stringContaining('holds 1 key') });
  expect(await ownersOf(cluster, 200, 200)).toEqual([1]);
  succeeded(await assign(201, login));
  succeeded(await assign(200, '--force'));
  expect(await ownersOf(cluster, 200, 201)).toEqual([2]);
  // The dashboard can tell that group 2 is empty, so this needs no password.
  await cluster.original('--slots-assign --beg=201 --end=201 --offline --confirm');
});

test.skipIf(!hasRealCodis)(
  'a sentinel is added and removed, with the resync that the dashboard leaves out',
  async () => {
    const sentinel = await startSentinel();
    const watched = async () => (await sentinel.client().call('SENTINEL', 'masters')) as unknown[];
    succeeded(await cluster.viaFlag('sentinel', 'add', sentinel.address));
    expect(await watched()).toHaveLength(2);
    expect((await cluster.proxies[0]!.stats()).sentinels.servers).toEqual([sentinel.address]);
    succeeded(await cluster.viaFlag('sentinel', 'remove', sentinel.address, '--yes'));
    expect(await watched()).toEqual([]);
    expect((await cluster.stats()).sentinels.model).toEqual({ out_of_sync: false });
  },
);
