import { beforeAll, expect, test } from 'vitest';
import {
  type Cluster,
  expectKeysInPlace,
  keyInSlot,
  loadMixedKeys,
  snapshot,
  startCluster,
  succeeded,
} from '../support/index.js';
import { slotCounts } from './files.js';

let cluster: Cluster;
const rebalance = async (...args: (string | number)[]) =>
  succeeded(await cluster.cli('rebalance', '--yes', '--json', ...args));

beforeAll(async () => {
  cluster = await startCluster({ groups: 3 });
  await loadMixedKeys(cluster.proxies[0]!, 1500, { databases: [0, 3] });
});

test('shows each group before and after, and moves nothing without a confirmation', async () => {
  expect(succeeded(await cluster.cli('rebalance', '--dry-run')).stdout).toMatch(/^ +1 +1024 +342 +0-341$/m);
  expect((await cluster.cli('rebalance')).code).toBe(2);
  expect(await slotCounts(cluster)).toEqual([1024, 0, 0]);
});

test.each([
  [['--weight', '1'], 2],
  [['--weight', '1=-1'], 2],
  [['--weight', '1=1', '--weight', '1=2'], 2],
  [['--weight', '1=0,2=0,3=0'], 2],
  [['--threshold', '5'], 2],
  [['--by', 'keys', '--threshold', '0'], 2],
  [['--weight', '9=1'], 3],
])('rebalance %j exits %i', async (args, code) => {
  expect((await cluster.cli('rebalance', '--yes', ...args)).code).toBe(code);
});

test('a drained group stays empty until it is given a weight', async () => {
  const before = await snapshot(cluster);
  await rebalance();
  expect(await slotCounts(cluster)).toEqual([342, 341, 341]);
  expect((await cluster.cli('group', 'drain', 1, 2, 3, '--yes')).code).toBe(3);

  succeeded(await cluster.cli('group', 'drain', 2, '--yes'));
  expect(await slotCounts(cluster)).toEqual([512, 0, 512]);
  expect(succeeded(await cluster.cli('group', 'drain', 2, '--json')).json.changed).toBe(false);
  expect((await rebalance()).json.changed).toBe(false);

  await rebalance('--weight', '2=2');
  expect(await slotCounts(cluster)).toEqual([256, 512, 256]);
  await expectKeysInPlace(cluster, before);
});

test('by keys, it evens out the real counts once', async () => {
  await rebalance('--by', 'keys');
  for (const server of cluster.servers) expect(Math.abs((await snapshot([server])).size - 500)).toBeLessThanOrEqual(25);
  expect((await rebalance('--by', 'keys')).json.changed).toBe(false);
});

test('by memory, it spreads big values, and names a slot that is too heavy', async () => {
  const client = cluster.proxies[0]!.client();
  const slots = (await cluster.topology()).slots.filter(({ group_id }) => group_id === 1).slice(0, 6);
  const keys = slots.map(({ id }) => keyInSlot(id, 'big'));
  for (const key of keys) await client.set(key, Buffer.alloc(500_000));
  expect((await rebalance('--by', 'memory')).json.moved.slots).toBe(4);
  for (const server of cluster.servers) expect(await server.client().exists(keys)).toBe(2);
  expect((await rebalance('--by', 'memory')).json.changed).toBe(false);

  await client.set(keyInSlot(1000, 'huge'), Buffer.alloc(5_000_000));
  const { json, stderr } = await rebalance('--by', 'memory', '--dry-run');
  expect(json.heavySlot.slot).toBe(1000);
  expect(stderr).toContain('slot 1000 is too heavy to balance');
});
