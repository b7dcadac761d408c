import { expect, test } from 'vitest';
import {
  expectKeysInPlace,
  hasRealCodis,
  hasValkey,
  keyInSlot,
  loadMixedKeys,
  snapshot,
  startCluster,
  startTraffic,
  succeeded,
} from '../support/index.js';
import { addReplica, expectServing, failure, groupOf, infoOf } from './support.js';

test.for(['redis', 'valkey'] as const)(
  'two groups go from codis-server to %s, and are resharded',
  async (kind, { skip }) => {
    skip(kind === 'valkey' && !hasValkey);
    const cluster = await startCluster({ proxies: 2, auth: 's3cret', assign: { 1: '0-511', 2: '512-1023' } });
    await loadMixedKeys(cluster.proxies[0]!, 5000);
    const before = await snapshot(cluster);
    const traffic = startTraffic(cluster.proxies, { scripts: true });

    for (const [index, old] of [...cluster.servers].entries()) {
      const group = index + 1;
      const held = await snapshot([old]);
      const fresh = await addReplica(cluster, kind, group);
      await traffic.progress();
      const promotion = succeeded(await cluster.cli('server', 'promote', fresh.address));
      expect(promotion.stderr).toMatch(/cannot load the data of .* it is not reattached/);
      await expectServing(cluster, fresh, group);

      expect((await cluster.cli('server', 'promote', fresh.address, '--json')).json.changed).toBe(false);
      expect((await cluster.cli('server', 'add', old.address, '--group', group, '--json')).json.changed).toBe(false);
      const sync = await cluster.cli('server', 'sync', old.address, '--force', '--json');
      expect(failure(sync)).toEqual([3, 'incompatible-replica']);
      expect((await infoOf(old)).role).toBe('master');
      expect(await snapshot([old])).toEqual(held);
      succeeded(await cluster.cli('server', 'remove', old.address));
    }

    succeeded(await cluster.cli('slot-migrate', '--slots', '0-255', '--target', 2));
    await traffic.progress();
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
    await expectKeysInPlace(cluster, before);
  },
);

test('the old server takes no replica reads, and is the way back once the new one is stopped', async () => {
  const cluster = await startCluster({ groups: 1 });
  const old = cluster.servers[0]!;
  await loadMixedKeys(cluster.proxies[0]!, 100);
  const before = await snapshot(cluster);
  const fresh = await addReplica(cluster, 'redis');
  succeeded(await cluster.cli('server', 'replica-reads', old.address, 'on'));
  succeeded(await cluster.cli('server', 'promote', fresh.address));
  expect((await groupOf(cluster)).servers[1]).toMatchObject({ server: old.address, replica_group: false });
  expect((await cluster.proxies[0]!.routes())[0]!.replica_groups).toBeUndefined();

  const back = ['server', 'promote', old.address, '--force', '--json'];
  expect(failure(await cluster.cli(...back))).toEqual([3, 'replica-not-synced']);
  await fresh.kill();
  succeeded(await cluster.cli(...back));
  await expectServing(cluster, old);
  await expectKeysInPlace(cluster, before);
});

test('the dry run and check say what becomes of the old servers', async () => {
  const cluster = await startCluster({ groups: 1 });
  const [old, oldReplica] = [cluster.servers[0]!, await addReplica(cluster, 'codis')];
  await cluster.proxies[0]!.client().set('kept', 1);
  const fresh = await addReplica(cluster, hasValkey ? 'valkey' : 'redis');
  const { stderr } = succeeded(await cluster.cli('server', 'promote', fresh.address, '--dry-run'));
  for (const { address } of [old, oldReplica]) {
    expect(stderr.replaceAll(/\s+/g, ' ')).toMatch(
      new RegExp(`${address} \\(Redis 3.2.11\\) cannot load [^,]*, so it cannot follow`),
    );
  }

  succeeded(await cluster.cli('server', 'promote', fresh.address));
  const { findings } = succeeded(await cluster.cli('check', '--json')).json;
  expect(findings).toContainEqual(
    expect.objectContaining({
      address: oldReplica.address,
      message: expect.stringContaining(`left as a replica of ${old.address}`),
    }),
  );
  expect(await oldReplica.client().get('kept')).toBe('1');
});

test('keys go to a codis-server that has a stock replica by a copy, and not by SLOTSMGRT', async () => {
  const cluster = await startCluster({ proxies: 0 });
  const replica = await addReplica(cluster, 'redis', 2);
  await cluster.servers[0]!.client().set(keyInSlot(7), 'v');
  const move = ['slot-migrate', '--slots', 7, '--target', 2, '--json'];
  expect(failure(await cluster.cli(...move, '--method', 'sync'))).toEqual([3, 'mixed-servers']);
  succeeded(await cluster.cli(...move));
  expect(await replica.client().get(keyInSlot(7))).toBe('v');
});

// The stand-in is a stock Redis behind, so it passes on commands that any replica knows.
test.skipIf(!hasRealCodis)(
  'a stock replica that skipped a slot command is not promoted until it is synced',
  async () => {
    const cluster = await startCluster({ proxies: 0 });
    const [master, other] = [cluster.servers[0]!, cluster.servers[1]!];
    const fresh = await addReplica(cluster, 'redis');
    const key = keyInSlot(7);
    await other.client().set(key, 'moved', 'EX', 86_400);
    await other.client().call('SLOTSMGRTTAGONE', '127.0.0.1', master.port, 30_000, key);
    await expect.poll(async () => (await infoOf(fresh)).unexpected_error_replies).toBe('1');
    expect(await fresh.client().get(key)).toBeNull();

    expect(failure(await cluster.cli('server', 'promote', fresh.address, '--json'))).toEqual([3, 'replica-diverged']);
    succeeded(await cluster.cli('server', 'sync', fresh.address));
    succeeded(await cluster.cli('server', 'promote', fresh.address));
    expect(await fresh.client().get(key)).toBe('moved');
  },
);
