import { beforeAll, beforeEach, describe, expect, test } from 'vitest';
import type { CoordinatorSettings } from '../../src/model/settings.js';
import { ALL_SLOTS } from '../../src/model/slots.js';
import { emptyTopology, withGroup, withJournal, withSlots, type Topology } from '../../src/model/topology.js';
import type { Store } from '../../src/zk-store/store.js';
import { coordinatorOf, uniqueName } from '../support/index.js';
import { startLockHolder } from './lock-holder.js';
import { DASHBOARD_LOCK, rawAccess, storeOn, type Raw } from './raw.js';

const addGroup = (id: number) => (topology: Topology) => ({
  ...topology,
  groups: [...topology.groups, { id, servers: [], promoting: {}, out_of_sync: false }],
});
const assign = (slots: readonly number[], group: number) => (topology: Topology) =>
  withSlots(topology, slots, (slot) => ({ ...slot, group_id: group }));

describe.each(['zookeeper', 'etcd', 'filesystem'] as const)('the store on %s', (kind) => {
  let coordinator: CoordinatorSettings, raw: Raw, store: Store, other: Store, product: string, root: string;
  const lock = async (on = store) => (await on.tryLock(product))!;

  beforeAll(async () => {
    coordinator = await coordinatorOf(kind);
    raw = await rawAccess(coordinator);
    [store, other] = [storeOn(coordinator), storeOn(coordinator)];
  });
  beforeEach(() => {
    product = uniqueName();
    root = `/codis3/${product}`;
  });

  test('reading creates nothing', async () => {
    expect(await store.load(product)).toBeUndefined();
    expect(await store.readLock(product)).toBeUndefined();
    expect(await store.readJodis(product)).toEqual([]);
    expect(await store.listProducts()).not.toContain(product);
    expect(await raw.get(root)).toBeUndefined();
  });

  test('a closed store opens no new connection, which would keep the process alive', async () => {
    const closed = storeOn(coordinator);
    await closed.load(product);
    await closed.close();
    await expect(closed.load(product)).rejects.toMatchObject({ code: 'coordinator-lost' });
  });

  test('a product that is locked but never created leaves no trace', async () => {
    const writer = await lock();
    expect(writer.exists).toBe(false);
    expect(await other.load(product)).toBeUndefined();
    await writer.release();
    expect(await raw.get(root)).toBeUndefined();
  });

  test('an empty directory that was there before the lock stays', async () => {
    await raw.put(`${root}/topom`, DASHBOARD_LOCK);
    await raw.remove(`${root}/topom`);
    await (await lock()).release();
    expect(await raw.get(root)).toBe('');
  });

  test('create writes the slots that have no node, and one update rewrites all 1024', async () => {
    await raw.put(`${root}/slots/slot-0005`, '{"id":5,"group_id":3}');
    const writer = await lock();
    await writer.create();
    expect(await raw.get(`${root}/slots/slot-1023`)).toBe(
      '{\n    "id": 1023,\n    "group_id": 0,\n    "action": {}\n}',
    );
    expect(await other.load(product)).toEqual(assign([5], 3)(emptyTopology(product)));
    expect(await other.listProducts()).toContain(product);

    await writer.update(assign(ALL_SLOTS, 2));
    expect(await other.load(product)).toEqual(assign(ALL_SLOTS, 2)(emptyTopology(product)));
  });

  test('updates run in turn, each on the result of the last, and one that throws stops no other', async () => {
    const writer = await lock();
    const broken = () => expect.unreachable('no such edit');
    const results = await Promise.allSettled([addGroup(2), broken, addGroup(1)].map((edit) => writer.update(edit)));
    expect(results.map(({ status }) => status)).toEqual(['fulfilled', 'rejected', 'fulfilled']);
    expect(writer.exists).toBe(true);
    expect(writer.topology.groups.map(({ id }) => id)).toEqual([1, 2]);
    expect(await other.load(product)).toEqual(writer.topology);

    await writer.update((topology) => ({ ...topology, groups: topology.groups.slice(1) }));
    expect(await raw.get(`${root}/group/group-0001`)).toBeUndefined();
    await writer.update(addGroup(1));
    expect(await other.load(product)).toEqual(writer.topology);
  });

  test('a record that is equal to the stored one is not rewritten', async () => {
    const terse = '{"id":1,"servers":null}';
    await raw.put(`${root}/group/group-0001`, terse);
    await (await lock()).update((topology) => structuredClone(topology));
    expect(await raw.get(`${root}/group/group-0001`)).toBe(terse);
    expect(await raw.get(`${root}/slots`)).toBeUndefined();
  });

  test("a fork's fields keep their place and their digits", async () => {
    const group = (synced: boolean) => `{
    "id": 1,
    "servers": [
        {
            "server": "pika1:9221",
            "datacenter": "北京 \\u003cA\\u0026B\\u003e + 100%",
            "action": {},
            "role": "master",
            "binlog_offset": 18446744073709551615,
            "ratio": 1.50,
            "replica_group": false
        }
    ],
    "promoting": {},
    "out_of_sync": ${synced}
}`;
    await raw.put(`${root}/group/group-0001`, group(false));
    await (await lock()).update((topology) => withGroup(topology, 1, (old) => ({ ...old, out_of_sync: true })));
    expect(await raw.get(`${root}/group/group-0001`)).toBe(group(true));
  });

  test.each([
    ['changed', (path: string) => raw.put(path, '{"id":7,"group_id":9}'), 7, '{"id":7,"group_id":9}'],
    ['deleted', (path: string) => raw.remove(path), 7, undefined],
    ['created', (path: string) => raw.put(path, '{"id":8}'), 8, '{"id":8}'],
  ])('a node that someone else has %s is not overwritten', async (_, meddle, slot, left) => {
    await raw.put(`${root}/slots/slot-0007`, '{"id":7}');
    const writer = await lock();
    await meddle(`${root}/slots/slot-000${slot}`);
    await expect(writer.update(assign([slot], 1))).rejects.toMatchObject({ code: 'metadata-changed' });
    expect(await raw.get(`${root}/slots/slot-000${slot}`)).toBe(left);
    expect(writer.topology.slots[slot]?.group_id).toBe(0);
  });

  test('a slot never names a group that failed to be added, and its group is not removed before it', async () => {
    const writer = await lock();
    await writer.update((topology) => assign([0], 1)(addGroup(1)(topology)));
    await raw.put(`${root}/group/group-0002`, '{"id":2}');
    await expect(writer.update((topology) => assign([1], 2)(addGroup(2)(topology)))).rejects.toThrow();
    expect(await raw.get(`${root}/slots/slot-0001`)).toBeUndefined();
    await raw.put(`${root}/slots/slot-0000`, '{"id":0,"group_id":1}');
    await expect(writer.update((topology) => ({ ...assign([0], 0)(topology), groups: [] }))).rejects.toThrow();
    expect(await raw.get(`${root}/group/group-0001`)).toBeDefined();
  });

  test('corrupt nodes are listed by path, and the rest is read', async () => {
    const nodes = {
      'group/group-0001': '{"id":1}',
      'group/group-0002': '{"id":3}',
      'group/notes/today': 'hello',
      'proxy/proxy-abc': '{"id":1,"token":"def"}',
      sentinel: '{"servers":',
      'slots/slot-0001': '{"id":1,"action":{"state":"paused"}}',
      'slots/backup': 'not a slot',
    };
    for (const [name, text] of Object.entries(nodes)) await raw.put(`${root}/${name}`, text);
    const topology = await store.load(product);
    expect(topology?.groups.map(({ id }) => id)).toEqual([1]);
    expect(topology?.corrupt).toEqual([
      { path: `${root}/group/group-0002`, reason: 'it holds the record of group-0003' },
      { path: `${root}/group/notes`, reason: 'it is empty' },
      { path: `${root}/proxy/proxy-abc`, reason: 'it holds the record of proxy-def' },
      { path: `${root}/sentinel`, reason: expect.stringContaining('not JSON') },
      { path: `${root}/slots/slot-0001`, reason: expect.stringContaining('action.state must be one of pending') },
    ]);

    const writer = await lock();
    await writer.update(assign([1], 0));
    expect(writer.topology.corrupt).toHaveLength(4);
    expect(await other.load(product)).toEqual(writer.topology);
  });

  test('the journal holds slots as ranges, and is absent when empty', async () => {
    const writer = await lock();
    const copies = [{ source: 1, target: 2, slots: [0, 1, 2, 9], return_trip: true }];
    await writer.update((topology) => withJournal(topology, { copies, drained: [3] }));
    expect(JSON.parse((await raw.get(`${root}/codis-admin`))!).copies[0].slots).toBe('0-2,9');
    expect((await other.load(product))?.journal).toEqual({ version: 1, copies, drained: [3] });
    await writer.update((topology) => withJournal(topology, { copies: [], drained: [] }));
    expect(await raw.get(`${root}/codis-admin`)).toBeUndefined();
  });

  test('a journal in a newer format is reported and never overwritten', async () => {
    await raw.put(`${root}/codis-admin`, '{"version":99}');
    const writer = await lock();
    expect(writer.topology.corrupt[0]?.reason).toContain('upgrade codis-admin');
    await expect(writer.update((topology) => withJournal(topology, { drained: [1] }))).rejects.toThrow('upgrade');
    expect(await raw.get(`${root}/codis-admin`)).toBe('{"version":99}');
  });

  test('removeProduct deletes unknown nodes too, and keeps the lock until the release', async () => {
    await raw.put(`${root}/fork/deep/node`, 'x');
    const writer = await lock();
    await writer.update((topology) => assign([0, 1], 1)(addGroup(1)(topology)));
    await writer.removeProduct();
    expect(writer.exists).toBe(false);
    await writer.confirmLock();
    await writer.release();
    expect(await raw.get(root)).toBeUndefined();
  });

  test('Jodis entries are read from both layouts', async () => {
    await raw.put(`/jodis/${product}/proxy-a`, '{"addr":"p:1","admin":"p:2","token":"a","state":"online"}');
    await raw.put(`/zk/codis/db_${product}/proxy/b`, 'garbage');
    expect(await store.readJodis(product)).toEqual([
      { path: `/jodis/${product}/proxy-a`, token: 'a', adminAddress: 'p:2', proxyAddress: 'p:1' },
      { path: `/zk/codis/db_${product}/proxy/b`, token: '', adminAddress: '', proxyAddress: '' },
    ]);
  });

  test('one of several runs gets the lock, and the next gets it after the release', async () => {
    const writers = await Promise.all([store, other, store, other].map(lock));
    expect(writers.filter(Boolean)).toHaveLength(1);
    expect(await other.readLock(product)).toMatchObject({ kind: 'codis-admin', pid: process.pid, alive: true });
    await writers.find(Boolean)?.release();
    expect(await lock(other)).toBeDefined();
  });

  test("a dashboard's lock, or an unreadable one, is never taken over, but can be removed", async () => {
    const dashboard = {
      kind: 'dashboard',
      adminAddress: '127.0.0.1:21080',
      startedAt: new Date('2024-05-01T09:15:57.427Z'),
    };
    for (const [text, owner] of [
      [DASHBOARD_LOCK, dashboard],
      ['', { kind: 'unknown' }],
    ] as const) {
      await raw.put(`${root}/topom`, text);
      expect(await lock()).toBeUndefined();
      const found = (await store.readLock(product))!;
      expect(found).toMatchObject(owner);
      expect(found.alive).toBeUndefined();
      expect(await store.removeLock(product, found)).toBe(true);
      expect(await store.readLock(product)).toBeUndefined();
    }
  });

  test('removeLock spares the lock of a dashboard that has restarted since the inspection', async () => {
    await raw.put(`${root}/topom`, DASHBOARD_LOCK);
    const inspected = (await store.readLock(product))!;
    await raw.remove(`${root}/topom`);
    await raw.put(`${root}/topom`, DASHBOARD_LOCK.replace('17:15:57', '18:00:00'));
    expect(await store.removeLock(product, inspected)).toBe(false);
    expect(await store.readLock(product)).toBeDefined();
  });

  test('a run whose lock was removed writes nothing, spares its successor, and recovers after it', async () => {
    const writer = await lock();
    await other.removeLock(product, (await other.readLock(product))!);
    const successor = await lock(other);
    await expect(writer.update(addGroup(1))).rejects.toMatchObject({ code: 'coordinator-lost' });
    await expect(writer.confirmLock()).rejects.toMatchObject({ code: 'coordinator-lost' });
    expect(await writer.recover()).toBe(false);
    await writer.release();

    await successor.update(addGroup(2));
    await successor.release();
    expect(await writer.recover()).toBe(true);
    expect(writer.topology.groups.map(({ id }) => id)).toEqual([2]);
    await writer.update(addGroup(1));
  });

  test('a run notices that a dashboard has taken the place of its lock', async () => {
    const writer = await lock();
    await raw.remove(`${root}/topom`);
    await raw.put(`${root}/topom`, DASHBOARD_LOCK);
    await expect(writer.confirmLock()).rejects.toMatchObject({ code: 'coordinator-lost' });
    await writer.release();
    expect(await raw.get(`${root}/topom`)).toBe(DASHBOARD_LOCK);
  });

  test.runIf(process.platform === 'linux')(
    'exactly one of several processes takes over from a killed run',
    async () => {
      const holders = Array.from({ length: 4 }, () => startLockHolder(coordinator));
      await Promise.all(holders.map(({ ask }) => ask('list')));
      while (holders.length > 0) {
        const answers = await Promise.all(holders.map(({ ask }) => ask(`lock ${product}`)));
        expect(answers.toSorted()).toEqual([...Array(holders.length - 1).fill('false'), 'true']);
        const [winner] = holders.splice(answers.indexOf('true'), 1);
        expect(await winner!.ask('confirm')).toBe('true');
        await winner!.kill();
      }
    },
  );

  test('a dead pid proves nothing from another host or pid namespace', async () => {
    const holder = startLockHolder(coordinator);
    await holder.ask(`lock ${product}`);
    const topom = JSON.parse((await raw.get(`${root}/topom`))!);
    await holder.kill();
    for (const difference of [{ hostname: 'elsewhere' }, { pid_namespace: 'pid:[1]' }]) {
      await raw.put(`${root}/topom`, JSON.stringify({ ...topom, ...difference }));
      expect(await lock()).toBeUndefined();
    }
  });

  test.runIf(process.platform === 'linux')(
    'a pid that another process has since been given counts as gone',
    async () => {
      await lock();
      const topom = JSON.parse((await raw.get(`${root}/topom`))!);
      await raw.put(`${root}/topom`, JSON.stringify({ ...topom, start_ticks: '1' }));
      expect(await lock(other)).toBeDefined();
    },
  );
});
