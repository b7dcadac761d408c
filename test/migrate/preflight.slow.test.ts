import { describe, expect, it } from 'vitest';
import {
  type CliResult,
  type Cluster,
  keyInSlot,
  startCluster,
  startProxy,
  startRelay,
  startServer,
  succeeded,
} from '../support/index.js';
import { fillSlots, migrate } from './moments.js';

/** A dry run and a real one must give the same error, and leave the metadata and the proxies' routes as they were. */
async function expectStopped(
  cluster: Cluster,
  exit: number,
  code: string,
  run = (...more: string[]) => migrate(cluster, '0-9', ...more),
) {
  const state = async () => [await cluster.topology(), await cluster.proxies[0].routes()];
  const before = await state();
  let result!: CliResult;
  for (const more of [['--dry-run'], []]) {
    result = await run(...more);
    expect(result).toMatchObject({ code: exit, json: { ok: false, error: { code } } });
  }
  expect(await state()).toEqual(before);
  return result.json.error;
}

async function addGroup(cluster: Cluster, group: number, address: string) {
  succeeded(await cluster.cli('group', 'add', group));
  succeeded(await cluster.cli('server', 'add', address, '--group', group));
}

describe.for(['codis', 'redis'] as const)('a move between %s servers is refused when', (servers) => {
  it('the target already holds keys of the slots, in any database', async () => {
    const cluster = await startCluster({ servers });
    await cluster.servers[1].client(3).set(keyInSlot(4), 'deleted long ago');
    const error = await expectStopped(cluster, 3, 'target-has-keys');
    expect(error.message).toContain('1 key of slot 4');
    succeeded(await migrate(cluster, '5-9'));
  });

  it('a recorded master is a replica', async () => {
    const cluster = await startCluster({ servers });
    const master = await startServer(servers);
    await cluster.servers[1].client().slaveof('127.0.0.1', master.port);
    expect((await expectStopped(cluster, 3, 'not-a-master')).message).toContain(master.address);
  });

  it('the passwords differ, although the slots are empty', async () => {
    const cluster = await startCluster({ servers, auth: 's3cret' });
    await cluster.servers[1].client().config('SET', 'requirepass', 'another');
    const error = await expectStopped(cluster, 3, 'auth-failed');
    expect(error.message).toContain(cluster.servers[1].address);
    expect(JSON.stringify(error)).not.toContain('s3cret');
  });

  it('the target lacks memory for these slots, though not for fewer', async () => {
    const cluster = await startCluster({ servers });
    await fillSlots(cluster, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9], 10, 'x'.repeat(200_000));
    const target = cluster.servers[1].client();
    const used = Number(/used_memory:(\d+)/.exec(await target.info('memory'))![1]);
    await target.config('SET', 'maxmemory-policy', 'allkeys-lru');
    await target.config('SET', 'maxmemory', used + 15_000_000);
    await expectStopped(cluster, 3, 'target-full');
    succeeded(await migrate(cluster, '0'));
  });

  it.runIf(servers === 'codis')('the source cannot reach the target', async () => {
    const cluster = await startCluster({ servers, groups: 1 });
    const target = await startServer(servers);
    const relay = await startRelay(target.address, ({ text }) => (/RESTORE/i.test(text) ? 'cut' : 'pass'));
    await addGroup(cluster, 2, relay.address);
    await expectStopped(cluster, 3, 'transfer-impossible', (...more) =>
      migrate(cluster, '0-9', '--method', 'sync', ...more),
    );
    expect(await cluster.servers[0].client().dbsize()).toBe(0);
  });

  it('the target lacks a database that the source uses', async () => {
    const cluster = await startCluster({ servers, groups: 1 });
    await addGroup(cluster, 2, (await startServer(servers, { args: ['--databases', '2'] })).address);
    await cluster.servers[0].client(15).set('k', 'v');
    await expectStopped(cluster, 3, 'database-missing');
  });
});

describe('a move is refused when', () => {
  it('a server is Pika', async () => {
    const cluster = await startCluster({ servers: 'redis', groups: 1 });
    const relay = await startRelay((await startServer('redis')).address);
    await addGroup(cluster, 2, relay.address);
    relay.intercept(({ text }) => Buffer.from(text.replace('redis_git_sha1:0', 'pika_version:3.5'), 'latin1'));
    await expectStopped(cluster, 3, 'unsupported-server');
  });

  it('Jodis advertises a proxy that is not registered', async () => {
    const cluster = await startCluster();
    const stranger = await startProxy({ product: cluster.product, jodis: { address: cluster.coordinator.address } });
    await stranger.put('start');
    await expect.poll(async () => (await migrate(cluster, '0-9', '--dry-run')).code).toBe(3);
    expect((await expectStopped(cluster, 3, 'proxy-unregistered')).hint).toContain(stranger.adminAddress);
  });

  it('a proxy writes one of the slots elsewhere', async () => {
    const cluster = await startCluster();
    await cluster.proxies[0].put('fillslots', [{ id: 3, backend_addr: cluster.servers[1].address }]);
    await expectStopped(cluster, 3, 'proxy-stale');
  });

  it('a slot has no owner, or the target has no server', async () => {
    const cluster = await startCluster({ assign: { 1: '5-1023' } });
    expect((await expectStopped(cluster, 3, 'slots-unassigned')).hint).toContain('slot-init --slots 0-4');
    succeeded(await cluster.cli('group', 'add', 3));
    await expectStopped(cluster, 3, 'group-empty', (...more) => migrate(cluster, '9', '--target', 3, ...more));
  });
});

describe('a move fails by name, with nothing changed, when', () => {
  it.for(['kill', 'freeze'] as const)('one of three proxies gets a %s', async (how) => {
    const cluster = await startCluster({ proxies: 3 });
    await cluster.proxies[2][how]();
    const run = (...more: string[]) => migrate(cluster, '0-9', '--timeout', '2s', ...more);
    expect((await expectStopped(cluster, 1, 'proxy-unreachable', run)).message).toContain(cluster.proxies[2].address);
  });

  it.for(['kill', 'freeze'] as const)('the target gets a %s', async (how) => {
    const cluster = await startCluster();
    await cluster.servers[1][how]();
    const run = (...more: string[]) => migrate(cluster, '0-9', '--timeout', '2s', ...more);
    expect((await expectStopped(cluster, 1, 'server-unreachable', run)).message).toContain(cluster.servers[1].address);
  });
});

describe.for(['codis', 'redis'] as const)('on %s servers', (servers) => {
  it('a dry run counts the keys and bytes, and leaves nothing behind', async () => {
    const cluster = await startCluster({ servers });
    await fillSlots(cluster, [1, 2, 700], 20, 'x'.repeat(10_000));
    const before = await cluster.topology();
    const { json } = succeeded(await migrate(cluster, '0-9', '--dry-run'));
    expect(json).toMatchObject({ changed: false, dryRun: true, estimate: { keys: 40 } });
    expect(json.estimate.bytes).toBeGreaterThan(400_000);
    expect(json.estimate.bytes).toBeLessThan(600_000);
    expect(await cluster.topology()).toEqual(before);
    expect(await Promise.all(cluster.servers.map((server) => server.client().dbsize()))).toEqual([60, 0]);
  });

  it('a source that is out of memory can be relieved', async () => {
    const cluster = await startCluster({ servers });
    await fillSlots(cluster, [1], 10);
    await cluster.servers[0].client().config('SET', 'maxmemory', 1);
    succeeded(await migrate(cluster, '1'));
    expect(await cluster.servers[1].client().dbsize()).toBe(10);
  });

  it('slot-init refuses to hide keys or to bring old ones back', async () => {
    const cluster = await startCluster({ servers });
    await cluster.proxies[0].client(15).set(keyInSlot(7), 'v');
    await cluster.servers[1].client().set(keyInSlot(20), 'stale');
    const init =
      (...args: (string | number)[]) =>
      (...more: string[]) =>
        cluster.cli('slot-init', '--json', ...args, ...more);
    const error = await expectStopped(cluster, 3, 'slots-have-keys', init('--slots', '0-9', '--group', 2));
    expect(error.hint).toBe('codis-admin slot-migrate --slots 7 --target 2');
    await expectStopped(cluster, 3, 'slots-have-keys', init('--slots', '0-9', '--offline'));
    await expectStopped(cluster, 3, 'target-has-keys', init('--slots', '20', '--group', 2));
    succeeded(await init('--slots', '8-9', '--group', 2)());
    expect((await cluster.proxies[0].routes())[8]).toMatchObject({ backend_addr: cluster.servers[1].address });
  });

  it('slot-init --force gives up a lost group, and lists its slots', async () => {
    const cluster = await startCluster({ servers, assign: { 1: '0-999', 2: '1000-1023' } });
    await cluster.servers[1].kill();
    const init = (...more: string[]) => cluster.cli('slot-init', '--group', 1, '--json', ...more);
    await expectStopped(cluster, 3, 'slots-unverified', init);
    expect((await init('--force')).code).toBe(2);
    expect(succeeded(await init('--force', '--yes')).stderr).toMatch(/giving up .* group 2 .*1000-1023/);
    expect(await cluster.proxies[0].client().set(keyInSlot(1000), 'v')).toBe('OK');
  });
});
