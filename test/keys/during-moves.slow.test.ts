import { expect, test } from 'vitest';
import { startBesideDashboard } from '../dashboard/support.js';
import { beforeCommand, migrate } from '../migrate/moments.js';
import { addReplica, addSentinels, failOver, failure } from '../replication/support.js';
import { order, statusWhen } from '../run/support.js';
import {
  type Cluster,
  expectKeysInPlace,
  keyInSlot,
  loadMixedKeys,
  runInProcess,
  snapshot,
  type Snapshot,
  startCluster,
  succeeded,
} from '../support/index.js';
import { deleteMatching, entriesOf, expireMatching, fillHash, listed, part, trashOf } from './support.js';

async function load(cluster: Cluster, count = 600): Promise<Snapshot> {
  for (const prefix of ['old:', 'ttl:', 'keep:']) await loadMixedKeys(cluster.proxies[0]!, count, { prefix });
  return snapshot(cluster);
}

/** What is left once the `old:` keys are deleted and the `ttl:` keys expire. */
function changed(before: Snapshot): Snapshot {
  const expiring = [...part(before, 'ttl:')].map(
    ([entry, value]) => [entry, value.replace(/( expires)?$/, ' expires')] as const,
  );
  return new Map([...part(before, 'keep:'), ...expiring]);
}

test.each([
  ['a copy between codis-servers', () => startCluster(), []],
  ['a copy between stock servers', () => startCluster({ servers: 'redis' }), []],
  ['SLOTSMGRT', () => startCluster(), ['--method', 'semi-async']],
  ["a dashboard's move", () => startBesideDashboard({ method: 'sync' }), ['--method', 'sync']],
] as const)('keys are listed, expired and deleted during %s, which then ends well', async (_, start, method) => {
  const cluster = await start();
  await fillHash(cluster, keyInSlot(95, 'old:big'), 6000);
  const before = await load(cluster);
  const move = migrate(cluster, '0-95', '--batch', 8, '--pause', '1h', ...method);
  const { id } = await statusWhen(cluster, ({ slotsDone }) => slotsDone > 0);
  expect(await listed(cluster)).toEqual(entriesOf(before));
  const [{ deleted }] = await Promise.all([
    deleteMatching(cluster, 'old:*'),
    expireMatching(cluster, 'ttl:*', '--ttl', '1d'),
    order(cluster, 'pace', '--pause', '200ms', '--run', id),
  ]);
  expect(deleted).toBe(601);
  await cluster.cli('move', 'pace', '--pause', 'none', '--batch', 'none');
  succeeded(await move);
  await expectKeysInPlace(cluster, changed(before));
  expect(await trashOf(cluster)).toEqual([]);
});

test.each(['codis', 'redis'] as const)(
  'a move that comes and goes within a scan of %s hides and repeats no key',
  async (servers) => {
    const cluster = await startCluster({ servers });
    const before = await load(cluster, 2400);
    const listing = listed(cluster, '--rate', 100);
    const { id } = await statusWhen(cluster, ({ keysDone }) => keysDone > 0);
    await order(cluster, 'pause');
    succeeded(await migrate(cluster, '0-511'));
    await order(cluster, 'pace', '--rate', 'none', '--run', id);
    await order(cluster, 'resume');
    expect(await listing).toEqual(entriesOf(before));
  },
);

test.each([
  ['aborted', ['--abort', '--yes']],
  ['resumed', ['--resume']],
] as const)('the copies of a killed move go too, so that it can be %s', async (_, ending) => {
  const cluster = await startCluster({ servers: 'redis' });
  await loadMixedKeys(cluster.proxies[0]!, 1500, { databases: [0] });
  const move = cluster.spawn('slot-migrate', '--slots', '0-511', '--target', 2, '--batch', 64, '--pause', '1h');
  await statusWhen(cluster, ({ waiting }) => waiting === 'between-waves');
  move.kill('SIGKILL');
  await move.done;
  await statusWhen(cluster, ({ state }) => state === 'interrupted');
  const held = await Promise.all(cluster.servers.map((server) => server.client().dbsize()));
  expect(held[0]! + held[1]!).toBeGreaterThan(2000);
  expect(await listed(cluster)).toHaveLength(1500);
  expect(await deleteMatching(cluster, 'key:*')).toMatchObject({ deleted: 1500, strays: 0 });
  succeeded(await cluster.cli('move', 'pace', '--pause', 'none'));
  succeeded(await cluster.cli('slot-migrate', ...ending));
  await expectKeysInPlace(cluster, new Map());
});

test("moving slots need the proxies' password", async () => {
  const cluster = await startCluster({ proxyOptions: { sessionAuth: 'front' } });
  const before = await load(cluster, 60);
  const move = migrate(cluster, '0-511', '--batch', 256, '--pause', '1h');
  await statusWhen(cluster, ({ waiting }) => waiting === 'between-waves');
  const args = ['key', 'delete', '--match', 'old:*', '--yes', '--json'];
  expect(failure(await cluster.cli(...args))).toEqual([3, 'proxy-needed']);
  expect(await listed(cluster)).toEqual(entriesOf(before));
  const { json } = await runInProcess(args, { env: { ...cluster.env, CODIS_SESSION_AUTH: 'front' } });
  expect(json.deleted).toBe(60);
  await order(cluster, 'pace', '--pause', 'none');
  succeeded(await move);
  await expectKeysInPlace(cluster, part(before, 'old:', false));
});

test('deletions that a failover loses are done again on the new master', async () => {
  const cluster = await startCluster({ groups: 1 });
  const replica = await addReplica(cluster, 'codis');
  const [sentinel] = await addSentinels(cluster, 1);
  const before = await load(cluster, 300);
  await expect.poll(async () => (await snapshot([replica])).size, { timeout: 30_000 }).toBe(before.size);
  beforeCommand(
    ([name]) => name === 'DEL',
    () => failOver(cluster, sentinel!, replica),
  );
  await deleteMatching(cluster, 'old:*');
  expect(await snapshot([replica])).toEqual(part(before, 'old:', false));
});

test('nothing is deleted while a master is down, and a listing fails', async () => {
  const cluster = await startCluster({ assign: { 1: '0-511', 2: '512-1023' } });
  await load(cluster, 60);
  const before = await snapshot([cluster.servers[0]!]);
  await cluster.servers[1]!.kill();
  for (const args of [['delete', '--match', 'old:*', '--yes'], ['list']]) {
    expect(failure(await cluster.cli('key', ...args, '--json', '--timeout', '2s'))).toEqual([1, 'server-unreachable']);
  }
  expect(await snapshot([cluster.servers[0]!])).toEqual(before);
});
