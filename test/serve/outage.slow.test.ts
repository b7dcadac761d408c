/** The figures of `status`, the metrics and the page, against what clients and servers see when parts die. */
import { afterEach, expect, test } from 'vitest';
import { codes } from '../health/support.js';
import { PATIENT } from '../cutover/support.js';
import { addReplica, addSentinels } from '../replication/support.js';
import {
  chromiumPath,
  keyInSlot,
  type Serve,
  startBrowser,
  startCluster,
  startProxy,
  startRedis,
  startServe,
  stopAll,
  succeeded,
} from '../support/index.js';
import { EVEN, metric } from './support.js';

afterEach(stopAll);

const start = (options = {}) => startCluster({ coordinator: 'filesystem', assign: EVEN, ...options });
const plotted = async (serve: Serve, name: string) => (await serve.ask('/api/page/trends')).json[name];

test('the error replies of a dead master are counted and plotted', async () => {
  const cluster = await start();
  const proxy = cluster.proxies[0]!;
  const serve = await startServe(cluster, '--interval', '200ms');
  const ofProxy = (name: string) => metric(serve, `codis_proxy_${name}_total{proxy="${proxy.adminAddress}"}`);
  expect(await ofProxy('errors')).toBe(0);
  await cluster.servers[1]!.kill();

  const client = await proxy.connect();
  const replies = await Promise.allSettled(Array.from({ length: 500 }, (_, slot) => client.get(keyInSlot(slot + 312))));
  expect(replies.filter(({ status }) => status === 'rejected')).toHaveLength(300);
  // A proxy adds a session's last counts to its own when the session ends.
  client.disconnect();
  await expect.poll(() => ofProxy('errors')).toBe(300);
  expect([await ofProxy('failures'), await ofProxy('commands')]).toEqual([0, 500]);
  await expect.poll(async () => Math.max(...(await plotted(serve, 'errors')))).toBeGreaterThan(0);
  expect([await metric(serve, 'codis_keys'), (await plotted(serve, 'keys')).at(-1)]).toEqual([undefined, null]);
});

test('a replica that is detached or dead keeps its series, at 0, and so do dead sentinels', async () => {
  const cluster = await start();
  const [replica, sentinels] = [await addReplica(cluster, 'codis'), await addSentinels(cluster, 3)];
  const metrics = async () => succeeded(await cluster.cli('status', '--prometheus')).stdout;
  const labels = `{group="1",server="${replica.address}",role="replica"}`;
  expect(await metrics()).toContain(`codis_replica_link_up${labels} 1`);
  await Promise.all(sentinels.slice(1).map((sentinel) => sentinel.kill()));
  await sentinels[0]!.client().call('SENTINEL', 'remove', `${cluster.product}-1`);
  await replica.client().slaveof('NO', 'ONE');
  expect(await metrics()).toContain(`codis_replica_link_up${labels} 0`);
  await replica.kill();
  expect((await metrics()).split('\n')).toEqual(
    expect.arrayContaining([
      `codis_replica_link_up${labels} 0`,
      `codis_server_up${labels} 0`,
      ...sentinels.map(({ address }, index) => `codis_sentinel_up{sentinel="${address}"} ${Number(index === 0)}`),
    ]),
  );
});

test('after a cutover with --forward, each key is counted once', async () => {
  const [cluster, target] = await Promise.all([start(), startRedis()]);
  await cluster.proxies[0]!.client().mset(Array.from({ length: 100 }, (_, index) => [`key:${index}`, 'x']).flat());
  succeeded(await cluster.cli('cutover', 'run', target.address, '--switch', '--forward', target.address, ...PATIENT));
  const keys = await target.client().dbsize();
  expect(keys).toBeLessThan(200);
  expect(succeeded(await cluster.cli('status')).stdout.split('\n')[0]).toContain(`, ${keys} keys`);
  const serve = await startServe(cluster);
  expect((await serve.ask('/metrics')).text.match(/^codis_(group_)?keys\b.*/gm)).toEqual([
    `codis_keys ${keys}`,
    expect.stringMatching(`} ${keys}$`),
  ]);
  expect((await plotted(serve, 'keys'))[0]).toBe(keys);
});

test('no proxy is a warning, and so is a lone one', async () => {
  const cluster = await start({ servers: 'redis', proxies: 0 });
  for (const warnings of [['no-proxy'], ['single-proxy']]) {
    expect(codes(succeeded(await cluster.cli('status', '--json')), 'warning')).toEqual(warnings);
    succeeded(await cluster.cli('proxy', 'add', (await startProxy(cluster)).adminAddress));
  }
  expect(succeeded(await cluster.cli('status', '--json')).json.findings).toEqual([]);
});

test.runIf(chromiumPath)('the page takes an observation for old only once the next is late', async () => {
  const [cluster, browser] = await Promise.all([start({ servers: 'redis' }), startBrowser()]);
  const [serve, page] = [await startServe(cluster, '--interval', '30s'), await browser.newPage()];
  let ageMs = 29_000;
  await page.route('**/api/page/view', async (route) => {
    const { text } = await serve.ask('/api/page/view');
    await route.fulfill({ body: text, headers: { 'Observation-Age-Ms': `${ageMs}` } });
  });
  await page.goto(serve.url);
  await expect.poll(() => page.locator('#health').innerText()).toContain('Healthy');
  ageMs = 41_000;
  await expect.poll(() => page.locator('#health').innerText()).toContain('Health unknown');
  await page.unrouteAll({ behavior: 'wait' });
});
