import { expect, test } from 'vitest';
import { addReplica, addSentinels, failOver, failure } from '../replication/support.js';
import { type Cluster, keyInSlot, startCluster, succeeded } from '../support/index.js';
import { beforePush, fillSlots, lockedSlots, locks, migrate, sendSlots } from './moments.js';

async function expectOnTarget(cluster: Cluster, keys: string[]): Promise<void> {
  expect((await cluster.topology()).slots[5]).toMatchObject({ group_id: 2, action: {} });
  for (const key of keys) expect(await cluster.proxies[0]!.client().get(key)).toBe('v');
}

test.each([
  ['codis', 'auto'],
  ['codis', 'semi-async'],
  ['redis', 'auto'],
] as const)('a %s move by %s is never finalised against a failed-over source', async (kind, method) => {
  const cluster = await startCluster({ servers: kind, proxies: 2 });
  const [proxy, doomed] = [cluster.proxies[0]!, cluster.proxies[1]!];
  const keys = await fillSlots(cluster, [5], 3);
  const replica = await addReplica(cluster, kind);
  const [sentinel] = await addSentinels(cluster, 1);
  const late = keyInSlot(5, 'late');
  beforePush(locks(5), async () => {
    await failOver(cluster, sentinel!, replica);
    await replica.client().set(late, 'v');
  });

  expect(failure(await migrate(cluster, '5', '--method', method))).toEqual([1, 'failover-unrecorded']);
  expect(await lockedSlots(proxy)).toEqual([]);
  expect(failure(await migrate(cluster, '5'))).toEqual([3, 'failover-unrecorded']);

  // A dead proxy stands in the way of recording the failover, but can itself be removed.
  await doomed.kill();
  expect(failure(await cluster.cli('server', 'promote', replica.address, '--json'))).toEqual([1, 'proxy-unreachable']);
  const { token } = (await cluster.topology()).proxies[1]!;
  succeeded(await cluster.cli('proxy', 'remove', token, '--force', '--yes'));
  succeeded(await cluster.cli('server', 'promote', replica.address));
  succeeded(await cluster.cli('slot-migrate', '--resume'));
  await expectOnTarget(cluster, [...keys, late]);
});

test.each([
  ['source', 0],
  ['target', 1],
] as const)('--abort names the ways out when the %s of a split slot is dead', async (_, dead) => {
  const cluster = await startCluster();
  const keys = await fillSlots(cluster, [5], 3);
  const replica = await addReplica(cluster, 'codis', dead + 1);
  beforePush(
    (routes) => routes.some(({ locked, migrate_from }) => !locked && migrate_from !== undefined),
    () => cluster.servers[dead]!.kill(),
  );
  expect(failure(await sendSlots(cluster, '5'))).toEqual([1, 'server-unreachable']);

  const abort = await cluster.cli('slot-migrate', '--abort', '--json');
  expect(failure(abort)).toEqual([1, 'server-unreachable']);
  expect(abort.json.error.hint).toMatch(/server promote ADDR --force.*slot-init --slots 5 --group GID --force/);
  expect(await lockedSlots(cluster.proxies[0]!)).toEqual([]);
  succeeded(await cluster.cli('server', 'promote', replica.address, '--force'));
  succeeded(await cluster.cli('slot-migrate', '--resume'));
  await expectOnTarget(cluster, keys);
});
