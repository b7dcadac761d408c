/** A test for each trap of node-zookeeper-client, against real ZooKeeper. */
import { createHash } from 'node:crypto';
import { beforeAll, beforeEach, expect, test } from 'vitest';
import { withSlots, type Topology } from '../../src/model/topology.js';
import { openStore } from '../../src/zk-store/index.js';
import { portOf, reservePort, sharedZooKeeper, startRelay, startZooKeeper, uniqueName } from '../support/index.js';
import { startLockHolder } from './lock-holder.js';
import { rawAccess, storeOn, zooKeeperCaller, type Raw } from './raw.js';

const LOST = { code: 'coordinator-lost' };
const at = (address: string, auth?: string) => ({ kind: 'zookeeper', address, auth }) as const;
const bump = (slots: number[]) => (topology: Topology) =>
  withSlots(topology, slots, (slot) => ({ ...slot, group_id: slot.group_id + 1 }));

let address: string, raw: Raw, product: string, root: string;
beforeAll(async () => {
  address = await sharedZooKeeper();
  raw = await rawAccess(at(address));
});
beforeEach(() => {
  product = uniqueName();
  root = `/codis3/${product}`;
});

test('a stale write at version 0 fails, and takes its whole transaction with it', async () => {
  const writer = (await storeOn(at(address)).tryLock(product))!;
  await writer.update(bump([1, 2]));
  await raw.put(`${root}/slots/slot-0002`, '{"id":2,"group_id":7}');
  await expect(writer.update(bump([1, 2]))).rejects.toThrow(`someone else wrote ${root}/slots/slot-0002`);
  expect(await raw.get(`${root}/slots/slot-0001`)).toContain('"group_id": 1');
});

test('a dead port and a silent server fail by name', async () => {
  const dead = `127.0.0.1:${await reservePort()}`;
  const silent = (await startRelay(address, () => 'hold')).address;
  await expect(storeOn(at(dead)).listProducts()).rejects.toMatchObject({
    ...LOST,
    message: expect.stringContaining('ECONNREFUSED'),
  });
  await expect(storeOn(at(silent), 200).listProducts()).rejects.toThrow(`${silent}: no answer in 200ms`);
});

test('dead and silent hosts are passed over, in a list with spaces and IPv6', async () => {
  const silent = (await startRelay(address, () => 'hold')).address;
  await raw.put(`${root}/sentinel`, '{}');
  const hosts = ` [::1]:${await reservePort()} , ${silent}, localhost:${portOf(address)},`;
  expect(await storeOn(at(hosts), 5000).listProducts()).toContain(product);
});

test.each(['zk:99999', 'zk:port', '::1:2181', ',', 'zk:2181/a//b', 'zk:2181/..', 'a:1/x,b:1/x', 'zk://a:1'])(
  'the address %s is a usage error',
  (bad) => expect(() => openStore(at(bad), 1000)).toThrow(expect.objectContaining({ kind: 'usage' })),
);

test('a reply that is not ZooKeeper is an error, not a crash', async () => {
  const relay = await startRelay(address, ({ from }) => (from === 'server' ? Buffer.from([0, 0, 0, 1, 0]) : 'pass'));
  await expect(storeOn(at(relay.address)).listProducts()).rejects.toThrow('not from a ZooKeeper server');
});

test.each([
  ['before it arrives', 'cut', 1],
  ['after it is applied', 'pass-then-cut', 2],
] as const)('a write that is cut %s is never sent again, and recover reads back', async (_, verdict, owner) => {
  const relay = await startRelay(address);
  const writer = (await storeOn(at(relay.address)).tryLock(product))!;
  await writer.update(bump([0]));
  let sent = 0;
  relay.intercept(({ text }) =>
    text.includes('"group_id": 2') && text.includes('topom') ? (sent++, verdict) : 'pass',
  );
  await expect(writer.update(bump([0]))).rejects.toMatchObject(LOST);
  await expect(writer.update(bump([0]))).rejects.toMatchObject(LOST);
  await expect.poll(() => raw.get(`${root}/slots/slot-0000`)).toContain(`"group_id": ${owner}`);

  // The old session still holds the lock.
  expect(await writer.recover()).toBe(true);
  expect(writer.topology.slots[0]?.group_id).toBe(owner);
  expect(sent).toBe(1);
});

test('a lock whose creation got no reply is not left behind', async () => {
  const relay = await startRelay(address, ({ from, text }) =>
    from === 'client' && text.includes('"owner"') ? 'pass-then-cut' : 'pass',
  );
  await expect(storeOn(at(relay.address)).tryLock(product)).rejects.toMatchObject(LOST);
  expect(await raw.get(root)).toBeUndefined();
});

test('a reply that is cut in the middle does not spoil the next connection', async () => {
  await raw.put(`${root}/sentinel`, '{"servers":["sentinel:1"]}');
  const relay = await startRelay(address, ({ text, data, connection }) => {
    if (connection > 0 || !text.includes('sentinel:1')) return 'pass';
    setImmediate(relay.cutAll);
    return data.subarray(0, text.indexOf('sentinel:1'));
  });
  const store = storeOn(at(relay.address));
  await expect(store.load(product)).rejects.toMatchObject(LOST);
  expect((await store.load(product))?.sentinels.servers).toEqual(['sentinel:1']);
});

test("the lock of a frozen run lapses, and the run finds out when it wakes; an idle run's lock stays", async () => {
  const idle = (await storeOn(at(address)).tryLock(uniqueName()))!;
  const holder = startLockHolder(at(address));
  await holder.ask(`lock ${product}`);
  holder.child.kill('SIGSTOP');
  await expect.poll(() => raw.get(`${root}/topom`), { interval: 250 }).toBeUndefined();
  holder.child.kill('SIGCONT');
  expect(await holder.ask('confirm')).toBe('coordinator-lost');
  await idle.confirmLock();
});

test('a server that stops answering does not keep the process alive', async () => {
  const relay = await startRelay(address);
  const holder = startLockHolder(at(relay.address));
  expect(await holder.ask('list')).toBe('true');
  relay.intercept(() => 'hold');
  expect(await holder.finish()).toBe(0);
});

test('a transaction past 1 MB is refused, and is not taken for an outage', async () => {
  const writer = (await storeOn(at(address)).tryLock(product))!;
  const bloat = (topology: Topology) => withSlots(topology, [0], (slot) => ({ ...slot, note: 'x'.repeat(2 ** 20) }));
  await expect(writer.update(bloat)).rejects.toMatchObject({ code: 'change-too-large' });
  await writer.confirmLock();
});

test.each([undefined, 'codis:zk:pass'])("under a new chroot, with auth %s, nodes get Codis's ACLs", async (auth) => {
  const chroot = `/${uniqueName()}/nested`;
  const store = storeOn(at(`${address}${chroot}/`, auth));
  expect(await store.listProducts()).toEqual([]);
  expect(await raw.get(chroot)).toBeUndefined();
  await (await store.tryLock(product))!.update(bump([0]));

  const call = await zooKeeperCaller(address, auth);
  const id = auth
    ? { scheme: 'digest', id: `codis:${createHash('sha1').update(auth).digest('base64')}` }
    : { scheme: 'world', id: 'anyone' };
  for (const path of ['', '/codis3', root, `${root}/slots`]) {
    expect(await call('getACL', chroot + path)).toMatchObject([{ permission: 31, id }]);
    expect(await call('exists', chroot + path)).toMatchObject({ dataLength: 0 });
  }
  for (const path of [`${root}/topom`, `${root}/slots/slot-0000`]) {
    expect(await call('getACL', chroot + path)).toMatchObject([{ permission: 19, id }]);
  }
});

test('wrong or missing credentials are named as such', async () => {
  const chrooted = `${address}/${uniqueName()}`;
  await (await storeOn(at(chrooted, 'codis:right')).tryLock(product))!.update(bump([0]));
  for (const auth of ['codis:hunter2', undefined]) {
    const store = storeOn(at(chrooted, auth));
    const denied = { code: 'coordinator-auth', message: expect.not.stringContaining('hunter2') };
    await expect(store.load(product)).rejects.toMatchObject(denied);
    await expect(store.tryLock(product)).rejects.toMatchObject(denied);
  }
});

test('a restart is ridden out, and an exceeded quota is an error that names the path', async () => {
  const server = await startZooKeeper({ jvmArgs: ['-Dzookeeper.enforceQuota=true'] });
  const store = storeOn(at(server.address));
  const writer = (await store.tryLock(product))!;
  await writer.update(bump([0]));
  await server.restart();
  expect((await store.load(product))?.slots[0]?.group_id).toBe(1);
  await expect(writer.confirmLock()).rejects.toMatchObject(LOST);
  expect(await writer.recover()).toBe(true);

  const own = await rawAccess(at(server.address));
  await own.put(`/zookeeper/quota${root}/slots/zookeeper_limits`, 'count=-1,bytes=-1=;countHardLimit=2');
  await own.put(`/zookeeper/quota${root}/slots/zookeeper_stats`, 'count=0,bytes=0');
  await expect(writer.update(bump([1]))).rejects.toThrow(`${root}/slots/slot-0001: its quota is used up`);
  await writer.update(bump([0]));
});
