import { PassThrough, Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { describe, expect, test } from 'vitest';
import { main } from '../../src/commands/main.js';
import { codes } from '../health/support.js';
import {
  type Cluster,
  hasRealCodis,
  keyInSlot,
  startCluster,
  startRedis,
  startSentinel,
  startServer,
  succeeded,
  waitFor,
} from '../support/index.js';
import {
  addReplica,
  configFlag,
  expectReplicating,
  expectServing,
  failure,
  groupOf,
  infoOf,
  watchedMaster,
} from './support.js';

const FOLDER = { groups: 1, coordinator: 'filesystem' } as const;

/** Runs the first command of a hint. */
function follow(cluster: Cluster, hint: string, spare = 'ADDR') {
  const words = /codis-admin ([^,;]*)/.exec(hint)![1]!.replace('ADDR', spare).split(' ');
  return cluster.cli(...words, '--json');
}

async function onTerminal(cluster: Cluster, answer: string, ...argv: string[]) {
  const [stdout, stderr] = [new PassThrough(), Object.assign(new PassThrough(), { isTTY: true })];
  const stdin = Object.assign(Readable.from([`${answer}\n`]), { isTTY: true });
  const shown = text(stderr);
  const code = await main({ argv, env: cluster.env, stdin, stdout, stderr, signal: new AbortController().signal });
  stderr.end();
  return { code, shown: await shown };
}

describe.each(['codis', 'redis'] as const)('on %s servers', (servers) => {
  test("check's first advice for a dead master keeps the data, and it warns beforehand", async () => {
    const cluster = await startCluster({ servers, ...FOLDER });
    const check = () => cluster.cli('check', '--json');
    await cluster.proxies[0]!.client().set('kept', 1);
    expect(codes(succeeded(await check()), 'warning')).toEqual(['single-proxy', 'no-replica']);
    const replica = await addReplica(cluster, servers);
    expect(codes(succeeded(await check()), 'warning')).toEqual(['single-proxy', 'no-persistence']);

    await cluster.servers[0]!.kill();
    const { hint } = (await check()).json.error;
    expect(hint).toMatch(/^codis-admin server promote .*Do not restart.*wipe its 1 key/);
    succeeded(await follow(cluster, hint));
    await cluster.servers[0]!.restart();
    succeeded(await cluster.cli('server', 'sync', cluster.servers[0]!.address));
    await expectReplicating(cluster.servers[0]!, replica);
    expect(await cluster.proxies[0]!.client().get('kept')).toBe('1');
  });

  test('a replica with fewer databases is refused, also where CONFIG is not', async () => {
    const cluster = await startCluster({ servers, ...FOLDER, proxies: 0 });
    for (const args of [[], ['--rename-command', 'CONFIG', '']]) {
      const small = await startServer(args.length > 0 ? 'redis' : servers, { args: ['--databases', '4', ...args] });
      const result = await cluster.cli('server', 'add', small.address, '--group', 1, '--force', '--json');
      expect([...failure(result), result.json.error.hint]).toEqual([
        3,
        'incompatible-replica',
        'restart it with databases 16',
      ]);
      expect((await groupOf(cluster)).servers).toHaveLength(1);
    }
  });
});

test('the hints lead from a dead only server to a new master, and name the slots that lose their data', async () => {
  const cluster = await startCluster({ servers: 'redis', ...FOLDER });
  const [old, spare] = [cluster.servers[0]!, await startRedis()];
  await spare.client().set('from a backup', 1);
  await old.kill();
  const removal = await cluster.cli('server', 'remove', old.address, '--force', '--json');
  const unforced = await cluster.cli('server', 'add', spare.address, '--group', 1, '--json');
  for (const { json } of [removal, unforced, await cluster.cli('check', '--json')]) {
    expect(json.error.hint).toMatch(
      /1,?024 slots \(0-1023\).*server add \S+ --group 1 --force, then: .*promote \S+ --force/,
    );
  }

  const added = succeeded(await follow(cluster, unforced.json.error.hint));
  expect(succeeded(await follow(cluster, unforced.json.error.hint)).json.changed).toBe(false);
  expect(succeeded(await follow(cluster, added.stderr.trim())).stderr).toMatch(
    /data of 1,?024 slots \(0-1023\) may be lost/,
  );
  succeeded(await cluster.cli('server', 'remove', old.address));
  await expectServing(cluster, spare);
  expect(await cluster.proxies[0]!.client().get('from a backup')).toBe('1');
});

test('a promotion that could not finish is refused before its first step', async () => {
  const cluster = await startCluster({ servers: 'redis', ...FOLDER });
  const [master, chosen, other] = [
    cluster.servers[0]!,
    await addReplica(cluster, 'redis'),
    await addReplica(cluster, 'redis'),
  ];
  const promote = (...flags: string[]) => cluster.cli('server', 'promote', chosen.address, '--json', ...flags);
  async function expectRefused(code: string, ...flags: string[]) {
    expect(failure(await promote(...flags))).toEqual([3, code]);
    await expectServing(cluster, master);
    await expectReplicating(chosen, master);
  }

  await chosen.client().call('ACL', 'SETUSER', 'default', '-slaveof', '-replicaof');
  await expectRefused('role-fixed', '--force');
  await chosen.client().call('ACL', 'SETUSER', 'default', '+replicaof');
  await other.client().config('SET', 'requirepass', 'another');
  await expectRefused('auth-failed');

  expect(succeeded(await promote('--force')).stderr).toMatch(
    new RegExp(`${other.address} .* not reattached.*codis-admin check`),
  );
  await expectServing(cluster, chosen);
  await expectReplicating(master, chosen);
});

test('a sync never mends the link to a master that came back empty, nor empties a server that a proxy writes to', async () => {
  const cluster = await startCluster({ servers: 'redis', ...FOLDER });
  const proxy = cluster.proxies[0]!;
  await proxy.client().set('kept', 1);
  const replica = await addReplica(cluster, 'redis');
  const sync = (...flags: string[]) => cluster.cli('server', 'sync', replica.address, '--json', ...flags);
  await replica.client().config('SET', 'masterauth', 'wrong');
  await cluster.servers[0]!.restart();
  await expect.poll(async () => (await infoOf(replica)).master_link_status).toBe('down');
  expect(failure(await sync())).toEqual([3, 'server-has-data']);
  expect((await cluster.cli('check', '--json')).json.error.hint).toContain(`server promote ${replica.address} --force`);

  await replica.client().slaveof('NO', 'ONE');
  await proxy.put('fillslots', [{ id: 7, backend_addr: replica.address }]);
  expect(failure(await sync('--force'))).toEqual([3, 'server-in-use']);
  expect(await replica.client().get('kept')).toBe('1');
});

test('a promotion leaves a third server that has writes of its own, and suggests no sync', async () => {
  const cluster = await startCluster({ servers: 'redis', ...FOLDER });
  const [chosen, other] = [await addReplica(cluster, 'redis'), await addReplica(cluster, 'redis')];
  await other.client().slaveof('NO', 'ONE');
  await other.client().set('newest', 1);
  const refusal = await cluster.cli('server', 'promote', other.address);
  const promotion = succeeded(await cluster.cli('server', 'promote', chosen.address));
  const check = await cluster.cli('check');
  expect([refusal.code, check.code, await other.client().get('newest')]).toEqual([3, 5, '1']);
  for (const { stdout, stderr } of [refusal, promotion, check]) expect(stdout + stderr).not.toMatch(/server\s+sync/);
});

test('check suggests no sync with a master that has restarted from an old snapshot', async () => {
  const cluster = await startCluster({ servers: 'redis', ...FOLDER });
  const master = cluster.servers[0]!;
  await master.client().set('counter', 1);
  const replica = await addReplica(cluster, 'redis');
  await master.client().save();
  await master.client().set('counter', 2);
  await expect.poll(() => replica.client().get('counter')).toBe('2');
  await replica.client().config('SET', 'masterauth', 'wrong');
  await master.restart();
  expect(await master.client().get('counter')).toBe('1');
  expect((await cluster.cli('check', '--json')).json.error.hint).toContain(`server remove ${replica.address}`);
});

test('--force asks on a terminal, and nowhere else', async () => {
  const cluster = await startCluster({ servers: 'redis', ...FOLDER });
  const replica = await startRedis();
  const add = ['server', 'add', replica.address, '--group', '1', '--force'];
  await replica.client().set('own', 1);
  expect(await onTerminal(cluster, 'n', ...add)).toMatchObject({
    code: 3,
    shown: expect.stringMatching(/1 key.*Go ahead/s),
  });
  expect(await replica.client().get('own')).toBe('1');
  succeeded(await cluster.cli(...add));
  for (const verb of ['sync', 'promote']) {
    expect((await onTerminal(cluster, 'n', 'server', verb, replica.address, '--force')).code).toBe(3);
    await expectReplicating(replica, cluster.servers[0]!);
    expect((await onTerminal(cluster, 'y', 'server', verb, replica.address, '--force')).code).toBe(0);
  }
  await expectServing(cluster, replica);
});

test.skipIf(!hasRealCodis)(
  'a hung master is replaced, although the proxy waits longer than --timeout for it',
  async () => {
    const proxyOptions = { config: { backend_recv_timeout: '14s' } };
    const cluster = await startCluster({ ...FOLDER, proxyOptions });
    const [master, proxy] = [cluster.servers[0]!, cluster.proxies[0]!];
    await proxy.client().set('kept', 1);
    const [replica, other] = [await addReplica(cluster, 'codis'), await addReplica(cluster, 'codis')];
    master.freeze();
    const inFlight = expect(proxy.connect().get(keyInSlot(5))).rejects.toThrow();

    const { stderr } = succeeded(await cluster.cli('server', 'promote', replica.address, '--force', '--timeout', '2s'));
    expect(stderr).toContain(`waiting for the proxies to give up their requests to ${master.address}`);
    await inFlight;
    await expectServing(cluster, replica);
    await expectReplicating(other, replica);
    expect(await proxy.client().get('kept')).toBe('1');
  },
);

test('a sentinel that takes no scripts watches every group, with a warning', async () => {
  const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem', proxies: 0 });
  const sentinel = await startSentinel();
  const config = configFlag(cluster, 'sentinel_notification_script = "/bin/true"');
  for (const line of [['add', sentinel.address], ['resync']]) {
    expect(succeeded(await cluster.cli('sentinel', ...line, ...config)).stderr).toContain('deny-scripts-reconfig');
  }
  for (const group of [1, 2])
    expect(await watchedMaster(sentinel, cluster, group)).toBe(cluster.servers[group - 1]!.address);
});

test('with --user, replicas and sentinels log in as that user', async () => {
  const cluster = await startCluster({ servers: 'redis', ...FOLDER, auth: 's3cret' });
  const [master, replica] = [cluster.servers[0]!, await startRedis({ password: 's3cret' })];
  for (const server of [master, replica]) {
    await server.client().call('ACL', 'SETUSER', 'admin', 'on', '>s3cret', '~*', '&*', '+@all');
    await server.client().call('ACL', 'SETUSER', 'default', '-@admin');
  }
  const run = async (...args: (string | number)[]) => succeeded(await cluster.cli(...args, '--user', 'admin'));
  await run('server', 'add', replica.address, '--group', 1);
  await run('server', 'promote', replica.address);
  await expectReplicating(master, replica);

  const sentinel = await startSentinel();
  await run('sentinel', 'add', sentinel.address);
  await waitFor(() => sentinel.client().call('SENTINEL', 'failover', `${cluster.product}-1`));
  await expect.poll(async () => (await infoOf(master)).role).toBe('master');
});
