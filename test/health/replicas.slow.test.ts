import { expect, test } from 'vitest';
import { withGroup } from '../../src/model/topology.js';
import { addReplica, addSentinels, expectReplicating, expectServing, watchedMaster } from '../replication/support.js';
import { type Cluster, hasRealCodis, hasValkey, startCluster, succeeded, waitFor } from '../support/index.js';
import { codes, editBehindTheProxies, kinds } from './support.js';

const fix = (cluster: Cluster) => cluster.cli('check', '--fix', '--yes', '--json');

async function startPair() {
  const cluster = await startCluster({ servers: 'redis', groups: 1 });
  await cluster.proxies[0]!.client().set('kept', 1);
  return { cluster, master: cluster.servers[0]!, replica: await addReplica(cluster, 'redis') };
}

test('a detached replica is reattached only when it holds nothing', async () => {
  const { cluster, master, replica } = await startPair();
  await replica.client().slaveof('NO', 'ONE');
  await replica.client().multi().del('kept').set('unique', 1).exec();
  const refused = await fix(cluster);
  expect([refused.code, kinds(refused), codes(refused)]).toEqual([5, [], ['replica-detached']]);
  expect(await replica.client().getdel('unique')).toBe('1');

  expect(kinds(succeeded(await fix(cluster)))).toEqual(['sync-server']);
  await expectReplicating(replica, master);
  expect((await cluster.cli('status', '--timeout', '30s')).stdout).toMatch(
    new RegExp(`${replica.address} +replica, link up, lag`),
  );
});

test('an interrupted promotion is finished', async () => {
  const { cluster, master, replica } = await startPair();
  await editBehindTheProxies(cluster, (topology) =>
    withGroup(topology, 1, (group) => ({ ...group, promoting: { index: 1, state: 'preparing' } })),
  );
  expect(codes(await cluster.cli('check', '--json'))).toEqual(['promotion-unfinished']);
  expect(kinds(succeeded(await fix(cluster)))).toEqual(['promote-server']);
  await expectServing(cluster, replica);
  await expectReplicating(master, replica);
});

test('a sentinel that forgot its group is resynced, and a failover is shown and then recorded', async () => {
  const { cluster, master, replica } = await startPair();
  const sentinel = (await addSentinels(cluster, 1))[0]!;
  const name = `${cluster.product}-1`;
  await sentinel.client().call('SENTINEL', 'remove', name);
  expect(codes(await cluster.cli('check', '--json'))).toEqual(['sentinels-out-of-sync']);
  expect(kinds(succeeded(await fix(cluster)))).toEqual(['resync-sentinels']);

  await waitFor(() => sentinel.client().call('SENTINEL', 'failover', name));
  await waitFor(async () => (await watchedMaster(sentinel, cluster)) === replica.address);
  await master.kill();
  const status = () => cluster.cli('status', '--timeout', '30s', '--json');
  await expect
    .poll(async () => (await status()).json.groups[0])
    .toMatchObject({ recordedMaster: master.address, master: { address: replica.address } });
  expect((await cluster.cli('status', '--timeout', '30s')).stdout).toContain(
    'made master by Sentinel, and not recorded',
  );

  const result = await fix(cluster);
  expect([result.code, kinds(result)[0], codes(result)]).toEqual([5, 'adopt-master', ['server-unreachable']]);
  await expectServing(cluster, replica);
  expect(await cluster.proxies[0]!.client().get('kept')).toBe('1');
});

test.skipIf(!hasRealCodis && !hasValkey)("an upgrade's way back is a warning, and is never reattached", async () => {
  const cluster = await startCluster({ servers: hasRealCodis ? 'codis' : 'redis', groups: 1 });
  const old = cluster.servers[0]!;
  await old.client().set('kept', 1);
  const upgraded = await addReplica(cluster, hasRealCodis ? 'redis' : 'valkey');
  succeeded(await cluster.cli('server', 'promote', upgraded.address, '--yes'));
  expect(succeeded(await fix(cluster)).json).toMatchObject({
    changed: false,
    findings: [
      { code: 'replica-incompatible', address: old.address, hint: expect.stringContaining('server remove') },
      { code: 'single-proxy' },
      { code: 'no-persistence' },
    ],
  });
  expect(await old.client().get('kept')).toBe('1');
});
