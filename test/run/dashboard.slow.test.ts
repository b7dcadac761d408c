import { afterAll, beforeAll, expect, test } from 'vitest';
import { type DashboardCluster, fillSlot, ownersOf, queuedSlots, startBesideDashboard } from '../dashboard/support.js';
import { addReplica } from '../replication/support.js';
import { expectKeysInPlace, type Snapshot, snapshot, succeeded, waitFor } from '../support/index.js';
import { betweenWaves, moveStatus, order, statusWhen } from './support.js';

let cluster: DashboardCluster;
let before: Snapshot;
beforeAll(async () => {
  cluster = await startBesideDashboard({ method: 'sync' });
  for (const slot of [0, 10, 20, 30]) await fillSlot(cluster.servers[0], slot, 300);
  before = await snapshot(cluster);
});
afterAll(() => cluster.stop());

const keysOnTarget = () => cluster.servers[1].client().dbsize();
const isDisabled = async () => (await cluster.stats()).slot_action.disabled;
const hurry = () => cluster.original('--slot-action --interval=0');

/** Its first slot takes five minutes, until `hurry`. The command is given only the dashboard. */
async function startSlowMove(slots: string) {
  await cluster.original('--slot-action --interval=1000000');
  const keys = await keysOnTarget();
  const move = cluster.spawn(
    '--dashboard',
    cluster.dashboard.address,
    'slot-migrate',
    '--slots',
    slots,
    '--target',
    2,
    '--method',
    'sync',
  );
  await waitFor(async () => (await keysOnTarget()) > keys + 1);
  return move;
}

test('a move through a dashboard pauses in the middle of a slot, and takes a smaller wave', async () => {
  const move = await startSlowMove('0-5');
  const viaFlag = { cli: cluster.viaFlag };
  expect(await order(viaFlag, 'pause')).toMatchObject({ state: 'paused', kind: 'dashboard-move' });
  expect(await isDisabled()).toBe(true);
  expect((await cluster.cli('move', 'pace', '--rate', 5)).code).toBe(2);
  await order(cluster, 'pace', '--batch', 2, '--pause', '1h');
  await hurry();
  await order(cluster, 'resume');
  expect(await statusWhen(cluster, betweenWaves)).toMatchObject({ slotsDone: 2, slotsTotal: 6, keysDone: 300 });
  expect([await queuedSlots(cluster), await isDisabled()]).toEqual([[], false]);
  await order(cluster, 'pace', '--pause', 'none');
  succeeded(await move.done);
  expect((await cluster.viaFlag('history', '--json')).json.entries[0].changes[0]).toContain('set the pace');
});

test('a move through a dashboard stands by for a promotion', async () => {
  succeeded(await cluster.cli('group', 'add', 3));
  await addReplica(cluster, 'codis', 3);
  const replica = await addReplica(cluster, 'codis', 3);
  const move = await startSlowMove('30-31');
  succeeded(await cluster.cli('server', 'promote', replica.address, '--timeout', '30s'));
  await hurry();
  expect(succeeded(await move.done).stderr).toContain('standing by for');
});

test('move stop takes back what has not started, and move resume hands it over again', async () => {
  const move = await startSlowMove('10-15');
  expect(await order(cluster, 'stop')).toMatchObject({ state: 'stopped' });
  expect((await move.done).code).toBe(130);
  expect([await queuedSlots(cluster), await isDisabled()]).toEqual([[10], false]);
  await hurry();
  await order(cluster, 'resume');
  expect([await ownersOf(cluster, 10, 15), (await moveStatus(cluster)).state]).toEqual([[2], 'none']);
});

test('move resume ends the pause of a run that was killed in it', async () => {
  const move = await startSlowMove('20-22');
  await order(cluster, 'pause');
  move.kill('SIGKILL');
  await move.done;
  expect([(await moveStatus(cluster)).state, await isDisabled()]).toEqual(['stopped', true]);
  await hurry();
  await order(cluster, 'resume');
  expect(await ownersOf(cluster, 20, 22)).toEqual([2]);
  await expectKeysInPlace(cluster, before);
});
