import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { PassThrough } from 'node:stream';
import { beforeAll, describe, expect, test } from 'vitest';
import { main } from '../../src/commands/main.js';
import { withGroup } from '../../src/model/topology.js';
import { editBehindTheProxies } from './support.js';
import {
  cleanEnv,
  CLI_PATH,
  type Cluster,
  keyInSlot,
  type Relay,
  runInProcess,
  sharedZooKeeper,
  startCluster,
  startRedis,
  startRelay,
  startSentinel,
  succeeded,
  waitFor,
} from '../support/index.js';

describe('on a sound cluster', () => {
  let cluster: Cluster;
  let zooKeeper: Relay;
  beforeAll(async () => {
    zooKeeper = await startRelay(await sharedZooKeeper());
    cluster = await startCluster({
      auth: 's3cret',
      assign: { 1: '0-511', 2: '512-1023' },
      coordinator: { kind: 'zookeeper', address: zooKeeper.address },
      serverArgs: ['--maxmemory', '64mb'],
    });
    for (const db of [0, 3]) await cluster.proxies[0]!.client(db).set(keyInSlot(700), 1);
  });

  test('the document has the figures of each part', async () => {
    const { json, stdout } = succeeded(await cluster.cli('status', '--json', '--timeout', '30s'));
    expect(json).toMatchObject({
      ok: true,
      product: cluster.product,
      verdict: 'healthy',
      findings: [{ code: 'single-proxy', severity: 'warning' }],
      keys: 2,
      slots: { assigned: 1024, moving: 0, unassigned: '' },
      groups: [
        { id: 1, slots: '0-511', master: { address: cluster.servers[0]!.address, keys: 0, maxMemory: 2 ** 26 } },
        { id: 2, slotCount: 512, master: { keys: 2, role: 'master' }, replicas: [] },
      ],
      proxies: [{ adminAddress: cluster.proxies[0]!.adminAddress, state: 'online', clients: 2 }],
      lock: null,
    });
    expect(json).not.toHaveProperty('changed');
    expect(stdout).not.toMatch(new RegExp(`s3cret|${cluster.proxies[0]!.xauth}`));
  });

  test('--watch --json follows a move, rides out a lost coordinator, and ends on a signal', async () => {
    const watch = cluster.spawn('status', '--watch', '--interval', '100ms', '--json', '--timeout', '30s');
    await watch.waitForStdout(/"verdict":"healthy"/);
    const move = cluster.spawn('slot-migrate', '--slots', '0-9', '--target', 2, '--batch', 5, '--pause', '1h');
    await watch.waitForStdout(/"verdict":"busy".*"moves":\[\{"source":1,"target":2,"slotCount":5/);
    move.kill();
    await move.done;
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    await zooKeeper.stop();
    await watch.waitForStdout(/"code":"coordinator-lost"/);
    await zooKeeper.restart();
    await watch.waitForStdout(/"code":"coordinator-lost".*\n.*"verdict":"healthy"/);
    watch.kill('SIGTERM');
    const { code, stdout, stderr } = await watch.done;
    // ZooKeeper can go between the reads of the metadata and of Jodis.
    expect([code, stderr.replace(/^warning: what Jodis advertises is not checked: .*\n/gm, '')]).toEqual([143, '']);
    const documents = stdout.trimEnd().split('\n');
    expect(documents.map((line) => JSON.parse(line)).at(-1)).toMatchObject({ ok: true });
  });

  test('--watch ends when its reader goes', async () => {
    const child = spawn(process.execPath, [CLI_PATH, 'status', '--interval', '100ms'], { env: cleanEnv(cluster.env) });
    await once(child.stdout, 'data');
    child.stdout.destroy();
    expect(await once(child, 'exit')).toEqual([0, null]);
  });

  test('--watch on a terminal stays inside the window, never clears it, and gives it back', async () => {
    const stop = new AbortController();
    const stdout = Object.assign(new PassThrough({ encoding: 'utf8' }), { isTTY: true, columns: 80, rows: 10 });
    let drawn = '';
    stdout.on('data', (chunk: string) => (drawn += chunk));
    const streams = { stdin: new PassThrough(), stdout, stderr: new PassThrough() };
    const env = { ...cluster.env, TERM: 'xterm' };
    const running = main({ argv: ['status', '--interval', '100ms'], env, ...streams, signal: stop.signal });
    await waitFor(() => drawn.split('Ctrl-C ends').length > 2);
    stop.abort('SIGINT');
    expect(await running).toBe(130);
    const rows = drawn.split('\x1b').flatMap((piece) => /^\[(\d+)H/.exec(piece)?.[1] ?? []);
    expect(Math.max(...rows.map(Number))).toBe(10);
    expect(drawn).not.toMatch(/\n|\[2J/);
    expect(drawn.endsWith('\x1b[?25h\x1b[?1049l')).toBe(true);
  });

  test('a missing product or a bad interval is an error, also under --watch', async () => {
    expect((await cluster.cli('status', '--watch', '--product', 'absent')).code).toBe(3);
    expect((await runInProcess(['status', '--interval', '0'])).code).toBe(2);
  });
});

test('dead parts and a corrupt node are shown with the rest, and each dead part is tried once', async () => {
  const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem' });
  const connections: number[][] = [[], []];
  const [server, sentinel] = await Promise.all(
    [await startRedis(), await startSentinel()].map(({ address }, index) =>
      startRelay(address, ({ connection }) => (connections[index]!.push(connection), 'hold')),
    ),
  );
  await editBehindTheProxies(cluster, (topology) => ({
    ...withGroup(topology, 2, (group) => ({ ...group, servers: [{ ...group.servers[0]!, server: server!.address }] })),
    sentinels: { servers: [sentinel!.address], out_of_sync: false },
  }));
  await cluster.proxies[0]!.kill();
  const path = `/codis3/${cluster.product}/slots/slot-0007`;
  writeFileSync(join(cluster.coordinator.address, 'data', path), 'junk');

  const { stdout } = succeeded(await cluster.cli('status', '--timeout', '4s'));
  expect(stdout).toContain('is degraded: 4 problems');
  expect(stdout).toContain(`${path} is corrupt`);
  expect(stdout).toMatch(new RegExp(`^1 +${cluster.servers[0]!.address} +1023 +0 `, 'm'));
  for (const { address } of [server!, sentinel!, cluster.proxies[0]!])
    expect(stdout).toMatch(new RegExp(`${address} .*DEAD`));
  expect(connections).toEqual([[0], [0]]);
});

test('a server that says it is Pika is shown, with no count of keys', async () => {
  const cluster = await startCluster({ servers: 'redis', groups: 1, proxies: 0, coordinator: 'filesystem' });
  const asPika = await startRelay(cluster.servers[0]!.address, ({ text }) =>
    Buffer.from(text.replace(/redis_version:./, 'pika_version:3.'), 'latin1'),
  );
  await editBehindTheProxies(cluster, (topology) =>
    withGroup(topology, 1, (group) => ({ ...group, servers: [{ ...group.servers[0]!, server: asPika.address }] })),
  );
  expect((await cluster.cli('status', '--timeout', '30s')).stdout).toMatch(
    /is healthy: 1 warning, 1024 slots on 1 group\n[^]*Pika 3/,
  );
  const { json } = succeeded(await cluster.cli('check', '--deep', '--json'));
  expect(json.findings).toMatchObject([
    { code: 'keys-uncounted', severity: 'warning' },
    { code: 'no-proxy' },
    { code: 'no-replica' },
  ]);
});
