import { appendFileSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, expect, test } from 'vitest';
import {
  addReplica,
  addSentinels,
  expectReplicating,
  expectServing,
  failure,
  groupOf,
  infoOf,
  watchedMaster,
} from '../replication/support.js';
import {
  type CliArgs,
  type ClusterOptions,
  expectKeysInPlace,
  hasRealCodis,
  loadMixedKeys,
  type Server,
  snapshot,
  startCluster,
  startDashboard,
  startRestartProgram,
  startServer,
  startTraffic,
  stopAll,
  succeeded,
  tempDir,
  waitFor,
} from '../support/index.js';

const KIND = hasRealCodis ? 'codis' : 'redis';

afterEach(stopAll);

/** Group 1 has all slots and one replica. No server saves anything, so each comes back empty. */
async function arrange(options: ClusterOptions = {}) {
  const coordinator = hasRealCodis ? 'zookeeper' : 'filesystem';
  const cluster = await startCluster({ servers: KIND, groups: 1, auth: 'open-sesame', coordinator, ...options });
  const replica = await addReplica(cluster, options.servers ?? KIND);
  await loadMixedKeys(cluster.proxies[0]!, 200);
  const keys = await snapshot(cluster);
  const program = await startRestartProgram(cluster);
  const line = (...args: CliArgs): CliArgs => ['server', 'restart', '--exec', program.path, '--yes', '--json', ...args];
  const restart = (...args: CliArgs) => cluster.cli(...line(...args));
  /** Starts clients. The result ends them, and requires that they saw no error and that no key is lost. */
  async function serveClients(): Promise<() => Promise<void>> {
    const traffic = startTraffic(cluster.proxies, { clients: 3, pauseMs: 3 });
    await traffic.progress(50);
    return async () => {
      await traffic.progress(50);
      expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
      await expectKeysInPlace(cluster, keys);
    };
  }
  return { cluster, master: cluster.servers[0]!, replica, program, line, restart, serveClients };
}

const addresses = (servers: Server[]): string[] => servers.map(({ address }) => address);

test.for([
  { sentinels: 0, dashboard: false },
  { sentinels: 3, dashboard: false },
  { sentinels: 0, dashboard: true },
  { sentinels: 3, dashboard: true },
])('restarts every server under clients: %o', async ({ sentinels: count, dashboard }, { skip }) => {
  skip(dashboard && count > 0 && !hasRealCodis, 'the stand-in dashboard has no sentinels');
  const kind = dashboard ? 'codis' : KIND;
  const { cluster, master, replica, program, restart, serveClients } = await arrange({
    ...{ servers: kind, groups: 2, proxies: 2 },
    assign: { 1: '0-511', 2: '512-1023' },
  });
  const master2 = cluster.servers[1]!;
  const [replica2, spare] = [await addReplica(cluster, kind, 2), await addReplica(cluster, kind, 2)];
  const sentinels = await addSentinels(cluster, count);
  if (dashboard) await startDashboard(cluster);
  const roles: string[] = [];
  program.act = async (server) => {
    roles.push((await infoOf(server)).role!);
    await server.restart();
  };
  const expectUnharmed = await serveClients();

  succeeded(await restart('--all'));

  await expectUnharmed();
  expect(addresses(program.calls)).toEqual(addresses([replica, master, replica2, spare, master2]));
  expect(new Set(roles)).toEqual(new Set(['slave']));
  await expectServing(cluster, replica);
  await expectServing(cluster, replica2, 2);
  await expectReplicating(master, replica);
  for (const server of [master2, spare]) await expectReplicating(server, replica2);
  for (const sentinel of sentinels) expect(await watchedMaster(sentinel, cluster)).toBe(replica.address);
  succeeded(await cluster.cli('check', '--deep'));
});

test('stops at a failure with the group served, and a rerun goes on from there', async () => {
  const { cluster, master, replica, program, restart, serveClients } = await arrange();
  const expectUnharmed = await serveClients();
  program.act = (server) => (server === master ? server.kill().then(() => 7) : server.restart());

  const failed = await restart('--all');
  expect(failure(failed)).toEqual([1, 'program-failed']);
  expect(failed.json.error.message).toContain('exited with 7');
  await expectServing(cluster, replica);

  program.act = (server) => server.restart();
  expect(succeeded(await restart('--all')).json.skipped).toEqual([replica.address]);
  expect(addresses(program.calls)).toEqual(addresses([replica, master, master]));
  await expectReplicating(master, replica);
  await expectUnharmed();
  // The run is over, so the same command is a new restart.
  expect(succeeded(await restart('--all', '--dry-run')).json).toMatchObject({ skipped: [], changes: { length: 3 } });
});

test('a rerun after a kill does not restart a server twice', async () => {
  const { cluster, master, replica, program, line, restart, serveClients } = await arrange({
    coordinator: 'filesystem',
  });
  const expectUnharmed = await serveClients();
  const run = cluster.spawn(...line('--group', 1));
  program.act = async (server) => {
    await server.restart();
    if (server === master) run.kill('SIGKILL');
  };
  expect((await run.done).code).toBe(null);
  expect((await infoOf(master)).role).toBe('master');

  succeeded(await restart('--group', 1));
  expect(addresses(program.calls)).toEqual(addresses([replica, master]));
  await expectReplicating(master, replica);
  await expectUnharmed();
});

test.for([
  { dashboard: false, at: 'unwatched' },
  { dashboard: false, at: 'rerouted' },
  { dashboard: true, at: 'unwatched' },
  { dashboard: true, at: 'rerouted' },
])('a rerun finishes a promotion that was killed: %o', async ({ dashboard, at }, { skip }) => {
  skip(dashboard && !hasRealCodis, 'the stand-in dashboard has no sentinels');
  const { cluster, master, replica, program, line, restart, serveClients } = await arrange({
    coordinator: 'filesystem',
  });
  const [sentinel] = await addSentinels(cluster, 1);
  if (dashboard) await startDashboard(cluster);
  const expectUnharmed = await serveClients();
  const run = cluster.spawn(...line('--all'));
  let isKilled = false;
  const isDue = async () =>
    (at === 'unwatched' && (await watchedMaster(sentinel!, cluster)) !== master.address) ||
    (await cluster.proxies[0]!.routes())[0]!.backend_addr === replica.address;
  // However late the kill comes, the run has not ended.
  const restarted: Server[] = [];
  program.act = async (server) => {
    if (server === master && !isKilled) return run.done.then(() => 1);
    restarted.push(server);
    await server.restart();
  };
  while (!(await isDue()));
  run.kill('SIGKILL');
  expect((await run.done).code).toBe(null);
  isKilled = true;

  succeeded(await restart('--all'));
  await expectUnharmed();
  expect(addresses(restarted)).toEqual(addresses([replica, master]));
  await expectServing(cluster, replica);
  await expectReplicating(master, replica);
  expect(await watchedMaster(sentinel!, cluster)).toBe(replica.address);
  succeeded(await cluster.cli('check', '--deep'));
});

test.for(['no dashboard', 'a dashboard'])('no proxy reads from a server while it restarts, with %s', async (mode) => {
  const { cluster, master, replica, program, restart } = await arrange(
    mode === 'a dashboard' ? { servers: 'codis' } : {},
  );
  for (const { address } of [master, replica]) succeeded(await cluster.cli('server', 'replica-reads', address, 'on'));
  if (mode === 'a dashboard') await startDashboard(cluster);
  const traffic = startTraffic(cluster.proxies, { clients: 3, pauseMs: 3 });
  const readers = async () => (await cluster.proxies[0]!.routes())[0]!.replica_groups!.flat().sort();
  const seen: string[][] = [];
  program.act = async (server) => {
    seen.push(await readers());
    await server.restart();
  };
  succeeded(await restart('--all'));
  // A replica's reply may be stale, so only errors count.
  expect((await traffic.stop()).errors).toEqual([]);
  expect(seen).toEqual([[master.address], [replica.address]]);
  expect(await readers()).toEqual(addresses([master, replica]).sort());
});

test.runIf(hasRealCodis)(
  'goes on when each server comes back as a version that the old one cannot follow',
  async () => {
    const { cluster, master, replica, program, restart, serveClients } = await arrange();
    program.act = async (server) => {
      await server.kill();
      const upgraded = await startServer('redis', { port: server.port, password: cluster.auth });
      cluster.servers[cluster.servers.indexOf(server)] = upgraded;
    };
    const expectUnharmed = await serveClients();
    succeeded(await restart('--all'));
    await expectUnharmed();
    await expectReplicating(master, replica);
    expect((await infoOf(master)).redis_version).not.toMatch(/^3\./);
    succeeded(await cluster.cli('check', '--deep'));
  },
);

test('loads what was edited in the config files, and stores the new roles there', async () => {
  const { cluster, master, replica, restart } = await arrange();
  for (const { dir } of cluster.servers) appendFileSync(join(dir, 'server.conf'), 'maxmemory 123456789\n');
  succeeded(await restart('--all'));
  for (const server of cluster.servers) expect((await infoOf(server)).maxmemory).toBe('123456789');
  expect(readFileSync(join(master.dir, 'server.conf'), 'utf8')).toMatch(new RegExp(`of 127.0.0.1 ${replica.port}`));
});

test('does not promote a replica that comes back too small for the keys', async () => {
  const { cluster, master, replica, program, restart } = await arrange();
  await master.client().mset(...Array.from({ length: 100 }, (_, n) => [`big:${n}`, 'x'.repeat(100_000)]).flat());
  const keys = await snapshot([master]);
  appendFileSync(join(replica.dir, 'server.conf'), 'maxmemory 5mb\nmaxmemory-policy allkeys-lru\n');
  expect(failure(await restart('--all'))).toEqual([1, 'replica-too-small']);
  await expectServing(cluster, master);

  succeeded(await cluster.cli('server', 'config', 'set', 'maxmemory', 0));
  succeeded(await restart('--all'));
  expect(addresses(program.calls)).toEqual(addresses([replica, master]));
  await expectKeysInPlace(cluster, keys);
});

test('fails on a program that restarts nothing, and kills one that hangs with its children', async () => {
  const { cluster, master, replica, program, restart } = await arrange();
  program.act = async () => 0;
  expect(failure(await restart(replica.address, '--exec-timeout', '3s'))).toEqual([1, 'restart-stalled']);

  const script = join(tempDir(), 'hang.sh');
  writeFileSync(script, '#!/bin/sh\necho "with $CODIS_AUTH"\nsleep 600 &\necho $! > "$0.pid"\nwait\n', { mode: 0o755 });
  const hung = await restart(replica.address, '--exec', script, '--exec-timeout', '3s');
  expect(failure(hung)).toEqual([1, 'program-failed']);
  expect(hung.json.error.message).toContain('did not end in 3s, and was killed, after printing "with ***"');
  const stateOfChild = () => readFileSync(`/proc/${readFileSync(`${script}.pid`, 'utf8').trim()}/stat`, 'utf8');
  await waitFor(() =>
    Promise.resolve()
      .then(stateOfChild)
      .then((stat) => / Z /.test(stat), Boolean),
  );
  await expectServing(cluster, master);
  await expectReplicating(replica, master);
});

test('keeps the data of a restarted replica if the master has restarted meanwhile', async () => {
  const { master, replica, program, restart } = await arrange();
  program.act = async () => {
    await replica.client().save();
    await master.restart();
    const file = join(replica.dir, 'server.conf');
    writeFileSync(file, readFileSync(file, 'utf8').replace(/^(slave|replica)of .*/m, ''));
    await replica.restart();
  };
  expect(failure(await restart(replica.address))).toEqual([1, 'not-a-master']);
  expect(failure(await restart(replica.address))).toEqual([3, 'replica-not-synced']);
  expect((await snapshot([replica])).size).toBe(200);
});

test('refuses before any change what it cannot do safely', async () => {
  const { cluster, master, replica, program, restart } = await arrange({ groups: 2 });
  const before = await groupOf(cluster);
  expect(failure(await restart('--all'))).toEqual([3, 'no-replica']);
  expect(failure(await restart())).toEqual([2, 'usage']);
  expect(failure(await restart('--all', '--group', 1))).toEqual([2, 'usage']);
  expect(failure(await restart('--group', 9))).toEqual([3, 'group-missing']);
  expect(failure(await restart('--group', 1, '--exec', 'echo a; echo b'))).toEqual([2, 'bad-program']);

  const planned = succeeded(await restart(master.address, '--dry-run')).json.changes;
  expect(planned).toMatchObject([
    { kind: 'promote-server', server: replica.address },
    { kind: 'restart-server', server: master.address, program: program.path },
  ]);

  await master.client().config('SET', 'min-slaves-to-write', 1);
  expect(failure(await restart(replica.address))).toEqual([3, 'replica-unwritable']);
  await master.client().config('SET', 'min-slaves-to-write', 0);
  await replica.client().slaveof('NO', 'ONE');
  expect(failure(await restart('--group', 1))).toEqual([3, 'replica-not-synced']);
  expect([program.calls, await groupOf(cluster)]).toEqual([[], before]);
});
