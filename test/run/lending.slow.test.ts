import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { slotRange } from '../../src/model/slots.js';
import { openStore } from '../../src/zk-store/index.js';
import { addReplica, addSentinels, failOver } from '../replication/support.js';
import {
  type Cluster,
  expectKeysInPlace,
  loadMixedKeys,
  type Server,
  type Snapshot,
  snapshot,
  startCluster,
  startTraffic,
  succeeded,
  waitFor,
} from '../support/index.js';
import { betweenWaves, expectNoSlotLocked, moveStatus, order, startMove, statusWhen } from './support.js';

const keysMove = ({ keysDone }: any) => keysDone > 0;

describe.each([
  { coordinator: 'zookeeper', servers: 'codis' },
  { coordinator: 'filesystem', servers: 'redis' },
] as const)('a move between $servers servers lends its lock', (options) => {
  let cluster: Cluster;
  let before: Snapshot;
  let masters: Server[];
  let replicas: Server[];
  beforeAll(async () => {
    cluster = await startCluster({ ...options, groups: 3, assign: { 1: '0-999', 3: '1000-1023' } });
    await loadMixedKeys(cluster.proxies[0], 3000);
    masters = [...cluster.servers];
    before = await snapshot(masters);
    replicas = [];
    for (const group of [1, 2, 3]) replicas.push(await addReplica(cluster, options.servers, group));
  });
  afterAll(() => cluster.stop());

  async function promote(group: number, ...flags: string[]) {
    succeeded(await cluster.cli('server', 'promote', replicas[group - 1].address, '--lock-timeout', 0, ...flags));
    [masters[group - 1], replicas[group - 1]] = [replicas[group - 1], masters[group - 1]];
  }

  async function finish(move: ReturnType<typeof startMove>, slots: number) {
    await order(cluster, 'pace', '--rate', 'none', '--pause', 'none');
    const result = succeeded(await move.done);
    expect(result.json.moved.slots).toBe(slots);
    expect(result.stderr).toContain('lending the lock');
    await expectNoSlotLocked(cluster);
    await expectKeysInPlace({ ...cluster, servers: masters }, before);
  }

  test("to a proxy's start, in a pause between waves, and to nothing else", async () => {
    const move = startMove(cluster, '0-39', 2, '--batch', 10, '--pause', '1h');
    await statusWhen(cluster, betweenWaves);
    const [proxy] = cluster.proxies;
    await proxy.restart();
    succeeded(await cluster.cli('proxy', 'add', proxy.adminAddress, '--lock-timeout', 0));
    expect((await proxy.stats()).online).toBe(true);
    expect((await cluster.cli('group', 'add', 9, '--lock-timeout', 0)).code).toBe(4);
    expect(await statusWhen(cluster, betweenWaves)).toMatchObject({ slotsDone: 10 });
    await finish(move, 40);
  });

  test.each([1, 2])('to a promotion in its own group %i, under traffic', async (group) => {
    const slots = slotRange(group * 100, group * 100 + 59);
    const traffic = startTraffic(cluster.proxies, { slots });
    await traffic.progress();
    const move = startMove(cluster, `${slots[0]}-${slots.at(-1)}`, 2, '--rate', 5, '--batch', 20);
    await statusWhen(cluster, keysMove);
    await promote(group);
    await traffic.progress();
    await finish(move, 60);
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
  });

  test('to a promotion of its target after a wave, and stays paused', async () => {
    const move = startMove(cluster, '300-329', 2, '--batch', 10, '--pause', '1h');
    await statusWhen(cluster, betweenWaves);
    await order(cluster, 'pause');
    await promote(2);
    await waitFor(async () => (await cluster.cli('lock', 'show', '--json')).json.locked);
    expect(await moveStatus(cluster)).toMatchObject({ state: 'paused', slotsDone: 10 });
    await order(cluster, 'resume');
    await finish(move, 30);
  });

  test('and takes it back from a borrower that died, while a writer that knows of no loans waits its turn', async () => {
    const move = startMove(cluster, '400-419', 2, '--batch', 10, '--pause', '1h');
    const { id, user, host } = await statusWhen(cluster, betweenWaves);
    const store = openStore(cluster.coordinator, 30_000);
    expect(await store.tryLock(cluster.product)).toBeUndefined();
    const by = { user, host, command: 'gone', reason: null };
    await store.records(cluster.product).post({ id: 'dead', run: id, by, request: { action: 'lend' } });
    const writer = await waitFor(() => store.tryLock(cluster.product));
    await order(cluster, 'pace', '--pause', '1ms', '--batch', 5);
    expect(await moveStatus(cluster)).toMatchObject({ waiting: 'lending', slotsDone: 10 });
    await writer.release();
    await store.close();
    expect(succeeded(await move.done).json.moved.slots).toBe(20);
  });

  test('to the replacement of a dead master, of another group and then of its source', async () => {
    const move = startMove(cluster, '500-529', 2, '--batch', 10, '--pause', '1h');
    await statusWhen(cluster, betweenWaves);
    for (const group of [3, 1]) {
      await masters[group - 1].client().wait(1, 0);
      await masters[group - 1].kill();
      await promote(group, '--force');
    }
    await finish(move, 30);
  });
});

test('a move lends its lock for the recording of a failover', async () => {
  const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem' });
  await loadMixedKeys(cluster.proxies[0], 1000);
  const before = await snapshot(cluster);
  const replica = await addReplica(cluster, 'redis');
  const [sentinel] = await addSentinels(cluster, 1);
  const move = startMove(cluster, '0-29', 2, '--batch', 10, '--pause', '1h');
  await statusWhen(cluster, betweenWaves);
  await cluster.servers[0].client().wait(1, 0);
  await cluster.servers[0].kill();
  await failOver(cluster, sentinel, replica);
  const { json } = await cluster.cli('check', '--fix', '--yes', '--json');
  expect(json.changes).toContainEqual({ kind: 'adopt-master', group: 1, server: replica.address });
  await order(cluster, 'pace', '--pause', 'none');
  expect(succeeded(await move.done).stderr).toContain('lending the lock');
  await expectKeysInPlace(cluster, before);
  await cluster.stop();
});
