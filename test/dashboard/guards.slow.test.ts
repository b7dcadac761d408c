/** A dashboard looks at no replica and no result, so the command that queued its slots does. */
import { afterEach, expect, test } from 'vitest';
import { slotOfKey } from '../../src/model/slots.js';
import { load, missingThroughProxy, named } from '../migrate/codis-support.js';
import { addReplica, failure } from '../replication/support.js';
import { keyInSlot, stopAll, succeeded, waitFor } from '../support/index.js';
import { queuedSlots, startBesideDashboard } from './support.js';

afterEach(stopAll);

const KEYS = named('k', 4000).filter((key) => slotOfKey(Buffer.from(key)) < 512);

async function startMove() {
  const cluster = await startBesideDashboard();
  await load(cluster.servers[0], KEYS);
  const replica = await addReplica(cluster, 'codis', 2);
  // The pause between slots keeps the move going until the fault has come.
  await cluster.original('--slot-action --interval=100000');
  const move = cluster.cli('slot-migrate', '--slots', '0-511', '--target', 2, '--method', 'semi-async', '--json');
  await waitFor(async () => (await replica.client().dbsize()) > 10);
  return { cluster, replica, move, target: cluster.servers[1] };
}

test('a target that is flushed stops the move', async () => {
  const { cluster, move, target } = await startMove();
  await target.client().flushall();
  expect(failure(await move)).toEqual([1, 'keys-lost']);
  await expect.poll(() => queuedSlots(cluster)).toEqual([]);
  expect(await missingThroughProxy(cluster, KEYS)).toBeLessThan(KEYS.length / 2);
});

test('a replica of the target that is promoted stops the move, and gets what it missed', async () => {
  const { cluster, replica, move, target } = await startMove();
  await replica.client().slaveof('NO', 'ONE');
  expect(failure(await move)).toEqual([1, 'replica-lost']);
  expect(await replica.client().dbsize()).toBe(await target.client().dbsize());
  expect((await queuedSlots(cluster)).length).toBeLessThan(2);
});

test('an expiry that would overflow on the target is brought forward first', async () => {
  const cluster = await startBesideDashboard();
  const key = keyInSlot(5);
  await cluster.servers[0].client().multi().set(key, 'v').pexpireat(key, '9223372036854775807').exec();
  expect(
    succeeded(await cluster.cli('slot-migrate', '--slots', 5, '--target', 2, '--method', 'semi-async')).stderr,
  ).toContain('overflow');
  const expiry = Number(await cluster.servers[1].client().pttl(key)) + Date.now();
  expect([expiry > 9.2e18, 2 ** 63 - expiry > 1e11]).toEqual([true, true]);
});
