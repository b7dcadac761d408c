import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { MAX_HISTORY_ENTRIES } from '../../src/model/audit.js';
import { type Cluster, runInProcess, startCluster, succeeded, tempDir } from '../support/index.js';
import { betweenWaves, order, startMove, statusWhen } from './support.js';

const PASSWORD = 'hunter2-secret';

let cluster: Cluster;
beforeAll(async () => {
  cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem', auth: PASSWORD, proxies: 0 });
});
afterAll(() => cluster.stop());

const history = async (...flags: string[]) => succeeded(await cluster.cli('history', '--json', ...flags)).json.entries;
const folder = () => join(cluster.coordinator.address, 'data/codis-admin', cluster.product, 'history');

test('a change leaves an entry with no password, and a look, a refusal or a change already made leave none', async () => {
  succeeded(await cluster.cli('group', 'add', 7, '--auth', PASSWORD, '--reason', `for \x1b[31m${PASSWORD}`));
  succeeded(await cluster.cli('group', 'add', 7));
  succeeded(await cluster.cli('group', 'add', 8, '--dry-run'));
  expect((await cluster.cli('group', 'remove', 1, '--yes')).code).toBe(3);
  expect(await history('--limit', '1')).toEqual([
    {
      ...{ at: expect.any(String), user: expect.any(String), host: hostname(), reason: 'for \x1b[31m***' },
      command: expect.stringContaining('codis-admin group add 7 --auth *** --reason'),
      ...{ changes: ['add group 7'], exitCode: 0, elapsedMs: expect.any(Number), error: null },
    },
  ]);
  for (const name of readdirSync(folder())) expect(readFileSync(join(folder(), name), 'utf8')).not.toContain(PASSWORD);
  expect((await cluster.cli('history')).stdout).toContain('reason: for \\x1b[31m***');
  expect((await cluster.cli('config', 'dump')).stdout).not.toContain('add group');
  expect(await history('--since', '2999-01-01')).toEqual([]);
  for (const since of ['2026', '2026-02-30', '2026-13-01', 'soon']) {
    expect((await cluster.cli('history', '--since', since)).code).toBe(2);
  }
  expect(await history('--since', '90d')).toEqual(await history());
});

test('a plan tells of a run that is under way, and a stale one says what changed and who changed it', async () => {
  const [file, during, after] = ['cluster.toml', 'during.json', 'after.json'].map((name) => join(tempDir(), name));
  writeFileSync(file, succeeded(await cluster.cli('export')).stdout);
  const move = startMove(cluster, '0-9', 2, '--batch', 5, '--pause', '1h', '--reason', 'first');
  await statusWhen(cluster, betweenWaves);
  const planned = await cluster.cli('plan', file, '--prune', '--out', during, '--json');
  expect(planned.stderr).toMatch(/another run is under way: .*slot-migrate.*first/);
  expect(planned.json.otherRun).toContain('slot-migrate');
  await order(cluster, 'pace', '--pause', 'none');
  succeeded(await move.done);
  expect(await cluster.cli('apply', during, '--yes')).toMatchObject({
    code: 3,
    stderr: expect.stringContaining('saved while another run was under way'),
  });

  await cluster.cli('plan', file, '--prune', '--out', after);
  succeeded(await cluster.cli('slot-migrate', '--slots', 10, '--target', 2, '--reason', 'hot slot'));
  const { code, stderr } = await cluster.cli('apply', after, '--yes');
  expect(code).toBe(3);
  expect(stderr).toContain('the slots of group 2 were 0-9 and are 0-10');
  expect(stderr).toMatch(/\(hot slot\) ran "codis-admin slot-migrate --slots 10/);
  expect(stderr).not.toContain('first');
});

test('a change that was stopped says so', async () => {
  const move = startMove(cluster, '20-29', 2, '--batch', 5, '--pause', '1h');
  await statusWhen(cluster, betweenWaves);
  await order(cluster, 'stop', '--reason', 'sale');
  await move.done;
  expect(await history('--limit', '2')).toMatchObject([
    { changes: ['stop the move'], reason: 'sale', exitCode: 0 },
    { exitCode: 130, error: expect.stringMatching(/^stopped by .* \(sale\)/) },
  ]);
});

test('the list is bounded, passes over what it cannot read, and outlives its product', async () => {
  const [entry] = await history();
  for (let n = 0; n < MAX_HISTORY_ENTRIES; n++) {
    writeFileSync(join(folder(), `0${n}`), JSON.stringify({ ...entry, version: 1 }));
  }
  writeFileSync(join(folder(), '1-damaged'), '{');
  writeFileSync(join(folder(), '1-later'), JSON.stringify({ ...entry, version: 2 }));
  succeeded(await cluster.cli('product', 'remove', cluster.product, '--force', '--yes'));
  const entries = await history();
  expect(entries).toHaveLength(MAX_HISTORY_ENTRIES - 2);
  expect(entries[0].changes[0]).toContain('remove product');
  expect((await runInProcess(['product', 'list', '--json'], { env: cluster.env })).json.products).toEqual([]);
});
