import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, expect, test } from 'vitest';
import {
  expectKeysInPlace,
  loadMixedKeys,
  type Snapshot,
  snapshot,
  startCodisServer,
  startTraffic,
  succeeded,
  tempDir,
} from '../support/index.js';
import { type DashboardCluster, startBesideDashboard } from './support.js';

let cluster: DashboardCluster;
let before: Snapshot;

beforeAll(async () => {
  cluster = await startBesideDashboard({ assign: { 1: '0-531', 2: '532-1023' } });
  await loadMixedKeys(cluster.proxies[0]!, 3000);
  before = await snapshot(cluster);
});

async function slotCounts(): Promise<number[]> {
  const { slots, group } = await cluster.stats();
  return group.models.map(({ id }: any) => slots.filter((slot: any) => slot.group_id === id).length);
}

test('rebalance, under traffic', async () => {
  const traffic = startTraffic(cluster.proxies);
  succeeded(await cluster.viaFlag('rebalance', '--yes'));
  expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
  expect(await slotCounts()).toEqual([512, 512]);
  await expectKeysInPlace(cluster, before);
});

test('apply adds a group with a replica, and fills it', async () => {
  const [master, replica] = await Promise.all([startCodisServer(), startCodisServer()]);
  cluster.servers.push(master, replica);
  const file = join(tempDir(), 'cluster.toml');
  const added = `[[group]]\nid = 3\nservers = ["${master.address}", "${replica.address}"]\nslots = "0-9"\n`;
  const kept = [1, 2].map((id) => `[[group]]\nid = ${id}\nservers = ["${cluster.servers[id - 1]!.address}"]\n`);
  writeFileSync(file, [`product = "${cluster.product}"\n`, ...kept, added].join('\n'));
  succeeded(await cluster.cli('apply', file, '--yes'));
  expect(await slotCounts()).toEqual([507, 507, 10]);
  expect(await replica.connect().info('replication')).toContain('master_link_status:up');
  await expectKeysInPlace(cluster, before);
  succeeded(await cluster.cli('plan', file));
});

test('a drain mark is kept in the coordinator, until the group is given slots', async () => {
  succeeded(await cluster.viaFlag('group', 'drain', 3, '--yes'));
  expect(await slotCounts()).toEqual([512, 512, 0]);
  expect((await cluster.cli('rebalance', '--yes', '--json')).json).toMatchObject({ changed: false });
  succeeded(await cluster.cli('slot-migrate', '--slots', 0, '--target', 3));
  expect((await cluster.topology()).journal.drained).toEqual([]);
  await expectKeysInPlace(cluster, before);
});

test.each([
  'status',
  'check --deep',
  'slots --json',
  'export',
  'server list',
  'proxy list',
  'config dump',
  'lock show',
  'key locate k',
])('%s needs only the dashboard', async (line) =>
  expect(succeeded(await cluster.viaFlag(...line.split(' '))).stdout).not.toBe(''),
);
