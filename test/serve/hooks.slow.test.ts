/** Proxies that join and leave through `serve`, and Codis's own programs as its clients. */
import { execFile, execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { dirname, join } from 'node:path';
import { promisify } from 'node:util';
import { beforeAll, describe, expect, test } from 'vitest';
import { addSentinels } from '../replication/support.js';
import {
  chromiumPath,
  type Cluster,
  codisCommand,
  expectKeysInPlace,
  hasRealCodis,
  HOST,
  httpCall,
  loadMixedKeys,
  onCleanup,
  type Proxy,
  reservePort,
  runInProcess,
  type Serve,
  snapshot,
  startBrowser,
  startCluster,
  startDaemon,
  startProxy,
  startServe,
  startTraffic,
  succeeded,
  tempDir,
  waitFor,
  withOwnCleanup,
} from '../support/index.js';
import { EVEN, history, isOnline, metric, put } from './support.js';

const PASSWORD = 'correct-horse';
let cluster: Cluster;
let serve: Serve;

beforeAll(async () => {
  cluster = await startCluster({ coordinator: 'filesystem', assign: EVEN, auth: PASSWORD });
  serve = await startServe(cluster, '--allow', '127.0.0.1');
});

const registered = async () => (await cluster.topology()).proxies.map(({ admin_addr }) => admin_addr);

/** The real proxy asks by itself. The stand-in does not. */
async function startJoiningProxy(): Promise<Proxy> {
  const proxy = await startProxy({ ...cluster, flags: [`--dashboard=${serve.address}`] });
  if (!hasRealCodis)
    expect(await put(serve, cluster, 'proxy/online', proxy.adminAddress)).toMatchObject({ json: 'OK' });
  await expect.poll(() => isOnline(proxy)).toBe(true);
  return proxy;
}

/** Answers like a proxy that advertises this address, and notes what it is asked. */
async function startImpostor(host: string, advertised?: string): Promise<{ address: string; paths: string[] }> {
  const [port, paths] = [await reservePort(), [] as string[]];
  const model = { token: 'abc', admin_addr: advertised ?? `${host}:${port}`, product_name: cluster.product };
  const server = createServer(({ url = '' }, response) => response.end(paths.push(url) && JSON.stringify(model)));
  await once(server.listen(port, host), 'listening');
  onCleanup(() => server.close());
  return { address: `${host}:${port}`, paths };
}

test('a new proxy joins, serves, and leaves by its stop hook', async () => {
  const proxy = await startJoiningProxy();
  expect(await proxy.client().get('user:42')).toBeNull();
  await expect.poll(() => metric(serve, `codis_proxy_online{proxy="${proxy.adminAddress}"}`)).toBe(1);

  succeeded(await runInProcess([`--dashboard=${serve.address}`, '--remove-proxy', `--addr=${proxy.adminAddress}`]));
  expect(await registered()).toEqual([cluster.proxies[0]!.adminAddress]);
  await expect.poll(() => proxy.running).toBe(false);
  expect((await history(cluster)).slice(0, 2)).toMatchObject([
    { reason: 'stop hook of a proxy, from 127.0.0.1', exitCode: 0 },
    { reason: 'start hook of a proxy, from 127.0.0.1', exitCode: 0, command: expect.stringContaining('serve') },
  ]);
});

test('a proxy joins, and another comes back, during a move that loses no write', async () => {
  const [first] = cluster.proxies as [Proxy];
  await loadMixedKeys(first, 2000);
  const before = await snapshot(cluster);
  const traffic = startTraffic([first], { pauseMs: 10 });
  const move = cluster.spawn('slot-migrate', '--slots', '0-255', '--target', 2, '--rate', 5, '--batch', 8);
  await expect.poll(() => metric(serve, 'codis_move_state{state="running"}')).toBe(1);
  expect(await metric(serve, 'codis_problems')).toBe(0);

  const proxy = await startJoiningProxy();
  succeeded(await cluster.cli('move', 'pause'));
  await proxy.restart();
  await expect.poll(() => isOnline(proxy)).toBe(true);
  expect(await metric(serve, 'codis_move_slots_remaining')).toBeGreaterThan(0);
  succeeded(await cluster.cli('move', 'pace', '--rate', 'none', '--batch', 'none'));
  succeeded(await cluster.cli('move', 'resume'));

  succeeded(await move.done);
  expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
  await expectKeysInPlace(cluster, before);
  expect((await proxy.routes())[255]).toMatchObject({ backend_addr: cluster.servers[1]!.address });
  expect(await put(serve, cluster, 'proxy/remove', `${proxy.token}/0`)).toMatchObject({ json: 'OK' });
});

describe('a hook changes nothing, and does not answer 200,', () => {
  const refusal = (words: string) => ({ status: 800, json: { Cause: expect.stringContaining(words) } });

  test.each([
    ['from a host that is not allowed', () => ({ localAddress: '127.0.0.2' }), '--allow 127.0.0.2'],
    ['from a page', () => ({ headers: { origin: `http://${serve.address}` } }), 'codis-admin proxy remove'],
    ['through codis-fe', () => ({ headers: { 'x-forwarded-for': '127.0.0.1' } }), 'codis-admin proxy remove'],
  ])('%s', async (_, options, words) => {
    const [proxy] = cluster.proxies as [Proxy];
    expect(await put(serve, cluster, 'proxy/remove', `${proxy.token}/1`, options())).toMatchObject(refusal(words));
    expect(await isOnline(proxy)).toBe(true);
  });

  test('for an address that is not allowed, which is never called', async () => {
    const stranger = await startImpostor('127.0.0.2');
    const decoy = await startImpostor(HOST, stranger.address);
    for (const { address } of [stranger, decoy]) {
      expect(await put(serve, cluster, 'proxy/online', address)).toMatchObject(refusal('not on an allowed host'));
    }
    expect(stranger.paths).toEqual([]);
    expect(decoy.paths).toEqual(['/api/proxy/model']);
    expect(await registered()).toHaveLength(1);
  });

  test('for a proxy with another password', async () => {
    const proxy = await startProxy({ product: cluster.product, auth: 'another' });
    expect(await put(serve, cluster, 'proxy/create', proxy.adminAddress)).toMatchObject(refusal('password'));
    expect(await registered()).toHaveLength(1);
  });

  test('under --read-only', () =>
    withOwnCleanup(async () => {
      const [reader, proxy] = await Promise.all([startServe(cluster, '--read-only'), startProxy(cluster)]);
      const reply = await put(reader, cluster, 'proxy/online', proxy.adminAddress);
      expect(reply).toMatchObject(refusal(`codis-admin proxy add ${proxy.adminAddress}`));
      expect(await isOnline(proxy)).toBe(false);
    }));
});

describe.runIf(hasRealCodis)("Codis's own", () => {
  test('codis-admin reads the cluster, and is told what replaces an edit', async () => {
    const [program = ''] = codisCommand('codis-admin');
    const flag = `--dashboard=${serve.address}`;
    const original = (...args: string[]) => execFileSync(program, [flag, ...args], { encoding: 'utf8' });
    expect(JSON.parse(original()).model.product_name).toBe(cluster.product);
    expect(JSON.parse(original('--list-group'))).toEqual((await cluster.topology()).groups);
    expect(JSON.parse(original('--slots-status'))).toHaveLength(1024);
    expect(original('--group-status')).toMatch(new RegExp(`\\[ \\] group-1 \\[0\\] ${cluster.servers[0]!.address}`));
    expect(original('--proxy-status')).toMatch(/^\[ \] proxy-1 /);
    await expect(promisify(execFile)(program, [flag, '--create-group', '--gid=9'])).rejects.toThrow(
      'codis-admin group add 9',
    );
  });

  test.runIf(chromiumPath)('codis-fe shows the cluster, and what replaces an edit', async () => {
    const [sentinel] = await addSentinels(cluster, 1);
    await waitFor(async () => (await serve.ask('/topom/stats')).json.sentinels.stats[sentinel!.address].stats);
    const [dir, port, bin] = [tempDir(), await reservePort(), dirname(codisCommand('codis-admin')[0]!)];
    writeFileSync(join(dir, 'list.json'), JSON.stringify([{ name: cluster.product, dashboard: serve.address }]));
    const { address } = await startDaemon({
      command: [join(bin, 'codis-fe'), '--dashboard-list=list.json', `--listen=${HOST}:${port}`],
      ...{ port, dir, isReady: async () => (await httpCall('GET', `${HOST}:${port}`, '/list')).json?.length === 1 },
    });
    const page = await (await startBrowser()).newPage();
    page.setDefaultTimeout(60_000);
    await page.goto(`http://${address}/`);
    await page.getByRole('link', { name: cluster.product }).click();
    const shown = () => page.locator('body').innerText();
    await expect.poll(shown).toContain(cluster.servers[1]!.address);
    for (const text of [cluster.proxies[0]!.proxyAddress, 'db0:keys=', 'NO:ONE', 'masters=2,down=0']) {
      expect(await shown()).toContain(text);
    }
    await page.locator('[ng-model=new_group]').fill('9');
    await page.getByRole('button', { name: 'New Group' }).click();
    await expect.poll(async () => (await shown()).replace(/\s/g, ' ')).toContain('codis-admin group add 9');
    if (process.env.SCREENSHOTS)
      await page.screenshot({ path: join(process.env.SCREENSHOTS, 'codis-fe.png'), fullPage: true });
  });
});
