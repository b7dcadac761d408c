/** A codis-server deletes as it sends, so a failover in a move costs what its successor has not yet heard of. */
import { setTimeout as sleep } from 'node:timers/promises';
import { afterEach, expect, it } from 'vitest';
import { slotOfKey } from '../../src/model/slots.js';
import { addReplica, addSentinels, failure, infoOf } from '../replication/support.js';
import { hasRealCodis, keyInSlot, stopAll, succeeded, waitFor } from '../support/index.js';
import { clusterWithRelayedTarget, isAsyncBatch } from './codis-support.js';
import { load, missingThroughProxy, named, nthBatch, startCodisCluster } from './codis-support.js';
import {
  beforeCommand,
  fillSlots,
  interruptAt,
  listsClientsOf,
  sendSlots,
  recordPushes,
  SEMI_ASYNC,
} from './moments.js';

afterEach(stopAll);

const KEYS = named('k', 80_000).filter((key) => slotOfKey(Buffer.from(key)) < 64);

async function start(group: number, keys = KEYS) {
  const cluster = await startCodisCluster();
  await load(cluster.servers[0], keys);
  return { cluster, master: cluster.servers[group - 1], replica: await addReplica(cluster, 'codis', group) };
}

it.for(['semi-async', 'sync'])(
  'a %s batch is rescued for a replica of the target that is promoted by hand',
  async (method) => {
    const { cluster, master, replica } = await start(2);
    beforeCommand(nthBatch(2), () => replica.client().slaveof('NO', 'ONE'));
    const result = await sendSlots(cluster, '0-63', '--method', method);
    expect(failure(result)).toEqual([1, 'replica-lost']);
    expect(result.stderr).toMatch(/rescued [\d,]+ key/);
    expect(await replica.client().dbsize()).toBe(await master.client().dbsize());
    await master.client().slaveof('127.0.0.1', replica.port);
    succeeded(await cluster.cli('server', 'promote', replica.address, '--force'));
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    expect(await missingThroughProxy(cluster, KEYS)).toBe(0);
  },
);

it('a failover of the target by Sentinel stops the move, and loses nothing', async () => {
  const { cluster, replica } = await start(2);
  const sentinel = (await addSentinels(cluster, 1))[0].client();
  const failOver = () => sentinel.call('SENTINEL', 'failover', `${cluster.product}-2`).then(Boolean, () => false);
  beforeCommand(nthBatch(2), async () => {
    await waitFor(failOver);
    await waitFor(async () => (await infoOf(replica)).role === 'master');
  });
  expect((await sendSlots(cluster, '0-63')).code).toBe(1);
  succeeded(await cluster.cli('server', 'promote', replica.address));
  succeeded(await cluster.cli('slot-migrate', '--resume'));
  expect(await missingThroughProxy(cluster, KEYS)).toBe(0);
});

it('a target that dies takes one batch with it at most, even of one hash tag, and it is counted', async () => {
  const keys = named(`{${keyInSlot(5)}}`, 5000);
  const { cluster, master, replica } = await start(2, keys);
  beforeCommand(nthBatch(1), async () => {
    await replica.client().slaveof('NO', 'ONE');
    beforeCommand(
      ([name], address) => name === 'PUBLISH' && address === master.address,
      () => master.kill(),
    );
  });
  const result = await sendSlots(cluster, '5');
  expect(failure(result)).toEqual([1, 'keys-lost']);
  succeeded(await cluster.cli('server', 'promote', replica.address, '--force'));
  expect(failure(await cluster.cli('slot-migrate', '--resume', '--json'))).toEqual([1, 'keys-lost']);
  succeeded(await cluster.cli('slot-migrate', '--resume', '--accept-loss'));
  const lost = await missingThroughProxy(cluster, keys);
  expect(lost).toBeLessThanOrEqual(1000);
  expect(result.json.error.message).toMatch(new RegExp(`\\b${lost.toLocaleString('en')} keys`));
});

it("the source's successor does not keep a batch that has left, whose old values would come back", async () => {
  const { cluster, master, replica } = await start(1);
  beforeCommand(nthBatch(2), () => replica.client().slaveof('NO', 'ONE'));
  expect(failure(await sendSlots(cluster, '0-63'))).toEqual([1, 'replica-lost']);
  const moved = await cluster.servers[1].client().keys('*');
  await cluster.proxies[0].client().del(moved);
  await master.client().slaveof('127.0.0.1', replica.port);
  succeeded(await cluster.cli('server', 'promote', replica.address, '--force'));
  succeeded(await cluster.cli('slot-migrate', '--resume'));
  expect(await missingThroughProxy(cluster, KEYS)).toBe(moved.length);
});

it('a key that a dying source left on both servers stays deleted on its successor', async () => {
  const { cluster, master, replica } = await start(1, KEYS.slice(0, 20));
  const [doomed] = KEYS;
  await master.client().wait(1, 0);
  beforeCommand(nthBatch(1), async () => {
    // As a batch leaves it that was stored, and never acknowledged.
    await cluster.servers[1].client().set(doomed, 'v');
    await master.kill();
  });
  expect(failure(await sendSlots(cluster, '0-63'))).toEqual([1, 'server-unreachable']);
  // A proxy that follows Sentinel keeps the method that it has.
  const methods = async () =>
    (await cluster.proxies[0].routes()).filter((route) => route.migrate_from).map((route) => route.forward_method ?? 0);
  expect(new Set(await methods())).toEqual(new Set([0]));
  succeeded(await cluster.cli('server', 'promote', replica.address, '--force'));
  expect(await cluster.proxies[0].client().del(doomed)).toBe(1);
  succeeded(await cluster.cli('slot-migrate', '--resume'));
  expect(await cluster.proxies[0].client().mget(KEYS.slice(0, 2))).toEqual([null, 'v']);
});

it('a source that hangs in a batch keeps its transfer, so that no key is on both servers when it wakes', async () => {
  const { cluster, target, relay, client } = await clusterWithRelayedTarget();
  const [source, [doomed]] = [cluster.servers[0], await fillSlots(cluster, [5], 3)];
  let transfer: number | undefined;
  beforeCommand(isAsyncBatch, () =>
    relay.intercept(async ({ from, text, connection }) => {
      if (transfer === undefined && /RESTORE/i.test(text)) transfer = connection;
      if (connection !== transfer || from !== 'server' || !(await target.client().exists(doomed))) return 'pass';
      source.freeze();
      return 'hold';
    }),
  );
  expect((await sendSlots(cluster, '5', '--timeout', '1s')).code).toBe(1);
  expect(await target.client().client('LIST')).toContain('cmd=slotsrestore-async');
  relay.intercept(() => 'pass');
  source.thaw();
  relay.release();
  expect([await client.del(doomed), await client.get(doomed)]).toEqual([1, null]);
  succeeded(await cluster.cli('slot-migrate', '--resume'));
  expect(await client.get(doomed)).toBeNull();
});

async function startForDeletion() {
  const [doomed, other] = ['a', 'b'].map((prefix) => keyInSlot(5, prefix));
  const { cluster, master, replica } = await start(1, [doomed, other]);
  const client = cluster.proxies[0].client();
  // A connection that the proxy has never used would pass for a transfer.
  succeeded(await sendSlots(cluster, '900'));
  await client.get(keyInSlot(900));
  await waitFor(async () => (await replica.client().exists(doomed, other)) === 2);
  return { cluster, master, replica, client, target: cluster.servers[1], doomed };
}

it('a DEL that waits while the successor of a lost source is put right stays done', async () => {
  const { cluster, master, replica, target, client, doomed } = await startForDeletion();
  const sentinel = (await addSentinels(cluster, 1))[0].client();
  let deleted: Promise<number> | undefined;
  beforeCommand(nthBatch(1), async () => {
    await target.client().set(doomed, 'v');
    await waitFor(() => sentinel.call('SENTINEL', 'failover', `${cluster.product}-1`).then(Boolean, () => false));
    await waitFor(async () => (await replica.client().info('replication')).includes('role:master'));
    await master.kill();
    beforeCommand(listsClientsOf(target), async () => {
      deleted = client.del(doomed);
      await sleep(300);
    });
  });
  expect((await sendSlots(cluster, '5')).code).toBe(1);
  expect([await deleted, await client.get(doomed)]).toEqual([1, null]);
});

it('a DEL that waits for the promotion over a hung source stays done', async () => {
  const { cluster, master, replica, target, client, doomed } = await startForDeletion();
  beforeCommand(nthBatch(1), async () => {
    await target.client().set(doomed, 'v');
    master.freeze();
  });
  expect(failure(await sendSlots(cluster, '5', '--timeout', '1s'))).toEqual([1, 'server-unreachable']);
  let deleted: Promise<number> | undefined;
  beforeCommand(
    ([name], address) => /^(SLAVEOF|REPLICAOF)$/.test(String(name)) && address === replica.address,
    async () => {
      deleted = client.del(doomed);
      await sleep(300);
    },
  );
  succeeded(await cluster.cli('server', 'promote', replica.address, '--force', '--timeout', '1s'));
  expect([await deleted, await client.get(doomed)]).toEqual([1, null]);
});

it('keys that expire near 2^63 outlive the sync routes to the successor of a dead source', async () => {
  const keys = KEYS.slice(0, 300);
  const { cluster, master, replica } = await start(1, keys);
  await Promise.all(keys.map((key) => master.client().call('PEXPIREAT', key, '9223372036854775807')));
  await master.client().wait(1, 0);
  beforeCommand(nthBatch(2), () => master.kill());
  expect((await sendSlots(cluster, '0-63', '--batch', 64, '--rate', 100)).code).toBe(1);
  succeeded(await cluster.cli('server', 'promote', replica.address, '--force'));
  for (const key of keys) await cluster.proxies[0].client().get(key);
  succeeded(await cluster.cli('slot-migrate', '--resume'));
  expect(await missingThroughProxy(cluster, keys)).toBe(0);
});

it('a target that comes back with fewer keys is not said to need its backup', async () => {
  const cluster = await startCodisCluster();
  const target = cluster.servers[1];
  await fillSlots(cluster, [5], 4);
  const others = await load(target, named('other', 10));
  await interruptAt(cluster, 'SLOTSMGRTTAGONE-ASYNC', '5', '--rate', 10, ...SEMI_ASYNC);
  await target.client().del(others);
  await target.client().save();
  await target.restart();
  const { error } = (await cluster.cli('slot-migrate', '--resume', '--json')).json;
  expect(error).toMatchObject({ code: 'keys-lost', hint: expect.stringContaining('restore nothing') });
  succeeded(await cluster.cli('slot-migrate', '--resume', '--accept-loss'));
});

it('a source that restarts from a snapshot does not overwrite what has moved since', async () => {
  const cluster = await startCodisCluster();
  const [source, target] = cluster.servers;
  const keys = await fillSlots(cluster, [5], 4);
  await source.client().save();
  await interruptAt(cluster, 'SLOTSMGRTTAGONE-ASYNC', '5', '--rate', 10, ...SEMI_ASYNC);
  const [moved] = await target.client().keys('*');
  await cluster.proxies[0].client().set(moved, 'newer');
  await source.restart();
  expect(succeeded(await cluster.cli('slot-migrate', '--resume')).stderr).toContain('had 1 key back');
  expect(await target.client().mget(keys)).toEqual(keys.map((key) => (key === moved ? 'newer' : 'v')));
});

it.for([
  ['source', '--resume'],
  ['source', '--abort'],
  ['target', '--resume'],
] as const)('nor does it once a loss on the %s has been reported, with %s', async ([loser, flag]) => {
  const cluster = await startCodisCluster();
  const [source, target] = cluster.servers;
  const client = cluster.proxies[0].client();
  const keys = await fillSlots(cluster, [5], 4);
  await source.client().save();
  await fillSlots(cluster, [5], 40);
  await interruptAt(cluster, 'SLOTSMGRTTAGONE-ASYNC', '5', '--rate', 10, ...SEMI_ASYNC);
  if (loser === 'target') await target.client().flushall();
  const [moved] = keys;
  await source.client().call('SLOTSMGRTTAGONE', '127.0.0.1', target.port, 1000, moved);
  await client.set(moved, 'newer');
  if (loser === 'source') await source.restart();
  expect(failure(await cluster.cli('slot-migrate', '--resume', '--json'))).toEqual([1, 'keys-lost']);
  // As the hint advises.
  await source.restart();
  expect(await source.client().get(moved)).toBe('v');
  succeeded(await cluster.cli('slot-migrate', flag, '--accept-loss'));
  // A proxy finds out that its connection to a restarted server is dead by failing a request.
  await waitFor(() => client.get(moved).then(Boolean, () => false));
  expect(await client.mget(keys)).toEqual(keys.map((key) => (key === moved ? 'newer' : 'v')));
});

// The stand-in does not count its own commands in INFO.
it.skipIf(!hasRealCodis).for(['--resume', '--abort'])(
  'a key that clients wrote on both servers keeps both values, and stops %s until key strays has dropped one',
  async (flag) => {
    const cluster = await startCodisCluster();
    const [source, target] = cluster.servers;
    const client = cluster.proxies[0].client();
    const keys = await fillSlots(cluster, [5], 6);
    await source.client().save();
    await interruptAt(cluster, 'SLOTSMGRTTAGONE-ASYNC', '5', '--rate', 10, ...SEMI_ASYNC);
    const [key, equal] = keys;
    for (const each of [key, equal]) await source.client().call('SLOTSMGRTONE', '127.0.0.1', target.port, 1000, each);
    await client.set(key, 'on the target');
    await source.restart();
    // A proxy finds out that its connection to a restarted server is dead by failing a request.
    await waitFor(() => client.set(key, 'on the source').then(Boolean, () => false));

    for (let run = 0; run < 2; run++) {
      const result = await cluster.cli('slot-migrate', flag, '--json');
      expect([...failure(result), result.json.error.message]).toEqual([
        1,
        'keys-conflict',
        expect.stringContaining(key),
      ]);
      expect(await client.mget(keys)).toEqual(['on the target', 'v', 'v', 'v', 'v', 'v']);
      expect([await source.client().keys('k*'), await source.client().get(key)]).toEqual([[key], 'on the source']);
    }
    expect((await cluster.cli('key', 'strays', '--json')).json).toMatchObject({ total: 1, conflicting: 1 });
    await client.set(key, 'chosen');
    succeeded(await cluster.cli('key', 'strays', '--group', 1, '--slots', 5, '--drop', '--yes'));
    succeeded(await cluster.cli('slot-migrate', flag));
    const owner = flag === '--abort' ? source : target;
    expect(await owner.client().mget(keys)).toEqual(['chosen', 'v', 'v', 'v', 'v', 'v']);
  },
);

it('an abort from a full target keeps what has moved since the snapshot that the source restarts from', async () => {
  const cluster = await startCodisCluster();
  const [source, target] = cluster.servers;
  await fillSlots(cluster, [5], 4);
  await source.client().save();
  await interruptAt(cluster, 'SLOTSMGRTTAGONE-ASYNC', '5', '--rate', 10, ...SEMI_ASYNC);
  const [moved] = await target.client().keys('*');
  await cluster.proxies[0].client().set(moved, 'newer');
  await source.restart();
  await target.client().config('SET', 'maxmemory', 1);
  expect(succeeded(await cluster.cli('slot-migrate', '--abort')).stderr).toContain('go back from where they are');
  expect(await source.client().get(moved)).toBe('newer');
});

it('pushes the method before the lock after a loan, since the borrower may have pushed another', async () => {
  const cluster = await startCodisCluster();
  const pushes = recordPushes();
  const move = sendSlots(cluster, '6-7', '--batch', 1, '--pause', '1h');
  await waitFor(async () => (await cluster.cli('move', 'status', '--json')).json.waiting === 'between-waves');
  succeeded(await cluster.cli('proxy', 'resync'));
  succeeded(await cluster.cli('move', 'pace', '--pause', 'none'));
  expect(succeeded(await move).stderr).toContain('lending the lock');
  const isLockedFirst = (slot: number) =>
    pushes.find((routes) => routes.length === 1 && routes[0].id === slot)[0].locked;
  expect([6, 7].map(isLockedFirst)).toEqual([true, undefined]);
});
