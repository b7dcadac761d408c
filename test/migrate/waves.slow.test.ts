import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it } from 'vitest';
import { unfinishedSlots } from '../../src/model/moves.js';
import { formatSlots } from '../../src/model/slots.js';
import { slotsOwnedBy } from '../../src/model/topology.js';
import { keyInSlot, startCluster, startServer, succeeded } from '../support/index.js';
import {
  beforeCommand,
  beforePush,
  fillSlots,
  interruptAt,
  lockedSlots,
  locks,
  migrate,
  recordPushes,
  storesKeys,
} from './moments.js';

describe.for([
  ['codis', 'auto'],
  ['codis', 'semi-async'],
  ['redis', 'auto'],
] as const)('between %s servers by %s', ([servers, method]) => {
  const move: typeof migrate = (cluster, slots, ...more) => migrate(cluster, slots, '--method', method, ...more);
  const firstBatch: typeof storesKeys =
    method === 'semi-async' ? ([name]) => name === 'SLOTSMGRTTAGONE-ASYNC' : storesKeys;

  it.for(['kill', 'freeze'] as const)(
    'a %s of one of three proxies in a wave leaves the others unlocked',
    async (how) => {
      // With so short a timeout, a busy ZooKeeper could be the first to miss it.
      const cluster = await startCluster({ servers, proxies: 3, coordinator: 'filesystem' });
      const keys = await fillSlots(cluster, [4, 5], 2);
      const [first, second, broken] = cluster.proxies;
      beforePush(locks(5), () => broken[how]());
      const { code, json } = await move(cluster, '4-5', '--batch', 1, '--timeout', '1s');
      expect(code).toBe(1);
      expect(json.error.message).toContain(broken.address);
      expect(json.error.hint).toContain('proxy resync');
      expect([await lockedSlots(first), await lockedSlots(second)]).toEqual([[], []]);

      await (how === 'kill' ? broken.restart() : broken.thaw());
      succeeded(await cluster.cli('proxy', 'resync'));
      expect(await lockedSlots(broken)).toEqual([]);
      succeeded(await move(cluster, '4-5'));
      expect(await broken.client().mget(keys)).toEqual(['v', 'v', 'v', 'v']);
    },
  );

  it('a proxy that restarts in the move comes back with every route', async () => {
    const cluster = await startCluster({ servers, proxies: 2 });
    const keys = await fillSlots(cluster, [4, 5, 6, 900], 1);
    beforePush(locks(5), () => cluster.proxies[1].restart());
    expect(succeeded(await move(cluster, '4-6', '--batch', 1)).stderr).toContain('bringing it online');
    expect(await cluster.proxies[1].client().mget(keys)).toEqual(['v', 'v', 'v', 'v']);
  });

  it('a target that fills during the move stops it, with no key evicted, until it has room', async () => {
    const cluster = await startCluster({ servers });
    const keys = await fillSlots(cluster, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9], 4, 'x'.repeat(250_000));
    const target = cluster.servers[1].client();
    const limit = async () => {
      const used = Number(/used_memory:(\d+)/.exec(await target.info('memory'))![1]);
      await target.config('SET', 'maxmemory', used + 6_000_000);
    };
    await target.config('SET', 'maxmemory-policy', 'allkeys-lru');
    await target.config('SET', 'maxmemory', '1gb');
    beforeCommand(firstBatch, limit);
    const result = await move(cluster, '0-9', '--rate', 20);
    expect(result).toMatchObject({ code: 1, json: { error: { code: 'target-full' } } });
    expect(await target.info('stats')).toContain('evicted_keys:0');
    await target.config('SET', 'maxmemory', 0);
    succeeded(await move(cluster, '0-9'));
    expect(await target.exists(keys)).toBe(keys.length);
  });

  it('keys that expire during the move raise no alarm, and the others keep their TTL', async () => {
    const cluster = await startCluster({ servers });
    const client = cluster.proxies[0].client(3);
    await Promise.all([...Array(300).keys()].map((n) => client.set(`{${keyInSlot(5)}}${n}`, 'v', 'PX', 1 + n * 3)));
    await client.set(keyInSlot(5), 'v', 'EX', 5000);
    succeeded(await move(cluster, '5', '--rate', 500));
    expect(await client.ttl(keyInSlot(5))).toBeGreaterThan(4800);
    await expect.poll(() => cluster.servers[1].client(3).keys('*')).toEqual([keyInSlot(5)]);
  });

  it('keys that are past their time, and that no server has yet removed, raise no alarm', async () => {
    const cluster = await startCluster({
      servers,
      serverArgs: servers === 'redis' ? ['--enable-debug-command', 'yes'] : [],
    });
    for (const server of cluster.servers) await server.client().call('DEBUG', 'SET-ACTIVE-EXPIRE', 0);
    const [kept, ...lapsing] = await fillSlots(cluster, [5], 20);
    const source = cluster.servers[0].client();
    await source.psetex(lapsing.pop()!, 1, 'v');
    beforePush(locks(5), async () => {
      await Promise.all(lapsing.map((key) => source.psetex(key, 1, 'v')));
      await sleep(10);
    });
    await sleep(10);
    succeeded(await move(cluster, '5'));
    expect(await cluster.servers[1].client().keys('*')).toEqual([kept]);
  });

  it('replica reads are pushed again once the new owner is stored', async () => {
    const cluster = await startCluster({ servers, serverArgs: ['--repl-diskless-sync-delay', '0'] });
    const replica = await startServer(servers);
    succeeded(await cluster.cli('server', 'add', replica.address, '--group', 2));
    succeeded(await cluster.cli('server', 'replica-reads', replica.address, 'on'));
    const [key] = await fillSlots(cluster, [5], 1);
    succeeded(await move(cluster, '5'));
    expect((await cluster.proxies[0].routes())[5].replica_groups).toEqual([[replica.address]]);
    expect(await cluster.proxies[0].client().get(key)).toBe('v');
  });

  it('--abort returns to the old owner with what clients wrote meanwhile', async () => {
    const cluster = await startCluster({ servers });
    const keys = await fillSlots(cluster, [4, 5, 6], 2);
    await interruptAt(cluster, firstBatch, '4-6', '--batch', 2, '--method', method);
    await cluster.proxies[0].client().set(keys[0], 'later');
    expect((await move(cluster, '4', '--target', 1)).json.error.code).toBe('move-unfinished');
    succeeded(await cluster.cli('slot-migrate', '--abort'));
    const topology = await cluster.topology();
    expect([slotsOwnedBy(topology, 2), unfinishedSlots(topology)]).toEqual([[], []]);
    expect(await cluster.servers[0].client().mget(keys)).toEqual(['later', 'v', 'v', 'v', 'v', 'v']);
    expect(await cluster.servers[1].client().dbsize()).toBe(0);
    expect((await cluster.cli('slot-migrate', '--abort', '--json')).json).toMatchObject({ ok: true, changed: false });
  });

  it('unfinished slots count toward --count, and a complete run moves that many more', async () => {
    const cluster = await startCluster({ servers });
    await fillSlots(cluster, [1021, 1022, 1023], 2);
    await interruptAt(cluster, firstBatch, '1021-1023', '--method', method);
    const moveFive = async () => {
      succeeded(await cluster.cli('slot-migrate', '--count', 5, '--target', 2));
      return formatSlots(slotsOwnedBy(await cluster.topology(), 2));
    };
    expect([await moveFive(), await moveFive()]).toEqual(['1019-1023', '1014-1023']);
  });
});

describe('pacing', () => {
  it('--batch caps a wave, and --progress json writes one event a line', async () => {
    const cluster = await startCluster();
    await fillSlots(cluster, [0, 9], 5);
    const pushes = recordPushes();
    const { stderr } = succeeded(await migrate(cluster, '0-9', '--batch', 4, '--pause', '10ms', '--progress', 'json'));
    expect(pushes.filter(([route]) => route.locked).map((routes) => routes.length)).toEqual([4, 4, 2]);
    const events = stderr
      .trimEnd()
      .split('\n')
      .map((line) => JSON.parse(line));
    const progress = events.filter(({ event }) => event === 'progress');
    expect([...new Set(progress.map(({ slotsDone }) => slotsDone))]).toEqual([0, 4, 8, 10]);
    expect(progress.at(-1)).toMatchObject({ phase: 'done', slotsTotal: 10, keysDone: 10 });
  });

  it.for([
    ['codis', 'semi-async'],
    ['codis', 'sync'],
    ['codis', 'auto'],
    ['redis', 'auto'],
  ] as const)('--rate and --pause hold a %s move back, with method %s', async ([servers, method]) => {
    const cluster = await startCluster({ servers });
    await fillSlots(cluster, [0, 1], 25);
    const paced = ['--rate', 100, '--batch', 1, '--pause', '500ms', '--method', method];
    // A lower bound, which no slow machine can break.
    expect(succeeded(await migrate(cluster, '0-1', ...paced)).json.moved.elapsedMs).toBeGreaterThan(950);
  });
});
