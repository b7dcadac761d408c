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
