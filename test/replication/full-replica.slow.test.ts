/** A replica of Redis 3.2 obeys its own maxmemory, which the stand-in's Redis 7 does not. */
import { expect, it } from 'vitest';
import { hasRealCodis, startCluster, succeeded, waitFor } from '../support/index.js';
import { addReplica, failure, infoOf } from './support.js';

it.runIf(hasRealCodis)(
  'a replica that has dropped writes for lack of memory is promoted only after a sync',
  async () => {
    const cluster = await startCluster({ groups: 1 });
    const [replica, client] = [await addReplica(cluster, 'codis'), cluster.proxies[0]!.client()];
    await client.set('session', 1, 'EX', 3600);
    await waitFor(() => replica.client().get('session'));
    await replica.client().config('SET', 'maxmemory-policy', 'volatile-lru');
    await replica.client().config('SET', 'maxmemory', 1);
    await client.set('dropped', 1);
    await cluster.servers[0]!.client().wait(1, 1000);
    await replica.client().config('SET', 'maxmemory', 0);
    expect([(await infoOf(replica)).evicted_keys, await replica.client().dbsize()]).toEqual(['1', 0]);

    const promote = () => cluster.cli('server', 'promote', replica.address, '--yes', '--json');
    expect(failure(await promote())).toEqual([3, 'replica-diverged']);
    succeeded(await cluster.cli('server', 'sync', replica.address, '--yes'));
    succeeded(await promote());
    expect(await client.mget('session', 'dropped')).toEqual(['1', '1']);
  },
);

async function startPair() {
  const cluster = await startCluster({ groups: 1, coordinator: 'filesystem' });
  const [master, replica] = [cluster.servers[0]!, await addReplica(cluster, 'codis')];
  const promote = () => cluster.cli('server', 'promote', replica.address, '--yes', '--json');
  return { cluster, master, replica, promote };
}

it('one that has been full under noeviction is reported and refused, and is copied afresh once it has room', async () => {
  const { cluster, master, replica, promote } = await startPair();
  await master.client().set('balance', 1);
  await waitFor(() => replica.client().get('balance'));
  await replica.client().config('SET', 'maxmemory', 1);
  await master.client().set('balance', 2);
  await waitFor(async () => (await master.client().wait(1, 100)) === 1);
  if (hasRealCodis) expect(await replica.client().get('balance')).toBe('1');

  expect(failure(await promote())).toEqual([3, 'replica-diverged']);
  const reported = async () => (await cluster.cli('check', '--json')).stdout.includes('replica-full');
  expect(await reported()).toBe(true);
  const raised = await cluster.cli('server', 'config', 'set', 'maxmemory', '1gb', '--json');
  expect(succeeded(raised).json.changes).toMatchObject([{ kind: 'set-config' }, { kind: 'sync-server' }]);
  expect(await reported()).toBe(false);
  succeeded(await promote());
  expect(await cluster.proxies[0]!.client().get('balance')).toBe('2');
});

it.runIf(hasRealCodis).for(['allkeys-lru', 'volatile-lru'])(
  'a cache under %s is promoted, although its replica has evicted more keys than its master',
  async (policy) => {
    const { master, replica, promote } = await startPair();
    await master.client().set('lasting', 1);
    for (const [index, server] of [replica, master].entries()) {
      await server.client().config('SET', 'maxmemory-policy', policy);
      await server
        .client()
        .config('SET', 'maxmemory', Number((await infoOf(server)).used_memory) + (1 + index) * 2 ** 21);
    }
    for (let n = 0; n < 800; n++) await master.client().set(`page:${n}`, 'x'.repeat(10_000), 'EX', 3600);
    await waitFor(async () => (await master.client().wait(1, 100)) === 1);
    expect(await replica.client().dbsize()).toBeLessThan(await master.client().dbsize());
    expect(Number((await infoOf(master)).evicted_keys)).toBeGreaterThan(0);
    succeeded(await promote());
  },
);
