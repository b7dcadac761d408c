/** Each edit through a dashboard, with a call cut: ours to the dashboard, or the dashboard's to a proxy, server or sentinel. */
import { afterAll, afterEach, beforeAll, describe, expect, test } from 'vitest';
import {
  addReplica,
  expectReplicating,
  expectServing,
  failure,
  infoOf,
  watchedMaster,
} from '../replication/support.js';
import {
  type CliArgs,
  hasRealCodis,
  keyInSlot,
  type Proxy,
  type Relay,
  runInProcess,
  type Server,
  startCodisServer,
  startProxy,
  startRelay,
  startSentinel,
  startTraffic,
  succeeded,
  waitFor,
} from '../support/index.js';
import { reservePort } from '../support/ports.js';
import { startWatched, type Watched } from './cuts.js';
import { type DashboardCluster, ownersOf, resyncGroup, startBesideDashboard } from './support.js';

describe('our call to the dashboard', () => {
  let cluster: DashboardCluster;
  let relay: Relay;
  let master: Server;
  let replica: Server;
  beforeAll(async () => {
    cluster = await startBesideDashboard({ proxies: 2 });
    relay = await startRelay(cluster.dashboard.address);
    [master, replica] = [cluster.servers[0]!, await addReplica(cluster, 'codis')];
  });
  afterEach(() => relay.intercept());
  afterAll(() => cluster.stop());

  const viaRelay = (...args: CliArgs) => runInProcess([`--dashboard=${relay.address}`, ...args]);
  const promote = () => viaRelay('server', 'promote', replica.address, '--yes', '--json');
  const swap = () => ([master, replica] = [replica, master]);

  test.for([
    ['cut', 3],
    ['pass-then-cut', 4],
  ] as const)('is made good after a %s', async ([verdict, group]) => {
    const [server, proxy] = await Promise.all([startCodisServer(), startProxy(cluster)]);
    const seen = new Set<string>();
    relay.intercept(({ text }) => {
      const path = /^PUT (\S+)/.exec(text)?.[1];
      if (path === undefined || seen.has(path)) return 'pass';
      seen.add(path);
      return verdict;
    });
    async function edit(...args: CliArgs): Promise<void> {
      seen.clear();
      succeeded(await viaRelay(...args));
      expect(seen.size).toBeGreaterThan(0);
    }
    await edit('group', 'add', group);
    await edit('server', 'add', server.address, '--group', group);
    await edit('proxy', 'add', proxy.adminAddress);
    await edit('slot-init', '--slots', 7, '--group', group, '--yes');
    expect((await proxy.routes())[7]).toMatchObject({ backend_addr: server.address });
    await edit('slot-init', '--slots', 7, '--group', 1, '--yes');
    await edit('proxy', 'remove', proxy.adminAddress, '--yes');
    await waitFor(() => !proxy.running);
    await edit('group', 'remove', group, '--yes');
    await edit('server', 'promote', replica.address, '--yes');
    swap();
    await expectServing(cluster, master);
    await expectReplicating(replica, master);
    expect((await cluster.topology()).groups.map(({ id }) => id)).toEqual([1, 2]);
  });

  test('fails an edit that it answers with OK and does not make', async () => {
    relay.intercept(({ text }) =>
      text.startsWith('PUT') ? Buffer.from('GET /api/topom/model HTTP/1.1\r\nHost: x\r\n\r\n') : 'pass',
    );
    expect(failure(await viaRelay('group', 'add', 9, '--json'))).toEqual([1, 'metadata-changed']);
  });

  test('never gets through in a promotion: the new master serves, and a push of the old routes loses no write', async () => {
    relay.intercept(({ text }) => (text.includes('group/promote') ? 'cut' : 'pass'));
    const traffic = startTraffic(cluster.proxies);
    await traffic.progress();
    const { code, json } = await promote();
    expect([code, json.error.hint]).toEqual([1, expect.stringContaining(`server promote ${replica.address}`)]);
    await traffic.progress();
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });

    await resyncGroup(cluster, 1);
    await expect(cluster.proxies[0]!.client().set('refused', 1)).rejects.toThrow(/READONLY|LOADING/);
    relay.intercept();
    succeeded(await promote());
    swap();
    await expectServing(cluster, master);
  });

  test('is refused in a promotion, which turns back', async () => {
    // The dashboard is asked for a group that it does not have.
    relay.intercept(({ text }) => Buffer.from(text.replace(/(group\/promote\/\w+)\/1\//, '$1/9/'), 'latin1'));
    const traffic = startTraffic(cluster.proxies);
    await traffic.progress();
    expect(failure(await promote())).toEqual([1, 'dashboard-error']);
    await traffic.progress();
    expect(await traffic.stop()).toMatchObject({ wrong: [] });
    await expectServing(cluster, master);
    await waitFor(async () => (await infoOf(replica)).master_link_status === 'up');
    await expectReplicating(replica, master);
  });

  test("a promotion turns back when the dashboard's own push has ended its lock", async () => {
    let acknowledged: string | undefined;
    relay.intercept(async ({ from }) => {
      if (from === 'server' || acknowledged || !(await cluster.proxies[0]!.routes())[0]!.locked) return;
      await resyncGroup(cluster, 1);
      acknowledged = await cluster.proxies[0]!.client().set('late', 1);
    });
    expect([failure(await promote()), acknowledged]).toEqual([[1, 'lock-broken'], 'OK']);
    await expectServing(cluster, master);
    expect(await cluster.proxies[0]!.client().get('late')).toBe('1');
  });

  test('a promotion that was killed between its two REPLICAOFs is finished by running it again', async () => {
    await waitFor(
      async () => (await replica.client().get('late')) === '1' && (await infoOf(replica)).master_link_status === 'up',
    );
    await master.client().slaveof('127.0.0.1', replica.port);
    succeeded(await promote());
    swap();
    await expectServing(cluster, master);
    expect(await waitFor(() => cluster.proxies[0]!.client().get('late'))).toBe('1');
  });
});

describe("the dashboard's call to a server", () => {
  test('is not needed to attach it, nor to make it the master', async () => {
    const cluster = await startBesideDashboard({ groups: 1 });
    const [master, replica] = [cluster.servers[0]!, await startCodisServer()];
    let cuts = 0;
    // Only a dashboard sets a password that is empty already, which it does before each SLAVEOF.
    const relay = await startRelay(replica.address, ({ text }) =>
      /SET\r\n\$10\r\nmasterauth/.test(text) ? (cuts++, 'cut') : 'pass',
    );
    succeeded(await cluster.cli('server', 'add', relay.address, '--group', 1));
    await expectReplicating(replica, master);
    const traffic = startTraffic(cluster.proxies);
    await traffic.progress();
    succeeded(await cluster.cli('server', 'promote', relay.address, '--yes'));
    await traffic.progress();
    expect([await traffic.stop(), cuts]).toMatchObject([{ wrong: [], errors: [] }, 2]);
    await cluster.stop();
  });
});

// The stand-in proxy cannot be registered under another address.
describe.skipIf(!hasRealCodis)("the dashboard's calls to a proxy, all cut,", () => {
  let cluster: DashboardCluster;
  let proxy: Proxy;
  let relay: Relay;
  let cuts = 0;
  beforeAll(async () => {
    cluster = await startBesideDashboard();
    const port = await reservePort();
    relay = await startRelay(`127.0.0.1:${port}`, ({ text }) =>
      /^PUT[^]*Go-http-client/.test(text) ? (cuts++, 'cut') : 'pass',
    );
    proxy = await startProxy({ product: cluster.product, adminPort: port, flags: [`--host-admin=${relay.address}`] });
  });
  afterAll(() => cluster.stop());

  async function edit(...args: CliArgs): Promise<void> {
    cuts = 0;
    succeeded(await cluster.cli(...args));
    expect(cuts).toBeGreaterThan(0);
  }

  test('do not keep it from being added and resynced', async () => {
    await edit('proxy', 'add', relay.address);
    await proxy.put('fillslots', [{ id: 5, locked: true }]);
    await edit('proxy', 'resync');
    expect(await proxy.client().get(keyInSlot(5))).toBeNull();
  });

  test('do not keep slots from being assigned and unlocked', async () => {
    await edit('slot-init', '--slots', '8-9', '--group', 2, '--yes');
    await proxy.client().set(keyInSlot(8), 1);
    expect([await ownersOf(cluster, 8, 9), await cluster.servers[1]!.client().dbsize()]).toEqual([[2], 1]);
  });

  test('do not keep replica reads from being switched', async () => {
    const { address } = await addReplica(cluster, 'codis');
    await edit('server', 'replica-reads', address, 'on');
    expect((await proxy.routes())[0]!.replica_groups).toEqual([[address]]);
    await edit('server', 'replica-reads', address, 'off');
    expect((await proxy.routes())[0]!.replica_groups).toBeUndefined();
  });

  test('turn a promotion back with no write lost', async () => {
    const traffic = startTraffic([proxy, ...cluster.proxies]);
    await traffic.progress();
    const result = await cluster.cli('server', 'promote', cluster.servers[2]!.address, '--yes', '--json');
    await traffic.progress();
    expect([failure(result), await traffic.stop()]).toMatchObject([[1, 'dashboard-error'], { wrong: [] }]);
    expect(await Promise.all([0, 2].map(async (n) => (await infoOf(cluster.servers[n]!)).role))).toEqual([
      'master',
      'slave',
    ]);
  });

  test('do not leave it serving once it is removed, and the promotion can then be finished', async () => {
    await edit('proxy', 'remove', relay.address, '--force', '--yes');
    await waitFor(() => !proxy.running);
    await waitFor(async () => (await infoOf(cluster.servers[2]!)).master_link_status === 'up');
    succeeded(await cluster.cli('server', 'promote', cluster.servers[2]!.address, '--yes'));
    await expectServing(cluster, cluster.servers[2]!);
  });
});

describe.skipIf(!hasRealCodis)("the dashboard's calls to the sentinels", () => {
  let site: Watched;
  beforeAll(async () => void (site = await startWatched(4)));
  afterEach(() => site.onCall());
  afterAll(() => site.cluster.stop());

  const watches = (group: number) =>
    Promise.all(site.sentinels.map((each) => watchedMaster(each, site.cluster, group)));
  const none = [undefined, undefined, undefined];

  /** Runs a command while two of the three miss the dashboard's calls that match. */
  async function cutting(pattern: RegExp, ...args: CliArgs) {
    let cuts = 0;
    site.onCall(({ sentinel, isOurs, text }) =>
      sentinel > 0 && !isOurs && pattern.test(text) ? (cuts++, 'cut') : 'pass',
    );
    const result = await site.cluster.cli(...args);
    expect(cuts).toBeGreaterThan(0);
    return result;
  }

  test('cut after they have ended every watch, leave none missing', async () => {
    succeeded(await cutting(/monitor/, 'group', 'remove', 4, '--yes'));
    expect([await watches(1), await watches(4)]).toEqual([Array(3).fill(site.master.address), none]);
  });

  test('cut before they end a watch, leave none of a removed group', async () => {
    succeeded(await cutting(/masters/, 'group', 'remove', 3, '--yes'));
    expect([await watches(1), await watches(3)]).toEqual([Array(3).fill(site.master.address), none]);
  });

  test('a removal fails, however often it is run, until every sentinel has been read back', async () => {
    const { cluster } = site;
    let isCutOff = false;
    site.onCall(({ sentinel, isOurs, text }) => {
      isCutOff ||= !isOurs && text.includes('remove');
      return sentinel === 2 && isCutOff ? 'cut' : 'pass';
    });
    const remove = () => cluster.cli('group', 'remove', 2, '--yes', '--json');
    for (let run = 0; run < 2; run++) expect(failure(await remove())).toEqual([1, 'sentinel-unreachable']);
    site.onCall();
    succeeded(await remove());
    expect([await watches(1), await watches(2)]).toEqual([Array(3).fill(site.master.address), none]);
    succeeded(await cluster.cli('check'));
  });

  test('cut, leave no sentinel that would take a removed replica back', async () => {
    const known = async (sentinel: Server) =>
      JSON.stringify(await sentinel.client().call('SENTINEL', 'slaves', `${site.cluster.product}-1`));
    for (const sentinel of site.sentinels)
      await waitFor(async () => (await known(sentinel)).includes(site.replica.address));
    succeeded(await cutting(/get-master-addr/, 'server', 'remove', site.replica.address, '--yes'));
    expect(await Promise.all(site.sentinels.map(known))).toEqual(['[]', '[]', '[]']);
  });

  test('cut, fail a resync that cannot clear the mark, but not an addition or a removal', async () => {
    const { cluster, master, relays, sentinels } = site;
    expect(failure(await cutting(/monitor/, 'sentinel', 'resync', '--json'))).toEqual([1, 'dashboard-error']);
    expect(await watches(1)).toEqual(Array(3).fill(master.address));
    const added = await startSentinel();
    succeeded(await cutting(/monitor/, 'sentinel', 'add', added.address));
    expect(await watchedMaster(added, cluster)).toBe(master.address);
    expect((await cluster.proxies[0]!.stats()).sentinels.servers).toContain(added.address);
    succeeded(await cutting(/masters/, 'sentinel', 'remove', relays[2]!.address, '--force', '--yes'));
    expect(await sentinels[2]!.client().call('SENTINEL', 'masters')).toEqual([]);
    expect((await cluster.proxies[0]!.stats()).sentinels.servers).not.toContain(relays[2]!.address);
  });
});
