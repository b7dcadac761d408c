/** `cutover undo` brings back what has changed on the target. */
import type { Cluster as ClusterClient, Redis } from 'ioredis';
import { describe, expect, it } from 'vitest';
import {
  type Cluster,
  expectKeysInPlace,
  hasRedis8,
  hasValkey,
  keyInSlot,
  loadMixedKeys,
  onCleanup,
  reservePort,
  type Server,
  type Snapshot,
  snapshot,
  startRedis,
  startRelay,
  startServer,
  startTraffic,
  succeeded,
  waitFor,
} from '../support/index.js';
import { destinations, failure, loadFirstDatabase, PATIENT, startProduct } from './support.js';
import { copiedKeys, makeCertificates, startTargetCluster } from './targets.js';

const cutOver = async (cluster: Cluster, url: string, ...flags: string[]) =>
  succeeded(await cluster.cli('cutover', 'run', url, '--switch', ...PATIENT, ...flags));
const undo = (cluster: Cluster, ...args: string[]) =>
  cluster.cli('cutover', 'undo', '--yes', '--json', ...PATIENT, ...args);
const usersKeys = async (server: Server): Promise<Snapshot> =>
  new Map([...(await snapshot([server]))].filter(([entry]) => !entry.includes('/codis-admin:')));

/** One change of each kind, to keys of `loadMixedKeys` in database 0. */
async function change(client: Redis | ClusterClient): Promise<void> {
  await Promise.all([
    client.set('new', 'value', 'EX', 86_400),
    client.zadd('new:scores', 1.25, 'a'),
    client.hset('key:30', 'name', 'renamed'),
    client.hset('new:big', Object.fromEntries(Array.from({ length: 20_000 }, (_, n) => [`f${n}`, n]))),
  ]);
  const replies = [client.del('key:6'), client.persist('key:21'), client.expire('key:9', 86_400)];
  expect(await Promise.all(replies)).toEqual([1, 1, 1]);
}

async function startPair(serverArgs: string[] = []): Promise<[Cluster, Server]> {
  const [cluster, target] = await Promise.all([startProduct(), startRedis({ args: serverArgs })]);
  await loadMixedKeys(cluster.proxies[0]!, 300);
  return [cluster, target];
}

/** Exit 3 must leave Codis closed, and its keys as they were. */
async function expectRefused(cluster: Cluster, code: string, ...args: string[]): Promise<string> {
  const before = [await snapshot(cluster), await cluster.topology(), await destinations(cluster)];
  const result = await undo(cluster, ...args);
  expect(failure(result), result.stdout).toEqual([3, code]);
  expect([await snapshot(cluster), await cluster.topology(), await destinations(cluster)]).toEqual(before);
  return result.json.error.message;
}

it.for(['redis', ...(hasRedis8 ? ['redis8'] : []), ...(hasValkey ? ['valkey'] : [])] as ('redis' | 'valkey')[])(
  'goes to %s and back twice behind --forward, with no client error',
  async (kind) => {
    const [cluster, target] = await Promise.all([startProduct({ proxies: 2 }), startServer(kind)]);
    await loadMixedKeys(cluster.proxies[0]!, 1500);
    const topology = await cluster.topology();
    const traffic = startTraffic(cluster.proxies, { scripts: true, pauseMs: 5 });
    await cutOver(cluster, target.address, '--forward', target.address);
    await change(cluster.proxies[0]!.client());
    await traffic.progress();
    const changed = await usersKeys(target);

    const { json } = succeeded(await undo(cluster));
    expect(json).toMatchObject({ changed: true, writes: 'copy', verified: { missing: 0, different: 0 } });
    expect(await cluster.topology()).toEqual(topology);
    await expectKeysInPlace(cluster, changed);
    await traffic.progress();

    expect(await cluster.proxies[0]!.client().del('new')).toBe(1);
    await cutOver(cluster, target.address, '--forward', target.address);
    expect(await snapshot([target])).toEqual(await snapshot(cluster));
    await traffic.progress();
    succeeded(await undo(cluster));
    await traffic.progress();
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
    succeeded(await cluster.cli('check'));
  },
);

it('comes back from a cluster that has failed over, into the database that it came from', async () => {
  const [cluster, target] = await Promise.all([
    startProduct(),
    startTargetCluster({ kind: hasValkey ? 'valkey' : 'redis' }),
  ]);
  await loadMixedKeys(cluster.proxies[0]!, 1500, { databases: [3] });
  await cluster.proxies[0]!.client().set('left', 'on Codis');
  await cutOver(cluster, target.url, '--database', '3');
  await change(target.client());
  const replica = target.nodes[3]!;
  await replica.client().call('CLUSTER', 'FAILOVER');
  await waitFor(async () => (await target.masters()).includes(replica) && (await target.masters()).length === 3);
  const changed = [...(await copiedKeys(target))].map(([entry, value]) => [`3${entry.slice(1)}`, value] as const);

  await expectRefused(cluster, 'auth-failed');
  succeeded(await undo(cluster, target.url));
  await expectKeysInPlace(cluster, new Map([...changed, ['0/left', 'string ["on Codis"]']]));
  expect(await cluster.proxies[0]!.client(3).get('new')).toBe('value');
});

describe('a target that cannot be trusted', () => {
  it('is refused when it is gone, emptied or swapped; and --accept-loss then deletes nothing', async () => {
    const [cluster, target] = await startPair();
    const before = await snapshot(cluster);
    await cutOver(cluster, target.address);
    await target.client().swapdb(0, 3);
    await expectRefused(cluster, 'target-lost-data');
    await target.client().swapdb(0, 3);
    await target.client(15).flushdb();
    expect(await expectRefused(cluster, 'target-lost-data')).toContain('database 15');
    await target.kill();
    await expectRefused(cluster, 'server-unreachable');
    await target.restart();
    await target.client().set('since', 1);
    await expectRefused(cluster, 'target-lost-data');

    expect(succeeded(await undo(cluster, '--accept-loss')).json.writes).toBe('merge');
    await expectKeysInPlace(cluster, new Map([...before, ['0/since', 'string ["1"]']]));
  });

  it('is refused when it has evicted keys, or has one that Codis cannot hold', async () => {
    const [cluster, target] = await startPair(['--maxmemory-policy', 'volatile-lru']);
    await cutOver(cluster, target.address);
    await target.client().xadd('events', '*', 'a', 1);
    expect(await expectRefused(cluster, 'key-unsupported')).toContain('events');
    await target.client().del('events');
    await target.client().config('SET', 'maxmemory', '1');
    await waitFor(async () => /evicted_keys:[1-9]/.test(await target.client().info('stats')));
    await target.client().config('SET', 'maxmemory', '0');
    expect(await expectRefused(cluster, 'target-lost-data')).toContain('evicted');
  });

  it('is refused when it can evict and has restarted, since that has reset its count of evictions', async () => {
    const [cluster, target] = await startPair(['--maxmemory', '1gb', '--maxmemory-policy', 'volatile-lru']);
    await cutOver(cluster, target.address);
    await target.client().save();
    await target.kill();
    await target.restart();
    expect(await expectRefused(cluster, 'target-lost-data')).toContain('evicts when full');
  });

  it('is refused while a client writes to it past the proxies, though they are busy too', async () => {
    const [cluster, target] = await startPair();
    await cutOver(cluster, target.address, '--forward', target.address);
    const timer = setInterval(() => void target.client().incr('direct'), 20);
    onCleanup(() => clearInterval(timer));
    expect(await expectRefused(cluster, 'target-written')).toContain('direct');
    const traffic = startTraffic(cluster.proxies, { pauseMs: 5 });
    expect(await expectRefused(cluster, 'target-written')).toMatch(/: direct$/);
    clearInterval(timer);
    succeeded(await undo(cluster));
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
    expect(await cluster.proxies[0]!.client().get('direct')).toBe(await target.client().get('direct'));
  });

  it('is refused while a client only deletes, but not while keys expire or a writer is idle', async () => {
    const [cluster, target] = await startPair();
    await cutOver(cluster, target.address);
    const client = target.connect();
    await client.mset(Array.from({ length: 5000 }, (_, n) => [`doomed:${n}`, n]).flat());
    expect(succeeded(await undo(cluster, '--dry-run')).stderr).toContain('(MSET)');

    // A key goes before each look at the counts, so some go while the target is watched.
    let deleted = 0;
    const relay = await startRelay(target.address, async ({ from, text }) => {
      if (from === 'client' && /INFO|PING/.test(text)) await client.del(`doomed:${deleted++}`);
    });
    expect(await expectRefused(cluster, 'target-written', relay.address)).toContain('doomed:');

    await Promise.all(Array.from({ length: 3000 }, (_, n) => client.set(`brief:${n}`, n, 'PX', 1 + n * 20)));
    succeeded(await undo(cluster));
  });

  it('is not left while a client has written to it during the copy', async () => {
    const [cluster, target] = await startPair();
    await cutOver(cluster, target.address);
    let written: Promise<unknown> | undefined;
    const relay = await startRelay(target.address, async ({ from, text }) => {
      const isCopying = async () => (await cluster.topology()).journal.cutover?.copy_back !== undefined;
      if (from === 'client' && /\bSCAN\b/.test(text) && (await isCopying()))
        await (written ??= target.client().set('seldom', 1));
    });
    const result = await undo(cluster, relay.address);
    expect([...failure(result), result.json.error.message]).toEqual([
      1,
      'target-written',
      expect.stringContaining('seldom'),
    ]);
    expect(await destinations(cluster)).toEqual(['offline']);
  });

  it('has a deletion reported that comes as late as the claims of its keys', async () => {
    const [cluster, target] = await startPair();
    await cutOver(cluster, target.address);
    let deleted: Promise<unknown> | undefined;
    const relay = await startRelay(target.address, async ({ from, text }) => {
      if (from === 'client' && text.includes('SADD')) await (deleted ??= target.client().del('key:6'));
    });
    const result = await undo(cluster, relay.address);
    expect([...failure(result), result.json.error.message]).toEqual([
      1,
      'late-write',
      expect.stringContaining('key:6'),
    ]);
  });

  it('costs Codis no key when it is flushed during the undo', async () => {
    const [cluster, target] = await startPair();
    const before = await snapshot(cluster);
    await cutOver(cluster, target.address);
    const run = cluster.spawn('cutover', 'undo', '--yes', '--json', '--rate', 10, ...PATIENT);
    await waitFor(async () => (await cluster.topology()).journal.cutover?.copy_back);
    await target.client().flushall();
    expect(failure(await run.done)).toEqual([1, 'target-lost-data']);
    expect(await destinations(cluster)).toEqual(['offline']);

    const { json } = succeeded(await undo(cluster, '--discard-writes'));
    expect(json.writes).toBe('discard-rest');
    await expectKeysInPlace(cluster, before);
  });

  it('has a write from after the switch back reported, until that is accepted', async () => {
    const [cluster, target] = await startPair();
    await cutOver(cluster, target.address);
    // The watch for late writes ends with a barrier on the target, which waits here for the write.
    let written: Promise<unknown> | undefined;
    const relay = await startRelay(target.address, async ({ from }) => {
      if (from === 'client' && (await cluster.topology()).journal.cutover?.undone)
        await (written ??= target.client().set('straggler', 1));
    });
    for (const result of [await undo(cluster, relay.address), await undo(cluster)]) {
      expect(failure(result)).toEqual([1, 'late-write']);
      expect(result.json.error.message).toContain('straggler');
    }
    expect((await cluster.cli('check')).code).toBe(5);
    succeeded(await undo(cluster, '--accept-loss'));
    succeeded(await cluster.cli('check'));
  });
});

it('leaves the writes to a database that the cutover did not copy only when told to', async () => {
  const [cluster, target] = await startPair();
  await cutOver(cluster, target.address, '--database', '3', '--forward', target.address);
  await cluster.proxies[0]!.client().set('elsewhere', 1);
  expect(await expectRefused(cluster, 'other-databases')).toContain('database 0 has 1 key');
  succeeded(await undo(cluster, '--database', '3'));
  succeeded(await cluster.cli('key', 'import', target.address, '--database', 0, '--timeout', '30s'));
  expect(await cluster.proxies[0]!.client().get('elsewhere')).toBe('1');
});

it('comes back, and imports, over TLS', async () => {
  const [{ cert, key }, port] = [makeCertificates(), await reservePort()];
  const files = ['--tls-cert-file', cert, '--tls-key-file', key, '--tls-ca-cert-file', cert];
  const [cluster, target] = await startPair(['--tls-port', String(port), ...files]);
  const [url, tls] = [`rediss://127.0.0.1:${port}`, ['--tls-ca', cert, '--tls-cert', cert, '--tls-key', key]];
  await cutOver(cluster, url, ...tls);
  await change(target.client());
  await expectRefused(cluster, 'server-unreachable');
  succeeded(await undo(cluster, ...tls));
  await expectKeysInPlace(cluster, await usersKeys(target));

  await target.client().set('imported', 1);
  succeeded(await cluster.cli('key', 'import', url, '--match', 'imported', '--timeout', '30s', ...tls));
  expect(await cluster.proxies[0]!.client().get('imported')).toBe('1');
});

it("takes only this product's keys from a target that another has joined", async () => {
  const [cluster, other, target] = await Promise.all([startProduct(), startProduct(), startRedis()]);
  await Promise.all([loadFirstDatabase(cluster, 100, 'ours:'), loadFirstDatabase(other, 100, 'theirs:')]);
  await cluster.proxies[0]!.client().set('odd', 1);
  await cutOver(cluster, target.address);
  await cutOver(other, target.address);
  await target.client().set('ours:new', 1);
  const before = await snapshot(cluster);
  await expectRefused(cluster, 'target-shared');
  expect(await expectRefused(cluster, 'target-shared', '--match', 'ours:*')).toContain('odd');
  succeeded(await undo(cluster, '--match', 'ours:*', '--match', 'odd'));
  await expectKeysInPlace(cluster, new Map([...before, ['0/ours:new', 'string ["1"]']]));
  await expectRefused(other, 'target-shared');
});

it("puts a script's second key back on the group where the script finds it", async () => {
  const [cluster, target] = await startPair();
  const keys = [keyInSlot(1, 'payments:'), keyInSlot(1000, 'balance:')];
  const pay = () => cluster.proxies[0]!.client().eval("return redis.call('INCR', KEYS[2])", 2, ...keys);
  await pay();
  await cutOver(cluster, target.address, '--strays', 'copy', '--forward', target.address);
  expect(await pay()).toBe(2);
  succeeded(await undo(cluster));
  expect(await pay()).toBe(3);
});
