import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it, vi } from 'vitest';
import { RedisConnection } from '../../src/clients/redis.js';
import { keyInSlot, startCluster, succeeded } from '../support/index.js';
import { clusterWithRelayedTarget } from './codis-support.js';
import {
  beforeCommand,
  beforePush,
  fillSlots,
  interruptAt,
  sendSlots,
  recordPushes,
  migrate,
  SEMI_ASYNC,
} from './moments.js';

const ASYNC_BATCH = 'SLOTSMGRTTAGONE-ASYNC';

describe('semi-async checks only the first key of a command', () => {
  const script = "redis.call('SET', KEYS[1], 'new'); return redis.call('INCR', KEYS[2])";

  /** Runs a script whose first key is new and whose second is still on the source, and gives the second afterwards. */
  async function counterAfterScript(...flags: string[]) {
    const cluster = await startCluster();
    const client = cluster.proxies[0].client();
    const [fresh, counter] = ['fresh', 'counter'].map((name) => `{${keyInSlot(5)}}${name}`);
    await client.set(counter, 41);
    // A proxy publishes a connection's counts only with a later command.
    await expect
      .poll(() =>
        client.eval('return 1', 1, counter).then(async () => JSON.stringify(await cluster.proxies[0].stats())),
      )
      .toContain('EVAL');
    beforeCommand(
      ([name]) => name === ASYNC_BATCH || name === 'SLOTSSCAN',
      () => client.eval(script, 2, fresh, counter),
    );
    const { stderr } = succeeded(await sendSlots(cluster, '5', ...flags));
    return { counter: await client.get(counter), stderr };
  }

  it('and sync does not', async () => {
    expect(await counterAfterScript('--method', 'sync')).toMatchObject({ counter: '42' });
  });

  it('so auto takes sync for a source that cannot be followed, whatever migration_method says', async () => {
    const cluster = await startCluster({ serverArgs: ['--rename-command', 'PSYNC', ''] });
    const keys = await fillSlots(cluster, [5], 3);
    const pushes = recordPushes();
    expect(succeeded(await migrate(cluster, '5')).stderr).toContain('with the sync method');
    const split = pushes.flat().filter((route) => route.migrate_from !== undefined);
    expect(new Set(split.map((route) => route.forward_method ?? 0))).toEqual(new Set([0]));
    expect(await cluster.servers[1].client().exists(keys)).toBe(3);
  });

  it('so asking for semi-async loses the write, after a warning', async () => {
    const result = await counterAfterScript('--method', 'semi-async');
    expect(result).toMatchObject({ counter: '41', stderr: expect.stringMatching(/warning: .*lose writes/) });
  });
});

describe('a key that an async batch left on both servers stays deleted', () => {
  it('when the batch fails after the target stored it', async () => {
    const { cluster, target, relay, client } = await clusterWithRelayedTarget();
    const [doomed, ...kept] = await fillSlots(cluster, [5], 3);
    let transfer: number | undefined;
    beforeCommand(
      ([name]) => name === ASYNC_BATCH,
      () => {
        relay.intercept(async ({ from, text, connection }) => {
          if (transfer === undefined && /RESTORE/i.test(text)) transfer = connection;
          if (connection !== transfer || from !== 'server' || (await target.client().dbsize()) === 0) return 'pass';
          return 'cut';
        });
        // The retry's first look at the slot.
        beforeCommand(
          ([name]) => name === 'SLOTSSCAN',
          () => client.del(doomed),
        );
      },
    );
    expect(succeeded(await sendSlots(cluster, '5')).stderr).toContain('finishing that wave in sync');
    expect(await client.mget(doomed, ...kept)).toEqual([null, 'v', 'v']);
  });

  it('when a later run resumes', async () => {
    const cluster = await startCluster();
    const client = cluster.proxies[0].client();
    const [, doomed] = await fillSlots(cluster, [4, 5], 1);
    await interruptAt(cluster, ASYNC_BATCH, '4-5', '--rate', 10, ...SEMI_ASYNC);
    await cluster.servers[1].client().set(doomed, 'v');
    beforeCommand(
      ([name]) => name === 'SLOTSSCAN' || name === ASYNC_BATCH,
      () => client.del(doomed),
    );
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    expect(await client.get(doomed)).toBeNull();
  });

  it('when the target freezes in the batch, and thaws after the run has failed', async () => {
    const cluster = await startCluster();
    const client = cluster.proxies[0].client();
    const [doomed, kept] = await fillSlots(cluster, [5], 2);
    beforeCommand(
      ([name]) => name === ASYNC_BATCH,
      () => cluster.servers[1].freeze(),
    );
    const failed = await sendSlots(cluster, '5', '--timeout', '1s');
    expect(failed).toMatchObject({ code: 1, json: { error: { code: 'server-unreachable' } } });
    expect(failed.json.error.message).toContain(cluster.servers[1].address);
    cluster.servers[1].thaw();
    await client.del(doomed);
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    expect(await client.mget(doomed, kept)).toEqual([null, 'v']);
  });
});

it.for([[], ['--rename-command', 'EVAL', '']])(
  'puts no key that is about to expire into an async batch, whose arrival would overwrite the next write',
  async (serverArgs) => {
    const cluster = await startCluster({ serverArgs });
    const [source, target] = cluster.servers.map((server) => server.client());
    const [ending, lasting, late] = await fillSlots(cluster, [5], 3);
    await Promise.all([source.expire(ending, 9000), source.expire(late, 9000)]);
    const { call } = RedisConnection.prototype;
    const ttlsInFlight: number[] = [];
    vi.spyOn(RedisConnection.prototype, 'call').mockImplementation(async function (this: RedisConnection, ...args) {
      const [name, ...words] = args[0].map(String);
      if (name === ASYNC_BATCH) ttlsInFlight.push(words.includes(ending) ? await source.pttl(ending) : -2);
      const reply = await call.apply(this, args);
      if (name === 'SLOTSSCAN') await source.pexpire(ending, 900);
      return reply;
    });
    succeeded(await sendSlots(cluster, '5'));
    expect(ttlsInFlight).toEqual([-2]);
    expect(await target.mget(lasting, late)).toEqual(['v', 'v']);
  },
);

it('never pushes sync routes beside a transfer in flight, which would double a list', async () => {
  const { cluster, relay, client } = await clusterWithRelayedTarget();
  const list = keyInSlot(5);
  await client.rpush(list, ...Array.from({ length: 3000 }, (_, index) => index));
  let transfer: number | undefined;
  beforeCommand(
    ([name]) => name === ASYNC_BATCH,
    () =>
      relay.intercept(({ from, text, connection }) => {
        if (transfer === undefined && /RESTORE/i.test(text)) transfer = connection;
        return connection === transfer && from === 'client' ? 'hold' : 'pass';
      }),
  );
  let status: unknown = 'no sync route was pushed';
  beforePush(
    ([route]) => route.migrate_from !== undefined && !route.locked && !route.forward_method,
    async () => (status = await cluster.servers[0].client().call('SLOTSMGRT-ASYNC-STATUS')),
  );
  succeeded(await sendSlots(cluster, '5', '--timeout', '2s'));
  expect(status).toBeNull();
  relay.intercept();
  relay.release();
  await sleep(200);
  expect(await client.llen(list)).toBe(3000);
});

it('reports a stall when the count of keys left never falls', async () => {
  const cluster = await startCluster();
  await fillSlots(cluster, [5], 1);
  const { call } = RedisConnection.prototype;
  let intruders = 0;
  vi.spyOn(RedisConnection.prototype, 'call').mockImplementation(async function (this: RedisConnection, ...args) {
    const reply = await call.apply(this, args);
    if (args[0][0] === ASYNC_BATCH) await cluster.servers[0].client().set(keyInSlot(5, `in${intruders++}:`), 'v');
    return reply;
  });
  expect(await sendSlots(cluster, '5')).toMatchObject({ code: 1, json: { error: { code: 'move-stalled' } } });
  expect(intruders).toBeLessThan(50);
});

it('locks every proxy before any learns of the target, as a dashboard does', async () => {
  const cluster = await startCluster({ proxies: 2 });
  const [source, target] = cluster.servers.map(({ address }) => address);
  const pushes = recordPushes();
  succeeded(await sendSlots(cluster, '7'));
  const moved = { id: 7, backend_addr: target, backend_addr_group_id: 2, forward_method: 1 };
  const split = { ...moved, migrate_from: source, migrate_from_group_id: 1 };
  const locked = { ...split, locked: true, forward_method: expect.anything() };
  expect(pushes.flat()).toEqual([locked, locked, split, split, moved, moved]);
});

it('moves a big hash in one piece, though it takes longer than --timeout allows a call', async () => {
  const { cluster, relay, client } = await clusterWithRelayedTarget();
  const hash = keyInSlot(5);
  await cluster.servers[0].client().eval("for i = 1, 50000 do redis.call('HSET', KEYS[1], i, i) end", 1, hash);
  relay.intercept(({ text }) => (/SLOTSRESTORE-ASYNC/i.test(text) ? sleep(200) : undefined));
  expect(succeeded(await sendSlots(cluster, '5', '--timeout', '2s')).stderr).not.toContain('warning');
  expect(await client.hlen(hash)).toBe(50_000);
});
