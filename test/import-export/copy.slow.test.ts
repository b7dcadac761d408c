import { describe, expect, it } from 'vitest';
import { failure, productUrl, snapshotOfUsers, startProduct } from '../cutover/support.js';
import { copiedKeys, MANAGED_USER, managedUrl, startTargetCluster } from '../cutover/targets.js';
import {
  type CliArgs,
  type Cluster,
  expectKeysInPlace,
  hasRedis8,
  hasValkey,
  loadMixedKeys,
  type RedisEndpoint,
  type ServerKind,
  type Snapshot,
  snapshot,
  startRedis,
  startRelay,
  startServer,
  startTraffic,
  succeeded,
  waitFor,
} from '../support/index.js';

const FLAGS = ['--timeout', '30s', '--json'];
const key = (cluster: Cluster, ...args: CliArgs) => cluster.cli('key', ...args, ...FLAGS);
const only = (keys: Snapshot, prefix: string): Snapshot =>
  new Map([...keys].filter(([entry]) => entry.includes(`/${prefix}`)));

async function follow(cluster: Cluster, ...args: CliArgs) {
  const run = cluster.spawn('key', ...args, '--follow', ...FLAGS);
  await run.waitForStderr(/following writes; next/);
  return run;
}

async function trafficKeys(endpoint: RedisEndpoint, names: string[]): Promise<unknown[]> {
  const client = endpoint.client();
  return Promise.all(
    names.map(async (name) => ((await client.type(name)) === 'string' ? client.get(name) : client.type(name))),
  );
}

const KINDS = ['codis', 'redis', ...(hasRedis8 ? ['redis8'] : []), ...(hasValkey ? ['valkey'] : [])] as ServerKind[];

describe('key import', () => {
  it.for(KINDS)('follows %s under writes until it is stopped', async (kind) => {
    const [cluster, source] = await Promise.all([startProduct(), startServer(kind)]);
    await loadMixedKeys(source, 900);
    await cluster.proxies[0]!.client().set('own', 1);
    const traffic = startTraffic([source], { pauseMs: 5, databases: [0] });
    const run = await follow(cluster, 'import', source.address);
    expect(failure(await key(cluster, 'import', source.address))).toEqual([4, 'copy-running']);
    await source.client().del('key:6');
    await traffic.progress();
    await traffic.stop();
    succeeded(await cluster.cli('move', 'stop'));
    succeeded(await run.done);
    await expectKeysInPlace(cluster, new Map([...(await snapshot([source])), ['0/own', 'string ["1"]']]));
    const names = await source.client().keys('traffic:*');
    expect(await trafficKeys(cluster.proxies[0]!, names)).toEqual(await trafficKeys(source, names));
    expect(names.length).toBeGreaterThan(0);
  });

  it('takes a prefix from a managed cluster, and replaces a value only when told to', async () => {
    const [cluster, source] = await Promise.all([startProduct(), startTargetCluster({ replicas: 0 })]);
    const [client, codis] = [source.client(), cluster.proxies[0]!.client()];
    await Promise.all(Array.from({ length: 600 }, (_, n) => client.rpush(`${n % 2 ? 'cart' : 'other'}:${n}`, n, 'b')));
    await Promise.all([client.set('cart:same', 1), codis.set('cart:same', 1)]);
    await Promise.all([client.set('cart:differs', 'new'), codis.set('cart:differs', 'old')]);
    await cluster.proxies[0]!.client(3).set('cart:1', 'in another database');
    // A limit makes the checks estimate the memory.
    for (const server of cluster.servers) await server.client().config('SET', 'maxmemory', '1073741824');
    const before = await snapshot(cluster);
    const args = ['import', source.url, '--match', 'cart:*'];

    const refusal = await key(cluster, ...args);
    expect([...failure(refusal), refusal.json.error.message]).toEqual([
      3,
      'key-conflict',
      expect.stringContaining('cart:differs'),
    ]);
    expect((await key(cluster, ...args, '--replace')).code).toBe(2);
    const preview = succeeded(await key(cluster, ...args, '--replace', '--dry-run'));
    expect(preview.json).toMatchObject({ changed: false, keys: 302, equal: 1, replaced: 1 });
    expect(await snapshot(cluster)).toEqual(before);

    expect(succeeded(await key(cluster, ...args, '--replace', '--yes')).json).toMatchObject({ keys: 302, replaced: 1 });
    await expectKeysInPlace(cluster, new Map([...before, ...only(await copiedKeys(source), 'cart:')]));
    expect(succeeded(await key(cluster, ...args)).json).toMatchObject({ equal: 302, replaced: 0 });
    expect(succeeded(await cluster.cli('history', '--json')).stdout).toContain("import the keys 'cart:*' from");
  });

  it('reads a server that allows no feed, but does not follow it', async () => {
    const [cluster, source] = await Promise.all([startProduct(), startRedis({ args: [...MANAGED_USER, '-client'] })]);
    await loadMixedKeys(source, 300);
    expect(failure(await key(cluster, 'import', managedUrl(source.address), '--follow'))).toEqual([3, 'feed-refused']);
    succeeded(await key(cluster, 'import', managedUrl(source.address)));
    await expectKeysInPlace(cluster, await snapshot([source]));
  });

  it("after a kill goes on, and keeps a client's write to an imported key", async () => {
    const [cluster, source] = await Promise.all([startProduct(), startRedis()]);
    await loadMixedKeys(source, 900);
    const killMidway = async (run: ReturnType<Cluster['spawn']>) => {
      run.kill('SIGKILL');
      await run.done;
      await waitFor(async () => (await key(cluster, 'import', source.address, '--dry-run')).code !== 4);
    };
    const slow = cluster.spawn('key', 'import', source.address, '--rate', 20, ...FLAGS);
    await waitFor(async () => only(await snapshot(cluster), 'key:').size > 0);
    await killMidway(slow);
    expect(only(await snapshot(cluster), 'key:').size).toBeLessThan(900);
    await killMidway(await follow(cluster, 'import', source.address));

    await Promise.all([cluster.proxies[0]!.client().set('key:6', 'by a client'), source.client().del('key:9')]);
    const refusal = await key(cluster, 'import', source.address);
    expect(refusal.json.error.message).toMatch(/has 2 keys .* an unfinished run put 2 there/);
    expect(await cluster.proxies[0]!.client().get('key:6')).toBe('by a client');
    succeeded(await key(cluster, 'import', source.address, '--replace', '--yes'));
    await expectKeysInPlace(cluster, await snapshot([source]));
  });

  it("after a lost connection takes the source's changes, but keeps a client's", async () => {
    const [cluster, source] = await Promise.all([startProduct(), startRedis()]);
    const [client, codis] = [source.client(), cluster.proxies[0]!.client()];
    await client.mset('changed', 1, 'deleted', 1, 'ours', 1);
    await client.hset('big', Object.fromEntries(Array.from({ length: 6000 }, (_, n) => [`f${n}`, n])));
    const relay = await startRelay(source.address);
    const run = await follow(cluster, 'import', relay.address);
    await relay.stop();
    await client.multi().set('changed', 2).del('deleted').hset('big', 'f7', 'changed').exec();
    await relay.restart();
    const read = async () => [await codis.get('changed'), await codis.get('deleted'), await codis.hget('big', 'f7')];
    await expect.poll(read).toEqual(['2', null, 'changed']);

    await relay.stop();
    await codis.set('ours', 'by a client');
    await relay.restart();
    const ended = await run.done;
    expect([...failure(ended), ended.json.error.message]).toEqual([1, 'key-conflict', expect.stringContaining('ours')]);
    expect(await codis.get('ours')).toBe('by a client');
  });

  it('goes on from an equal key while the source is written', async () => {
    const [cluster, source] = await Promise.all([startProduct(), startRedis()]);
    const codis = cluster.proxies[0]!.client();
    await Promise.all([source.client().mset('equal', 1, 'busy', 1), codis.set('equal', 1)]);
    // Just before each read of the key that has been copied, a few times.
    let writes = 0;
    const relay = await startRelay(source.address, async ({ from, text }) => {
      const isDue = from === 'client' && text.includes('busy') && writes < 3 && (await codis.exists('busy'));
      if (isDue) await source.client().set('busy', `write ${++writes}`);
    });
    succeeded(await key(cluster, 'import', relay.address));
    expect(writes).toBeGreaterThan(0);
    expect(await codis.get('busy')).toMatch(/^write/);
  });

  it("without --follow, keeps a client's write when it starts again", async () => {
    const [cluster, source] = await Promise.all([startProduct(), startRedis()]);
    const codis = cluster.proxies[0]!.client();
    await source.client().set('ours', 1);
    const relay = await startRelay(source.address, async () => {
      if ((await codis.get('ours')) !== '1') return;
      await codis.set('ours', 'by a client');
      relay.cutAll();
    });
    const ended = await key(cluster, 'import', relay.address);
    expect([...failure(ended), ended.stderr]).toEqual([1, 'key-conflict', expect.stringContaining('trying again')]);
    expect(await codis.get('ours')).toBe('by a client');
  });

  it('names a key that Codis cannot hold, and a source that is Codis itself, before any write', async () => {
    const [cluster, source] = await Promise.all([startProduct(), startRedis()]);
    await source.client().multi().set('plain', 1).xadd('events', '*', 'a', 1).exec();
    expect(failure(await key(cluster, 'import', source.address))).toEqual([3, 'key-unsupported']);
    expect(failure(await key(cluster, 'import', cluster.servers[0]!.address))).toEqual([3, 'target-is-codis']);
    expect((await snapshot(cluster)).size).toBe(0);
  });
});

describe('key export', () => {
  it('takes one prefix out to a cluster, and follows it through a move of slots', async () => {
    const [cluster, target] = await Promise.all([startProduct(), startTargetCluster()]);
    const proxy = cluster.proxies[0]!;
    await loadMixedKeys(proxy, 600, { databases: [0], prefix: 'cart:' });
    await loadMixedKeys(proxy, 300, { databases: [0] });
    const run = await follow(cluster, 'export', target.url, '--match', 'cart:*');
    succeeded(await cluster.cli('slot-migrate', '--slots', '0-255', '--target', 2, '--yes'));
    await Promise.all([proxy.client().del('cart:6', 'cart:9'), proxy.client().set('cart:new', 1)]);
    const before = await snapshotOfUsers(cluster);
    succeeded(await cluster.cli('move', 'stop'));
    expect(succeeded(await run.done).json).toMatchObject({ changed: true, keys: 599 });
    expect(await snapshot(await target.masters())).toEqual(only(before, 'cart:'));
    await expectKeysInPlace(cluster, before);
  });

  it('fails if a database that the cluster lacks has got keys meanwhile', async () => {
    const [cluster, target] = await Promise.all([startProduct(), startTargetCluster({ replicas: 0 })]);
    const run = await follow(cluster, 'export', target.url);
    await cluster.proxies[0]!.client(3).set('new', 1);
    expect((await cluster.cli('move', 'stop')).code).toBe(1);
    expect(failure(await run.done)).toEqual([1, 'other-databases']);
  });

  it('copies every database to another product, which imports it back unchanged', async () => {
    const [cluster, other] = await Promise.all([
      startProduct(),
      startProduct({ assign: { 1: '0-99', 2: '100-1023' } }),
    ]);
    await loadMixedKeys(cluster.proxies[0]!, 600);
    succeeded(await key(cluster, 'export', productUrl(other)));
    await expectKeysInPlace(other, await snapshot(cluster));
    await other.proxies[0]!.client(3).set('new', 1);
    expect(succeeded(await key(cluster, 'import', productUrl(other))).json).toMatchObject({ keys: 601, equal: 600 });
    await expectKeysInPlace(cluster, await snapshot(other));
  });
});
