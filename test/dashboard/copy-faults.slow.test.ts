/** Others can use a dashboard during a copy, its assignment is not atomic, and either side can die. */
import { afterAll, afterEach, beforeAll, describe, expect, test, vi } from 'vitest';
import { slotRange } from '../../src/model/slots.js';
import { ProxyClient } from '../../src/clients/proxy.js';
import { addReplica, addSentinels, failure } from '../replication/support.js';
import { order, startMove, statusWhen } from '../run/support.js';
import {
  type CliProcess,
  expectKeysInPlace,
  hasRealCodis,
  httpCall,
  keyInSlot,
  loadMixedKeys,
  type Snapshot,
  snapshot,
  startTraffic,
  succeeded,
  waitFor,
} from '../support/index.js';
import {
  type DashboardCluster,
  expectAtRest,
  fillSlot,
  lockedSlots,
  ownersOf,
  queuedSlots,
  resyncGroup,
  startBesideDashboard,
  startRelayed,
} from './support.js';

type Relayed = Awaited<ReturnType<typeof startRelayed>>;

const keysOf = async (cluster: DashboardCluster, group: number, slot: number): Promise<number> => {
  const [counts] = (await cluster.servers[group - 1].client().call('SLOTSINFO', slot, 1)) as number[][];
  return counts?.[1] ?? 0;
};

describe('on one cluster', () => {
  let cluster: DashboardCluster;
  let [relay, move, atAssignment] = [] as unknown as [Relayed['relay'], Relayed['move'], Relayed['atAssignment']];
  let nextSlot = 0;
  beforeAll(async () => {
    ({ cluster, relay, move, atAssignment } = await startRelayed({ proxies: 2 }));
    await loadMixedKeys(cluster.proxies[0], 2000);
  });
  afterEach(() => {
    relay.intercept();
    vi.restoreAllMocks();
  });
  afterAll(() => cluster.stop());

  /** Four slots that no other test has used. */
  function freshSlots() {
    const first = (nextSlot += 4);
    return { first, last: first + 3, slots: `${first}-${first + 3}`, ids: slotRange(first, first + 3) };
  }

  async function expectSound(before: Snapshot) {
    await expectAtRest(cluster);
    await expectKeysInPlace(cluster, before);
  }

  describe("a push of the dashboard's that breaks the lock", () => {
    async function startKeys(slot: number) {
      const keys = ['set', 'counter', 'deleted'].map((prefix) => keyInSlot(slot, prefix));
      const client = cluster.proxies[0].client();
      await client.mset(keys.flatMap((key) => [key, 1]));
      async function breakLockAndWrite() {
        expect(await lockedSlots(cluster)).toContain(slot);
        await resyncGroup(cluster, 1);
        await Promise.all([client.set(keys[0], 'new'), client.incr(keys[1]), client.del(keys[2])]);
        expect(await cluster.servers[0].client().mget(keys)).toEqual(['new', '2', null]);
      }
      return { keys, client, breakLockAndWrite };
    }

    test('before the locks are read back makes the wave try again', async () => {
      const { first, slots } = freshSlots();
      const { keys, client, breakLockAndWrite } = await startKeys(first);
      const { fill } = ProxyClient.prototype;
      let locks = 0;
      vi.spyOn(ProxyClient.prototype, 'fill').mockImplementation(async function (this: ProxyClient, routes) {
        await fill.call(this, routes);
        if (routes[0].locked && ++locks === cluster.proxies.length) await breakLockAndWrite();
      });
      expect(succeeded(await cluster.cli(...move(slots, '--verbose'))).stderr).toContain('someone else has unlocked');
      expect(await client.mget(keys)).toEqual(['new', '2', null]);
      await expectAtRest(cluster);
    });

    test('just before the assignment has the late writes carried over', async () => {
      const { first, slots } = freshSlots();
      const { keys, client, breakLockAndWrite } = await startKeys(first);
      const hasFired = atAssignment(breakLockAndWrite);
      succeeded(await cluster.cli(...move(slots)));
      expect([hasFired(), await client.mget(keys)]).toEqual([true, ['new', '2', null]]);
      await expectAtRest(cluster);
    });

    test('keeps both copies of a key that clients then write on the target too', async () => {
      const { first, slots } = freshSlots();
      const { keys, client, breakLockAndWrite } = await startKeys(first);
      let assignment: number | undefined;
      relay.intercept(async ({ from, text, connection }) => {
        if (assignment === undefined && text.includes('/slots/assign/')) {
          assignment = connection;
          await breakLockAndWrite();
        } else if (from === 'server' && connection === assignment) {
          assignment = -1;
          await client.incrby(keys[1], 10);
        }
      });
      expect(failure(await cluster.cli(...move(slots)))).toEqual([1, 'late-write']);
      expect(failure(await cluster.cli('slot-migrate', '--resume', '--json'))).toEqual([1, 'last-copy']);
      expect([await cluster.servers[0].client().get(keys[1]), await client.mget(keys)]).toEqual([
        '2',
        ['new', '11', null],
      ]);

      succeeded(await cluster.cli('key', 'strays', '--slots', slots, '--drop', '--yes'));
      succeeded(await cluster.cli('slot-migrate', '--resume'));
      await expectAtRest(cluster);
    });
  });

  test.for(['cut', 'pass-then-cut'] as const)('an assignment that meets a %s is read back', async (verdict) => {
    const { first, last, slots, ids } = freshSlots();
    const before = await snapshot(cluster);
    const traffic = startTraffic(cluster.proxies, { slots: ids });
    const hasFired = atAssignment(() => verdict);
    succeeded(await cluster.cli(...move(slots)));
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
    expect([hasFired(), await ownersOf(cluster, first, last)]).toEqual([true, [2]]);
    await expectSound(before);
  });

  test('an assignment that may yet arrive keeps its slots locked, and their copies', async () => {
    const { first } = freshSlots();
    await fillSlot(cluster.servers[0], first, 5);
    const before = await snapshot(cluster);
    // This marks the source as out of sync, and a resync of it would end the lock.
    await httpCall('PUT', cluster.dashboard.address, `/api/topom/slots/assign/${cluster.dashboard.xauth}`, [
      { id: 1000, group_id: 1 },
    ]);
    let calls = 0;
    relay.intercept(({ text }) => (!text.includes('/slots/assign/') ? 'pass' : ++calls === 1 ? 'hold' : 'cut'));
    expect(failure(await cluster.cli(...move(`${first}`, '--timeout', '3s')))).toEqual([1, 'switch-unconfirmed']);
    expect([await lockedSlots(cluster), await ownersOf(cluster, first, first)]).toEqual([[first], [1]]);

    relay.release();
    await expect.poll(() => ownersOf(cluster, first, first)).toEqual([2]);
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    await expectSound(before);
  });

  /** Each starts a move, and gives it once it has reached that point. */
  const KILLS: Record<string, (first: number, slots: string) => Promise<CliProcess>> = {
    async 'while it copies'(first, slots) {
      const run = cluster.spawn(...move(slots, '--rate', 2));
      await waitFor(async () => (await keysOf(cluster, 2, first)) > 0);
      return run;
    },
    async 'with its slots locked'(first, slots) {
      const hasFired = atAssignment(() => new Promise(() => {}));
      const run = cluster.spawn(...move(slots, '--timeout', '1m'));
      await waitFor(hasFired);
      expect(await lockedSlots(cluster)).toContain(first);
      return run;
    },
    async 'before it hears of the assignment'(first, slots) {
      let assignment: number | undefined;
      relay.intercept(({ from, text, connection }) => {
        if (text.includes('/slots/assign/')) assignment = connection;
        return from === 'server' && connection === assignment ? new Promise(() => {}) : 'pass';
      });
      const run = cluster.spawn(...move(slots, '--timeout', '1m'));
      await waitFor(async () => (await ownersOf(cluster, first, first)).join() === '2');
      return run;
    },
    async 'while it purges'(first, slots) {
      const keys = await keysOf(cluster, 1, first);
      atAssignment(async () => void (await order(cluster, 'pace', '--rate', 1)));
      const run = cluster.spawn(...move(slots, '--timeout', '1m'));
      await waitFor(async () => (await keysOf(cluster, 1, first)) < keys / 1.5);
      expect(await keysOf(cluster, 1, first)).toBeGreaterThan(0);
      return run;
    },
  };

  describe.for(Object.keys(KILLS))('a run that is killed %s', (moment) => {
    test.for([
      ['--resume', 2],
      ['--abort', 1],
    ] as const)('is ended by %s', async ([flag, owner]) => {
      const { first, last, slots, ids } = freshSlots();
      await fillSlot(cluster.servers[0], first, 60);
      const before = await snapshot(cluster);
      const run = await KILLS[moment](first, slots);
      run.kill('SIGKILL');
      expect((await run.done).code).toBe(null);
      const traffic = startTraffic(cluster.proxies, { slots: ids });

      succeeded(await cluster.cli('slot-migrate', flag, '--rate', 1e6, '--yes'));
      expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
      expect(await ownersOf(cluster, first, last)).toEqual([owner]);
      await expectSound(before);
    });
  });

  describe('the copies that a killed run has left', () => {
    async function killWhileCopying() {
      const fresh = freshSlots();
      await fillSlot(cluster.servers[0], fresh.first, 60);
      const before = await snapshot(cluster);
      const run = await KILLS['while it copies'](fresh.first, fresh.slots);
      run.kill('SIGKILL');
      await run.done;
      return { ...fresh, before };
    }

    test('are a problem, keep the dashboard from being given their slots, and take them out of its queue', async () => {
      const { first, slots, before } = await killWhileCopying();
      const check = await cluster.viaFlag('check', '--json');
      const finding = { code: 'copies-left', severity: 'problem', hint: expect.stringContaining('--resume') };
      expect([check.code, check.json.findings]).toEqual([
        5,
        expect.arrayContaining([expect.objectContaining(finding)]),
      ]);
      expect(failure(await cluster.cli(...move(slots, '--method', 'semi-async')))).toEqual([3, 'move-unfinished']);

      await cluster.original('--slot-action --disabled=1');
      await cluster.original(`--slot-action --create-range --beg=${first} --end=${first} --gid=2`);
      succeeded(await cluster.cli('slot-migrate', '--resume', '--rate', 1e6));
      await cluster.original('--slot-action --disabled=0');
      await expectSound(before);
    });

    test.for([
      ['--resume', 'has moved'],
      ['--abort', 'has moved'],
      ['--resume', 'is moving'],
    ])('are live keys for %s once the dashboard %s their slot', async ([flag, state]) => {
      const { first, before } = await killWhileCopying();
      const isSplit = state === 'is moving';
      if (isSplit) await cluster.original('--slot-action --interval=1000000');
      await cluster.original(`--slot-action --create-range --beg=${first} --end=${first} --gid=2`);
      if (isSplit) await waitFor(async () => (await cluster.topology()).slots[first].action.state === 'migrating');
      else await expect.poll(() => queuedSlots(cluster)).toEqual([]);

      const result = cluster.cli('slot-migrate', flag, '--rate', 1e6, '--yes');
      if (isSplit) await waitFor(async () => !(await cluster.topology()).journal.copies[0]?.slots.includes(first));
      await cluster.original('--slot-action --interval=0');
      const { stderr } = succeeded(await result);
      if (flag === '--resume') expect(stderr).toContain(`someone else has moved or queued slot ${first}`);
      await expectSound(before);
    });
  });

  test('a slot that the dashboard moves during its copy stops the move, and loses no key', async () => {
    const { first, last, slots } = freshSlots();
    await fillSlot(cluster.servers[0], first, 60);
    const before = await snapshot(cluster);
    const run = startMove(cluster, slots, 2, '--rate', 2);
    await waitFor(async () => (await keysOf(cluster, 2, first)) > 0);
    // The source's feed now reports each key as deleted.
    await order(cluster, 'pause');
    await cluster.original(`--slot-action --create-range --beg=${first} --end=${first} --gid=2`);
    await expect.poll(() => ownersOf(cluster, first, first)).toEqual([2]);
    await order(cluster, 'resume');

    expect(failure(await run.done)).toEqual([1, 'concurrent-change']);
    succeeded(await cluster.cli('slot-migrate', '--resume', '--rate', 1e6));
    expect(await ownersOf(cluster, first, last)).toEqual([2]);
    await expectSound(before);
  });

  test('a slot that is queued under the lock is not assigned, and the wave is unlocked', async () => {
    const { first, last, slots } = freshSlots();
    const before = await snapshot(cluster);
    await cluster.original('--slot-action --disabled=1');
    const { fill } = ProxyClient.prototype;
    let locks = 0;
    vi.spyOn(ProxyClient.prototype, 'fill').mockImplementation(async function (this: ProxyClient, routes) {
      await fill.call(this, routes);
      if (routes[0].locked && ++locks === 1)
        await cluster.original(`--slot-action --create-range --beg=${first} --end=${first} --gid=2`);
    });
    expect(failure(await cluster.cli(...move(slots)))).toEqual([1, 'concurrent-change']);
    expect([await queuedSlots(cluster), await lockedSlots(cluster)]).toEqual([[first], []]);
    succeeded(await cluster.cli('slot-migrate', '--abort', '--yes'));
    await cluster.original('--slot-action --disabled=0');
    expect(await ownersOf(cluster, first, last)).toEqual([1]);
    await expectSound(before);
  });
});

test('a dashboard that dies in an assignment leaves each slot served by its stored owner', async () => {
  const { cluster, relay, move, atAssignment } = await startRelayed({ proxies: 2 });
  await loadMixedKeys(cluster.proxies[0], 2000);
  const before = await snapshot(cluster);
  const traffic = startTraffic(cluster.proxies, { slots: slotRange(0, 7) });
  atAssignment(async ({ text }) => {
    // As if it had got no further than the first slot.
    await httpCall('PUT', cluster.dashboard.address, text.split(' ')[1], [{ id: 0, group_id: 2 }]);
    await cluster.dashboard.kill();
    await relay.stop();
  });
  expect(failure(await cluster.cli(...move('0-7')))).toEqual([1, 'switch-unconfirmed']);
  expect([await ownersOf(cluster, 0, 0), await ownersOf(cluster, 1, 7)]).toEqual([[2], [1]]);
  expect(await lockedSlots(cluster)).toEqual([]);
  await traffic.progress();

  succeeded(await cluster.cli('lock', 'remove', '--yes'));
  succeeded(await cluster.cli('slot-migrate', '--resume'));
  expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
  expect(await ownersOf(cluster, 0, 7)).toEqual([2]);
  await expectKeysInPlace(cluster, before);
  await cluster.stop();
});

// The stand-in dashboard knows nothing of sentinels.
test.runIf(hasRealCodis)(
  'a failover of the target stops the move, which is then resumed on the new master',
  async () => {
    const cluster = await startBesideDashboard();
    const replica = await addReplica(cluster, 'codis', 2);
    const [sentinel] = await addSentinels(cluster, 1);
    await loadMixedKeys(cluster.proxies[0], 2000);
    const before = await snapshot(cluster);
    const run = startMove(cluster, '0-63', 2, '--batch', 16, '--pause', '1h');
    await statusWhen(cluster, ({ waiting }) => waiting === 'between-waves');

    const failOver = () => sentinel.client().call('SENTINEL', 'failover', `${cluster.product}-2`);
    await waitFor(() => failOver().then(Boolean, () => false));
    await waitFor(async () =>
      (
        await replica
          .connect()
          .info('replication')
          .catch(() => '')
      ).includes('role:master'),
    );
    await cluster.cli('move', 'pace', '--pause', 'none');
    expect((await run.done).code).toBe(1);
    expect([await ownersOf(cluster, 16, 63), await lockedSlots(cluster)]).toEqual([[1], []]);

    await waitFor(async () => (await cluster.cli('check', '--fix', '--yes')).code === 0);
    expect([(await cluster.topology()).groups[1].servers[0].server, await ownersOf(cluster, 0, 63)]).toEqual([
      replica.address,
      [2],
    ]);
    await expectKeysInPlace(cluster, before);
    await Promise.all([sentinel.kill(), cluster.stop()]);
  },
);
