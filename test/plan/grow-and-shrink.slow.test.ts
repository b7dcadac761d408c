import { expect, test } from 'vitest';
import { unfinishedSlots } from '../../src/model/moves.js';
import {
  expectKeysInPlace,
  loadMixedKeys,
  snapshot,
  startCluster,
  startServer,
  startTraffic,
  succeeded,
} from '../support/index.js';
import { fileOf, groupsOf, HALVES, slotCounts } from './files.js';

test.each(['codis', 'redis'] as const)(
  'apply grows 2 groups to 4, is killed, and shrinks them to 3, under traffic on %s servers',
  async (kind) => {
    const cluster = await startCluster({ servers: kind, proxies: 2, assign: HALVES });
    cluster.servers.push(...(await Promise.all([startServer(kind), startServer(kind)])));
    await loadMixedKeys(cluster.proxies[0]!, 4000);
    const before = await snapshot(cluster);
    const traffic = startTraffic(cluster.proxies, { pauseMs: 3 });
    await traffic.progress();

    const four = fileOf({ product: cluster.product, group: groupsOf(cluster.servers) });
    // The pause outlasts the test, so the run cannot end before the kill.
    const killed = cluster.spawn('apply', four, '--yes', '--batch', 40, '--pause', '1h', '--progress', 'json');
    await killed.waitForStderr(/"slotsDone":[1-9]/);
    killed.kill('SIGKILL');
    await killed.done;
    expect(unfinishedSlots(await cluster.topology())).not.toEqual([]);

    succeeded(await cluster.cli('apply', four, '--yes', '--lock-timeout', '60s'));
    expect(await slotCounts(cluster)).toEqual([256, 256, 256, 256]);
    expect((await cluster.cli('plan', four)).code).toBe(0);
    await traffic.progress();

    const three = fileOf({ product: cluster.product, group: groupsOf(cluster.servers.slice(0, 3)) });
    expect(succeeded(await cluster.cli('apply', three, '--yes', '--json')).json.changed).toBe(false);
    expect(succeeded(await cluster.cli('apply', three, '--yes', '--prune', '--json')).json.moved.slots).toBe(256);
    expect(await slotCounts(cluster)).toEqual([342, 341, 341]);
    expect((await cluster.cli('plan', three, '--prune')).code).toBe(0);

    await traffic.progress();
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
    await expectKeysInPlace(cluster, before);
    expect(await cluster.servers[3]!.client().info('keyspace')).not.toContain('keys=');
    await cluster.stop();
  },
  300_000,
);
