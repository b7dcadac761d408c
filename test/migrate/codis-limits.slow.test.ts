/** Moves between codis-servers that are full, or hold more under one hash tag than one command can carry. */
import { afterEach, describe, expect, it } from 'vitest';
import { unfinishedSlots } from '../../src/model/moves.js';
import { slotsOwnedBy } from '../../src/model/topology.js';
import { failure, infoOf } from '../replication/support.js';
import { hasRealCodis, keyInSlot, type Server, stopAll, succeeded } from '../support/index.js';
import { load, missingThroughProxy, named, nthBatch, startCodisCluster } from './codis-support.js';
import { beforeCommand, fillSlots, sendSlots } from './moments.js';

afterEach(stopAll);

async function limit(server: Server, policy: string, spareBytes: number) {
  await server.client().config('SET', 'maxmemory-policy', policy);
  await server.client().config('SET', 'maxmemory', Number((await infoOf(server)).used_memory) + spareBytes);
}

// Only the real server limits the arguments of a command.
it.runIf(hasRealCodis)('a sync move carries 360,000 keys of one hash tag', async () => {
  const cluster = await startCodisCluster();
  await load(cluster.servers[0], named(`{${keyInSlot(5)}}`, 360_000));
  succeeded(await sendSlots(cluster, '5', '--method', 'sync'));
  expect(await Promise.all(cluster.servers.map((server) => server.client().dbsize()))).toEqual([0, 360_000]);
});

it.for([
  ['sync', /^v$/, false],
  ['semi-async', /OOM/, true],
] as const)(
  'a source that is full moves in %s, with a warning if that fails its reads',
  async ([method, reply, warns]) => {
    const cluster = await startCodisCluster();
    const keys = await fillSlots(cluster, [5], 3);
    await limit(cluster.servers[0], 'noeviction', -300_000);
    let read: unknown;
    beforeCommand(nthBatch(1), async () => (read = await cluster.proxies[0].client().get(keys[2]).catch(String)));
    const { stderr } = succeeded(await sendSlots(cluster, '5', '--method', method));
    if (hasRealCodis || !warns) expect(read).toMatch(reply);
    expect(stderr.includes('the source is full')).toBe(warns);
  },
);

describe('a target that fills in a wave', () => {
  async function fillUp(policy: string, ...flags: string[]) {
    const cluster = await startCodisCluster();
    const keys = await fillSlots(cluster, [4, 5], 40, 'x'.repeat(100_000));
    beforeCommand(nthBatch(1), () => limit(cluster.servers[1], policy, 2_000_000));
    return { cluster, keys, result: await sendSlots(cluster, '4-5', ...flags) };
  }

  it('goes on under --allow-eviction, and the evicted keys are counted', async () => {
    const { cluster, result } = await fillUp('allkeys-lru', '--allow-eviction');
    const evicted = Number((await infoOf(cluster.servers[1])).evicted_keys);
    expect(evicted).toBeGreaterThan(0);
    expect(succeeded(result).json.moved.evicted).toBeGreaterThan(0);
    expect(result.json.moved.evicted).toBeLessThanOrEqual(evicted);
  });

  it.for(['noeviction', 'allkeys-lru'])('under %s stops the move, and --abort turns the wave round', async (policy) => {
    const { cluster, keys, result } = await fillUp(policy);
    expect(failure(result)).toEqual([1, 'target-full']);
    succeeded(await cluster.cli('slot-migrate', '--abort'));
    const topology = await cluster.topology();
    expect([slotsOwnedBy(topology, 2), unfinishedSlots(topology)]).toEqual([[], []]);
    const evicted = Number((await infoOf(cluster.servers[1])).evicted_keys);
    expect(await missingThroughProxy(cluster, keys)).toBeLessThanOrEqual(evicted);
    expect(await cluster.servers[1].client().dbsize()).toBe(0);
  });
});
