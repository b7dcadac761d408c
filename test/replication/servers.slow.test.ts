import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, test } from 'vitest';
import {
  type Cluster,
  deadAddress,
  hasValkey,
  keyInSlot,
  loadMixedKeys,
  reservePort,
  type Server,
  snapshot,
  startCluster,
  startCodisServer,
  startRedis,
  startRelay,
  startSentinel,
  startValkey,
  succeeded,
} from '../support/index.js';
import { addReplica, expectReplicating, failure, groupOf, infoOf } from './support.js';

describe('server add refuses', () => {
  let cluster: Cluster;
  let master: Server;
  const add = (address: string, group: number, ...flags: string[]) =>
    cluster.cli('server', 'add', address, '--group', group, '--json', ...flags);

  beforeAll(async () => {
    cluster = await startCluster({ servers: 'redis', groups: 1, proxies: 0 });
    master = cluster.servers[0]!;
    succeeded(await cluster.cli('group', 'add', 2, 3));
  });

  test('a server of the product, under any name', async () => {
    const relay = await startRelay(master.address);
    for (const address of [master.address, `localhost:${master.port}`, relay.address]) {
      expect(failure(await add(address, 2, '--force'))).toEqual([3, 'server-in-use']);
    }
    expect(failure(await add(relay.address, 1))).toEqual([3, 'server-in-use']);
  });

  test('a server of another product', async () => {
    const other = await startCluster({ servers: 'redis', groups: 1, proxies: 0 });
    const result = await add(`localhost:${other.servers[0]!.port}`, 2);
    expect(failure(result)).toEqual([3, 'server-in-use']);
    expect(result.json.error.message).toContain(other.product);
  });

  test('a replica as a master, naming the real one', async () => {
    const replica = await startRedis({ args: ['--replicaof', '127.0.0.1', `${master.port}`] });
    const result = await add(replica.address, 2);
    expect(failure(result)).toEqual([3, 'not-a-master']);
    expect(result.json.error.message).toContain(master.address);
  });

  test('a sentinel, a node of Redis Cluster, and stock Redis 5', async () => {
    const node = await startRedis({ args: ['--cluster-enabled', 'yes', '--cluster-port', `${await reservePort()}`] });
    const old = await startRelay((await startRedis()).address, ({ text }) =>
      Buffer.from(text.replace(/redis_version:\d/, 'redis_version:5'), 'latin1'),
    );
    for (const { address } of [await startSentinel(), node, old]) {
      expect(failure(await add(address, 2))).toEqual([3, 'unsupported-server']);
    }
  });

  test('a missing group, a dead server and a wrong password', async () => {
    expect(failure(await add(master.address, 9))).toEqual([3, 'group-missing']);
    expect(failure(await add(await deadAddress(), 2))).toEqual([1, 'server-unreachable']);
    expect(failure(await add((await startRedis({ password: 'other' })).address, 2))).toEqual([3, 'auth-failed']);
  });

  test("a replica that cannot load the master's data, even with --force", async () => {
    const old = await startCodisServer();
    await old.client().set('kept', 1);
    expect(failure(await add(old.address, 1, '--force'))).toEqual([3, 'incompatible-replica']);
    expect(await old.client().get('kept')).toBe('1');
  });

  test('a replica with less memory than the master uses', async () => {
    const small = await startRedis({ args: ['--maxmemory', '100kb'] });
    expect(failure(await add(small.address, 1))).toEqual([3, 'replica-too-small']);
  });

  test('a replica that holds data, without --force', async () => {
    const full = await startRedis();
    await full.client(3).set('precious', 1);
    expect(failure(await add(full.address, 1))).toEqual([3, 'server-has-data']);
    succeeded(await add(full.address, 1, '--force', '--dry-run'));
    expect(await full.client(3).get('precious')).toBe('1');
    succeeded(await add(full.address, 1, '--force'));
    expect(await full.client(3).get('precious')).toBeNull();
  });

  test('but only warns of a master with keys of slots that it does not own', async () => {
    const stray = await startRedis();
    await stray.client().set(keyInSlot(7), 1);
    expect(succeeded(await add(stray.address, 3)).stderr).toMatch(/holds 1 key in 1 slot that group 3 does not own/);
  });
});

describe.each(['codis', 'redis'] as const)('replicas on %s', (kind) => {
  let cluster: Cluster;
  let master: Server;
  let replica: Server;
  const server = (...args: (string | number)[]) => cluster.cli('server', ...args, '--json');
  const readers = async () => (await cluster.proxies[0]!.routes())[0]!.replica_groups;

  beforeAll(async () => {
    cluster = await startCluster({ servers: kind, groups: 1, auth: 's3cret', proxyOptions: { datacenter: 'east' } });
    master = cluster.servers[0]!;
    await loadMixedKeys(cluster.proxies[0]!, 500);
    replica = await (kind === 'codis' ? startCodisServer : startRedis)({ password: 's3cret' });
    await replica.client().config('SET', 'masterauth', '');
  });

  test('add syncs, saves the role, and is safe to run again', async () => {
    const result = succeeded(await server('add', replica.address, '--group', 1, '-v'));
    expect(result.stdout + result.stderr).not.toContain('s3cret');
    expect(await snapshot([replica])).toEqual(await snapshot([master]));
    expect(readFileSync(join(replica.dir, 'server.conf'), 'utf8')).toMatch(`of 127.0.0.1 ${master.port}`);
    expect((await groupOf(cluster)).servers[1]).toMatchObject({ action: { state: 'synced' } });
    expect((await server('add', replica.address, '--group', 1)).json.changed).toBe(false);
    expect((await server('sync', replica.address)).json.changed).toBe(false);
    expect((await server('list')).json.servers).toMatchObject([
      { address: master.address, role: 'master', state: 'ok', keys: 500 },
      { address: replica.address, role: 'replica', state: 'ok', keys: 500 },
    ]);
  });

  test("replica reads prefer the proxy's datacenter, and a rerun of add finishes --no-wait", async () => {
    const near = await addReplica(cluster, kind, 1, '--datacenter', 'east', '--no-wait');
    expect((await groupOf(cluster)).servers[2]?.action.state).toBe('syncing');
    expect((await server('add', near.address, '--group', 1)).json.changes).toMatchObject([{ kind: 'sync-server' }]);
    for (const { address } of [replica, near]) succeeded(await server('replica-reads', address, 'on'));
    expect(await readers()).toEqual([[near.address], [replica.address]]);
    expect((await server('replica-reads', near.address, 'on')).json.changed).toBe(false);

    succeeded(await server('remove', near.address));
    expect(await readers()).toEqual([[replica.address]]);
    expect((await infoOf(near)).role).toBe('master');
    expect((await server('remove', near.address)).json.changed).toBe(false);
  });

  test('a detached replica takes no reads until sync has finished', async () => {
    await replica.client().slaveof('NO', 'ONE');
    expect((await server('list')).json.servers[1].state).toBe('detached');
    expect(failure(await server('add', replica.address, '--group', 1))).toEqual([3, 'server-has-data']);
    succeeded(await server('sync', replica.address, '--no-wait'));
    expect(await readers()).toBeUndefined();
    succeeded(await server('sync', replica.address));
    await expectReplicating(replica, master);
    expect(await readers()).toEqual([[replica.address]]);
    succeeded(await server('replica-reads', replica.address, 'off'));
    expect(await readers()).toBeUndefined();
  });

  test('the master cannot be removed or synced', async () => {
    expect(failure(await server('remove', master.address, '--force'))).toEqual([3, 'master-has-replicas']);
    expect(failure(await server('sync', master.address))).toEqual([3, 'not-a-replica']);
  });

  test('a sync from a master that restarted empty needs --force', async () => {
    await replica.client().slaveof('NO', 'ONE');
    await master.client().flushall();
    expect(failure(await server('replica-reads', replica.address, 'on'))).toEqual([3, 'replica-not-synced']);
    expect(failure(await server('sync', replica.address))).toEqual([3, 'server-has-data']);
    expect((await snapshot([replica])).size).toBe(500);
    succeeded(await server('sync', replica.address, '--force'));
    expect((await snapshot([replica])).size).toBe(0);
  });

  test('a dead replica can be removed, but not the master of slots', async () => {
    await replica.kill();
    expect(succeeded(await server('remove', replica.address)).stderr).toContain('unreachable');
    expect(failure(await server('remove', master.address))).toEqual([3, 'group-in-use']);
  });
});

test('a sync that makes no progress fails, and add resumes it', async () => {
  const cluster = await startCluster({ servers: 'redis', groups: 1, proxies: 0 });
  const [master, replica] = [cluster.servers[0]!, await startRedis()];
  await master.client().config('SET', 'repl-diskless-sync-delay', 3600);
  const add = ['server', 'add', replica.address, '--group', 1, '--json'];
  expect(failure(await cluster.cli(...add, '--timeout', '1s'))).toEqual([1, 'sync-stalled']);
  await master.client().config('SET', 'repl-diskless-sync-delay', 0);
  succeeded(await cluster.cli(...add));
  await expectReplicating(replica, master);
});

test.skipIf(!hasValkey)('Redis 7 is refused as a replica of Valkey', async () => {
  const cluster = await startCluster({ groups: 0, proxies: 0 });
  succeeded(await cluster.cli('group', 'add', 1));
  succeeded(await cluster.cli('server', 'add', (await startValkey()).address, '--group', 1));
  const result = await cluster.cli('server', 'add', (await startRedis()).address, '--group', 1, '--json');
  expect(failure(result)).toEqual([3, 'incompatible-replica']);
});
