import { beforeAll, describe, expect, test } from 'vitest';
import { kinds } from '../health/support.js';
import { type Cluster, type Server, startCluster, startProxy, succeeded, waitFor } from '../support/index.js';
import {
  addReplica,
  addSentinels,
  configFlag,
  expectReplicating,
  expectServing,
  failure,
  watchedMaster,
} from './support.js';

async function watchOf(sentinel: Server, { product }: Cluster): Promise<Record<string, string>> {
  const list = (await sentinel.client().call('SENTINEL', 'master', `${product}-1`)) as string[];
  return Object.fromEntries(list.flatMap((name, at) => (at % 2 ? [] : [[name, list[at + 1]]])));
}

describe('while a failover waits for a slow resync', () => {
  let cluster: Cluster;
  let sentinels: Server[];
  let dead: Server, elected: Server, slow: Server;
  const routed = async (index = 0) =>
    new Set((await cluster.proxies[index]!.routes()).map((route) => route.backend_addr));
  const expectStillFailingOver = async () =>
    expect(await watchOf(sentinels[0]!, cluster)).toMatchObject({
      port: `${dead.port}`,
      flags: expect.stringContaining('failover_in_progress'),
    });

  beforeAll(async () => {
    cluster = await startCluster({ servers: 'redis', groups: 1, coordinator: 'filesystem' });
    dead = cluster.servers[0]!;
    await cluster.proxies[0]!.client().set('kept', 1);
    [elected, slow] = [await addReplica(cluster, 'redis'), await addReplica(cluster, 'redis')];
    // It is never elected, and cannot log in to the new master, so the failover cannot end.
    await slow.client().call('CONFIG', 'SET', 'replica-priority', 0, 'masterauth', 'wrong');
    sentinels = await addSentinels(cluster, 3, ...configFlag(cluster, 'sentinel_down_after = "10m"'));
    for (const sentinel of sentinels) {
      await waitFor(async () => {
        const watch = await watchOf(sentinel, cluster);
        return watch['num-slaves'] === '2' && watch['num-other-sentinels'] === '2';
      });
    }
    await waitFor(() => sentinels[0]!.client().call('SENTINEL', 'failover', `${cluster.product}-1`));
    await waitFor(async () => (await watchedMaster(sentinels[0]!, cluster)) === elected.address);
    await dead.kill();
    for (const sentinel of sentinels)
      await waitFor(async () => (await watchedMaster(sentinel, cluster)) === elected.address);
  });

  test('no push routes back to the dead master', async () => {
    // A proxy asks the sentinels twice after each event, five seconds apart, and may believe the leader. An event may
    // first wait ten seconds for the round of an earlier one.
    await new Promise((resolve) => setTimeout(resolve, 18_000));
    for (let push = 0; push < 6; push++) {
      succeeded(await cluster.cli(push % 2 ? 'group' : 'proxy', 'resync'));
      expect(await cluster.proxies[0]!.client().get('kept')).toBe('1');
      expect(await routed()).toEqual(new Set([elected.address]));
    }
    await expectStillFailingOver();
  });

  test('a proxy that starts is given the new master', async () => {
    cluster.proxies.push(await startProxy({ product: cluster.product }));
    const { stderr } = succeeded(await cluster.cli('proxy', 'add', cluster.proxies[1]!.address, '--timeout', '500ms'));
    expect(stderr).toContain('is not told of the sentinels');
    expect(await routed(1)).toEqual(new Set([elected.address]));
    await expectStillFailingOver();
  });

  test('an edit of the sentinels changes nothing, and goes on once the failover has ended', async () => {
    const removal = await cluster.cli('sentinel', 'remove', sentinels[0]!.address, '--timeout', '500ms', '--json');
    expect(failure(removal)).toEqual([3, 'failover-in-progress']);
    const resync = cluster.spawn('sentinel', 'resync', '--timeout', '30s');
    await resync.waitForStderr(/waiting for Sentinel's failover of group 1/);
    await expectStillFailingOver();

    await slow.client().config('SET', 'masterauth', '');
    succeeded(await resync.done);
    for (const sentinel of sentinels) expect((await watchOf(sentinel, cluster)).port).toBe(`${elected.port}`);
    expect(kinds(await cluster.cli('check', '--fix', '--yes', '--json'))).toContain('adopt-master');
    await expectServing(cluster, elected);
    await expectReplicating(slow, elected);
  });
});

test('check --fix waits for Sentinel to demote a master that is alive, and records its successor', async () => {
  const cluster = await startCluster({ servers: 'redis', groups: 1, coordinator: 'filesystem' });
  await cluster.proxies[0]!.client().set('kept', 1);
  const replica = await addReplica(cluster, 'redis');
  const [sentinel] = await addSentinels(cluster, 1);
  await waitFor(() => sentinel!.client().call('SENTINEL', 'failover', `${cluster.product}-1`));

  const result = succeeded(await cluster.cli('check', '--fix', '--yes', '--json'));
  expect(result.stderr).toContain('waiting for Sentinel to make');
  await expectServing(cluster, replica);
  await expectReplicating(cluster.servers[0]!, replica);
});
