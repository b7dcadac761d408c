/** A proxy's lock never expires, so nothing that is wrong with one proxy may keep the others locked. */
import { afterEach, expect, it } from 'vitest';
import { runScripted } from '../crash/faults.js';
import { stopAll, succeeded, waitFor } from '../support/index.js';
import { startCodisCluster } from '../migrate/codis-support.js';
import { beforePush, fillSlots, lockedSlots, locks, migrate, SEMI_ASYNC } from '../migrate/moments.js';

afterEach(stopAll);

it('a proxy that hangs in a lock holds up no client of another, and the move goes on when it thaws', async () => {
  const cluster = await startCodisCluster({ proxies: 2 });
  const [healthy, hung] = cluster.proxies;
  const [key] = await fillSlots(cluster, [5], 1);
  beforePush(locks(5), () => hung.freeze());
  const move = migrate(cluster, '5', '--timeout', '15s');
  await waitFor(async () => (await lockedSlots(healthy)).length > 0);
  expect(await healthy.client().append(key, '+')).toBe(2);
  hung.thaw();
  succeeded(await move);
  expect([await hung.client().get(key), await lockedSlots(hung)]).toEqual(['v+', []]);
});

it.for([
  ['slot-migrate --resume', 'freeze'],
  ['slot-migrate --abort', 'kill'],
  ['proxy resync', 'freeze'],
  ['check --fix --yes', 'kill'],
] as const)('after a kill under a lock, %s frees the other proxies despite a %s of the first', async ([line, how]) => {
  const cluster = await startCodisCluster({ proxies: 2 });
  const [broken, healthy] = cluster.proxies;
  const [key] = await fillSlots(cluster, [5], 1);
  await runScripted(cluster, ['slot-migrate', '--slots', 5, '--target', 2, ...SEMI_ASYNC], {
    fault: (effect) => effect === 'store 5=prepared' && 'crash',
  });
  expect(await lockedSlots(healthy)).toEqual([5]);
  await broken[how]();
  expect((await cluster.cli(...line.split(' '), '--timeout', '2s')).code).not.toBe(0);
  expect([await lockedSlots(healthy), await healthy.client().get(key)]).toEqual([[], 'v']);
});
