import { expect, test } from 'vitest';
import { type Group, withGroup } from '../../src/model/topology.js';
import { openStore } from '../../src/zk-store/index.js';
import { type Cluster, type Server, startCluster, startRedis, succeeded } from '../support/index.js';
import {
  addReplica,
  addSentinels,
  expectReplicating,
  expectServing,
  failOver,
  failure,
  groupOf,
  infoOf,
  watchedMaster,
} from './support.js';

async function watchedPair(): Promise<{ cluster: Cluster; master: Server; replica: Server; sentinel: Server }> {
  const cluster = await startCluster({ servers: 'redis', groups: 1 });
  const replica = await addReplica(cluster, 'redis');
  return { cluster, master: cluster.servers[0]!, replica, sentinel: (await addSentinels(cluster, 1))[0]! };
}

async function storePromoting(cluster: Cluster, id: number, promoting: Group['promoting']): Promise<void> {
  const store = openStore(cluster.coordinator, 30_000);
  const writer = (await store.tryLock(cluster.product))!;
  await writer.update((topology) => withGroup(topology, id, (group) => ({ ...group, promoting })));
  await writer.release();
  await store.close();
}

test('an old master that has writes of its own keeps them until it is synced by name', async () => {
  const { cluster, master, replica, sentinel } = await watchedPair();
  await cluster.proxies[0]!.client().set('shared', 1);
  await expect.poll(() => replica.client().get('shared')).toBe('1');
  await failOver(cluster, sentinel, replica);
  await master.client().set('only here', 1);

  for (let run = 0; run < 2; run++) {
    const { stderr } = succeeded(await cluster.cli('server', 'promote', replica.address));
    expect((await infoOf(master)).role).toBe('master');
    expect(stderr).toContain(`server remove ${master.address}`);
    expect(stderr).not.toContain('server sync');
  }
  await expectServing(cluster, replica);
  expect(await master.client().get('only here')).toBe('1');
  succeeded(await cluster.cli('server', 'sync', master.address));
  await expectReplicating(master, replica);
});

test('a promotion that was killed before it stopped the sentinels gives way to their failover', async () => {
  const { cluster, master, replica, sentinel } = await watchedPair();
  await storePromoting(cluster, 1, { index: 1, state: 'preparing' });
  await master.kill();
  await failOver(cluster, sentinel, replica);

  const resumed = await cluster.cli('server', 'promote', replica.address, '--json');
  expect((await cluster.proxies[0]!.routes())[0]!.backend_addr).toBe(replica.address);
  expect(await watchedMaster(sentinel, cluster)).toBe(replica.address);
  expect(failure(resumed)).toEqual([1, 'failover-unrecorded']);
  succeeded(await cluster.cli('server', 'promote', replica.address));
  await expectServing(cluster, replica);
});

test('a failover to an unlisted server that has died since is recorded, so that another can take over', async () => {
  const { cluster, master, sentinel } = await watchedPair();
  const elected = await startRedis();
  await master.client().set('kept', 1);
  await failOver(cluster, sentinel, elected);
  await elected.kill();

  expect(failure(await cluster.cli('server', 'promote', elected.address, '--json'))).toEqual([1, 'server-unreachable']);
  expect((await groupOf(cluster)).servers[0]?.server).toBe(elected.address);
  succeeded(await cluster.cli('server', 'promote', master.address, '--force'));
  await expectServing(cluster, master);
  expect(await cluster.proxies[0]!.client().get('kept')).toBe('1');
});

test('a group whose servers all died in a promotion is removed with --force', async () => {
  const cluster = await startCluster({ servers: 'redis', groups: 1 });
  succeeded(await cluster.cli('group', 'add', 2));
  const servers = [await addReplica(cluster, 'redis', 2), await addReplica(cluster, 'redis', 2)];
  await storePromoting(cluster, 2, { state: 'finished' });
  for (const server of servers) await server.kill();

  expect(failure(await cluster.cli('group', 'remove', 2, '--yes', '--json'))).toEqual([3, 'promotion-unfinished']);
  succeeded(await cluster.cli('group', 'remove', 2, '--yes', '--force'));
  expect(await groupOf(cluster, 2)).toBeUndefined();
});
