/** By default this tool copies the keys itself, and the dashboard only stores their new owner. */
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { slotOfKey, slotRange } from '../../src/model/slots.js';
import { load, named } from '../migrate/codis-support.js';
import { callsOf } from '../migrate/stock-support.js';
import { addReplica, failure } from '../replication/support.js';
import { betweenWaves, moveStatus, order, startMove, statusWhen } from '../run/support.js';
import {
  expectKeysInPlace,
  hasRealCodis,
  keyInSlot,
  loadMixedKeys,
  runInProcess,
  type Snapshot,
  snapshot,
  startDashboard,
  startTraffic,
  succeeded,
  tempDir,
  waitFor,
} from '../support/index.js';
import { type DashboardCluster, expectAtRest, ownersOf, queuedSlots, startBesideDashboard } from './support.js';

describe('a copy beside a dashboard', () => {
  let cluster: DashboardCluster;
  let before: Snapshot;
  beforeAll(async () => {
    cluster = await startBesideDashboard({ proxies: 2, auth: 'test-password' });
    await loadMixedKeys(cluster.proxies[0], 3000);
    before = await snapshot(cluster);
  });
  afterAll(() => cluster.stop());

  const migrate = (slots: string, ...more: (string | number)[]) =>
    cluster.cli('slot-migrate', '--slots', slots, '--target', 2, '--json', ...more);

  test('moves slots under scripts, given only the dashboard, whose own mover is off', async () => {
    await cluster.original('--slot-action --disabled=1');
    const traffic = startTraffic(cluster.proxies, { slots: slotRange(0, 39), scripts: true });
    await traffic.progress();
    const line = ['slot-migrate', '--slots', '0-39', '--target', 2, '--rate', 5000, '--max-latency', '1s', '--json'];
    expect(succeeded(await cluster.viaFlag(...line, '--dry-run')).json.estimate).toMatchObject({ waves: 3 });
    expect(succeeded(await cluster.viaFlag(...line)).json).toMatchObject({ changed: true, moved: { slots: 40 } });
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
    await cluster.original('--slot-action --disabled=0');

    expect((await cluster.stats()).slots.slice(0, 40).every(({ group_id }: any) => group_id === 2)).toBe(true);
    await expectAtRest(cluster);
    await expectKeysInPlace(cluster, before);
  });

  test('is steered, excludes a second run, and leaves no copy when Ctrl-C stops it', async () => {
    const move = startMove(cluster, '100-139', 2, '--batch', 10, '--pause', '1h');
    await statusWhen(cluster, betweenWaves);
    for (const method of ['copy', 'semi-async']) {
      expect(failure(await migrate('200', '--method', method, '--lock-timeout', '100ms'))).toEqual([4, 'locked']);
    }
    expect(await order(cluster, 'pause')).toMatchObject({ state: 'paused', slotsDone: 10 });
    expect((await cluster.stats()).slot_action.disabled).toBe(false);
    await order(cluster, 'pace', '--rate', 1, '--pause', 'none');
    const keys = await cluster.servers[1].client().dbsize();
    await order(cluster, 'resume');
    await waitFor(async () => (await cluster.servers[1].client().dbsize()) > keys);

    move.kill('SIGINT');
    expect((await move.done).code).toBe(130);
    expect([await cluster.servers[1].client().dbsize(), await ownersOf(cluster, 110, 139)]).toEqual([keys, [1]]);
    await order(cluster, 'pace', '--rate', 'none');
    await order(cluster, 'resume');
    expect([await ownersOf(cluster, 100, 139), (await moveStatus(cluster)).state]).toEqual([[2], 'none']);
    await expectAtRest(cluster);
    await expectKeysInPlace(cluster, before);
  });

  test("leaves the slots in the dashboard's queue to the dashboard, and copies the others", async () => {
    // The dashboard rests only between two batches of one slot.
    const ballast = await load(cluster.servers[0], named(`{${keyInSlot(300)}}`, 15_000));
    await cluster.original('--slot-action --interval=1000000');
    await cluster.original('--slot-action --create-range --beg=300 --end=309 --gid=2');
    const move = migrate('310-319');
    await statusWhen(cluster, ({ kind }) => kind === 'dashboard-move');
    expect(await queuedSlots(cluster)).not.toEqual([]);
    await cluster.original('--slot-action --interval=0');
    expect(succeeded(await move).json.moved.slots).toBe(20);
    expect(await ownersOf(cluster, 300, 319)).toEqual([2]);
    expect(await cluster.servers[1].client().del(ballast)).toBe(ballast.length);
    await expectAtRest(cluster);
    await expectKeysInPlace(cluster, before);
  });

  test('is refused without the coordinator, where the dashboard can still be asked to move the keys', async () => {
    const line = ['--dashboard', cluster.dashboard.address, '--filesystem', tempDir(), '--json', 'slot-migrate'];
    const run = (...more: string[]) =>
      runInProcess([...line, '--slots', 400, '--target', 2, ...more], { env: { CODIS_AUTH: cluster.auth } });
    const refusal = await run();
    expect([...failure(refusal), await ownersOf(cluster, 400, 400)]).toEqual([3, 'no-coordinator', [1]]);
    expect(refusal.json.error.hint).toContain('--method semi-async');
    succeeded(await run('--method', 'semi-async'));
  });

  test('stands by for a promotion, and goes on with the new master', async () => {
    const replica = await addReplica(cluster, 'codis', 2);
    const move = startMove(cluster, '500-539', 2, '--rate', 5);
    await statusWhen(cluster, ({ keysDone }) => keysDone > 0);
    succeeded(await cluster.cli('server', 'promote', replica.address, '--timeout', '30s'));
    await order(cluster, 'pace', '--rate', 'none');
    expect(succeeded(await move.done).stderr).toContain('standing by for');
    await expectAtRest(cluster);
    await expectKeysInPlace(cluster, before);
  });

  test('is finished without the dashboard, and one that began without it is finished beside it', async () => {
    async function stopAfterWave(move: ReturnType<typeof startMove>) {
      await statusWhen(cluster, betweenWaves);
      move.kill('SIGTERM');
      expect((await move.done).code).toBe(143);
    }
    await stopAfterWave(startMove(cluster, '600-629', 2, '--batch', 10, '--pause', '1h'));
    await cluster.dashboard.stop();
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    await stopAfterWave(startMove(cluster, '630-659', 2, '--batch', 10, '--pause', '1h'));
    await startDashboard(cluster);
    expect((await moveStatus(cluster)).state).toBe('interrupted');
    expect(succeeded(await cluster.cli('slot-migrate', '--resume')).stderr).toContain('through the dashboard');
    expect(await ownersOf(cluster, 600, 659)).toEqual([2]);
    await expectAtRest(cluster);
    await expectKeysInPlace(cluster, before);
  });
});

test('scripts that begin during a move, and write a key other than their first, lose nothing', async () => {
  const cluster = await startBesideDashboard();
  const tags = named('{u', hasRealCodis ? 20_000 : 2000).map((tag) => `${tag}}`);
  const balances = await load(
    cluster.servers[0],
    tags.map((tag) => `${tag}:balance`),
    '100',
  );
  const moving = tags.filter((tag) => slotOfKey(Buffer.from(tag)) < 128);
  const move = startMove(cluster, '0-127', 2);
  let isMoving = true;
  void move.done.then(() => (isMoving = false));
  await waitFor(async () => (await cluster.servers[1].client().dbsize()) > 1);

  const client = cluster.proxies[0].client();
  const script = "return redis.call('INCRBY', KEYS[2], 1)";
  let rounds = 0;
  for (; isMoving; rounds++) {
    for (let at = 0; at < moving.length; at += 100) {
      await Promise.all(
        moving.slice(at, at + 100).map((tag) => client.eval(script, 2, `${tag}:lock`, `${tag}:balance`)),
      );
    }
  }
  succeeded(await move.done);
  // Both servers ran some, so the scripts met the move.
  for (const server of cluster.servers) expect(await callsOf(server, 'incrby')).toBeGreaterThan(0);
  const expected = (key: string) => `${slotOfKey(Buffer.from(key)) < 128 ? 100 + rounds : 100}`;
  const values = await client.mget(balances);
  expect(balances.filter((key, index) => values[index] !== expected(key))).toEqual([]);
  await cluster.stop();
});
