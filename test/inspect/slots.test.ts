import { beforeAll, describe, expect, test } from 'vitest';
import { withJournal } from '../../src/model/topology.js';
import { type Cluster, keyInSlot, startCluster, succeeded } from '../support/index.js';
import { editMetadata, splitSlot, times } from './arrange.js';

describe.each(['codis', 'redis'] as const)('slots on %s', (servers) => {
  let cluster: Cluster;
  const slots = async (...args) => succeeded(await cluster.cli('slots', '--json', ...args)).json.slots;

  beforeAll(async () => {
    cluster = await startCluster({ servers, coordinator: 'filesystem', assign: { 1: '0-511', 2: '512-999' } });
    const [proxy] = cluster.proxies;
    await Promise.all(times(300, (index) => proxy.client(index % 2 ? 3 : 0).set(`{${keyInSlot(7)}}${index}`, 'v')));
    await proxy.client().set(keyInSlot(600), 'v'.repeat(200_000));
    // A stray key, which no client can see.
    await cluster.servers[1].client().set(keyInSlot(8), 'v');
  });

  test('shows ranges with their keys of every database', async () => {
    const { stdout } = succeeded(await cluster.cli('slots'));
    expect(stdout).toMatch(/^0-511 +1 +online +300 +99\.7%\n512-999 +2 +online +1 +0\.3%\n1000-1023 +- +unassigned/m);
    expect(stdout).toContain('301 keys in 1,000 slots; 24 slots not counted.');
    expect(await slots()).toHaveLength(1024);
  });

  test('finds the skewed slot, by keys or by memory', async () => {
    expect(await slots('--top', 1)).toMatchObject([{ slot: 7, group: 1, state: 'online', keys: 300 }]);
    const [heaviest] = await slots('--top', 1, '--by', 'memory');
    expect(heaviest.slot).toBe(600);
    expect(heaviest.bytes).toBeGreaterThan(200_000);
  });

  test('shows named slots one by one, or those of a group', async () => {
    expect((await cluster.cli('slots', '--from', 7, '--to', 8)).stdout).toMatch(
      /7 +1 +online +300 .*\n +8 +1 +online +0 /,
    );
    expect(await slots('--group', 2, '--slots', '510-512')).toMatchObject([{ slot: 512 }]);
    expect(await slots('--slots', 7, '--no-keys')).toMatchObject([{ group: 1, keys: null }]);
    expect((await cluster.cli('slots', '--group', 9)).code).toBe(3);
    expect((await cluster.cli('slots', '--slots', 1024)).code).toBe(2);
  });

  test('counts each key of a moving slot once', async () => {
    await cluster.servers[1].client().set(keyInSlot(7), 'moved or copied');
    if (servers === 'codis') await splitSlot(cluster, 7);
    else await editMetadata(cluster, (old) => withJournal(old, { copies: [{ source: 1, target: 2, slots: [7] }] }));
    const expected = servers === 'codis' ? { state: 'migrating', keys: 301 } : { state: 'copying', keys: 300 };
    expect(await slots('--slots', 7)).toMatchObject([{ group: 1, target: 2, ...expected }]);
    expect((await cluster.cli('slots')).stdout).toContain(`${expected.state} to group 2`);
  });

  test('still shows the rest when a server is dead', async () => {
    await cluster.servers[0].kill();
    const { json, stderr } = succeeded(await cluster.cli('slots', '--json', '--slots', '0,600'));
    expect(json.slots).toMatchObject([
      { group: 1, keys: null },
      { group: 2, keys: 1 },
    ]);
    expect(json.unanswered).toMatchObject([{ address: cluster.servers[0].address }]);
    expect(stderr).toContain('incomplete');
  });
});
