/** Runs each runbook's `sh` blocks from top to bottom. With SHOW_RUNBOOKS=1, prints what a reader would see. */
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, expect, test } from 'vitest';
import { slotOfKey } from '../../src/model/slots.js';
import { hasPredixy, startPredixy } from '../cutover/predixy.js';
import { PATIENT } from '../cutover/support.js';
import { copiedKeys, startTargetCluster, targetSnapshot } from '../cutover/targets.js';
import { startBesideDashboard } from '../dashboard/support.js';
import { addReplica, addSentinels, expectReplicating } from '../replication/support.js';
import {
  type Cluster,
  type ClusterOptions,
  expectKeysInPlace,
  hasRealCodis,
  hasValkey,
  loadMixedKeys,
  type Proxy,
  redisEndpoint,
  runInProcess,
  type ServerKind,
  type Snapshot,
  snapshot,
  startCluster,
  startDashboard,
  startProxy,
  startRestartProgram,
  startSentinel,
  startServer,
  startTraffic,
  stopAll,
  succeeded,
  tempDir,
  waitFor,
} from '../support/index.js';
import { listPages, readPage } from './markdown.js';
import { type Files, type Hosts, hostsOf, openShell, withRealHosts } from './stage.js';

const EVEN: ClusterOptions = { assign: { 1: '0-511', 2: '512-1023' } };
const LIGHT_TRAFFIC = { clients: 3, pauseMs: 5 };
const HANG_MS = 600_000;

/** What has happened to the cluster by the time the reader comes to a heading. */
type Events = Record<string, () => Promise<unknown>>;

afterEach(stopAll);

/** Gives the output of the blocks, and requires that they leave the cluster sound. */
async function follow(
  name: string,
  cluster: Cluster,
  hosts: Hosts,
  events: Events = {},
  files?: Files,
): Promise<string> {
  const blocks = readPage(`docs/runbooks/${name}.md`).blocks.filter(({ language }) => language === 'sh');
  expect(blocks.map(({ heading }) => heading)).toEqual(expect.arrayContaining(Object.keys(events)));
  const run = openShell(cluster, hosts, files);
  let transcript = '';
  for (const [index, { heading, code }] of blocks.entries()) {
    if (heading !== blocks[index - 1]?.heading) await events[heading]?.();
    const output = await run(code);
    if (process.env.SHOW_RUNBOOKS) process.stdout.write(`## ${name}: ${heading}\n${output}`);
    transcript += output;
  }
  succeeded(await cluster.cli('check', '--deep'));
  return transcript;
}

async function fill(cluster: Cluster): Promise<Snapshot> {
  await loadMixedKeys(cluster.proxies[0]!, 600);
  const keys = await snapshot(cluster);
  expect(keys.size).toBe(600);
  return keys;
}

/** The cluster's hosts, and new empty servers of these names. */
async function withSpares(cluster: Cluster, kind: ServerKind, ...names: string[]): Promise<Hosts> {
  const hosts = hostsOf(cluster);
  const spares = await Promise.all(names.map(() => startServer(kind)));
  cluster.servers.push(...spares);
  names.forEach((name, index) => (hosts[`${name}.example:6379`] = spares[index]!.address));
  return hosts;
}

async function expectFinding(cluster: Cluster, code: string): Promise<void> {
  expect((await cluster.cli('check', '--json')).json.findings).toContainEqual(expect.objectContaining({ code }));
}

async function slotCounts(cluster: Cluster): Promise<number[]> {
  return (await cluster.cli('group', 'list', '--json')).json.groups.map(({ slotCount }: any) => slotCount);
}

/** Moves 20 slots to group 2, and is killed after the first wave. */
async function interruptMove(cluster: Cluster, from: number): Promise<void> {
  const move = cluster.spawn(
    ...`slot-migrate --from ${from} --to ${from + 19} --target 2 --batch 5 --pause 1h --progress json`.split(' '),
  );
  // The first wave is complete only once it has been purged.
  await move.waitForStderr(/between-waves/);
  move.kill('SIGKILL');
  await move.done;
  await expectFinding(cluster, 'move-unfinished');
}

const RUNBOOKS: Record<string, (name: string) => Promise<void>> = {
  async 'first-cluster'(name) {
    const cluster = await startCluster({ groups: 0, proxies: 0 });
    succeeded(await cluster.cli('product', 'remove', cluster.product, '--yes'));
    cluster.proxies.push(await startProxy({ product: cluster.product }));
    let keys: Snapshot = new Map();
    const transcript = await follow(name, cluster, await withSpares(cluster, 'codis', 'redis1', 'redis2'), {
      'Move a key': async () => (keys = await fill(cluster)),
    });
    expect(transcript).toMatch(new RegExp(`done: move slot ${slotOfKey(Buffer.from('user:42'))} .*^hello$`, 'ms'));
    await cluster.proxies[0]!.client().del('user:42');
    await expectKeysInPlace(cluster, keys);
  },

  async cutover(name) {
    const [cluster, target] = await Promise.all([startCluster(EVEN), startTargetCluster({ replicas: 0 })]);
    await loadMixedKeys(cluster.proxies[0]!, 600, { databases: [0] });
    const hosts = { ...hostsOf(cluster), 'cluster1.example:6379': target.nodes[0]!.address };
    // In one shell, since the run goes on in the background of later blocks.
    const blocks = readPage(`docs/runbooks/${name}.md`).blocks.map(({ code }) => code);
    const transcript = await openShell(cluster, hosts)(blocks.join(''));
    if (process.env.SHOW_RUNBOOKS) process.stdout.write(transcript);
    expect(transcript).toContain('done: switched to');
    expect(await targetSnapshot(target)).toEqual(await snapshot(cluster));
  },

  async 'import-export'(name) {
    const [cluster, from, to] = await Promise.all([startCluster(EVEN), startServer('redis'), startServer('redis')]);
    await loadMixedKeys(from, 300, { prefix: 'cart:' });
    const hosts = { ...hostsOf(cluster), 'old1.example:6379': from.address, 'new1.example:6379': to.address };
    const blocks = readPage(`docs/runbooks/${name}.md`).blocks.map(({ code }) => code);
    await openShell(cluster, hosts)(blocks.join(''));
    expect(await snapshot([to])).toEqual(await snapshot([from]));
  },

  async 'one-at-a-time'(name) {
    const [cluster, target] = await Promise.all([
      startCluster({ ...EVEN, auth: 'old' }),
      startTargetCluster({ replicas: 0 }),
    ]);
    await loadMixedKeys(cluster.proxies[0]!, 600, { databases: [0] });
    const keys = await snapshot(cluster);
    for (const node of target.nodes) await node.client().config('SET', 'requirepass', 'new');
    const { blocks } = readPage(`docs/runbooks/${name}.md`);
    const config = blocks.find(({ code }) => code.startsWith('Bind'))!.code;
    const hosts: Hosts = { ...hostsOf(cluster), 'cluster1.example:6379': target.nodes[0]!.address };
    await startPredixy((address) => {
      hosts['predixy.example:7617'] = address;
      return withRealHosts(config, hosts).replace('PRODUCT_PASSWORD', 'old').replace('CLUSTER_PASSWORD', 'new');
    });
    const traffic = startTraffic(cluster.proxies, { scripts: true, databases: [0], pauseMs: 10 });
    const lines = blocks.filter(({ language }) => language === 'sh').map(({ code }) => code);
    const login = 'export CODIS_AUTH=old CODIS_CUTOVER_AUTH=new\n';
    const patient = lines.join('').replace('--switch', `--switch ${PATIENT.join(' ')}`);
    expect(await openShell(cluster, hosts)(login + patient)).toContain('done: switched to');
    await traffic.progress();
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
    expect(await copiedKeys(target)).toEqual(keys);

    const old = cluster.proxies[0]!.client();
    await old.mset('a', 1, 'b', 2);
    await target.nodes[2]!.client().incr('a');
    expect([await old.mget('a', 'b'), await old.del('a', 'b')]).toEqual([['2', '2'], 2]);
    await expect(old.sunion('a', 'b')).rejects.toThrow('CROSSSLOT');
    await expect(old.evalsha('0'.repeat(40), 1, 'a')).rejects.toThrow('NOSCRIPT');
    await expect(old.call('XLEN', 'a')).rejects.toThrow('unknown command');
    await expect(cluster.proxies[0]!.client(3).get('a')).rejects.toThrow();
  },

  async backup(name) {
    const cluster = await startCluster(EVEN);
    await cluster.proxies[0]!.client().mset('cart:1', 'a book', 'cart:2', 'a pen');
    await loadMixedKeys(cluster.proxies[0]!, 600);
    const keys = await snapshot(cluster);
    const [drill, spare] = await Promise.all([startServer('codis'), startServer('redis')]);
    const hosts = { ...hostsOf(cluster), 'drill.example:6379': drill.address, 'spare.example:6379': spare.address };
    const transcript = await follow(name, cluster, hosts, {
      async 'Get one prefix back'() {
        expect(await snapshot([drill])).toEqual(keys);
        await cluster.proxies[0]!.client().del('cart:1');
      },
      async 'Load an RDB file'() {
        await spare.client().set('from:rdb', 'old');
        await spare.client().save();
        await spare.restart();
      },
    });
    expect(transcript).toMatch(/restored and compared 602 keys.*restored and compared 1 key\b/s);
    await expectKeysInPlace(cluster, keys.set('0/from:rdb', 'string ["old"]'));
  },

  async adopt(name) {
    const cluster = await startBesideDashboard(EVEN);
    const keys = await fill(cluster);
    expect(await follow(name, cluster, hostsOf(cluster))).toContain(cluster.dashboard.address);
    await expectKeysInPlace(cluster, keys);
  },

  async 'no-dashboard'(name) {
    const cluster = await startBesideDashboard(EVEN);
    const keys = await fill(cluster);
    const transcript = await follow(name, cluster, hostsOf(cluster, cluster.dashboard), {
      'Bring restarted proxies online': () => cluster.proxies[0]!.restart(),
      'Go back': () => interruptMove(cluster, 0),
      'Start it again': () => startDashboard(cluster),
    });
    expect(transcript).toContain('is not locked');
    expect(await slotCounts(cluster)).toEqual([492, 532]);
    await expectKeysInPlace(cluster, keys);
  },

  async 'scale-out'(name) {
    const cluster = await startCluster(EVEN);
    const keys = await fill(cluster);
    await follow(name, cluster, await withSpares(cluster, 'codis', 'redis3', 'redis3b'));
    expect((await slotCounts(cluster))[2]).toBeGreaterThan(0);
    await expectKeysInPlace(cluster, keys);
  },

  async 'scale-in'(name) {
    const cluster = await startCluster(EVEN);
    const keys = await fill(cluster);
    await follow(name, cluster, hostsOf(cluster));
    expect(await slotCounts(cluster)).toEqual([1024]);
    await expectKeysInPlace(cluster, keys);
  },

  async pipeline(name) {
    const cluster = await startCluster(EVEN);
    const keys = await fill(cluster);
    await follow(name, cluster, await withSpares(cluster, 'codis', 'redis3', 'redis3b'));
    expect(await slotCounts(cluster)).toEqual([342, 341, 341]);
    await expectKeysInPlace(cluster, keys);
  },

  async steer(name) {
    const cluster = await startCluster(EVEN);
    const keys = await fill(cluster);
    const move = cluster.spawn('slot-migrate', '--slots', '0-19', '--target', 2, '--batch', 5, '--pause', '1h');
    await waitFor(async () => (await cluster.cli('move', 'status', '--json')).json.waiting === 'between-waves');
    const transcript = await follow(name, cluster, hostsOf(cluster));
    expect(await move.done).toMatchObject({ code: 130, stderr: expect.stringContaining('lending the lock') });
    expect(transcript).toMatch(/stopped: \d+%, 5\/20 slots.*Moved and verified 15 slots.*reason: the sale starts/s);
    expect(await slotCounts(cluster)).toEqual([492, 532]);
    await expectKeysInPlace(cluster, keys);
  },

  async failover(name) {
    // Sentinel watches real servers: Codis's, or else stock ones.
    const kind = hasRealCodis ? 'codis' : 'redis';
    const cluster = await startCluster({ ...EVEN, servers: kind });
    const keys = await fill(cluster);
    const hosts = await withSpares(cluster, kind, 'redis1b', 'redis2b');
    const sentinels = await Promise.all([1, 2, 3].map(() => startSentinel()));
    sentinels.forEach(({ address }, index) => (hosts[`sentinel${index + 1}.example:26379`] = address));
    const [, redis2, redis1b, redis2b] = cluster.servers;
    const watch = `${cluster.product}-2`;
    await follow(name, cluster, hosts, {
      async 'After a Sentinel failover'() {
        for (const sentinel of sentinels) {
          await waitFor(async () =>
            `${await sentinel.client().call('SENTINEL', 'slaves', watch)}`.includes('status,ok'),
          );
        }
        await redis2!.kill();
        await waitFor(() => sentinels[0]!.client().call('SENTINEL', 'failover', watch));
        for (const sentinel of sentinels) {
          const master = () => sentinel.client().call('SENTINEL', 'get-master-addr-by-name', watch);
          await expect.poll(master).toContain(`${redis2b!.port}`);
        }
        await expectFinding(cluster, 'failover-unrecorded');
      },
      'Bring an old master back': () => redis2!.restart(),
    });
    const masters = (await cluster.topology()).groups.map(({ servers }) => servers[0]?.server);
    expect(masters).toEqual([redis1b!.address, redis2b!.address]);
    await expectKeysInPlace(cluster, keys);
  },

  async restart(name) {
    const kind = hasRealCodis ? 'codis' : 'redis';
    const cluster = await startCluster({ ...EVEN, servers: kind });
    const keys = await fill(cluster);
    const [redis1, redis2] = cluster.servers;
    const [redis1b, redis2b] = [await addReplica(cluster, kind, 1), await addReplica(cluster, kind, 2)];
    const program = await startRestartProgram(cluster);
    const hosts = { ...hostsOf(cluster), 'redis1b.example:6379': redis1b.address };
    const traffic = startTraffic(cluster.proxies, LIGHT_TRAFFIC);
    await follow(name, cluster, hosts, {}, { 'restart.sh': readFileSync(program.path, 'utf8') });
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
    expect(program.calls.map(({ port }) => port)).toEqual(
      [redis1b, redis1b, redis1!, redis2b, redis2!].map(({ port }) => port),
    );
    await expectKeysInPlace(cluster, keys);
  },

  async password(name) {
    const [kind, before, after] = [hasRealCodis ? 'codis' : 'redis', 'old-secret', 'new-secret'] as const;
    const cluster = await startCluster({ ...EVEN, servers: kind, proxies: 2, auth: before });
    const keys = await fill(cluster);
    const replica = await addReplica(cluster, kind);
    const [sentinel] = await addSentinels(cluster, 1);
    const [proxy1, proxy2] = cluster.proxies as [Proxy, Proxy];
    let traffic = startTraffic([proxy2], LIGHT_TRAFFIC);
    async function endTraffic(): Promise<void> {
      await traffic.progress();
      expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
    }
    function restartProxy(proxy: Proxy): Promise<void> {
      const file = join(proxy.dir, 'codis-proxy.toml');
      writeFileSync(file, readFileSync(file, 'utf8').replace(before, after));
      return proxy.restart();
    }
    const events: Events = {
      'Change the servers': () => traffic.progress(),
      'Restart the first proxy': () => restartProxy(proxy1),
      async 'Restart the other proxies'() {
        await endTraffic();
        traffic = startTraffic([proxy1], LIGHT_TRAFFIC);
        await restartProxy(proxy2);
        cluster.env.CODIS_AUTH = after;
      },
    };
    await follow(name, cluster, hostsOf(cluster), events, { 'old-password': before, 'new-password': `${after}\n` });
    await endTraffic();

    // The files have the new password too, so a restarted replica syncs, and the sentinel can log in to it.
    for (const server of cluster.servers) Object.assign(server, redisEndpoint(server.address, after));
    await replica.restart();
    await waitFor(() => expectReplicating(replica, cluster.servers[0]!).then(() => true));
    const runId = /run_id:(\w+)/.exec(await replica.client().info())![1]!;
    const watched = () => sentinel!.client().call('SENTINEL', 'slaves', `${cluster.product}-1`);
    await waitFor(async () => `${await watched()}`.includes(runId));
    await expectKeysInPlace(cluster, keys);
  },

  async upgrade(name) {
    const cluster = await startCluster(EVEN);
    const keys = await fill(cluster);
    await follow(name, cluster, await withSpares(cluster, hasValkey ? 'valkey' : 'redis', 'valkey1', 'valkey2'));
    expect(await slotCounts(cluster)).toEqual([384, 640]);
    await expectKeysInPlace(cluster, keys);
  },

  async recovery(name) {
    const cluster = await startCluster({
      // The stand-in dashboard knows only the filesystem.
      coordinator: hasRealCodis ? 'zookeeper' : 'filesystem',
      groups: 3,
      proxies: 2,
      assign: { 1: '0-511', 2: '512-899', 3: '900-1023' },
    });
    const keys = await fill(cluster);
    const [proxy1, proxy2] = cluster.proxies;
    const loseMetadata = async () =>
      succeeded(await cluster.cli('product', 'remove', cluster.product, '--force', '--yes'));
    const hosts = hostsOf(cluster);
    await follow(name, cluster, hosts, {
      'Run it again': () => interruptMove(cluster, 0),
      'Resume it': () => interruptMove(cluster, 20),
      'Abort it': () => interruptMove(cluster, 40),
      'Locked slots': async () => proxy1!.put('fillslots', [{ ...(await proxy1!.routes())[100], locked: true }]),
      'It was restarted': () => proxy2!.restart(),
      async 'It is gone for good'() {
        await expect.poll(async () => (await proxy2!.stats()).online).toBe(true);
        await proxy2!.kill();
      },
      async "A dead dashboard's lock"() {
        await (await startDashboard(cluster)).kill();
        await expectFinding(cluster, 'lock-stale');
      },
      async 'A lost group'() {
        const lost = cluster.servers.pop()!;
        for (const key of (await snapshot([lost])).keys()) keys.delete(key);
        await lost.kill();
      },
      async 'Stray keys'() {
        await proxy1!.client().set('user:42', 'served');
        await cluster.servers[1]!.client().mset('user:42', 'stray', 'cart:9', 'stray');
      },
      async 'Rebuild it from the proxies'() {
        expect(await proxy1!.client().mget('user:42', 'cart:9')).toEqual(['served', 'stray']);
        await proxy1!.client().del('user:42', 'cart:9');
        await loseMetadata();
      },
      async 'Rebuild it from the servers'() {
        expect(await slotCounts(cluster)).toEqual([512 - 45, 512 + 45]);
        await loseMetadata();
        await proxy1!.restart();
      },
      'Restore it': loseMetadata,
    });
    await expectKeysInPlace(cluster, keys);
  },
};

test.for(listPages().flatMap((path) => /^docs\/runbooks\/(.*)\.md$/.exec(path)?.[1] ?? []))(
  'the runbook %s runs, and keeps the keys',
  { timeout: HANG_MS },
  async (name, { skip }) => {
    expect(Object.keys(RUNBOOKS)).toContain(name);
    skip(name === 'one-at-a-time' && !hasPredixy);
    await RUNBOOKS[name]!(name);
  },
);

test('a dump that is older than a move is found out, and is mended as the recovery runbook says', async () => {
  const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem' });
  const keys = await fill(cluster);
  const dump = succeeded(await cluster.cli('config', 'dump')).json;
  succeeded(await cluster.cli('slot-migrate', '--slots', '0-99', '--target', 2));
  succeeded(await cluster.cli('product', 'remove', cluster.product, '--force', '--yes'));
  const file = join(tempDir(), 'dump.json');
  writeFileSync(file, JSON.stringify(dump));
  const original = [`--config-restore=${file}`, '--confirm', `--product=${cluster.product}`];
  for (const refusal of [
    await cluster.cli('config', 'restore', file, '--yes'),
    await runInProcess([...original, `--filesystem=${cluster.coordinator.address}`]),
  ])
    expect(refusal).toMatchObject({ code: 3, stderr: expect.stringContaining('the dump seems stale') });
  expect((await cluster.cli('config', 'dump')).code).toBe(3);
  const restored = await cluster.cli('config', 'restore', file, '--force', '--yes');
  expect(succeeded(restored).stderr).toContain('the dump seems stale');
  await expectFinding(cluster, 'proxy-diverged');
  succeeded(await cluster.cli('config', 'rebuild', '--yes'));
  succeeded(await cluster.cli('check', '--deep'));
  await expectKeysInPlace(cluster, keys);
});

test('a stray key does not make a dump stale that the proxies agree with', async () => {
  const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem' });
  const file = join(tempDir(), 'dump.json');
  writeFileSync(file, JSON.stringify(succeeded(await cluster.cli('config', 'dump')).json));
  await cluster.servers[1]!.client().set('stray', 1);
  succeeded(await cluster.cli('product', 'remove', cluster.product, '--force', '--yes'));
  expect(succeeded(await cluster.cli('config', 'restore', file, '--yes')).stderr).toContain('group 2 holds 1 key');
});

test.each(['redis9.example:6379', 'zk1.example', 'cache:6379', '127.0.0.1:6379'])('a block may not name %s', (host) => {
  expect(() => withRealHosts(`codis-admin server add ${host}`, {})).toThrow(host);
});
