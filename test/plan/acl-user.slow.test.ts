/** The `default` user, which the proxies need, may run only data commands. */
import { Redis } from 'ioredis';
import { beforeAll, expect, test } from 'vitest';
import {
  type Cluster,
  expectKeysInPlace,
  keyInSlot,
  loadMixedKeys,
  onCleanup,
  portOf,
  runInProcess,
  type Server,
  snapshot,
  startCluster,
  startSentinel,
  startServer,
  succeeded,
} from '../support/index.js';

const AUTH = 's3cret';
const DATA_ONLY = ['-@admin', '-@dangerous', '-@scripting'];
const admins = new Map<Server, Redis>();
let cluster: Cluster;

const asUser = (...args: (string | number)[]) => cluster.cli(...args, '--user', 'ops');

async function restrict(server: Server) {
  await server.client().call('ACL', 'SETUSER', 'ops', 'on', `>${AUTH}`, '~*', '&*', '+@all');
  const admin = new Redis({ host: '127.0.0.1', port: portOf(server.address), username: 'ops', password: AUTH });
  onCleanup(() => admin.disconnect());
  admins.set(server, admin);
  await admin.call('ACL', 'SETUSER', 'default', ...DATA_ONLY);
  return server;
}

/** The harness reads keys as `default`. */
async function unrestricted<T>(work: () => Promise<T>): Promise<T> {
  const grant = (rules: string[]) =>
    Promise.all([...admins.values()].map((admin) => admin.call('ACL', 'SETUSER', 'default', ...rules)));
  await grant(['+@all']);
  return work().finally(() => grant(DATA_ONLY));
}

beforeAll(async () => {
  cluster = await startCluster({ servers: 'redis', auth: AUTH, coordinator: 'filesystem' });
  await loadMixedKeys(cluster.proxies[0]!, 500, { streams: true });
  // Large enough to go in parts.
  await cluster.proxies[0]!.client().set(keyInSlot(7, 'large'), 'x'.repeat(3_000_000));
  await Promise.all(cluster.servers.map(restrict));
});

test('without the user, or with a wrong one, nothing moves and the hint says why', async () => {
  const move = ['slot-migrate', '--slots', '0-63', '--target', 2, '--yes'];
  const bare = await cluster.cli(...move);
  expect(bare.code).not.toBe(0);
  expect(bare.stderr).toMatch(/hint: .*--user/);
  const wrong = await cluster.cli(...move, '--user', 'hunter2');
  expect(wrong).toMatchObject({ code: 3, stderr: expect.stringMatching(/hint: .*--user/) });
  expect(wrong.stderr).not.toContain('hunter2');
});

test('slots move as the user, with a value that goes in parts', async () => {
  const before = await unrestricted(() => snapshot(cluster));
  succeeded(await asUser('slot-migrate', '--slots', '0-511', '--target', 2, '--yes'));
  await unrestricted(() => expectKeysInPlace(cluster, before));
  expect(await admins.get(cluster.servers[1]!)!.info('commandstats')).toContain('cmdstat_setrange');
});

test.for([
  'status',
  'check --deep',
  'slots --top 3',
  'key big',
  'key hot --duration 200ms',
  'rebalance --by memory --dry-run',
])('%s takes the user from CODIS_USER', async (line) => {
  const result = succeeded(await runInProcess(line.split(' '), { env: { ...cluster.env, CODIS_USER: 'ops' } }));
  expect(result.stdout + result.stderr).not.toMatch(/NOPERM|unreachable/);
});

test('a codis-server, which has no users, can be in the same product', async () => {
  const old = await startServer('codis', { password: AUTH });
  succeeded(await asUser('group', 'add', 3));
  succeeded(await asUser('server', 'add', old.address, '--group', 3));
  succeeded(await asUser('group', 'remove', 3, '--force', '--yes'));
});

test('a replica logs in as the user, and can be promoted', async () => {
  const replica = await restrict(await startServer('redis', { password: AUTH }));
  succeeded(await asUser('server', 'add', replica.address, '--group', 2));
  succeeded(await asUser('server', 'promote', replica.address, '--yes'));
  const oldMaster = admins.get(cluster.servers[1]!)!;
  await expect.poll(() => oldMaster.info('replication')).toContain('master_link_status:up');
  expect(await cluster.proxies[0]!.client().strlen(keyInSlot(7, 'large'))).toBe(3_000_000);
});

test('a sentinel logs in as the user, and so finds the replica', async () => {
  const sentinel = await startSentinel();
  succeeded(await asUser('sentinel', 'add', sentinel.address));
  const replicas = () => sentinel.client().call('SENTINEL', 'SLAVES', `${cluster.product}-2`);
  await expect.poll(replicas).toHaveLength(1);
});
