import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, test } from 'vitest';
import { withSlots } from '../../src/model/topology.js';
import { openStore } from '../../src/zk-store/index.js';
import {
  type Cluster,
  expectKeysInPlace,
  loadMixedKeys,
  type Server,
  snapshot,
  startCluster,
  startRelay,
  startTraffic,
  succeeded,
} from '../support/index.js';
import { addReplica, expectReplicating, expectServing, failure, groupOf, infoOf } from './support.js';

test.each(['codis', 'redis'] as const)('promotions on %s give no wrong reply and no client error', async (kind) => {
  const cluster = await startCluster({ servers: kind, groups: 1, proxies: 2, auth: 's3cret' });
  await loadMixedKeys(cluster.proxies[0]!, 2000);
  const before = await snapshot(cluster);
  const servers = [cluster.servers[0]!, await addReplica(cluster, kind), await addReplica(cluster, kind)];
  const traffic = startTraffic(cluster.proxies, { scripts: true });

  for (const next of [servers[2]!, servers[0]!]) {
    await traffic.progress();
    succeeded(await cluster.cli('server', 'promote', next.address));
    await expectServing(cluster, next);
    for (const other of servers.filter((server) => server !== next)) await expectReplicating(other, next);
    expect(readFileSync(join(next.dir, 'server.conf'), 'utf8')).not.toMatch(/^(slave|replica)of /m);
    expect((await cluster.cli('server', 'promote', next.address, '--json')).json.changed).toBe(false);
  }

  await traffic.progress();
  expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
  await expectKeysInPlace(cluster, before);
});

describe('a promotion', () => {
  let cluster: Cluster;
  let master: Server;
  let replica: Server;
  const promote = (server: Server, ...flags: string[]) =>
    cluster.cli('server', 'promote', server.address, '--json', ...flags);

  beforeAll(async () => {
    cluster = await startCluster({ servers: 'redis', groups: 2 });
    master = cluster.servers[0]!;
    await loadMixedKeys(cluster.proxies[0]!, 100);
    replica = await addReplica(cluster, 'redis');
  });

  test('refuses a server that does not replicate this master, even with --force', async () => {
    await replica.client().slaveof('127.0.0.1', cluster.servers[1]!.port);
    await expect.poll(async () => (await infoOf(replica)).master_link_status).toBe('up');
    expect(failure(await promote(replica, '--force'))).toEqual([3, 'replica-not-synced']);
    succeeded(await cluster.cli('server', 'sync', replica.address));
  });

  test('refuses a replica that could not take writes', async () => {
    await replica.client().config('SET', 'min-slaves-to-write', 1);
    expect(failure(await promote(replica))).toEqual([3, 'replica-unwritable']);
    await replica.client().config('SET', 'min-slaves-to-write', 0);
  });

  test('refuses while a slot of the group is moving', async () => {
    const store = openStore(cluster.coordinator, 30_000);
    const setAction = async (action: object) => {
      const writer = (await store.tryLock(cluster.product))!;
      await writer.update((topology) => withSlots(topology, [7], (slot) => ({ ...slot, action })));
      await writer.release();
    };
    await setAction({ index: 1, state: 'preparing', target_id: 2 });
    expect(failure(await promote(replica))).toEqual([3, 'move-unfinished']);
    await setAction({});
    await store.close();
  });

  test('goes back if the replica lacks keys', async () => {
    await replica.client().config('SET', 'replica-read-only', 'no');
    await replica.client(3).flushdb();
    expect(failure(await promote(replica))).toEqual([1, 'replica-diverged']);
    await expectServing(cluster, master);
    succeeded(await cluster.cli('server', 'sync', replica.address, '--force'));
    expect(await snapshot([replica])).toEqual(await snapshot([master]));
  });

  test('keeps replica reads, on servers that are in sync', async () => {
    for (const { address } of [master, replica]) succeeded(await cluster.cli('server', 'replica-reads', address, 'on'));
    succeeded(await promote(replica));
    await expectReplicating(master, replica);
    expect((await cluster.proxies[0]!.routes())[0]!.replica_groups).toEqual([[replica.address, master.address]]);
    [master, replica] = [replica, master];
  });

  test('records roles that were swapped by hand', async () => {
    await replica.client().slaveof('NO', 'ONE');
    await master.client().slaveof('127.0.0.1', replica.port);
    expect(failure(await promote(master))).toEqual([3, 'not-a-master']);
    expect(failure(await cluster.cli('server', 'remove', replica.address, '--json'))).toEqual([3, 'not-a-replica']);
    succeeded(await promote(replica));
    await expectServing(cluster, replica);
    [master, replica] = [replica, master];
  });

  test('with a dead master needs --force, and says what may be lost', async () => {
    const before = await snapshot([master]);
    await master.kill();
    const refusal = await promote(replica);
    expect(failure(refusal)).toEqual([3, 'master-unreachable']);
    expect(refusal.json.error.message).toContain('may be lost');

    expect(succeeded(await promote(replica, '--force')).stderr).toContain('may be lost');
    await expectServing(cluster, replica);
    expect(await snapshot([replica])).toEqual(before);
    expect((await groupOf(cluster)).servers[1]).toMatchObject({ server: master.address, replica_group: false });
    expect((await promote(replica, '--force')).json.changed).toBe(false);

    await master.restart();
    succeeded(await cluster.cli('server', 'sync', master.address));
    await expectReplicating(master, replica);
  });
});

test('a replica that falls behind under the lock leaves things as they were', async () => {
  const cluster = await startCluster({ servers: 'redis', groups: 1 });
  const [master, proxy] = [cluster.servers[0]!, cluster.proxies[0]!];
  const link = await startRelay(master.address);
  const replica = await addReplica(cluster, 'redis');
  await replica.client().slaveof('127.0.0.1', Number(link.address.split(':')[1]));
  await expect.poll(async () => (await infoOf(replica)).master_link_status).toBe('up');

  // The first write of the promotion to ZooKeeper comes after its wait, and before its lock.
  const zooKeeper = await startRelay(cluster.coordinator.address, async ({ from, text }) => {
    if (from !== 'client' || !text.includes('"preparing"')) return;
    link.intercept((chunk) => (chunk.text.includes('held back') ? 'hold' : 'pass'));
    await proxy.client().set('late', 'held back');
  });
  const result = await cluster.cli('server', 'promote', replica.address, '--zookeeper', zooKeeper.address, '--json');
  expect(failure(result)).toEqual([1, 'replica-behind']);
  await expectServing(cluster, master);
  expect(await proxy.client().get('late')).toBe('held back');
});
