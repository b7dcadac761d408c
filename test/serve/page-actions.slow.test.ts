/** Every action of the page, in Chromium, under writes. With SCREENSHOTS=DIR, it keeps pictures of what it saw. */
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { request } from 'node:http';
import { createServer } from 'node:https';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import type { Browser, BrowserContextOptions, Page } from 'playwright-core';
import { afterEach, beforeAll, describe, expect, test } from 'vitest';
import { makeCertificates } from '../cutover/targets.js';
import { addReplica } from '../replication/support.js';
import {
  chromiumPath,
  type Cluster,
  HOST,
  loadMixedKeys,
  onCleanup,
  type Serve,
  type Server,
  startBrowser,
  startCluster,
  startCodisServer,
  startProxy,
  startServe,
  startTraffic,
  succeeded,
  tokenFile,
} from '../support/index.js';
import { EVEN, history, isOnline, TOKEN } from './support.js';

const DESKTOP = { viewport: { width: 1280, height: 900 } };
const PHONE = { viewport: { width: 375, height: 740 }, isMobile: true, hasTouch: true };
const MARKUP = '<img src=x onerror=alert(1)>';
/** Chromium takes every name under .localhost for loopback, and serve takes it for another host. */
const REVERSE_PROXY = ['--tls-proxy', HOST, '--allow-host', 'codis.localhost'];

describe.runIf(chromiumPath)("the page's actions", () => {
  let cluster: Cluster;
  let replica: Server;
  let serve: Serve;
  let browser: Browser;
  const complaints: string[] = [];

  beforeAll(async () => {
    [cluster, browser] = await Promise.all([startCluster({ product: 'orders', assign: EVEN }), startBrowser()]);
    await loadMixedKeys(cluster.proxies[0]!, 3000);
    replica = await addReplica(cluster, 'codis');
    serve = await startServe(cluster, '--token-file', tokenFile(TOKEN), ...REVERSE_PROXY);
  });

  afterEach(async () => {
    await Promise.all(browser.contexts().map((context) => context.close()));
    expect(complaints.splice(0)).toEqual([]);
  });

  async function open(options: BrowserContextOptions, url = serve.url): Promise<Page> {
    const page = await browser.newPage(options);
    page.setDefaultTimeout(60_000);
    page.on('pageerror', (error) => complaints.push(error.message));
    page.on('console', (line) => /Content Security|Trusted/.test(line.text()) && complaints.push(line.text()));
    page.on('request', (request) => request.url().includes(TOKEN) && complaints.push(request.url()));
    await page.goto(url);
    await page.locator('#groups tbody tr').first().waitFor();
    return page;
  }

  async function signedIn(options: BrowserContextOptions = DESKTOP, url?: string): Promise<Page> {
    const page = await open(options, url);
    await button(page, 'Sign in').click();
    await page.getByLabel('Token').fill(TOKEN);
    await page.keyboard.press('Enter');
    await button(page, 'Sign out').waitFor();
    return page;
  }

  const button = (page: Page, name: string) => page.getByRole('button', { name, exact: true });
  const shows = (page: Page, selector: string) => expect.poll(() => page.locator(selector).innerText());
  const owners = async (...slots: number[]) => {
    const topology = await cluster.topology();
    return slots.map((slot) => topology.slots[slot]!.group_id);
  };

  async function keep(page: Page, name: string, fullPage = false): Promise<void> {
    const widths = '[document.documentElement, ...document.querySelectorAll(".dialog-body")]';
    expect(await page.evaluate(`${widths}.filter((each) => each.scrollWidth > each.clientWidth).length`)).toBe(0);
    const folder = process.env.SCREENSHOTS;
    if (folder) await page.screenshot({ path: join(folder, `act-${name}.png`), fullPage });
  }

  async function preview(page: Page, name: string, fields?: Record<string, string>): Promise<void> {
    await button(page, name).click();
    for (const [label, value] of Object.entries(fields ?? {})) await page.getByLabel(label).fill(value);
    if (fields) await button(page, 'Preview').click();
    await page.getByLabel('Reason').waitFor();
  }

  async function confirm(page: Page, reason = 'a test'): Promise<void> {
    await page.getByLabel('Reason').fill(reason);
    await page.locator('dialog .primary').click();
  }

  async function finish(page: Page, reason?: string): Promise<void> {
    await confirm(page, reason);
    await shows(page, 'dialog').toMatch(/\nDone\n/);
    await button(page, 'Close').click();
  }

  /** A quick move ends in its dialog, and a longer one on the page. */
  async function finishMove(page: Page): Promise<void> {
    await confirm(page);
    await page.getByText(/^Moved and verified/).waitFor();
    await page.getByRole('button', { name: /^(Close|Dismiss)$/ }).click();
  }

  test('offers nothing until the token is given, and keeps no token', async () => {
    const page = await open(DESKTOP);
    expect(await page.locator('[data-action]').count()).toBe(0);
    await button(page, 'Sign in').click();
    await page.getByLabel('Token').fill('a wrong guess');
    await page.keyboard.press('Enter');
    await shows(page, 'dialog').toContain('That is not the token');
    await keep(page, 'sign-in');
    await page.keyboard.type(TOKEN);
    await page.keyboard.press('Enter');
    await button(page, 'Rebalance').waitFor();
    await page.reload();
    await button(page, 'Rebalance').waitFor();
    expect(await page.evaluate('JSON.stringify([sessionStorage, localStorage, document.cookie])')).not.toContain(TOKEN);
    await button(page, 'Sign out').click();
    await expect.poll(() => page.locator('[data-action]').count()).toBe(0);
  });

  test('asks for no token over plain HTTP, and acts behind a reverse proxy with TLS and a prefix', async () => {
    const plain = await open(PHONE, serve.url.replace(HOST, 'codis.localhost'));
    await button(plain, 'Sign in').tap();
    await shows(plain, 'dialog').toContain('plain HTTP');
    expect(await plain.getByLabel('Token').count()).toBe(0);

    const { cert, key } = makeCertificates();
    const proxy = createServer({ cert: readFileSync(cert), key: readFileSync(key) }, (incoming, outgoing) => {
      const headers = { ...incoming.headers, 'x-forwarded-proto': 'https', 'x-forwarded-for': '192.0.2.7' };
      const passed = request(serve.url + incoming.url!.replace('/codis/', ''), { method: incoming.method, headers });
      passed.on('response', (reply) => reply.pipe(outgoing.writeHead(reply.statusCode!, reply.headers)));
      incoming.pipe(passed.on('error', () => outgoing.destroy()));
    });
    await once(proxy.listen(0, HOST), 'listening');
    onCleanup(() => proxy.close());
    const url = `https://codis.localhost:${(proxy.address() as AddressInfo).port}/codis/`;
    const page = await signedIn({ ...DESKTOP, ignoreHTTPSErrors: true }, url);
    await button(page, 'Rebalance').click();
    await button(page, 'Preview').click();
    await shows(page, 'dialog').toContain('Nothing to do: each group has its share');
    expect(await page.getByLabel('Reason').count()).toBe(0);
  });

  test('adds a group, a server and a proxy, and promotes a replica, with no write lost', async () => {
    const [page, server, proxy] = await Promise.all([
      signedIn(),
      startCodisServer(),
      startProxy({ product: cluster.product }),
    ]);
    const traffic = startTraffic(cluster.proxies, { pauseMs: 50, clients: 2 });
    await preview(page, 'Add group', {});
    await finish(page, MARKUP);
    await shows(page, '#history').toContain(MARKUP);
    expect(await page.locator('main img').count()).toBe(0);

    await button(page, 'Add server to group 3').click();
    await page.getByLabel('Address').fill(replica.address);
    await page.keyboard.press('Enter');
    await shows(page, 'dialog [role=alert]').toContain('group 1');
    await keep(page, 'refused');
    await page.getByLabel('Address').fill(server.address);
    await page.keyboard.press('Enter');
    await finish(page);
    await preview(page, 'Add proxy', { 'Admin address': proxy.adminAddress });
    await finish(page);
    expect(await isOnline(proxy)).toBe(true);
    await preview(page, `Promote ${replica.address}`);
    await keep(page, 'promote');
    await finish(page);
    expect((await cluster.topology()).groups[0]!.servers[0]!.server).toBe(replica.address);
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
  });

  test('rebalances and drains, with no write lost', async () => {
    const page = await signedIn();
    const traffic = startTraffic(cluster.proxies, { pauseMs: 50, clients: 2 });
    await preview(page, 'Rebalance', {});
    await shows(page, 'dialog').toMatch(/Forecast\s+Keys\s+[\d,]+.*0 → 341.*codis-admin rebalance --zookeeper/s);
    await keep(page, 'rebalance');
    await finishMove(page);
    await shows(page, '#groups tbody tr:last-child').toContain('341');
    await keep(page, 'signed-in', true);
    await preview(page, 'Drain group 3', {});
    await finishMove(page);
    await shows(page, '#groups tbody tr:last-child').toContain('drained');
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
    succeeded(await cluster.cli('check', '--deep'));
  });

  test('picks slots by mouse, and asks again if the cluster has changed', async () => {
    const page = await signedIn({ ...DESKTOP, colorScheme: 'dark' });
    const { x, y, width, height } = (await page.locator('#map').boundingBox())!;
    const at = (slot: number) =>
      [x + ((slot % 64) + 0.5) * (width / 64), y + ((slot >> 6) + 0.5) * (height / 16)] as const;
    await page.mouse.move(...at(60));
    await page.mouse.down();
    await page.mouse.move(...at(70), { steps: 3 });
    await page.mouse.up();
    for (const slot of [65, 130]) await page.mouse.click(...at(slot));
    await page.keyboard.down('Shift');
    await page.mouse.click(...at(133));
    await page.keyboard.up('Shift');
    expect(await page.locator('#picked').inputValue()).toBe('60-64,66-70,130-133');
    await keep(page, 'picked-dark');
    await button(page, 'Move').click();
    await page.getByRole('combobox').selectOption('2');
    await keep(page, 'move-form-dark');
    await button(page, 'Preview').click();
    await shows(page, 'dialog').toContain('Move 14 slots');

    succeeded(await cluster.cli('slot-migrate', '--slots', 60, '--target', 2));
    await confirm(page, 'make room');
    await shows(page, 'dialog').toMatch(/has changed since the preview.*Move 13 slots/s);
    expect(await page.getByLabel('Reason').inputValue()).toBe('make room');
    expect(await owners(61)).toEqual([1]);
    await page.getByText('How this was measured').click();
    await keep(page, 'stale-dark');
    await finishMove(page);
    expect(await owners(61, 65, 133)).toEqual([2, 1, 2]);
    expect(await page.locator('#picked').inputValue()).toBe('');
  });

  test('on a phone: a move outlives its tab, and is paused, resumed, stopped and paced', async () => {
    const first = await signedIn(PHONE);
    const { width } = (await first.locator('#map').boundingBox())!;
    for (const slot of [160, 223]) {
      const position = { x: ((slot % 32) + 0.5) * (width / 32), y: ((slot >> 5) + 0.5) * 14 };
      await first.locator('#map').tap({ position });
    }
    await keep(first, 'picked-phone');
    expect(await first.locator('#picked').inputValue()).toBe('160-223');
    await keep(first, 'phone', true);
    await button(first, 'Move').tap();
    await first.getByRole('combobox').selectOption('2');
    await first.getByLabel('Most keys a second').fill('1');
    await keep(first, 'form-phone');
    await button(first, 'Preview').tap();
    await first.getByLabel('Reason').waitFor();
    await keep(first, 'preview-phone');
    await confirm(first, 'from my phone');
    await first.locator('dialog').waitFor({ state: 'hidden' });
    await first.context().close();

    const page = await signedIn(PHONE);
    await shows(page, '#move').toMatch(/Move under way.*from my phone/s);
    await keep(page, 'move-phone');
    await preview(page, 'Pause');
    await finish(page, 'latency alert');
    await shows(page, '#move').toMatch(/Paused by page\[127.0.0.1\]@\S+ · latency alert/);
    await preview(page, 'Resume');
    await finish(page);
    await preview(page, 'Stop');
    await finish(page);
    await shows(page, '#jobs').toContain('Stopped');
    await keep(page, 'stopped-phone');
    await button(page, 'Dismiss').tap();
    await preview(page, 'Set pace', { 'Most keys a second': 'none' });
    await finish(page);
    await preview(page, 'Resume');
    await finishMove(page);
    expect(await owners(160, 223)).toEqual([2, 2]);
  });

  test('by keyboard alone: signs in, picks slots and moves them', async () => {
    const page = await open(DESKTOP);
    const press = async (...keys: string[]) => {
      for (const key of keys) await page.keyboard.press(key);
    };
    const hasFocus = (selector: string) => page.evaluate(`document.activeElement.matches('${selector}')`);
    const tabTo = async (selector: string) => {
      for (let tabs = 0; !(await hasFocus(selector)); await press('Tab')) expect(tabs++).toBeLessThan(30);
    };
    await tabTo('#sign-in');
    await press('Enter');
    await expect.poll(() => hasFocus('#token')).toBe(true);
    await page.keyboard.type(`${TOKEN}\n`);
    await expect.poll(() => hasFocus('#sign-in')).toBe(true);
    await tabTo('#map');
    await press('Home', 'Space', 'ArrowRight', 'ArrowRight', 'Shift+ArrowRight', 'Shift+ArrowRight');
    await shows(page, '#announcer').toBe('4 slots picked.');
    await press('Tab', 'Enter', 'Escape');
    expect(await hasFocus('#picked')).toBe(true);
    await press('Enter', '2', 'Tab', 'Enter');
    await shows(page, 'dialog').toContain('Move 4 slots (0,2-4) from group 1 to group 2');
    await press('Enter');
    await tabTo('#reason');
    await keep(page, 'keyboard');
    await page.keyboard.type('no mouse\n');
    await page.getByText(/^Moved and verified/).waitFor();
    expect(await owners(0, 1, 4)).toEqual([2, 1, 2]);
    expect((await history(cluster))[0]).toMatchObject({ reason: 'no mouse', exitCode: 0 });
  });

  test('applies the fix of one finding, and leaves the others', async () => {
    const page = await signedIn();
    const move = cluster.spawn('slot-migrate', '--slots', '900-999', '--target', 1, '--rate', 1);
    await shows(page, '#move').toMatch(/under way.*slots left/s);
    move.kill('SIGTERM');
    await move.done;
    const [proxy] = cluster.proxies;
    const routes = await proxy!.routes();
    await proxy!.put('fillslots', [{ ...routes[1], backend_addr: '', backend_addr_group_id: 0 }]);
    const fix = page.getByRole('button', { name: /^Fix: proxy/ });
    await fix.waitFor();
    await keep(page, 'findings');
    await fix.click();
    await shows(page, 'dialog').toMatch(/Push all routes to proxy.*check --fix --only proxy-stale/s);
    await confirm(page);
    await shows(page, 'dialog').toMatch(/\nDone\n/);
    await keep(page, 'fixed');
    expect((await proxy!.routes())[1]).toEqual(routes[1]);
    expect((await cluster.cli('move', 'status', '--json')).json.state).toBe('interrupted');
  });
});
