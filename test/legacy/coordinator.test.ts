import { once } from 'node:events';
import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import zookeeper from 'node-zookeeper-client';
import { describe, expect, test } from 'vitest';
import {
  coordinatorOf,
  hasRealCodis,
  runInProcess,
  sharedZooKeeper,
  uniqueName,
  startCluster,
  startDashboard,
  succeeded,
  tempDir,
  httpCall,
} from '../support/index.js';
import { runOriginal } from './original.js';

const RECORDING = 'test/recordings/legacy-cli/coordinator.json';

const oldSlot = (id: number, status: string) => ({ product_name: 'old', id, group_id: 1, state: { status } });
const CODIS_2 = {
  slots: { slot_0: oldSlot(0, 'online'), slot_10: oldSlot(10, 'online'), slot_2: oldSlot(2, 'offline') },
  servers: {
    group_1: {
      '127.0.0.1:1': { type: 'slave', group_id: 1, addr: '127.0.0.1:1' },
      '127.0.0.1:2': { type: 'master', group_id: 1, addr: '127.0.0.1:2' },
    },
  },
};
const FILES = {
  old: CODIS_2,
  'data/codis3/locked/topom': { token: 'abc', admin_addr: '127.0.0.1:1', product_name: 'locked', pid: 7 },
};

/** `> name` saves stdout in a file, which `{name}` then names. */
const LINES = [
  '--dashboard-list {fs}',
  '--remove-lock --product=locked {fs}',
  '--remove-lock --product=locked {fs}',
  '--remove-lock {fs}',
  '--config-dump --product=missing -1 {fs}',
  '--config-convert={old} > new',
  '--config-convert {missing}',
  '--config-dump --product=demo {fs}',
  '--config-restore={new} --product=demo {fs}',
  '--config-restore={new} --product=demo {fs} --confirm',
  '--config-restore={new} --product=demo {fs} --confirm',
  '--config-restore={old} --product=other {fs} --confirm',
  '-v --config-dump --product demo {fs} > dump',
  '--config-restore={dump} --product=other {fs} --confirm',
  '--dashboard-list {fs}',
  '--dashboard-list',
];

async function runAll(run: typeof runOriginal): Promise<object[]> {
  const root = tempDir();
  for (const [path, node] of Object.entries(FILES)) {
    mkdirSync(dirname(join(root, path)), { recursive: true });
    writeFileSync(join(root, path), JSON.stringify(node));
  }
  const results = [];
  for (const line of LINES) {
    const [command = '', saveAs] = line.split(' > ');
    const fill = (_: string, name: string) => (name === 'fs' ? `--filesystem=${root}` : join(root, name));
    const { code, stdout } = await run(command.split(' ').map((word) => word.replace(/\{(\w+)\}/, fill)));
    if (saveAs) writeFileSync(join(root, saveAs), stdout);
    results.push({ line, code, stdout });
  }
  return results;
}

test('the coordinator forms give what the original gave', async () => {
  if (hasRealCodis && process.env.RECORD) writeFileSync(RECORDING, JSON.stringify(await runAll(runOriginal), null, 1));
  const expected = hasRealCodis ? await runAll(runOriginal) : JSON.parse(readFileSync(RECORDING, 'utf8'));
  expect(await runAll(runInProcess)).toEqual(expected);
});

// The original cannot do this on the filesystem.
test('--config-dump -1 prints the tree of a Codis 2 product', async () => {
  const [address, product] = [await sharedZooKeeper(), uniqueName()];
  const client = zookeeper.createClient(address);
  client.connect();
  await once(client, 'connected');
  const mkdirp = (path: string, node?: object) =>
    new Promise((done) => client.mkdirp(path, Buffer.from(node ? JSON.stringify(node) : ''), done));
  for (const [directory, nodes] of Object.entries({
    slots: CODIS_2.slots,
    'servers/group_1': CODIS_2.servers.group_1,
  })) {
    const parent = `/zk/codis/db_${product}/${directory}`;
    await mkdirp(parent);
    for (const [name, node] of Object.entries(nodes)) await mkdirp(`${parent}/${name}`, node);
  }
  client.close();
  const line = ['--config-dump', '-1', `--product=${product}`, `--zookeeper=${address}`];
  const { stdout, json } = succeeded(await runInProcess(line));
  expect(json).toEqual(CODIS_2);
  expect(Object.keys(json.slots.slot_0)).toEqual(['group_id', 'id', 'product_name', 'state']);
  if (hasRealCodis) expect(stdout).toBe((await runOriginal(line)).stdout);
});

describe.skipIf(!hasRealCodis).each(['zookeeper', 'etcd', 'filesystem'] as const)('on %s', (kind) => {
  test('a real dashboard reads what this tool wrote, and both programs dump and unlock it alike', async () => {
    const cluster = await startCluster({ coordinator: await coordinatorOf(kind) });
    const place = [`--${kind}=${cluster.coordinator.address}`, `--product=${cluster.product}`];
    const dashboard = await startDashboard(cluster);
    const { slots, group } = (await httpCall('GET', dashboard.address, '/topom/stats')).json;
    expect({ slots, groups: group.models }).toEqual(
      await cluster.topology().then(({ slots, groups }) => ({ slots, groups })),
    );
    await dashboard.kill();
    const dump = ['--config-dump', ...place];
    expect(succeeded(await runInProcess(dump)).stdout).toBe((await runOriginal(dump)).stdout);
    succeeded(await runInProcess(['--remove-lock', ...place]));
    await dashboard.restart();
    expect(succeeded(await cluster.cli('group', 'list')).stderr).toContain('through the dashboard');
    await Promise.all([dashboard.kill(), cluster.stop()]);
  });
});
