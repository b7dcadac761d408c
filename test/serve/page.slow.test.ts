/** The page, in Chromium, on 40 groups. With SCREENSHOTS=DIR, it keeps pictures of what it saw. */
import { once } from 'node:events';
import { renameSync } from 'node:fs';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import type { BrowserContextOptions, Browser, Page } from 'playwright-core';
import { afterEach, beforeAll, describe, expect, test } from 'vitest';
import { xauth } from '../../src/clients/codis-api.js';
import { addReplica } from '../replication/support.js';
import {
  chromiumPath,
  type Cluster,
  HOST,
  loadMixedKeys,
  onCleanup,
  runInProcess,
  type Serve,
  startBrowser,
  startServe,
  succeeded,
  tempDir,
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

  test('gives the right slot of a long key, or says why it cannot', async () => {
    const page = await open();
    const enter = async (text: string) => {
      await page.locator('#key').fill('');
      await page.evaluate(`navigator.clipboard.writeText(${JSON.stringify(text)})`);
      await page.keyboard.press('Control+V');
    };
    await enter(`${'y'.repeat(1100)}{user:42}`);
    await shows(page, '#key-home').toMatch(/^Slot 390 /);
    await enter(`${'y'.repeat(20_000)}{user:42}`);
    await shows(page, '#key-home').toContain('too long');
    await enter('two\nlines');
    await shows(page, '#key-home').toContain('line break');
    await enter('{user:42} +%41&订');
    await shows(page, '#key-home').toMatch(/^Slot 390 /);
  });

  test('needs no tooltip, and says where the history ends', async () => {
    const page = await open(PHONE);
    await shows(page, '#groups tbody tr:first-child').toContain('0-25');
    const ids = Array.from({ length: 3 }, (_, n) => 50 + n);
    for (let round = 0; round < 8; round++) {
      succeeded(await cluster.cli('group', 'add', ...ids));
      for (const id of ids) succeeded(await cluster.cli('group', 'remove', id, '--yes'));
    }
    succeeded(await cluster.cli('group', 'add', 60, 61, 62));
    for (const id of [60, 61, 62]) succeeded(await cluster.cli('group', 'remove', id, '--yes'));
    await shows(page, '#history').toMatch(/^History\s+\S+\s+Remove group 62/);
    await page
      .locator('#history')
      .getByText(/^and \d+ more$/)
      .first()
      .tap();
    await shows(page, '#history').toMatch(/(Add|Create) group 62/);
    await page.locator('#history').getByText('25 older').tap();
    await shows(page, '#history').toMatch(/For \d+ earlier changes:\s+codis-admin history/);
    expect(await page.locator('main [title]').count()).toBe(0);
    expect(await page.evaluate('document.documentElement.scrollWidth')).toBe(PHONE.viewport.width);
    await keep(page, 'history-phone');
  });

  test('shows a long latency in seconds', async () => {
    const page = await open();
    await page.route('**/api/page/trends', async (route) => {
      const trends = await (await route.fetch()).json();
      await route.fulfill({ json: { ...trends, latency: trends.at.map(() => 8220) } });
    });
    await page.reload();
    await shows(page, '#plots').toMatch(/Mean latency\s+8.22 s/);
    await page.unrouteAll({ behavior: 'wait' });
  });

  test("on a phone, keeps the map's readout and each heading in sight", async () => {
    const page = await open({ ...PHONE, viewport: { width: 375, height: 560 } });
    const box = async (selector: string) => (await page.locator(selector).first().boundingBox())!;
    await page.touchscreen.tap(100, (await box('#map')).y + 20);
    await shows(page, '#map-readout').toMatch(/^Slot \d+/);
    const readout = await box('#map-readout');
    expect(readout.y + readout.height).toBeLessThanOrEqual(561);
    await keep(page, 'map-phone');

    // The banner makes the header taller.
    await page.route('**/api/page/view', (route) => route.abort());
    await page.locator('#outdated').waitFor();
    for (const name of ['Groups', 'Slots', 'Proxies']) {
      await page.getByRole('link', { name }).tap();
      const header = await box('header');
      expect((await box(`#${name.toLowerCase()} h2`)).y).toBeGreaterThanOrEqual(header.y + header.height);
    }
  });

  test('shows how far a move is while it waits between waves, and who paused it', async () => {
    const page = await open(PHONE);
    const move = cluster.spawn('slot-migrate', '--slots', '1000-1019', '--target', 39, '--batch', 2, '--pause', '1h');
    await shows(page, '#move').toMatch(
      /18 slots left.*Done\s+(9|10)%.*Waiting between waves.*Time left\s+(8 h 5|9 h)/s,
    );
    await shows(page, '#move').not.toContain('Keys a second');

    const command = await page.locator('#move .command code').innerText();
    const env = { CODIS_PRODUCT: 'another', CODIS_FILESYSTEM: tempDir() };
    succeeded(await runInProcess([...command.split(' ').slice(1), '--reason', 'backup runs'], { env }));
    await shows(page, '#move').toMatch(/Paused by \S+@\S+ · backup runs/);
    await keep(page, 'paused-phone');
    succeeded(await cluster.cli('move', 'pace', '--pause', 'none'));
    succeeded(await cluster.cli('move', 'resume'));
    succeeded(await move.done);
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
    const place = `--filesystem ${cluster.coordinator.address} --product ${cluster.product}`;
    const command = `codis-admin server promote ${replica.address} --force ${place}`;
    await page
      .getByRole('button', { name: `Copy: ${command}` })
      .first()
      .press('Enter');
    await expect.poll(() => page.evaluate('navigator.clipboard.readText()')).toBe(command);
    await cluster.servers[1]!.kill();
    await shows(page, '#health').toContain('(fill in ADDR)');
    expect(await page.locator('#health .command var').first().innerText()).toBe('ADDR');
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
