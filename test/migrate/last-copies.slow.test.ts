/** Whatever befalls a server or the journal, no command deletes the last copy of a key. */
import { cpSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test, vi } from 'vitest';
import { READ_KEYS } from '../../src/transfer/redis/key-reader.js';
import { slotOfKey, slotRange } from '../../src/model/slots.js';
import { addReplica, addSentinels, failure, watchedMaster } from '../replication/support.js';
import { type Cluster, expectKeysInPlace, keyInSlot, loadMixedKeys, runInProcess, snapshot } from '../support/index.js';
import { type Server, startCluster, succeeded, tempDir } from '../support/index.js';
import { runScripted } from '../crash/faults.js';
import { beforeCommand, beforePush, fillSlots, lockedSlots, locks, migrate } from './moments.js';

const [FIRST_WAVE, SLOTS] = [slotRange(0, 7), slotRange(0, 15)];
const RESUME = ['slot-migrate', '--resume'];
const ABORT = ['slot-migrate', '--abort'];

/** Leaves slots 0-7 switched, with leftovers on the source, and 8-15 copied but not switched. */
async function stopAfterFirstWave(cluster: Cluster): Promise<void> {
  const stop = new AbortController();
  beforePush(locks(0), () => stop.abort('SIGTERM'));
  const args = ['slot-migrate', '--slots', '0-15', '--target', 2, '--batch', 8];
  expect(await runInProcess(args, { env: cluster.env, signal: stop.signal })).toMatchObject({ code: 143 });
  vi.restoreAllMocks();
  const { slots } = await cluster.topology();
  expect([slots[7].action.state, slots[8].action.state]).toEqual(['finished', undefined]);
}

async function startHalfWay(serverArgs: string[] = [], before?: (cluster: Cluster) => Promise<unknown>) {
  const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem', serverArgs });
  const keys = await fillSlots(cluster, SLOTS, 5);
  await cluster.proxies[0].client(3).mset(keys.flatMap((key) => [key, 'in database 3']));
  const all = await snapshot(cluster);
  await before?.(cluster);
  await stopAfterFirstWave(cluster);
  const [source, target] = cluster.servers;
  const switched = keys.filter((key) => FIRST_WAVE.includes(slotOfKey(Buffer.from(key))));
  return { cluster, source, target, keys, switched, all };
}

const count = (server: Server, keys: string[], db = 0) => server.connect(db).exists(...keys);

describe('a target that loses slots that it took over', () => {
  const losses = {
    'is flushed': (target: Server) => target.client().flushall(),
    'has one database flushed': (target: Server) => target.client(3).flushdb(),
    'has two databases swapped': (target: Server) => target.client().swapdb(3, 4),
    'restarts from an older snapshot': (target: Server) => target.restart(),
    'has every key of theirs deleted': (target: Server, keys: string[]) => target.client(3).del(...keys),
  };

  test.for(Object.entries(losses))('%s: the leftovers stay, and can be brought back', async ([, lose]) => {
    const { cluster, source, target, switched, all } = await startHalfWay([], (it) => it.servers[1].client().save());
    await lose(target, switched);
    for (const command of [ABORT, ['check', '--fix', '--yes'], RESUME]) {
      const result = await cluster.cli(...command, '--json');
      expect(result.code, result.stdout).not.toBe(0);
      expect(result.stdout + result.stderr).toMatch(/key strays --slots \S+ --return/);
      expect(await count(source, switched, 3)).toBe(switched.length);
    }
    succeeded(await cluster.cli('key', 'strays', '--slots', '0-7', '--return', '--yes'));
    // Not FLUSHDB: after a purge has begun, a flush counts as a loss.
    for (const key of await target.client(4).keys('*')) await target.client(4).del(key);
    succeeded(await cluster.cli(...RESUME));
    await expectKeysInPlace(cluster, all);
  });

  test('an abort is refused before it changes anything', async () => {
    const { cluster, target } = await startHalfWay();
    await target.client().flushall();
    const before = await cluster.topology();
    expect(failure(await cluster.cli(...ABORT, '--json'))).toEqual([3, 'last-copy']);
    expect(await cluster.topology()).toEqual(before);
  });

  test.for([
    ['every database', (target: Server) => target.client().flushall()],
    ['one database', (target: Server) => target.client(3).flushdb()],
  ] as const)('is noticed, after a flush of %s, though clients have made every key anew', async ([, flush]) => {
    const { cluster, source, target, switched } = await startHalfWay();
    await flush(target);
    for (const db of [0, 3]) await cluster.proxies[0].client(db).mset(switched.flatMap((key) => [key, 'new']));
    expect(failure(await cluster.cli(...RESUME, '--json'))).toEqual([1, 'last-copy']);
    expect(await source.client().get(switched[0])).toBe('v');
  });
});

describe('a source that loses slots that it still serves', () => {
  test.for([
    ['is flushed', (source: Server) => source.client().flushall()],
    ['restarts empty', (source: Server) => source.restart()],
  ] as const)("%s: the target's copies stay, and can be brought back", async ([, lose]) => {
    const { cluster, source, target, keys, all } = await startHalfWay();
    await lose(source);
    expect(failure(await cluster.cli(...ABORT, '--json'))).toEqual([3, 'last-copy']);
    expect(failure(await cluster.cli(...RESUME, '--json'))).toEqual([1, 'last-copy']);
    expect(await count(target, keys)).toBe(keys.length);
    succeeded(await cluster.cli('key', 'strays', '--slots', '8-15', '--return', '--yes'));
    succeeded(await cluster.cli(...RESUME));
    await expectKeysInPlace(cluster, all);
  });

  test('is flushed just before written keys are copied again: their copies stay too', async () => {
    const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem' });
    const [source, target] = cluster.servers;
    const keys = await fillSlots(cluster, [5], 3);
    let isLocking = false;
    beforePush(locks(5), async () => (isLocking = (await source.client().set(keys[0], 'v')) === 'OK'));
    beforeCommand(
      (args) => isLocking && args[1] === READ_KEYS,
      () => source.client().flushall(),
    );
    expect(failure(await migrate(cluster, '5'))).toEqual([1, 'last-copy']);
    expect(await count(target, keys)).toBe(3);
  });

  test('restarts from an older snapshot, and the target has evicted the receipt: the copies stay', async () => {
    const { cluster, source, target, keys } = await startHalfWay([], async (it) => {
      const [from, to] = it.servers.map((server) => server.client());
      const newer = keyInSlot(9, 'k0:');
      await from.del(newer);
      await from.save();
      await from.set(newer, 'v');
      await to.set('evicted', 'v');
      await to.config('SET', 'maxmemory-policy', 'allkeys-random', 'maxmemory', 1);
      await expect.poll(() => to.dbsize()).toBe(0);
      await to.config('SET', 'maxmemory-policy', 'noeviction', 'maxmemory', 0);
    });
    expect(await target.client().del(await target.client().keys('codis-admin:receipt:*'))).toBe(1);
    await source.restart();
    expect(await count(source, keys)).toBe(keys.length - 1);
    expect(failure(await cluster.cli(...ABORT, '--json'))).toEqual([3, 'last-copy']);
    expect(await count(target, keys)).toBe(keys.length);
  });

  test('is dead: a forced abort leaves the copies', async () => {
    const { cluster, source, target, keys } = await startHalfWay();
    await source.kill();
    expect(failure(await cluster.cli(...ABORT, '--json'))).toEqual([1, 'server-unreachable']);
    expect((await cluster.cli(...ABORT, '--force', '--yes')).stderr).toContain('keeps its copies of');
    expect(await count(target, keys)).toBe(keys.length);
  });
});

describe('what clients did is no loss', () => {
  test.for([
    ['no server restarts', [], []],
    ['both servers restart with their data', ['--appendonly', 'yes', '--appendfsync', 'always'], [0, 1]],
  ] as const)('when %s', async ([, args, restarted]) => {
    const { cluster, keys } = await startHalfWay([...args]);
    const [deleted, changed] = [keys.filter((_, index) => index % 5 === 0), keys.filter((_, index) => index % 5 === 1)];
    await cluster.proxies[0].client().del(...deleted);
    await cluster.proxies[0].client().mset(changed.flatMap((key) => [key, 'new']));
    for (const index of restarted) await cluster.servers[index].restart();
    succeeded(await cluster.cli(...RESUME));
    const [source, target] = cluster.servers.map((server) => server.connect());
    expect([await source.dbsize(), await target.dbsize()]).toEqual([0, keys.length - deleted.length]);
    expect(new Set(await target.mget(changed))).toEqual(new Set(['new']));
  });
});

describe('a journal that is restored after its move has ended', () => {
  async function restoreOldJournal() {
    const half = await startHalfWay();
    const { cluster } = half;
    const dump = join(tempDir(), 'dump.json');
    writeFileSync(dump, succeeded(await cluster.cli('config', 'dump')).stdout);
    succeeded(await cluster.cli(...RESUME));
    succeeded(await cluster.cli('product', 'remove', cluster.product, '--force', '--yes'));
    succeeded(await cluster.cli('config', 'restore', dump, '--force', '--yes'));
    return half;
  }

  test('is noticed by the proxies, and every key is still served', async () => {
    const { cluster, keys, all } = await restoreOldJournal();
    for (const command of [RESUME, ABORT]) {
      expect(failure(await cluster.cli(...command, '--json'))).toEqual([3, 'journal-stale']);
    }
    expect((await cluster.cli('check', '--fix', '--yes')).code).not.toBe(0);
    expect(await cluster.proxies[0].client().mget(keys)).toEqual(keys.map(() => 'v'));
    succeeded(await cluster.cli('config', 'rebuild', '--proxy', cluster.proxies[0].adminAddress, '--yes'));
    await expectKeysInPlace(cluster, all);
  });

  test('is noticed by the servers, where no proxy is left to tell', async () => {
    const { cluster, target, keys } = await restoreOldJournal();
    await cluster.proxies[0].kill();
    succeeded(await cluster.cli('proxy', 'remove', 1, '--force', '--yes'));
    for (const command of [RESUME, ABORT]) {
      expect((await cluster.cli(...command, '--json')).json.error.code).toBe('last-copy');
    }
    expect(await count(target, keys)).toBe(keys.length);
  });
});

test('a repair does not unlock one proxy by an old journal, while the other serves the slot elsewhere', async () => {
  const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem', proxies: 2 });
  await fillSlots(cluster, SLOTS, 2);
  await stopAfterFirstWave(cluster);
  const dump = join(tempDir(), 'dump.json');
  writeFileSync(dump, succeeded(await cluster.cli('config', 'dump')).stdout);
  succeeded(await cluster.cli(...ABORT));
  await runScripted(cluster, ['slot-migrate', '--slots', '0-7', '--target', 2], {
    fault: (effect) => /^push lock .* to proxy 1$/.test(effect) && 'crash',
  });
  expect(await Promise.all(cluster.proxies.map(lockedSlots))).toEqual([FIRST_WAVE, []]);
  succeeded(await cluster.cli('product', 'remove', cluster.product, '--force', '--yes'));
  succeeded(await cluster.cli('config', 'restore', dump, '--force', '--yes'));
  expect((await cluster.cli('check', '--fix', '--yes')).code).toBe(5);
  for (const proxy of cluster.proxies) expect((await proxy.routes())[0].backend_addr_group_id).toBe(1);
});

test('a coordinator that comes back with older data stops the move, and no route goes back', async () => {
  const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem' });
  const keys = await fillSlots(cluster, [0, 1], 3);
  const [slots, backup] = [join(cluster.coordinator.address, 'data/codis3', cluster.product, 'slots'), tempDir()];
  cpSync(slots, backup, { recursive: true });
  const result = await runScripted(cluster, ['slot-migrate', '--slots', '0-1', '--target', 2, '--batch', 1, '--json'], {
    fault(effect) {
      if (effect !== 'store 1=finished') return false;
      cpSync(backup, slots, { recursive: true });
      return 'lost-request';
    },
  });
  expect(failure(result)).toEqual([1, 'journal-stale']);
  expect((await cluster.proxies[0].routes())[0].backend_addr_group_id).toBe(2);
  expect(await count(cluster.servers[1], keys.slice(0, 3))).toBe(3);
});

test.for([
  ['target', 2],
  ['source', 1],
] as const)('Sentinel fails over the live %s of a stock move, and no key is lost', async ([, group]) => {
  const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem' });
  await loadMixedKeys(cluster.proxies[0], 3000);
  const before = await snapshot(cluster);
  const replica = await addReplica(cluster, 'redis', group);
  const [sentinel] = await addSentinels(cluster, 1);
  const name = `${cluster.product}-${group}`;
  await expect
    .poll(async () => JSON.stringify(await sentinel.client().call('SENTINEL', 'slaves', name)))
    .toContain('"ok"');
  beforePush(locks(64), async () => {
    await sentinel.client().call('SENTINEL', 'failover', name);
    await expect.poll(() => replica.client().info('replication'), { interval: 5 }).toContain('role:master');
  });

  const first = await migrate(cluster, '0-511');
  await expect.poll(() => watchedMaster(sentinel, cluster, group)).toBe(replica.address);
  expect(failure(first)).toEqual([1, expect.stringMatching(/failover|replica-lost/)]);
  succeeded(await cluster.cli('check', '--fix', '--yes'));
  succeeded(await migrate(cluster, '0-511'));
  expect((await cluster.topology()).groups[group - 1].servers[0].server).toBe(replica.address);
  await expectKeysInPlace(cluster, before);
});
