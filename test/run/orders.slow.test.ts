import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { unfinishedSlots } from '../../src/model/moves.js';
import { openStore } from '../../src/zk-store/index.js';
import {
  type Cluster,
  expectKeysInPlace,
  loadMixedKeys,
  type Snapshot,
  snapshot,
  startCluster,
  succeeded,
  waitFor,
} from '../support/index.js';
import { betweenWaves, expectNoSlotLocked, moveStatus, order, startMove, statusWhen } from './support.js';

describe.each([
  { coordinator: 'zookeeper', servers: 'codis' },
  { coordinator: 'etcd', servers: 'redis' },
  { coordinator: 'filesystem', servers: 'redis' },
] as const)('a move between $servers servers, on $coordinator', (options) => {
  let cluster: Cluster;
  let before: Snapshot;
  beforeAll(async () => {
    cluster = await startCluster(options);
    await loadMixedKeys(cluster.servers[0], 3000);
    before = await snapshot(cluster);
  });
  afterAll(() => cluster.stop());

  test('is seen, paused, paced and resumed from another command', async () => {
    expect(await moveStatus(cluster)).toMatchObject({ state: 'none', slotsTotal: null, pace: {} });
    const move = startMove(cluster, '0-99', 2, '--rate', 2, '--reason', 'more room');
    expect(await statusWhen(cluster, ({ keysDone }) => keysDone > 0)).toMatchObject({
      ...{ state: 'running', slotsTotal: 100, pace: { rate: 2 }, reason: 'more room' },
      command: expect.stringContaining('slot-migrate --slots 0-99'),
    });
    expect((await cluster.cli('lock', 'show')).stdout).toContain('more room');

    const paused = await order(cluster, 'pause', '--reason', 'alert');
    expect(paused).toMatchObject({ changed: true, state: 'paused', keysPerSecond: 0, heldBy: { reason: 'alert' } });
    await expectNoSlotLocked(cluster);
    expect(await order(cluster, 'pause')).toMatchObject({ changed: false });
    expect(await order(cluster, 'pace', '--rate', 'none', '--dry-run')).toMatchObject({ pace: { rate: 2 } });
    expect((await order(cluster, 'pace', '--rate', 'none', '--batch', 50)).pace).toEqual({ batch: 50 });
    await statusWhen(cluster, ({ elapsedMs }) => elapsedMs > paused.elapsedMs + 500);
    expect(await moveStatus(cluster)).toMatchObject({ state: 'paused', keysDone: paused.keysDone });

    await order(cluster, 'resume');
    expect(succeeded(await move.done).json.moved.slots).toBe(100);
    expect((await moveStatus(cluster)).state).toBe('none');
    await expectKeysInPlace(cluster, before);
  });

  test('stays stopped, and is finished at its pace and with its total', async () => {
    const move = startMove(cluster, '100-129', 2, '--batch', 10, '--pause', '1h', '--rate', 5000);
    expect(await statusWhen(cluster, betweenWaves)).toMatchObject({ slotsDone: 10, keysPerSecond: 0 });
    expect(await order(cluster, 'stop')).toMatchObject({ state: 'stopped', slotsDone: 10, slotsTotal: 30 });
    expect((await cluster.cli('lock', 'show', '--json')).json.locked).toBe(false);
    expect(await move.done).toMatchObject({ code: 130, stdout: expect.stringContaining('stopped by') });

    const left = unfinishedSlots(await cluster.topology());
    succeeded(await cluster.cli('check', '--fix', '--yes'));
    expect(unfinishedSlots(await cluster.topology())).toEqual(left);

    await order(cluster, 'pace', '--batch', 5);
    const resumed = cluster.cli('move', 'resume', '--progress', 'json');
    const status = await statusWhen(cluster, betweenWaves);
    expect(status).toMatchObject({ slotsTotal: 30, pace: { batch: 5, pauseMs: 3_600_000, rate: 5000 } });
    await order(cluster, 'pace', '--pause', 'none');
    expect(new Set(succeeded(await resumed).stderr.match(/"slotsTotal":\d+/g))).toEqual(new Set(['"slotsTotal":30']));
    expect((await moveStatus(cluster)).state).toBe('none');
    await expectKeysInPlace(cluster, before);
  });

  test('that was killed is resumed by the cron job, at its pace', async () => {
    const move = cluster.spawn('slot-migrate', '--slots', '130-149', '--target', 2, '--batch', 5, '--pause', '1h');
    await statusWhen(cluster, betweenWaves);
    move.kill('SIGKILL');
    await move.done;
    expect(await moveStatus(cluster)).toMatchObject({ state: 'interrupted', slotsDone: 5 });
    expect((await cluster.cli('move', 'pause')).code).toBe(3);
    const [killed] = (await cluster.cli('history', '--json')).json.entries;
    expect(killed).toMatchObject({ exitCode: null, changes: [expect.stringContaining('(130-149)')] });

    const cron = cluster.cli('check', '--fix', '--yes');
    expect((await statusWhen(cluster, betweenWaves)).pace).toEqual({ batch: 5, pauseMs: 3_600_000 });
    await order(cluster, 'pace', '--pause', 0);
    succeeded(await cron);
    await expectKeysInPlace(cluster, before);
  });
});

describe('on one cluster', () => {
  let cluster: Cluster;
  beforeAll(async () => {
    cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem' });
    await loadMixedKeys(cluster.servers[0], 3000);
  });
  afterAll(() => cluster.stop());

  test('Ctrl-C stops on purpose, SIGTERM does not, and a stopped abort is resumed as an abort', async () => {
    const move = startMove(cluster, '0-19', 2, '--batch', 5, '--pause', '1h');
    await statusWhen(cluster, betweenWaves);
    move.kill('SIGTERM');
    expect((await move.done).code).toBe(143);
    expect((await moveStatus(cluster)).state).toBe('interrupted');
    expect(await order(cluster, 'stop')).toMatchObject({ changed: true, state: 'stopped' });

    const again = startMove(cluster, '0-19', 2, '--pause', '1h');
    expect((await statusWhen(cluster, betweenWaves)).pace).toMatchObject({ batch: 5 });
    again.kill('SIGINT');
    await again.done;
    expect((await moveStatus(cluster)).state).toBe('stopped');

    const abort = cluster.cli('slot-migrate', '--abort', '--batch', 1, '--pause', '1h');
    await statusWhen(cluster, betweenWaves);
    await order(cluster, 'stop');
    await abort;
    await order(cluster, 'pace', '--pause', 'none');
    await order(cluster, 'resume');
    expect((await cluster.topology()).slots.every((slot) => slot.group_id === 1)).toBe(true);
  });

  test('a move that an earlier release has resumed takes no orders, whatever its record says', async () => {
    const move = startMove(cluster, '50-59', 2, '--batch', 5, '--pause', '1h');
    await statusWhen(cluster, betweenWaves);
    await order(cluster, 'stop');
    await move.done;
    const store = openStore(cluster.coordinator, 30_000);
    // Its lock names no command.
    const writer = await store.tryLock(cluster.product);
    expect(await moveStatus(cluster)).toMatchObject({ state: 'running', command: null });
    expect((await cluster.cli('move', 'stop', '--json')).json.error.code).toBe('move-unsteerable');
    await writer!.release();
    await store.close();
    succeeded(await cluster.cli('slot-migrate', '--resume'));
  });

  test('move resume takes over from a run that looks alive, and dies before it answers', async () => {
    // Three waves, so that the run which takes over comes to a pause too.
    const move = cluster.spawn('slot-migrate', '--slots', '60-74', '--target', 2, '--batch', 5, '--pause', '1h');
    await statusWhen(cluster, betweenWaves);
    move.kill('SIGSTOP');
    const resumed = order(cluster, 'resume');
    const requests = join(cluster.coordinator.address, 'data/codis-admin', cluster.product, 'requests');
    await waitFor(() => readdirSync(requests).length > 0);
    move.kill('SIGKILL');
    await statusWhen(cluster, ({ state, pid }) => state === 'running' && pid === process.pid);
    await order(cluster, 'pace', '--pause', 'none');
    expect(await resumed).toMatchObject({ changed: true, changes: [{ kind: 'move-slots' }] });
  });

  test('--max-latency slows a move while a server is slow, and lets it speed up again', async () => {
    const move = startMove(cluster, '100-199', 2, '--batch', 50, '--pause', '1h', '--max-latency', '300ms');
    await statusWhen(cluster, betweenWaves);
    let isSlow = true;
    const stalls = (async () => {
      for (; isSlow; await sleep(10)) await cluster.servers[0].client().call('CLIENT', 'PAUSE', 700, 'ALL');
    })();
    await statusWhen(cluster, ({ detail }) => detail.slowedToRate <= 100);
    isSlow = false;
    await stalls;
    await statusWhen(cluster, ({ detail }) => detail.slowedToRate === undefined);
    await order(cluster, 'pace', '--pause', 'none');
    expect(succeeded(await move.done).stderr).toContain('answers more slowly than 300ms');
  });
});
