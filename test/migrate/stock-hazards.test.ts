import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it, vi } from 'vitest';
import { ProxyClient } from '../../src/clients/proxy.js';
import { addReplica } from '../replication/support.js';
import { hasValkey, keyInSlot, startCluster, succeeded } from '../support/index.js';
import {
  beforeCommand,
  beforePush,
  fillSlots,
  interruptAt,
  locks,
  migrate,
  recordPushes,
  storesKeys,
} from './moments.js';

describe.for(hasValkey ? (['redis', 'valkey'] as const) : (['redis'] as const))('between %s servers', (servers) => {
  async function start(serverArgs: string[] = []) {
    const cluster = await startCluster({ servers, serverArgs });
    const [source, target] = cluster.servers;
    return { cluster, source, target, proxy: cluster.proxies[0] };
  }

  it('never shows a proxy migrate_from, nor a dashboard an action that it would start', async () => {
    const { cluster } = await start();
    await fillSlots(cluster, [5], 3);
    let action: unknown;
    beforeCommand(storesKeys, async () => (action = (await cluster.topology()).slots[5].action));
    const pushes = recordPushes();
    succeeded(await migrate(cluster, '5'));
    expect(action).toEqual({});
    expect(pushes.flat().map((route) => route.migrate_from)).toEqual(pushes.flat().map(() => undefined));
  });

  it('carries over what is written, deleted or retyped between the copy and the lock, in any database', async () => {
    const { cluster, proxy } = await start();
    const [changed, deleted, retyped, expiring] = await fillSlots(cluster, [5], 4);
    const binary = Buffer.concat([Buffer.from(`{${changed}}`), Buffer.from([0xff, 0x2c, 0, 0x0d, 0x0a])]);
    beforePush(locks(5), async () => {
      await proxy.client().set(changed, 'new');
      await proxy.client().del(deleted, retyped);
      await proxy.client().sadd(retyped, 'member');
      await proxy.client().expire(expiring, 1000);
      await proxy.client(9).set(binary, 'in a new database');
    });
    succeeded(await migrate(cluster, '5'));
    expect(await proxy.client().mget(changed, deleted)).toEqual(['new', null]);
    expect(await proxy.client().smembers(retyped)).toEqual(['member']);
    expect(await proxy.client().ttl(expiring)).toBeGreaterThan(800);
    expect(await proxy.client(9).get(binary)).toBe('in a new database');
  });

  it('carries over a stream that is acknowledged during the copy, which sends no notice', async () => {
    const { cluster, source, target } = await start();
    const stream = keyInSlot(5);
    await source.client().xadd(stream, '1-1', 'field', 'value');
    await source.client().xgroup('CREATE', stream, 'workers', '0');
    await source.client().xreadgroup('GROUP', 'workers', 'one', 'STREAMS', stream, '>');
    beforePush(locks(5), () => source.client().xack(stream, 'workers', '1-1'));
    succeeded(await migrate(cluster, '5'));
    expect((await target.client().xpending(stream, 'workers'))[0]).toBe(0);
  });

  it('misses nothing when the servers close idle connections', async () => {
    const { cluster, source, target } = await start(['--timeout', '1']);
    const [key] = await fillSlots(cluster, [5], 1);
    beforePush(locks(5), async () => {
      await sleep(2500);
      await source.connect().set(key, 'late');
    });
    expect(succeeded(await migrate(cluster, '5')).stderr).toBe('');
    expect(await target.connect().get(key)).toBe('late');
  });

  it('starts over when the subscriber is lost', async () => {
    const { cluster, source, proxy } = await start();
    const [changed, deleted] = await fillSlots(cluster, [5], 2);
    beforePush(locks(5), async () => {
      await source.client().client('KILL', 'TYPE', 'pubsub');
      await proxy.client().set(changed, 'unseen');
      await proxy.client().del(deleted);
    });
    expect(succeeded(await migrate(cluster, '5')).stderr).toContain('starting the copy again');
    expect(await proxy.client().mget(changed, deleted)).toEqual(['unseen', null]);
  });

  it.for([
    ['the target is flushed', 1, 'flush', 'v'],
    ['the target restarts empty', 1, 'restart', 'v'],
  ] as const)('starts over when %s', async ([, index, how, expected]) => {
    const { cluster, target } = await start();
    const [key] = await fillSlots(cluster, [5], 1);
    const server = cluster.servers[index];
    beforePush(locks(5), () => (how === 'flush' ? server.client().flushall() : server.restart()));
    succeeded(await migrate(cluster, '5'));
    expect(await target.connect().get(key)).toBe(expected);
  });

  it("stops short of deleting the source's copies when the target loses slots that had switched", async () => {
    const { cluster, source, target } = await start();
    const [first] = await fillSlots(cluster, [4, 5], 1);
    beforePush(locks(5), () => target.restart());
    const result = await migrate(cluster, '4-5', '--batch', 1);
    expect(result).toMatchObject({ code: 1, json: { error: { code: 'target-reset' } } });
    expect(await source.client().get(first)).toBe('v');
  });

  it('leaves a switched slot alone on the target, though its leftover expires on the source', async () => {
    const { cluster, source, proxy } = await start();
    const [first] = await fillSlots(cluster, [4, 5], 1);
    beforePush(locks(5), async () => {
      await proxy.client().set(first, 'written on the target');
      await source.client().pexpire(first, 1);
      await expect.poll(() => source.client().exists(first)).toBe(0);
    });
    succeeded(await migrate(cluster, '4-5', '--batch', 1));
    expect(await proxy.client().get(first)).toBe('written on the target');
  });

  it("drops an earlier run's copies on a resume, so that a key deleted meanwhile stays deleted", async () => {
    const { cluster, target, proxy } = await start();
    const [deleted, kept] = await fillSlots(cluster, [5], 2);
    await interruptAt(cluster, storesKeys, '5');
    await expect.poll(() => target.client().exists(deleted, kept)).toBe(2);
    await proxy.client().del(deleted);
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    expect(await proxy.client().mget(deleted, kept)).toEqual([null, 'v']);
  });

  it.for(['--resume', '--abort'])('takes more slots into an interrupted copy, and can %s then', async (wayOut) => {
    const { cluster, target, proxy } = await start();
    const [changed, deleted, added] = [...(await fillSlots(cluster, [5], 2)), ...(await fillSlots(cluster, [6], 1))];
    await interruptAt(cluster, storesKeys, '5');
    await expect.poll(() => target.client().exists(changed, deleted)).toBe(2);
    await Promise.all([proxy.client().set(changed, 'newer'), proxy.client().del(deleted)]);
    // Once the slots are journalled, and before the old copies are dropped.
    await interruptAt(cluster, ([name, what]) => name === 'CLIENT' && what === 'LIST', '5-6');
    expect((await cluster.topology()).journal.copies.flatMap(({ slots }) => slots)).toEqual([5, 6]);
    succeeded(await cluster.cli('slot-migrate', wayOut));
    expect(await proxy.client().mget(changed, deleted, added)).toEqual(['newer', null, 'v']);
    expect(await target.client().dbsize()).toBe(wayOut === '--resume' ? 2 : 0);
  });

  it("does not switch while the target's replica lacks the keys", async () => {
    const { cluster, target } = await start(['--repl-diskless-sync-delay', '0']);
    const replica = await addReplica(cluster, servers, 2);
    await expect.poll(() => target.client().info('replication')).toContain('state=online');
    const [key] = await fillSlots(cluster, [5], 1);
    replica.freeze();
    const result = await migrate(cluster, '5', '--timeout', '1s');
    expect(result).toMatchObject({ code: 1, json: { error: { code: 'move-stalled' } } });
    expect((await cluster.topology()).slots[5]).toEqual({ id: 5, group_id: 1, action: {} });
    replica.thaw();
    succeeded(await migrate(cluster, '5'));
    expect(await replica.client().get(key)).toBe('v');
  });

  it('unlocks and tries a smaller wave when too much was written to copy under the lock', async () => {
    const { cluster, source, target } = await start();
    const tags = [0, 1, 2, 3].map((slot) => keyInSlot(slot));
    const { fill } = ProxyClient.prototype;
    const lockedWaves: number[] = [];
    vi.spyOn(ProxyClient.prototype, 'fill').mockImplementation(async function (this: ProxyClient, routes) {
      if (routes[0].locked && lockedWaves.push(routes.length) === 1) {
        // More batches than are ever under way at once, so that some must start after the first has come back.
        await source.client().mset(tags.flatMap((tag) => [...Array(4000).keys()].flatMap((n) => [`{${tag}}${n}`, n])));
        beforeCommand(storesKeys, () => sleep(2000));
      }
      return fill.call(this, routes);
    });
    succeeded(await migrate(cluster, '0-3'));
    expect(lockedWaves.slice(0, 2)).toEqual([4, 1]);
    expect(await target.client().dbsize()).toBe(16_000);
  });
});

it('copies a long string in parts, each of which fits into the timeout', async () => {
  const cluster = await startCluster({ servers: 'redis' });
  const [source, target] = cluster.servers;
  const key = keyInSlot(5);
  await source.client().setrange(key, 30_000_000, 'x');
  expect(succeeded(await migrate(cluster, '5', '--timeout', '2s')).stderr).not.toContain('warning');
  expect(await target.client().strlen(key)).toBe(30_000_001);
  expect(await target.client().info('commandstats')).toMatch(/cmdstat_setrange:calls=\d\d,/);
});
