/** A move or an abort is refused whole, looking harms nothing, and what the keys need goes with them. */
import { spawn } from 'node:child_process';
import { describe, expect, test, vi } from 'vitest';
import { unfinishedSlots } from '../../src/model/moves.js';
import { RedisConnection } from '../../src/clients/redis.js';
import { addReplica, failure, infoOf } from '../replication/support.js';
import { type Cluster, expectKeysInPlace, keyInSlot, onCleanup, runInProcess } from '../support/index.js';
import { type ServerKind, snapshot, startCluster, startServer, succeeded } from '../support/index.js';
import { runScripted } from '../crash/faults.js';
import { beforePush, fillSlots, lockedSlots, locks, migrate } from './moments.js';

async function startPair(source: ServerKind, target: ServerKind): Promise<Cluster> {
  const cluster = await startCluster({ servers: source, groups: 1, coordinator: 'filesystem' });
  cluster.servers.push(await startServer(target));
  succeeded(await cluster.cli('group', 'add', 2));
  succeeded(await cluster.cli('server', 'add', cluster.servers[1].address, '--group', 2));
  return cluster;
}

async function stopAfterSlot0(cluster: Cluster): Promise<void> {
  const stop = new AbortController();
  beforePush(locks(0), () => stop.abort('SIGINT'));
  const args = ['slot-migrate', '--slots', '0-3', '--target', 2, '--batch', 1, '--yes'];
  expect(await runInProcess(args, { env: cluster.env, signal: stop.signal })).toMatchObject({ code: 130 });
  vi.restoreAllMocks();
}

const owners = async (cluster: Cluster) => (await cluster.topology()).slots.slice(0, 4).map((slot) => slot.group_id);

describe('slots that have got a key which their old owner cannot hold', () => {
  test.for([
    ['--resume', [2, 2, 2, 2]],
    ['--abort --force --yes', [2, 1, 1, 1]],
  ] as const)('have their abort refused whole, and %s is a way out', async ([flags, expected]) => {
    const cluster = await startPair('codis', 'redis');
    await fillSlots(cluster, [0, 1, 2, 3], 3);
    const keys = await snapshot(cluster);
    await stopAfterSlot0(cluster);
    await cluster.servers[1].client().xadd(keyInSlot(0, 'stream'), '*', 'f', 'v');
    const before = await cluster.topology();
    const abort = await cluster.cli('slot-migrate', '--abort', '--json');
    expect(failure(abort)).toEqual([3, 'key-unsupported']);
    expect(abort.json.error.hint).toMatch(/--resume.*--abort --force/);
    expect(await cluster.topology()).toEqual(before);

    succeeded(await cluster.cli('slot-migrate', ...flags.split(' '), '--yes'));
    expect([await owners(cluster), unfinishedSlots(await cluster.topology())]).toEqual([expected, []]);
    expect(await cluster.proxies[0].client().del(keyInSlot(0, 'stream'))).toBe(1);
    await expectKeysInPlace(cluster, keys);
  });
});

test('an abort is refused whole when the old owner has no room for what clients wrote meanwhile', async () => {
  const cluster = await startPair('redis', 'redis');
  await fillSlots(cluster, [0, 1], 3);
  await stopAfterSlot0(cluster);
  await cluster.proxies[0].client().set(keyInSlot(0, 'big'), 'x'.repeat(8e6));
  await cluster.servers[0].client().config('SET', 'maxmemory', '5mb');
  expect(failure(await cluster.cli('slot-migrate', '--abort', '--json'))).toEqual([3, 'target-full']);
  await cluster.servers[0].client().config('SET', 'maxmemory', '0');
  succeeded(await cluster.cli('slot-migrate', '--abort'));
  expect(await owners(cluster)).toEqual([1, 1, 1, 1]);
});

test('dry runs in both directions at once all pass', async () => {
  const cluster = await startCluster({ coordinator: 'filesystem', assign: { 1: '0-3', 2: '4-7' } });
  const call = vi.spyOn(RedisConnection.prototype, 'call');
  const dryRun = (slots: string, target: number) =>
    cluster.cli(
      'slot-migrate',
      '--slots',
      slots,
      '--target',
      target,
      '--method',
      'sync',
      '--dry-run',
      '--timeout',
      '60s',
    );
  for (let round = 0; round < 4; round++) {
    (await Promise.all([dryRun('0-3', 2), dryRun('4-7', 1), dryRun('0-3', 2), dryRun('4-7', 1)])).forEach(succeeded);
  }
  // A source serves nobody while it waits for the target.
  const waits = call.mock.calls.flatMap(([args]) => (args[0] === 'SLOTSMGRTONE' ? [args[3]] : []));
  expect(waits.length).toBeGreaterThanOrEqual(16);
  expect(Math.min(...waits.map(Number))).toBeLessThan(50);
  expect(await snapshot(cluster)).toEqual(new Map());
});

test("a reader of the target's replication stream is not waited for, and its replica is", async () => {
  const cluster = await startPair('redis', 'redis');
  const replica = await addReplica(cluster, 'redis', 2);
  const reader = spawn('redis-cli', ['-p', `${cluster.servers[1].port}`, '--replica'], { stdio: 'ignore' });
  onCleanup(() => reader.kill('SIGKILL'));
  await expect.poll(async () => (await infoOf(cluster.servers[1])).connected_slaves).toBe('2');
  const keys = await fillSlots(cluster, [5], 3);
  succeeded(await migrate(cluster, '5'));
  expect(await replica.client().exists(...keys)).toBe(3);
});

describe('code on the servers', () => {
  const library = (result: number) =>
    `#!lua name=shop\nredis.register_function('price', function() return ${result} end)`;

  test('functions go with the slots, and a conflict is refused', async () => {
    const cluster = await startPair('redis', 'redis');
    const [source, target] = cluster.servers.map((server) => server.client());
    await source.call('FUNCTION', 'LOAD', library(1));
    succeeded(await migrate(cluster, '5', '--dry-run'));
    expect(await target.call('FUNCTION', 'LIST')).toEqual([]);
    succeeded(await migrate(cluster, '5'));
    expect(await target.call('FCALL', 'price', 0)).toBe(1);
    await target.call('FUNCTION', 'LOAD', 'REPLACE', library(2));
    expect(failure(await migrate(cluster, '6'))).toEqual([3, 'function-conflict']);
  });

  test.for(['codis', 'redis'] as const)('EVALSHA on %s gets a warning', async (kind) => {
    const cluster = await startPair(kind, kind);
    expect(succeeded(await migrate(cluster, '5')).stderr).not.toContain('NOSCRIPT');
    const sha = await cluster.servers[0].client().script('LOAD', 'return 1');
    await cluster.proxies[0].client().evalsha(`${sha}`, 1, keyInSlot(6));
    await expect.poll(async () => (await migrate(cluster, '6', '--dry-run')).stderr).toContain('NOSCRIPT');
  });
});

test.for(['codis', 'redis'] as const)(
  'a rerun frees what a killed %s move locked, past a dead proxy',
  async (servers) => {
    const cluster = await startCluster({ servers, proxies: 2, coordinator: 'filesystem' });
    await fillSlots(cluster, [5], 3);
    let locked = 0;
    await runScripted(cluster, ['slot-migrate', '--slots', 5, '--target', 2], {
      afterPush: async (_, routes) => void (locked += +(routes[0].locked === true)),
      fault: () => locked === 2 && 'crash',
    });
    expect(await lockedSlots(cluster.proxies[1])).toEqual([5]);
    await cluster.proxies[0].kill();
    expect((await cluster.cli('slot-migrate', '--resume')).code).toBe(1);
    expect(await lockedSlots(cluster.proxies[1])).toEqual([]);
  },
);

test("the hint of a move whose master is dead promotes that master's replica", async () => {
  const cluster = await startPair('redis', 'redis');
  const replica = await addReplica(cluster, 'redis', 2);
  beforePush(locks(5), () => cluster.servers[1].kill());
  for (const result of [await migrate(cluster, '5'), await migrate(cluster, '5')]) {
    expect(result.json.error.hint).toContain(`server promote ${replica.address} --force`);
  }
});
