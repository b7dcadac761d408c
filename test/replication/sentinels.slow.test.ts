import { beforeAll, describe, expect, test } from 'vitest';
import {
  type Cluster,
  deadAddress,
  loadMixedKeys,
  type Server,
  snapshot,
  startCluster,
  startRedis,
  startRelay,
  startTraffic,
  succeeded,
} from '../support/index.js';
import {
  addReplica,
  addSentinels,
  configFlag,
  expectReplicating,
  expectServing,
  failure,
  groupOf,
  watchedMaster,
} from './support.js';

async function watchOf(sentinel: Server, cluster: Cluster): Promise<Record<string, string>> {
  const list = (await sentinel.client().call('SENTINEL', 'master', `${cluster.product}-1`)) as string[];
  return Object.fromEntries(list.flatMap((name, at) => (at % 2 ? [] : [[name, list[at + 1]]])));
}

describe('sentinels', () => {
  let cluster: Cluster;
  let sentinels: Server[];
  const run = (...args: (string | number)[]) => cluster.cli(...args, '--json');
  const followed = async () => (await cluster.proxies[0]!.stats()).sentinels?.servers ?? [];

  beforeAll(async () => {
    cluster = await startCluster({ servers: 'redis', groups: 1, auth: 's3cret' });
    sentinels = await addSentinels(cluster, 3);
  });

  test('add makes each watch every group, and tells the proxies', async () => {
    const addresses = sentinels.map(({ address }) => address);
    for (const sentinel of sentinels) expect(await watchedMaster(sentinel, cluster)).toBe(cluster.servers[0]!.address);
    expect((await cluster.topology()).sentinels).toEqual({ servers: addresses, out_of_sync: false });
    expect(await followed()).toEqual(addresses);
    expect((await run('sentinel', 'add', `localhost:${sentinels[0]!.port}`)).json.changed).toBe(false);
    // They find each other through the master, so they have its password.
    await expect.poll(async () => (await watchOf(sentinels[0]!, cluster))['num-other-sentinels']).toBe('2');
  });

  test('add refuses a server, a dead address, and a sentinel under a second name', async () => {
    expect(failure(await run('sentinel', 'add', (await startRedis()).address))).toEqual([3, 'not-a-sentinel']);
    expect(failure(await run('sentinel', 'add', await deadAddress()))).toEqual([1, 'sentinel-unreachable']);
    const alias = await startRelay(sentinels[0]!.address);
    expect(failure(await run('sentinel', 'add', alias.address))).toEqual([3, 'sentinel-in-use']);
  });

  test("resync mends a watch, applies dashboard.toml, and leaves other products' masters alone", async () => {
    const sentinel = sentinels[0]!;
    await sentinel.client().call('SENTINEL', 'remove', `${cluster.product}-1`);
    await sentinel
      .client()
      .call('SENTINEL', 'monitor', `${cluster.product}-x-1`, '127.0.0.1', (await startRedis()).port, 2);
    expect((await run('sentinel', 'list')).json.sentinels.map(({ state }: any) => state)).toEqual([
      'out-of-sync',
      'ok',
      'ok',
    ]);

    const settings = ['sentinel_quorum = 3', 'sentinel_parallel_syncs = 2', 'sentinel_down_after = "45s"'];
    succeeded(await run('sentinel', 'resync', ...configFlag(cluster, ...settings)));
    for (const each of sentinels) {
      expect(await watchOf(each, cluster)).toMatchObject({
        quorum: '3',
        'parallel-syncs': '2',
        'down-after-milliseconds': '45000',
      });
    }
    expect(await sentinel.client().call('SENTINEL', 'masters')).toHaveLength(2);
  });

  test("they follow a group's first server in, and its last one out", async () => {
    const server = await startRedis({ password: cluster.auth });
    succeeded(await run('group', 'add', 2));
    succeeded(await run('server', 'add', `localhost:${server.port}`, '--group', 2));
    expect(await watchedMaster(sentinels[1]!, cluster, 2)).toBe(server.address);
    succeeded(await run('group', 'remove', 2, '--yes'));
    expect(await watchedMaster(sentinels[1]!, cluster, 2)).toBeUndefined();
  });

  test('they forget a replica that is removed', async () => {
    const replica = await addReplica(cluster, 'redis');
    const replicasKnown = async () => (await watchOf(sentinels[0]!, cluster))['num-slaves'];
    await sentinels[0]!.client().call('SENTINEL', 'reset', `${cluster.product}-1`);
    await expect.poll(replicasKnown).toBe('1');
    succeeded(await run('server', 'remove', replica.address));
    expect(await replicasKnown()).toBe('0');
  });

  test('one that is down blocks a promotion without --force, and is removed only with it', async () => {
    const replica = await addReplica(cluster, 'redis');
    const dead = sentinels.pop()!;
    await dead.kill();
    expect(failure(await run('server', 'promote', replica.address))).toEqual([3, 'sentinel-unreachable']);
    succeeded(await run('server', 'promote', replica.address, '--force'));
    await expectServing(cluster, replica);
    expect(await watchedMaster(sentinels[0]!, cluster)).toBe(replica.address);
    expect((await run('server', 'promote', replica.address)).json.changed).toBe(false);

    expect(failure(await run('sentinel', 'resync'))).toEqual([1, 'sentinel-unreachable']);
    expect(failure(await run('sentinel', 'remove', dead.address))).toEqual([3, 'sentinel-unreachable']);
    succeeded(await run('sentinel', 'remove', dead.address, '--force'));
    expect((await cluster.topology()).sentinels.out_of_sync).toBe(false);
  });

  test('remove ends the watch, and tells the proxies', async () => {
    for (const sentinel of sentinels) {
      succeeded(await run('sentinel', 'remove', sentinel.address));
      expect(await watchedMaster(sentinel, cluster)).toBeUndefined();
    }
    expect(await followed()).toEqual([]);
    expect((await run('sentinel', 'remove', sentinels[0]!.address)).json.changed).toBe(false);
  });
});

test('a real failover is never undone, and is adopted', async () => {
  const cluster = await startCluster({ groups: 1, proxies: 2 });
  const master = cluster.servers[0]!;
  await loadMixedKeys(cluster.proxies[0]!, 300);
  const before = await snapshot(cluster);
  const replica = await addReplica(cluster, 'codis');
  const config = configFlag(
    cluster,
    'sentinel_quorum = 1',
    'sentinel_down_after = "3s"',
    'sentinel_failover_timeout = "5s"',
  );
  const sentinel = (await addSentinels(cluster, 1, ...config))[0]!;
  await expect.poll(async () => (await watchOf(sentinel, cluster))['num-slaves']).toBe('1');

  await master.kill();
  const routed = () => Promise.all(cluster.proxies.map(async (proxy) => (await proxy.routes())[1023]!.backend_addr));
  await expect.poll(routed).toEqual([replica.address, replica.address]);
  const traffic = startTraffic(cluster.proxies);

  for (const noun of ['proxy', 'group', 'sentinel']) succeeded(await cluster.cli(noun, 'resync'));
  expect(await routed()).toEqual([replica.address, replica.address]);
  expect(await watchedMaster(sentinel, cluster)).toBe(replica.address);
  expect((await groupOf(cluster)).servers[0]?.server).toBe(master.address);
  for (const command of [
    ['sentinel', 'remove', sentinel.address],
    ['server', 'remove', replica.address],
    ['server', 'sync', replica.address],
  ]) {
    expect(failure(await cluster.cli(...command, '--json'))).toEqual([3, 'failover-unrecorded']);
  }

  const adoption = { kind: 'adopt-master', group: 1, server: replica.address };
  expect((await cluster.cli('server', 'promote', replica.address, '--dry-run', '--json')).json.changes).toEqual([
    adoption,
  ]);
  expect((await cluster.cli('check', '--fix', '--yes', '--json')).json.changes).toContainEqual(adoption);
  await expectServing(cluster, replica);
  await master.restart();
  succeeded(await cluster.cli('server', 'sync', master.address));
  await expectReplicating(master, replica);
  succeeded(await cluster.cli('check'));

  await traffic.progress();
  expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
  expect(await snapshot([replica])).toEqual(before);
});
