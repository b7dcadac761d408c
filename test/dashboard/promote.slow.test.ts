import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import type { ClientRequest } from 'node:http';
import { afterEach, expect, test } from 'vitest';
import {
  hasRealCodis,
  keyInSlot,
  type Server,
  startCodisServer,
  startRelay,
  startSentinel,
  startTraffic,
  succeeded,
  waitFor,
} from '../support/index.js';
import { addReplica, addSentinels, failOver, failure } from '../replication/support.js';
import { type DashboardCluster, startBesideDashboard } from './support.js';

let cluster: DashboardCluster;
afterEach(() => cluster.stop());

async function startPair(): Promise<[master: Server, replica: Server]> {
  cluster = await startBesideDashboard({ groups: 1, proxies: 2, auth: 'test-password' });
  const replica = await startCodisServer({ password: cluster.auth });
  cluster.servers.push(replica);
  succeeded(await cluster.cli('server', 'add', replica.address, '--group', 1));
  return [cluster.servers[0]!, replica];
}

const members = async () => (await cluster.stats()).group.models[0].servers.map(({ server }: any) => server);
const isLocked = async () => (await cluster.proxies[0]!.routes())[0]!.locked === true;

test('a promotion under traffic loses no write, and reattaches the old master with its reads', async () => {
  const [master, replica] = await startPair();
  const traffic = startTraffic(cluster.proxies);
  await traffic.progress();
  succeeded(await cluster.cli('server', 'promote', replica.address, '--yes'));
  await traffic.progress();
  expect(await traffic.stop()).toMatchObject({ wrong: [] });
  expect(await members()).toEqual([replica.address, master.address]);
  expect(await master.connect().info('replication')).toContain('master_link_status:up');

  succeeded(await cluster.cli('server', 'replica-reads', replica.address, 'on'));
  succeeded(await cluster.viaFlag('server', 'promote', master.address, '--yes'));
  const [route] = await cluster.proxies[0]!.routes();
  expect(route).toMatchObject({ backend_addr: master.address, replica_groups: [[replica.address]] });
  expect((await cluster.cli('server', 'promote', master.address, '--json')).json.changed).toBe(false);
});

test('a replica that lags loses no write', async () => {
  const [master, replica] = await startPair();
  const stream = await startRelay(master.address);
  await replica.connect().slaveof('127.0.0.1', Number(stream.address.split(':')[1]));
  await waitFor(async () => (await replica.connect().info('replication')).includes('master_link_status:up'));
  // Each part of the stream is passed on with the first that comes half a second later, at the latest a PING.
  await master.client().config('SET', 'repl-ping-slave-period', 1);
  const delayed: { data: Buffer; due: number }[] = [];
  stream.intercept(({ from, data, connection }) => {
    if (from === 'client' || connection > 0) return 'pass';
    delayed.push({ data, due: Date.now() + 500 });
    const ripe = delayed.splice(0, delayed.filter(({ due }) => due <= Date.now()).length);
    return Buffer.concat(ripe.map((part) => part.data));
  });
  const traffic = startTraffic(cluster.proxies);
  await traffic.progress();
  succeeded(await cluster.cli('server', 'promote', replica.address, '--yes', '--timeout', '30s'));
  expect(await traffic.stop()).toMatchObject({ wrong: [] });
  expect(await isLocked()).toBe(false);
});

test('a promotion that was killed under its lock is finished by running it again', async () => {
  const [, replica] = await startPair();
  const [route] = await cluster.proxies[0]!.routes();
  await cluster.proxies[0]!.put('fillslots', [{ ...route, locked: true }]);
  succeeded(await cluster.cli('server', 'promote', replica.address, '--yes'));
  expect([await isLocked(), (await members())[0]]).toEqual([false, replica.address]);
});

test("a busy process that sees the dashboard's reply before the close of its own connection goes on", async () => {
  cluster = await startBesideDashboard({ groups: 1, proxies: 0, assign: {} });
  const replica = await addReplica(cluster, 'codis');
  let stalls = 0;
  function stallAfterPromote(message: unknown): void {
    const { request } = message as { request: ClientRequest };
    if (!request.path.includes('group/promote')) return;
    request.once('finish', () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1500) && stalls++);
  }
  subscribe('http.client.request.start', stallAfterPromote);
  const result = await cluster.cli('server', 'promote', replica.address, '--yes');
  unsubscribe('http.client.request.start', stallAfterPromote);
  succeeded(result);
  expect([stalls, (await members())[0]]).toEqual([1, replica.address]);
});

test('roles that were swapped by hand are recorded', async () => {
  const [master, replica] = await startPair();
  await replica.connect().slaveof('NO', 'ONE');
  await master.connect().slaveof('127.0.0.1', replica.port);
  succeeded(await cluster.cli('server', 'promote', replica.address, '--yes'));
  expect(await members()).toEqual([replica.address, master.address]);
  expect((await cluster.proxies[0]!.routes())[0]!.backend_addr).toBe(replica.address);
});

test('a rerun leaves a detached server that has writes of its own', async () => {
  const [master, replica] = await startPair();
  await master.client().set('shared', 1);
  await replica.connect().slaveof('NO', 'ONE');
  await replica.connect().set('newest', 1);
  const { stderr } = succeeded(await cluster.cli('server', 'promote', master.address, '--yes'));
  expect([stderr, await replica.connect().get('newest')]).toEqual([expect.stringContaining('not reattached'), '1']);
});

test('a dead master is replaced only with --force', async () => {
  const [master, replica] = await startPair();
  await cluster.proxies[0]!.client().set(keyInSlot(0), 'kept');
  await waitFor(async () => (await replica.connect().get(keyInSlot(0))) === 'kept');
  await master.kill();
  expect((await cluster.cli('server', 'promote', replica.address, '--yes')).code).toBe(3);
  const { stderr } = succeeded(await cluster.cli('server', 'promote', replica.address, '--force', '--yes'));
  expect(stderr).toContain('not reattached');
  expect(await waitFor(() => cluster.proxies[0]!.client().get(keyInSlot(0)))).toBe('kept');
});

test.skipIf(!hasRealCodis)('the sentinels watch the new master', async () => {
  const [, replica] = await startPair();
  const sentinel = await startSentinel();
  succeeded(await cluster.cli('sentinel', 'add', sentinel.address));
  succeeded(await cluster.cli('server', 'promote', replica.address, '--yes'));
  const watched = await sentinel.client().call('SENTINEL', 'get-master-addr-by-name', `${cluster.product}-1`);
  expect(watched).toEqual(['127.0.0.1', String(replica.port)]);
  expect((await cluster.stats()).sentinels.model.out_of_sync).toBe(false);
});

test.skipIf(!hasRealCodis)(
  'a failover that the dashboard has not recorded is never undone, and is adopted',
  async () => {
    cluster = await startBesideDashboard({ groups: 1 });
    const [sentinel] = await addSentinels(cluster, 1);
    // A dashboard never records a server that is not in the group.
    const [elected, other] = [await startCodisServer(), await startCodisServer()];
    await failOver(cluster, sentinel!, elected);
    for (const noun of ['group', 'proxy']) {
      expect.soft(failure(await cluster.cli(noun, 'resync', '--json'))).toEqual([3, 'failover-unrecorded']);
    }
    succeeded(await cluster.cli('group', 'add', 2));
    const added = await cluster.cli('server', 'add', other.address, '--group', 2, '--json');
    expect.soft(failure(added)).toEqual([1, 'failover-unrecorded']);

    succeeded(await cluster.cli('server', 'promote', elected.address));
    expect((await cluster.proxies[0]!.routes())[0]!.backend_addr).toBe(elected.address);
  },
);
