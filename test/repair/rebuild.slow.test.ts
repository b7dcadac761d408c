import { beforeAll, describe, expect, test } from 'vitest';
import { addReplica, editMetadata, HALVES, splitSlot } from '../inspect/arrange.js';
import { fileOf } from '../zk-store/product.js';
import { rawAccess } from '../zk-store/raw.js';
import {
  type Cluster,
  type CoordinatorKind,
  expectKeysInPlace,
  keyInSlot,
  loadMixedKeys,
  type Server,
  type ServerKind,
  snapshot,
  startCluster,
  startSentinel,
  succeeded,
} from '../support/index.js';
import { withJournal } from '../../src/model/topology.js';

const forget = async (cluster: Cluster) =>
  succeeded(await cluster.cli('product', 'remove', cluster.product, '--force', '--yes'));
const dumpOf = async (cluster: Cluster) => succeeded(await cluster.cli('config', 'dump')).json;
const byProxies = ({ proxies }: Cluster) => proxies.flatMap(({ adminAddress }) => ['--proxy', adminAddress]);
const rebuild = (cluster: Cluster, ...args) => cluster.cli('config', 'rebuild', '--json', '--yes', ...args);
const routeTo = (id: number, server: Server, group: number) => ({
  id,
  backend_addr: server.address,
  backend_addr_group_id: group,
});

describe.each<[ServerKind, CoordinatorKind]>([
  ['codis', 'zookeeper'],
  ['redis', 'filesystem'],
])('a product of %s on %s', (servers, coordinator) => {
  let cluster: Cluster;
  let replica: Server;
  let dump, keys;

  beforeAll(async () => {
    cluster = await startCluster({ servers, coordinator, assign: HALVES, proxies: 2, auth: 'hunter2' });
    await loadMixedKeys(cluster.proxies[0], 3000);
    replica = await addReplica(cluster, servers, 2);
    [dump, keys] = [await dumpOf(cluster), await snapshot(cluster)];
  });

  test('comes back from its proxies as it was, after a question', async () => {
    expect((await forget(cluster)).stderr).toMatch(/keep 3,000 keys.*config rebuild/);
    const asked = await cluster.cli('config', 'rebuild', ...byProxies(cluster));
    expect(asked).toMatchObject({ code: 2, stderr: expect.stringContaining(`${replica.address}    512  512-1023`) });
    expect((await cluster.cli('config', 'dump')).code).toBe(3);
    expect(succeeded(await rebuild(cluster, ...byProxies(cluster))).json).toMatchObject({
      changes: [{ kind: 'rebuild-metadata' }],
      decisions: [],
    });
    expect(await dumpOf(cluster)).toEqual(dump);
    expect((await rebuild(cluster)).json).toMatchObject({ ok: true, changed: false });
  });

  test.each(['restore', 'rebuild'])('has nodes that are not JSON replaced by config %s', async (command) => {
    const raw = await rawAccess(cluster.coordinator);
    const proxy = `proxy/proxy-${cluster.proxies[1].token}`;
    for (const node of ['slots/slot-0007', 'group/group-0002', 'group/junk', proxy, 'sentinel', 'codis-admin']) {
      await raw.put(`/codis3/${cluster.product}/${node}`, '{"id": 7,');
    }
    const args = command === 'restore' ? [fileOf(dump)] : ['--yes', ...byProxies(cluster)];
    expect(succeeded(await cluster.cli('config', command, ...args)).stderr).toContain('slot-0007 is corrupt');
    const { sentinel, ...mended } = await dumpOf(cluster);
    expect([mended, sentinel?.servers]).toEqual([dump, undefined]);
  });

  test('comes back from its keys alone, and shows what it had to decide', async () => {
    const [first, second] = cluster.servers;
    const twice = [keyInSlot(3, 'a'), keyInSlot(3, 'b')];
    await Promise.all([first.client().mset(twice[0], 1, twice[1], 1), second.client().set(twice[0], 'stale')]);
    await forget(cluster);
    const { json } = succeeded(await rebuild(cluster, '--server', first.address, '--server', replica.address));
    expect(json.groups).toMatchObject([{ servers: [first.address] }, { servers: [second.address, replica.address] }]);
    expect(json.decisions).toContainEqual(expect.objectContaining({ doubt: 'claimed-twice', slots: '3', group: 1 }));
    expect(json.decisions).toContainEqual(expect.objectContaining({ doubt: 'empty', group: 2 }));
    await Promise.all([first.client().del(twice), second.client().del(twice)]);
    await expectKeysInPlace(cluster, keys);
    succeeded(await rebuild(cluster, ...byProxies(cluster)));
    expect(await dumpOf(cluster)).toEqual(dump);
  });

  test('is told from a dump that is older than a move, and is put right', async () => {
    succeeded(await cluster.cli('slot-migrate', '--slots', '0-31', '--target', 2));
    expect((await cluster.cli('config', 'restore', fileOf(dump))).code).toBe(3);
    const { json } = succeeded(await cluster.cli('config', 'restore', fileOf(dump), '--force', '--yes', '--json'));
    expect(json.contradictions).toEqual([
      ...cluster.proxies.map(({ adminAddress }) => expect.stringContaining(`${adminAddress} routes 32 slots (0-31)`)),
      expect.stringMatching(/^group 2 holds \d+ keys/),
    ]);
    const copies = [{ source: 1, target: 2, slots: [0, 1, 2] }];
    await editMetadata(cluster, (topology) => withJournal(topology, { copies }));
    expect(succeeded(await rebuild(cluster)).json.groups).toMatchObject([{ slots: '32-511' }, {}]);
    expect((await cluster.topology()).journal.copies).toEqual([]);
    await expectKeysInPlace(cluster, keys);
    succeeded(await cluster.cli('check', '--deep'));
  });

  test('has the keys of a dead master counted on its replica', async () => {
    const [first, second] = cluster.servers;
    await forget(cluster);
    await second.kill();
    const { json, stderr } = succeeded(await rebuild(cluster, '--server', first.address, '--server', replica.address));
    expect(stderr).toContain(`are counted on ${replica.address}`);
    expect(json.groups[1]).toMatchObject({
      servers: [second.address, replica.address],
      slots: expect.stringMatching(/-1023$/),
    });
  });
});

describe('proxies that were left part-way', () => {
  let cluster: Cluster;
  beforeAll(async () => {
    cluster = await startCluster({ coordinator: 'filesystem', assign: HALVES, proxies: 2 });
  });

  test('give a split slot back as a move, and a disputed one to the group with its keys', async () => {
    const [[first, second], [one, other]] = [cluster.servers, cluster.proxies];
    const names = [keyInSlot(5, 'moved'), keyInSlot(5, 'left'), keyInSlot(6)];
    await splitSlot(cluster, 5);
    await Promise.all([second.client().mset(names[0], 0, names[2], 2), first.client().set(names[1], 1)]);
    await one.put('fillslots', [{ ...routeTo(5, first, 1), locked: true }]);
    await other.put('fillslots', [routeTo(6, second, 2)]);
    await forget(cluster);
    expect(succeeded(await rebuild(cluster, ...byProxies(cluster))).json.decisions).toMatchObject([
      { doubt: 'moving', slots: '5', group: 1, target: 2 },
      { doubt: 'proxies-disagree', slots: '6', group: 2 },
    ]);
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    for (const proxy of cluster.proxies) expect(await proxy.client().mget(names)).toEqual(['0', '1', '2']);
  });

  test('keep their sentinels, and follow a master that has become a replica', async () => {
    const [replica, sentinel] = [await addReplica(cluster, 'codis', 1), await startSentinel()];
    succeeded(await cluster.cli('sentinel', 'add', sentinel.address));
    await cluster.proxies[0].put('fillslots', [routeTo(0, replica, 1)]);
    await forget(cluster);
    expect(succeeded(await rebuild(cluster, ...byProxies(cluster))).json).toMatchObject({
      groups: [{ servers: [cluster.servers[0].address, replica.address] }, {}],
      sentinels: [sentinel.address],
      changes: [{}, { kind: 'resync-proxy', address: cluster.proxies[0].adminAddress }],
    });
    succeeded(await cluster.cli('sentinel', 'remove', sentinel.address, '--yes'));

    await replica.client().slaveof('NO', 'ONE');
    await cluster.proxies[0].put('fillslots', [routeTo(0, replica, 1)]);
    expect(await rebuild(cluster)).toMatchObject({ code: 3, json: { error: { code: 'proxies-disagree' } } });
    succeeded(await rebuild(cluster, '--server', cluster.servers[0].address));
  });

  test('are not reopened in silence when they serve nothing, as after a cutover', async () => {
    const dump = await dumpOf(cluster);
    const offline = Array.from({ length: 1024 }, (_, id) => ({ id }));
    for (const proxy of cluster.proxies) await proxy.put('fillslots', offline);
    await forget(cluster);
    const args = [...byProxies(cluster), ...cluster.servers.flatMap(({ address }) => ['--server', address])];
    expect(await rebuild(cluster, ...args)).toMatchObject({ code: 3, json: { error: { code: 'cut-over' } } });
    expect((await cluster.cli('config', 'restore', fileOf(dump), '--dry-run')).stderr).toContain(
      'reopens the old data',
    );
    expect(succeeded(await rebuild(cluster, ...args, '--force')).stderr).toContain('reopens');
    expect(await cluster.proxies[0].client().get(keyInSlot(6))).toBe('2');
  });

  test('are left closed while the journal records a cutover, whatever is forced', async () => {
    const dump = fileOf(await dumpOf(cluster));
    const cutover = { target: cluster.servers[1].address, switched_at: new Date().toISOString(), owners: [] };
    await editMetadata(cluster, (topology) => withJournal(topology, { cutover }));
    for (const line of ['config rebuild --force', `config restore ${dump} --force`, 'key strays --return']) {
      const { code, json } = await cluster.cli(...line.split(' '), '--yes', '--json');
      expect([code, json.error.code], line).toEqual([3, 'cut-over']);
    }
  });
});
