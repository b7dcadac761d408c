/** The page, in Chromium, on 40 groups. With SCREENSHOTS=DIR, it keeps pictures of what it saw. */
import { once } from 'node:events';
import { renameSync } from 'node:fs';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import type { BrowserContextOptions, Browser, Page } from 'playwright-core';
import { afterEach, beforeAll, describe, expect, test } from 'vitest';
import { xauth } from '../../src/remote/codis-api.js';
import { addReplica } from '../replicas/support.js';
import {
  chromiumPath,
  type Cluster,
  HOST,
  loadMixedKeys,
  onCleanup,
  type Serve,
  startBrowser,
  startServe,
  succeeded,
} from '../support/index.js';
import { startWideCluster } from './support.js';

const DESKTOP = { viewport: { width: 1360, height: 900 } };
const PHONE = { viewport: { width: 375, height: 740 }, isMobile: true, hasTouch: true };
const MARKUP = '<img src=x onerror=alert(1)>';

describe.runIf(chromiumPath)('the page', () => {
  let cluster: Cluster;
  let serve: Serve;
  let browser: Browser;
  const complaints: string[] = [];

  beforeAll(async () => {
    [cluster, browser] = await Promise.all([startWideCluster(), startBrowser()]);
    await loadMixedKeys(cluster.proxies[0]!, 5000);
    await cluster.servers[0]!.client().config('SET', 'repl-diskless-sync-delay', '0');
    await addReplica(cluster, 'redis', 1, '--reason', MARKUP);
    serve = await startServe(cluster);
  });

  afterEach(async () => {
    await Promise.all(browser.contexts().map((context) => context.close()));
    expect(complaints.splice(0)).toEqual([]);
  });

  async function open(options: BrowserContextOptions = DESKTOP): Promise<Page> {
    const page = await browser.newPage({ ...options, permissions: ['clipboard-read', 'clipboard-write'] });
    page.setDefaultTimeout(60_000);
    page.on('pageerror', (error) => complaints.push(error.message));
    page.on(
      'console',
      (line) => line.type() === 'error' && !/Failed to load/.test(line.text()) && complaints.push(line.text()),
    );
    page.on('request', (request) => !request.url().startsWith(serve.url) && complaints.push(request.url()));
    await page.goto(serve.url);
    await page.locator('#groups tbody tr').first().waitFor();
    return page;
  }

  const shows = (page: Page, selector: string) => expect.poll(() => page.locator(selector).innerText());

  async function keep(page: Page, name: string, fullPage = false): Promise<void> {
    if (process.env.SCREENSHOTS)
      await page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}.png`), fullPage });
  }

  test('shows a healthy cluster, and outside text as text', async () => {
    const page = await open();
    await shows(page, '#health').toMatch(/Healthy.*1,024 slots on 40 groups · 41 servers up · 1 proxy online/s);
    expect(await page.locator('#groups tbody tr').count()).toBe(40);
    await shows(page, '#groups tbody tr:first-child').toContain(cluster.servers[40]!.address);
    await shows(page, '#history').toContain(MARKUP);
    expect(await page.locator('main img').count()).toBe(0);
    expect(await page.locator('#plots canvas').count()).toBe(6);
    await shows(page, '#plots').toMatch(/Keys\s+5,000/);
    await keep(page, 'healthy', true);
  });

  test('cannot be read, nor made to change anything, by a page of another site', async () => {
    const other = createServer((_, response) => response.end('<title>Another site</title>'));
    await once(other.listen(0, HOST), 'listening');
    onCleanup(() => other.close());
    const page = await browser.newPage();
    await page.goto(`http://${HOST}:${(other.address() as AddressInfo).port}/`);
    const hook = `api/topom/proxy/remove/${xauth(cluster.product)}/${cluster.proxies[0]!.token}/1`;
    for (const [method, path] of [
      ['GET', 'topom'],
      ['GET', 'api/page/view'],
      ['PUT', hook],
    ]) {
      await expect(page.evaluate(`fetch('${serve.url}${path}', { method: '${method}' })`)).rejects.toThrow(
        'Failed to fetch',
      );
    }
    expect((await cluster.topology()).proxies).toHaveLength(1);
  });

  test('works by keyboard: the map, its mode, and the key box', async () => {
    const page = await open({ ...DESKTOP, colorScheme: 'dark' });
    await page.getByRole('radio', { name: 'By group' }).focus();
    await page.keyboard.press('ArrowRight');
    await shows(page, '#map-readout').toContain('has the most');
    for (const key of ['Tab', 'End', 'ArrowLeft']) await page.keyboard.press(key);
    await shows(page, '#map-readout').toMatch(/^Slot 1022 · group 40 · \d+ keys?$/);
    await page.keyboard.press('Tab');
    await page.keyboard.type('cart:{user:42}');
    await shows(page, '#key-home').toBe(`Slot 390 on group 16 ${cluster.servers[15]!.address}`);
    await keep(page, 'keys-dark');
  });

  test('follows a move to its end, on a phone too', async () => {
    const [page, phone] = [await open(), await open({ ...PHONE, colorScheme: 'dark' })];
    const move = cluster.spawn(
      'slot-migrate',
      '--slots',
      '26-140',
      '--target',
      40,
      '--rate',
      5,
      '--reason',
      'make room',
    );
    await shows(page, '#move').toMatch(/Move under way.*Time left\s+\d.*make room/s);
    await shows(page, '#health').toContain('Healthy');
    expect(await page.locator('#map .moving').count()).toBeGreaterThan(0);
    await shows(phone, '#move').toContain('Move under way');
    expect(await phone.evaluate('document.documentElement.scrollWidth')).toBe(PHONE.viewport.width);
    await Promise.all([keep(page, 'move'), keep(phone, 'move-phone-dark')]);
    succeeded(await cluster.cli('move', 'pause'));
    await shows(page, '#move').toMatch(/Move paused.*codis-admin move resume/s);
    succeeded(await cluster.cli('move', 'pace', '--rate', 'none'));
    succeeded(await cluster.cli('move', 'resume'));
    succeeded(await move.done);
    await page.locator('#move').waitFor({ state: 'hidden' });
  });

  test('names a problem, with its command ready to copy', async () => {
    const [page, phone] = [await open({ ...DESKTOP, colorScheme: 'dark' }), await open(PHONE)];
    const [master, replica] = [cluster.servers[0]!, cluster.servers[40]!];
    await master.kill();
    await shows(page, '#health').toMatch(new RegExp(`\\d problems?.*${master.address}`, 's'));
    expect(await page.title()).toMatch(/^✕ .* problems?$/);
    await shows(page, '#groups tbody tr:first-child').toContain('unreachable');
    await shows(page, '#map').toContain('✕ 1 down');
    const command = `codis-admin server promote ${replica.address} --force`;
    await page
      .getByRole('button', { name: `Copy: ${command}` })
      .first()
      .press('Enter');
    await expect.poll(() => page.evaluate('navigator.clipboard.readText()')).toBe(command);
    await shows(phone, '#health').toContain('problem');
    expect(await phone.evaluate('document.documentElement.scrollWidth')).toBe(PHONE.viewport.width);
    await Promise.all([keep(page, 'problem-dark', true), keep(phone, 'problem-phone')]);
    await phone.getByRole('link', { name: 'Groups' }).tap();
    await keep(phone, 'groups-phone');
  });

  test('says when the cluster cannot be observed, and when the connection is lost, and recovers', async () => {
    const page = await open();
    const data = join(cluster.coordinator.address, 'data');
    renameSync(data, `${data}-away`);
    await shows(page, '#outdated').toMatch(/cannot be observed. What you see is \d+ s old/);
    await shows(page, '#health').toContain('Health unknown');
    renameSync(`${data}-away`, data);
    await shows(page, '#freshness').toContain('Live');

    serve.kill('SIGTERM');
    await serve.done;
    await shows(page, '#outdated').toContain('connection to codis-admin serve is lost');
    await shows(page, '#health').toContain('Health unknown');
    await keep(page, 'lost');
    serve = await startServe(cluster, '--listen', serve.address);
    await page.locator('#outdated').waitFor({ state: 'hidden' });
  });
});
