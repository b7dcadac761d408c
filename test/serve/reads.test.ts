/** What `serve` answers, and to whom. */
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { beforeAll, describe, expect, test } from 'vitest';
import { parseAddress } from '../../src/model/address.js';
import { slotOfKey } from '../../src/model/slots.js';
import { xauth } from '../../src/clients/codis-api.js';
import {
  type Cluster,
  findOnPath,
  projectRoot,
  runInProcess,
  type Serve,
  startCluster,
  startServe,
  succeeded,
  tempDir,
} from '../support/index.js';
import { EVEN, metric, observations, put } from './support.js';

const PASSWORD = 'correct-horse';
const hasPromtool = findOnPath('promtool') !== undefined;
let cluster: Cluster;
let serve: Serve;

beforeAll(async () => {
  cluster = await startCluster({ coordinator: 'filesystem', assign: EVEN, auth: PASSWORD });
  await cluster.proxies[0]!.client().set('user:42', 'x');
  // A proxy counts any name that a client sends, and it becomes a label.
  await cluster.proxies[0]!.client()
    .call('a"} 1\n\\', 'key')
    .catch(() => {});
  serve = await startServe(cluster, '--interval', '200ms', '--allow-host', 'codis.example', '--auth', PASSWORD);
});

describe('metrics', () => {
  const names = (text: string) => text.split('\n').map((line) => line.replace(/ [\d.e+-]+$/, ''));

  test('give the state of the cluster', async () => {
    expect((await serve.ask('/metrics')).text.split('\n')).toEqual(
      expect.arrayContaining([
        'codis_up 1',
        'codis_problems 0',
        'codis_group_slots{group="2"} 512',
        'codis_group_keys{group="1"} 1',
        `codis_proxy_online{proxy="${cluster.proxies[0]!.adminAddress}"} 1`,
        'codis_move_slots_remaining 0',
      ]),
    );
  });

  test('are what status --prometheus prints', async () => {
    const calls = `codis_proxy_command_calls_total{proxy="${cluster.proxies[0]!.adminAddress}",command="SET"}`;
    await expect.poll(() => metric(serve, calls)).toBe(1);
    const { stdout } = succeeded(await cluster.cli('status', '--prometheus'));
    const served = (await serve.ask('/metrics')).text
      .split('\n\n')
      .filter((part) => !part.includes('interval_seconds'));
    expect(names(stdout)).toEqual(names(served.join('\n\n')));
  });

  test('status --prometheus says that it cannot observe, and fails', async () => {
    const result = await runInProcess(['status', '--prometheus', '--filesystem', tempDir(), '--product', 'none']);
    expect(result).toMatchObject({ code: 3, stdout: expect.stringMatching(/\ncodis_up 0\n$/) });
  });

  test.runIf(hasPromtool)('pass promtool, as do the alert rules', async () => {
    execFileSync('promtool', ['check', 'metrics'], { input: (await serve.ask('/metrics')).text });
    const tests = join(projectRoot, 'contrib/prometheus/alerts.test.yml');
    expect(execFileSync('promtool', ['test', 'rules', tests], { encoding: 'utf8' })).toContain('SUCCESS');
  });

  test('are all in the docs, and the alert rules use no other', async () => {
    const read = (path: string) => readFileSync(join(projectRoot, path), 'utf8');
    const namesIn = (text: string) => [...new Set(text.match(/\bcodis_[a-z_]+/g))];
    const documented = namesIn(read('docs/serve.md'));
    expect(documented).toEqual(expect.arrayContaining(namesIn((await serve.ask('/metrics')).text)));
    expect(documented).toEqual(expect.arrayContaining(namesIn(read('contrib/prometheus/alerts.yml'))));
  });
});

describe("the dashboard's API", () => {
  test('shows the metadata, and what the servers and proxies say', async () => {
    const { model, config, stats } = (await serve.ask('/topom')).json;
    const { slots, groups, proxies } = await cluster.topology();
    expect(model).toMatchObject({ product_name: cluster.product, admin_addr: serve.address });
    expect(config).toMatchObject({ coordinator_name: 'filesystem' });
    expect(stats).toMatchObject({ closed: false, slots, group: { models: groups }, proxy: { models: proxies } });
    expect(stats.group.stats[cluster.servers[0]!.address].stats).toMatchObject({ role: 'master', maxmemory: '0' });
    expect(stats.proxy.stats[cluster.proxies[0]!.token].stats).toMatchObject({ online: true });
    const routes = (await serve.ask(`/api/topom/slots/${xauth(cluster.product)}`)).json;
    expect(routes[600]).toMatchObject({ id: 600, backend_addr: cluster.servers[1]!.address });
  });

  test("refuses another product's xauth as a dashboard does", async () => {
    expect(await serve.ask(`/api/topom/xping/${xauth(cluster.product)}`)).toMatchObject({ status: 200, json: 'OK' });
    expect(await serve.ask(`/api/topom/stats/${xauth('other')}`)).toMatchObject({
      status: 800,
      json: { Cause: expect.stringContaining('xauth') },
    });
  });

  test.each([
    ['group/create', '7', 'codis-admin group add 7'],
    ['slots/action/create-range', '0/9/2', 'codis-admin slot-migrate --from 0 --to 9 --target 2'],
    ['group/promote', '1/$(reboot)', 'codis-admin server promote VALUE'],
  ])('refuses %s, and names the command', async (verb, rest, command) => {
    const before = await cluster.topology();
    expect(await put(serve, cluster, verb, rest)).toMatchObject({
      status: 800,
      json: { Cause: expect.stringContaining(command) },
    });
    expect(await cluster.topology()).toEqual(before);
  });

  test('serves this tool too, whose edits are refused before they begin', async () => {
    const through = (...args: string[]) =>
      runInProcess([...args, '--json', '--dashboard', serve.address, '--auth', PASSWORD]);
    expect((await through('group', 'list')).json.groups).toHaveLength(2);
    expect(await through('group', 'add', '3')).toMatchObject({ code: 3, json: { error: { code: 'not-a-dashboard' } } });
  });
});

test('says where a key lives, and how many keys each slot has', async () => {
  const slot = slotOfKey(Buffer.from('user:42'));
  expect((await serve.ask('/api/page/locate?key=user%3A42')).json).toEqual({
    slot,
    places: [{ group: 1, server: cluster.servers[0]!.address }],
    target: null,
  });
  await expect.poll(async () => (await serve.ask('/api/page/view')).json.cluster.slotKeys.counts[slot]).toBe(1);
});

describe('safety', () => {
  test('no reply has the password, or what a proxy takes for it', async () => {
    await observations(serve, 1);
    const paths = ['/', '/metrics', '/topom', '/topom/slots', '/api/page/view', `/api/topom/group/info/${PASSWORD}:1`];
    for (const path of paths) {
      const { text } = await serve.ask(path);
      expect(text).not.toContain(PASSWORD);
      expect(text).not.toContain(cluster.proxies[0]!.xauth);
    }
  });

  test.each([
    ['a name that was pointed at it', { host: 'elsewhere.example' }],
    ['a script of another site', { origin: 'https://elsewhere.example' }],
    ['an image on another site', { 'sec-fetch-site': 'cross-site', 'sec-fetch-dest': 'image' }],
    ['a frame on another port', { 'sec-fetch-site': 'same-site', 'sec-fetch-dest': 'iframe' }],
  ])('%s reads nothing', async (_, headers) => {
    const reply = await serve.ask('/topom', { headers });
    expect(reply.status).toBe(403);
    expect(reply.text).not.toContain(cluster.product);
  });

  test.each([
    ['localhost', { host: 'localhost:1' }],
    ['a name given with --allow-host', { host: 'codis.example' }],
    ['a link on another site', { 'sec-fetch-site': 'cross-site', 'sec-fetch-dest': 'document' }],
  ])('%s leads to the page', async (_, headers) => {
    const reply = await serve.ask('/', { headers });
    expect(reply).toMatchObject({ status: 200, headers: { 'content-type': expect.stringContaining('text/html') } });
    expect(reply.headers['content-security-policy']).toContain("default-src 'none'");
  });

  test.each(['/assets/../../package.json', '/assets/..%2F..%2Fpackage.json', '/debug/pprof'])(
    '%s is not found',
    async (path) => {
      expect((await serve.ask(path)).status).toBe(404);
    },
  );

  test('a large body is refused before it is sent, and so is a large header', async () => {
    expect((await serve.ask('/api/topom/x', { method: 'PUT', headers: { 'content-length': 1e9 } })).status).toBe(413);
    expect((await serve.ask('/healthz', { headers: { filler: 'x'.repeat(20_000) } })).status).toBe(431);
    expect(await serve.ask('/healthz')).toMatchObject({ status: 200, text: 'ok\n' });
  });
});

test('a caller past its rate or its connections is refused, and another is not', async () => {
  const { host, port } = parseAddress(serve.address);
  const greedy = { host, port, localAddress: '127.0.0.2' };
  const flood = connect(greedy);
  // Within one read: a close with input unread resets the connection, and the last replies are lost.
  flood.write('GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n'.repeat(1200));
  let replies = '';
  flood.on('data', (data) => (replies += data)).on('error', () => {});
  await expect.poll(() => replies).toContain('HTTP/1.1 429');

  const idle = Array.from({ length: 257 }, () => connect(greedy));
  const heard = idle.map((socket) => text(socket).catch(() => ''));
  expect(await Promise.race(heard)).toBe('');
  expect((await serve.ask('/healthz')).status).toBe(200);
  for (const socket of [flood, ...idle]) socket.destroy();
});

describe('starting', () => {
  test.each([
    [['--allow', '10.0.0.0/33'], 2, 'bad-network'],
    [['--listen', '18080'], 2, 'bad-address'],
    [['--product', 'missing'], 3, 'product-missing'],
  ])('%s is refused', async (args, code, error) => {
    const result = await cluster.cli('serve', '--json', '--listen', serve.address, ...args);
    expect(result).toMatchObject({ code, json: { error: { code: error, hint: expect.any(String) } } });
  });

  test('a port that is in use fails', async () => {
    const result = await cluster.cli('serve', '--json', '--listen', serve.address);
    expect(result).toMatchObject({ code: 1, json: { error: { code: 'listen-failed' } } });
  });
});

test('it holds no lock, and SIGTERM ends it cleanly', async () => {
  expect((await cluster.cli('lock', 'show')).stdout).toContain('is not locked');
  serve.kill('SIGTERM');
  expect(await serve.done).toMatchObject({ code: 143, stderr: '' });
});
