/** The original's lines, where the dashboard's OK would not be enough. */
import { afterEach, describe, expect, test } from 'vitest';
import { expectOneMaster, startWatched } from '../dashboard/cuts.js';
import { type DashboardCluster, startBesideDashboard } from '../dashboard/support.js';
import { addReplica, failure, infoOf, watchedMaster } from '../replication/support.js';
import {
  hasRealCodis,
  runInProcess,
  startCodisServer,
  startProxy,
  startRelay,
  startTraffic,
  succeeded,
  waitFor,
} from '../support/index.js';

const auth = 'test-password';
let cluster: DashboardCluster;
afterEach(() => cluster.stop());

const run = (line: string, dashboard = cluster.dashboard.address) =>
  runInProcess([`--dashboard=${dashboard}`, ...line.split(' ')]);
const recordedMaster = async () => (await cluster.stats()).group.models[0].servers[0].server;
const errorWith = (code: number, text: string) => ({ code, stdout: '', stderr: expect.stringContaining(text) });

test('--promote-server keeps the writes of a live master, and replaces a dead one with no password', async () => {
  cluster = await startBesideDashboard({ groups: 1, auth });
  const [first, second] = [cluster.servers[0]!, await addReplica(cluster, 'codis')];
  const promote = `--promote-server --gid=1 --addr=${second.address}`;
  expect(await run(promote)).toMatchObject(errorWith(1, 'CODIS_AUTH'));
  expect(await run(`--promote-server --gid=2 --addr=${second.address} -a ${auth}`)).toMatchObject({ code: 1 });
  expect(await recordedMaster()).toBe(first.address);

  const traffic = startTraffic(cluster.proxies);
  await traffic.progress();
  expect(succeeded(await run(`${promote} -a ${auth}`)).stdout).toContain(`group-1 [0] ${second.address}`);
  await traffic.progress();
  expect(await traffic.stop()).toMatchObject({ wrong: [] });
  expect(await infoOf(first)).toMatchObject({ role: 'slave', master_link_status: 'up' });
  expect(await run(`${promote} -a ${auth}`)).toMatchObject(errorWith(1, 'already'));

  await second.kill();
  succeeded(await run(`--promote-server --gid=1 --addr=${first.address}`));
  expect([await recordedMaster(), (await infoOf(first)).role]).toEqual([first.address, 'master']);
});

test('--promote-server refuses a replica that lacks writes, until the master is dead', async () => {
  cluster = await startBesideDashboard({ groups: 1 });
  const [master, replica] = [cluster.servers[0]!, await addReplica(cluster, 'codis')];
  await replica.client().call('SLAVEOF', 'NO', 'ONE');
  await cluster.proxies[0]!.client().set('late', 1);
  const promote = `--promote-server --gid=1 --addr=${replica.address}`;
  expect(await run(promote)).toMatchObject(errorWith(1, 'would lose writes'));
  await master.kill();
  expect(succeeded(await run(promote)).stderr).toContain('may be lost');
  expect(await recordedMaster()).toBe(replica.address);
});

test('--promote-server leaves a master that takes writes, although neither this host nor the dashboard sees it', async () => {
  cluster = await startBesideDashboard({ groups: 0, assign: {} });
  const master = await startCodisServer();
  cluster.servers.push(master);
  const relay = await startRelay(master.address);
  succeeded(await cluster.cli('group', 'add', 1));
  succeeded(await cluster.cli('server', 'add', relay.address, '--group', 1));
  succeeded(await cluster.cli('slot-init', '--group', 1));
  const promote = `--promote-server --gid=1 --addr=${(await addReplica(cluster, 'codis')).address}`;
  relay.intercept(({ from, text }) => (from === 'client' && /\bINFO\b/i.test(text) ? 'cut' : 'pass'));
  // A write reaches the replica before each look at a server.
  const dashboard = await startRelay(cluster.dashboard.address, async ({ text }) => {
    if (!text.includes('/group/info/')) return;
    await master.client().incr('writes');
    await waitFor(async () => (await master.client().wait(1, 100)) === 1);
  });
  expect(await run(promote, dashboard.address)).toMatchObject(errorWith(1, 'does not answer this host'));
  expect(await recordedMaster()).toBe(relay.address);
});

test('an OK with no effect fails, and routes that no proxy serves are checked first', async () => {
  cluster = await startBesideDashboard({ auth });
  const [serving, added] = [cluster.proxies[0]!, await startProxy(cluster)];
  const relay = await startRelay(cluster.dashboard.address, ({ text }) =>
    text.startsWith('PUT') ? Buffer.from('GET /api/topom/model HTTP/1.1\r\nHost: x\r\n\r\n') : 'pass',
  );
  const ignored = (line: string) => run(line, relay.address);
  for (const line of ['--create-group --gid=9', '--remove-group --gid=2', '--sentinel-add --addr=127.0.0.1:1']) {
    expect(await ignored(line)).toMatchObject(errorWith(1, 'does not show it'));
  }
  const online = `--online-proxy --addr=${added.adminAddress}`;
  expect(await ignored(online)).toMatchObject(errorWith(1, 'not brought the proxy online'));

  await serving.put('fillslots', [{ id: 5, locked: true }]);
  expect(await ignored('--resync-group --gid=1')).toMatchObject(errorWith(1, 'CODIS_AUTH'));
  succeeded(await ignored(`--resync-group --gid=1 -a ${auth}`));
  expect((await serving.routes())[5]!.locked).toBeFalsy();

  await serving.client().set('kept', 1);
  // A proxy that serves the same routes vouches for them, with no password.
  expect(await run(online)).toMatchObject({ code: 0, stderr: '' });
  for (const { token } of [serving, added]) succeeded(await run(`--remove-proxy --token=${token} --force`));
  const alone = `--online-proxy --addr=${(await startProxy(cluster)).adminAddress}`;
  expect(await run(alone)).toMatchObject(errorWith(3, 'CODIS_AUTH'));
  succeeded(await run(`${alone} -a ${auth}`));
});

// The stand-in dashboard knows no sentinels.
describe.skipIf(!hasRealCodis)('with three sentinels', () => {
  test('each is read back after a promotion, its rerun and a removal', async () => {
    const site = await startWatched();
    const { master, replica, sentinels, relays } = site;
    cluster = site.cluster;
    let cuts = 0;
    site.onCall(({ sentinel, isOurs, text }) =>
      sentinel > 0 && !isOurs && text.includes('get-master-addr-by-name') ? (cuts++, 'cut') : 'pass',
    );
    succeeded(await run(`--promote-server --gid=1 --addr=${replica.address} -a ${auth}`));
    expect(cuts).toBeGreaterThan(0);
    await expectOneMaster(site, replica, master);

    site.onCall(({ sentinel }) => (sentinel === 2 ? 'cut' : 'pass'));
    const rerun = () => cluster.cli('server', 'promote', replica.address, '--yes', '--json');
    expect(failure(await rerun())).toEqual([1, 'sentinel-unreachable']);
    site.onCall();
    succeeded(await rerun());

    cuts = 0;
    site.onCall(({ sentinel, isOurs }) => (sentinel === 2 && !isOurs ? (cuts++, 'cut') : 'pass'));
    succeeded(await run(`--sentinel-del --addr=${relays[2]!.address} --force`));
    expect([cuts > 0, await sentinels[2]!.client().call('SENTINEL', 'masters')]).toEqual([true, []]);
  });

  test('a dead master is replaced with no password, and the watch of an emptied group ends', async () => {
    const site = await startWatched(2);
    const { master, replica, sentinels } = site;
    cluster = site.cluster;
    const watches = (group: number) => Promise.all(sentinels.map((each) => watchedMaster(each, cluster, group)));
    await master.kill();
    succeeded(await run(`--promote-server --gid=1 --addr=${replica.address}`));
    expect(await watches(1)).toEqual(Array(3).fill(replica.address));
    succeeded(await run(`--group-del --gid=1 --addr=${master.address}`));

    expect(await watches(2)).toEqual(Array(3).fill(cluster.servers[1]!.address));
    succeeded(await run(`--group-del --gid=2 --addr=${cluster.servers[1]!.address}`));
    expect(await watches(2)).toEqual([undefined, undefined, undefined]);
  });
});
