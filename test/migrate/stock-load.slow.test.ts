/** What a move onto stock servers costs the servers and their clients. */
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it, vi } from 'vitest';
import { ProxyClient } from '../../src/clients/proxy.js';
import { RedisConnection } from '../../src/clients/redis.js';
import { addReplica, addSentinels, watchedMaster } from '../replication/support.js';
import { keyInSlot, startCluster, startRelay, succeeded } from '../support/index.js';
import { load, missingThroughProxy, named } from './codis-support.js';
import {
  beforeCommand,
  beforePush,
  fillSlots,
  lockedSlots,
  locks,
  migrate,
  recordPushes,
  storesKeys,
} from './moments.js';
import { callsOf, expectError, keepWriting, startPair } from './stock-support.js';

it('scans a source once to copy, compare and purge, however many targets it has', async () => {
  const cluster = await startCluster({ coordinator: 'filesystem', servers: 'redis', groups: 5 });
  const keys = await load(cluster.servers[0], named('key:', 5000));
  const calls = vi.spyOn(RedisConnection.prototype, 'call');
  succeeded(await cluster.cli('group', 'drain', 1, '--yes', '--batch', 256));
  const scans = calls.mock.calls.filter(
    ([[name, cursor]], index) =>
      name === 'SCAN' &&
      Number(cursor) === 0 &&
      (calls.mock.contexts[index] as any).address === cluster.servers[0].address,
  );
  expect(scans).toHaveLength(1);
  expect(await missingThroughProxy(cluster, keys)).toBe(0);
});

it.for([
  ['redis', 'HINCRBY'],
  ['codis', 'ZINCRBY'],
] as const)('copies a big key of a %s server once, by members, under %s', async ([from, command]) => {
  const { cluster, source, target, proxy } = await startPair(from, 'redis');
  const [key, members, isHash] = [keyInSlot(5), 60_000, command === 'HINCRBY'];
  for (let first = 0; first < members; first += 5000) {
    const words = named('', 5000).flatMap((n) => (isHash ? [first + +n, 0] : [0, first + +n]));
    await source.client().call(isHash ? 'HMSET' : 'ZADD', key, ...words);
  }
  const client = proxy.connect();
  const stop = keepWriting((n) =>
    client.call(command, key, ...(isHash ? [(n * 7) % members, 1] : [1, (n * 7) % members])),
  );
  const calls = vi.spyOn(RedisConnection.prototype, 'call');
  succeeded(await migrate(cluster, '5'));
  const writes = await stop();

  const values = isHash ? await target.client().hvals(key) : await target.client().zrange(key, 0, -1, 'WITHSCORES');
  const counters = values.filter((_, index) => isHash || index % 2 === 1);
  expect([counters.length, counters.reduce((total, value) => total + Number(value), 0)]).toEqual([members, writes]);
  const naming = calls.mock.calls.map(([args]) => args).filter((args) => args.some((arg) => String(arg) === key));
  expect(naming.map(([name]) => name)).not.toContain('DUMP');
  expect(await callsOf(source, 'dump')).toBeLessThanOrEqual(1);
  const sent = naming
    .filter(([name]) => name === 'HMSET' || name === 'ZADD')
    .reduce((n, args) => n + args.length / 2, 0);
  expect(sent).toBeLessThan(1.5 * members + writes);
  expect(await source.client().dbsize()).toBe(0);
});

it('takes five round trips to the servers under a lock', async () => {
  const { cluster, source } = await startPair('redis', 'redis');
  await addReplica(cluster, 'redis', 2);
  const [key] = await fillSlots(cluster, [5], 1);
  const [{ call }, { fill }] = [RedisConnection.prototype, ProxyClient.prototype];
  const held: (() => Promise<unknown>)[] = [];
  let [isLocked, roundTrips] = [false, 0];
  // Calls go out only in rounds, each after all the answers to the last. The budget then follows no real distance.
  vi.spyOn(RedisConnection.prototype, 'call').mockImplementation(function (this: RedisConnection, ...args) {
    if (!isLocked) return call.apply(this, args);
    return new Promise((resolve, reject) => held.push(() => call.apply(this, args).then(resolve, reject)));
  });
  const release = async () => {
    for (; isLocked || held.length > 0; await sleep(1)) {
      // The receipt's last mark travels beside the unlock.
      if (held.length > 0 && (await cluster.topology()).slots[5].action.state === undefined) roundTrips++;
      await Promise.all(held.splice(0).map((send) => send()));
    }
  };
  const clock = vi.spyOn(performance, 'now');
  vi.spyOn(ProxyClient.prototype, 'fill').mockImplementation(async function (this: ProxyClient, routes, ...rest) {
    await fill.call(this, routes, ...rest);
    isLocked = Boolean(routes[0].locked);
    if (!isLocked) return clock.mockRestore();
    await source.client().set(key, 'written just before the lock');
    clock.mockReturnValue(performance.now());
    void release();
  });
  succeeded(await migrate(cluster, '5'));
  expect(roundTrips).toBe(5);
});

it("locks a wave once though the target's replica is far away", async () => {
  const { cluster, target } = await startPair('redis', 'redis');
  const replica = await addReplica(cluster, 'redis', 2);
  const relay = await startRelay(target.address);
  await replica.client().replicaof(...(relay.address.split(':') as [string, string]));
  await expect.poll(() => replica.client().info('replication')).toMatch(/master_link_status:up/);
  relay.intercept(() => sleep(60));
  await fillSlots(cluster, [0, 30, 63], 2);
  const pushes = recordPushes();
  succeeded(await migrate(cluster, '0-63'));
  expect(pushes.filter(([route]) => route.locked).length).toBeLessThanOrEqual(2);
  expect([await callsOf(target, 'wait'), await replica.client().dbsize()]).toEqual([
    expect.toSatisfy((n) => n > 0),
    expect.toSatisfy((n) => n >= 6),
  ]);
});

it.for([
  [2, 'the copy'],
  [1, 'a lock'],
] as const)('loses nothing when Sentinel fails group %s over during %s', async ([group, when]) => {
  const { cluster, source } = await startPair('redis', 'redis');
  const keys = await load(source, named('key:', 3000));
  const replica = await addReplica(cluster, 'redis', group);
  const [sentinel] = await addSentinels(cluster, 1);
  const failOver = async () => {
    const command = () => sentinel.client().call('SENTINEL', 'failover', `${cluster.product}-${group}`);
    await expect.poll(() => command().catch(String)).toBe('OK');
    await expect.poll(() => replica.client().info('replication')).toContain('role:master');
  };
  if (when === 'the copy') beforeCommand(storesKeys, failOver);
  else beforePush(locks(128), failOver);
  expect(await migrate(cluster, '0-511', '--batch', 128)).toMatchObject({ code: 1 });
  await expect.poll(() => watchedMaster(sentinel, cluster, group)).toBe(replica.address);
  await expect
    .poll(async () => (await cluster.cli('check', '--fix', '--yes'), migrate(cluster, '0-511')))
    .toMatchObject({ code: 0 });
  expect((await cluster.topology()).groups[group - 1].servers[0].server).toBe(replica.address);
  expect(await missingThroughProxy(cluster, keys)).toBe(0);
});

it('compares again a slot whose writes overflow the dirty keys, and counts each key once', async () => {
  const { cluster, source, target } = await startPair('redis', 'redis');
  const quiet = await fillSlots(cluster, [4], 5);
  const flood = named(`{${keyInSlot(5)}}`.padEnd(2000, '-'), 10_000);
  beforePush(locks(4), () => load(source, flood));
  const { stderr, json } = succeeded(await migrate(cluster, '4-5', '--batch', 1));
  expect(stderr).toMatch(/1 slot could not be followed.* keys\/s are written/);
  expect([json.moved.keys, await target.client().dbsize()]).toEqual([10_005, quiet.length + flood.length]);
});

it('says that it cannot converge, with the source intact, when no slot can be followed', async () => {
  const { cluster, source } = await startPair('redis', 'redis');
  const flood = named(`{${keyInSlot(5)}}`.padEnd(2000, '-'), 10_000);
  const { fill } = ProxyClient.prototype;
  vi.spyOn(ProxyClient.prototype, 'fill').mockImplementation(async function (this: ProxyClient, routes) {
    if (locks(5)(routes)) await load(source, flood);
    return fill.call(this, routes);
  });
  const { message, hint } = expectError(await migrate(cluster, '5'), 1, 'move-stalled');
  expect([message, hint]).toEqual([
    expect.stringMatching(/are written, and .* can be copied/),
    expect.stringContaining('--resume'),
  ]);
  expect([await lockedSlots(cluster.proxies[0]), await missingThroughProxy(cluster, flood)]).toEqual([[], 0]);
});
