import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, beforeAll, describe, expect, test } from 'vitest';
import { withJournal, withSlots } from '../../src/model/topology.js';
import {
  type Cluster,
  expectKeysInPlace,
  hasRealCodis,
  keyInSlot,
  loadMixedKeys,
  reservePort,
  runInProcess,
  snapshot,
  startCluster,
  startDashboard,
  startProxy,
  succeeded,
  waitFor,
} from '../support/index.js';
import { codes, editBehindTheProxies, kinds, misroute, whileLocked } from './support.js';

const HALVES = { 1: '0-511', 2: '512-1023' };

const NO_REPLICAS = ['no-replica', 'no-replica'];
/** For a list of findings, which ends with those two. */
const TWO_WARNINGS = NO_REPLICAS.map((code) => ({ code }));

describe('one cluster, broken and mended in turn', () => {
  let cluster: Cluster;
  const check = (...flags: string[]) => cluster.cli('check', '--json', ...flags);
  const fix = (...flags: string[]) => check('--fix', '--yes', ...flags);
  const node = (name: string) => join(cluster.coordinator.address, 'data/codis3', cluster.product, name);

  beforeAll(async () => {
    cluster = await startCluster({ proxies: 2, auth: 's3cret', coordinator: 'filesystem', assign: HALVES });
    await loadMixedKeys(cluster.proxies[0]!, 300);
  });
  afterEach(async () => expect(codes(succeeded(await check('--deep')), 'warning')).toEqual(NO_REPLICAS));

  test('a healthy cluster passes, and --fix needs no confirmation to do nothing', async () => {
    expect(succeeded(await cluster.cli('check')).stdout).toContain('is healthy');
    expect((await check()).json).not.toHaveProperty('changed');
    expect(succeeded(await check('--fix')).json).toMatchObject({ ok: true, changed: false, changes: [] });
  });

  test('a locked slot is a problem, which --fix ends only when confirmed', async () => {
    await misroute(cluster.proxies[1]!, 7, cluster.servers[0]!, { locked: true });
    expect(await check()).toMatchObject({
      code: 5,
      json: {
        ok: false,
        error: { code: 'problems-found' },
        findings: [
          { code: 'proxy-locked', slots: '7', hint: `codis-admin proxy resync ${cluster.proxies[1]!.address}` },
          ...TWO_WARNINGS,
        ],
      },
    });
    expect(await check('--fix')).toMatchObject({ code: 2, json: { error: { code: 'confirmation-needed' } } });
    const preview = await check('--fix', '--dry-run');
    expect([preview.code, preview.json.changed, kinds(preview)]).toEqual([5, false, ['resync-proxy']]);
    expect((await cluster.proxies[1]!.routes())[7]?.locked).toBe(true);
    expect(succeeded(await fix()).json).toMatchObject({ changed: true, findings: TWO_WARNINGS });
  });

  test('a dead proxy stops a resume, but not the repair of another proxy', async () => {
    const [dead, live] = cluster.proxies;
    await editBehindTheProxies(cluster, (topology) =>
      withSlots(topology, [9], (slot) => ({ ...slot, action: { state: 'preparing', target_id: 2 } })),
    );
    await misroute(live!, 9, cluster.servers[1]!, { locked: true, migrate_from: cluster.servers[0]!.address });
    await dead!.kill();
    const first = await fix();
    expect([first.code, kinds(first)]).toEqual([5, ['resync-proxy']]);
    expect(codes(first)).toEqual(['proxy-unreachable', 'move-unfinished']);
    expect(first.json.skipped).toMatchObject([{ reason: expect.stringContaining(dead!.address) }]);
    expect((await live!.routes())[9]?.locked).toBeUndefined();

    await dead!.restart();
    expect(codes(await check())).toContain('proxy-offline');
    expect(kinds(succeeded(await fix()))).toEqual(['resync-proxy', 'move-slots']);
    expect((await cluster.topology()).slots[9]).toMatchObject({ group_id: 2, action: {} });
  });

  test('a proxy that wrote a slot to another server is left as it is while the keys are there', async () => {
    const [proxy, wrong, key] = [cluster.proxies[0]!, cluster.servers[1]!, keyInSlot(20)];
    await misroute(proxy, 20, wrong);
    await proxy.client(3).set(key, 'only here');
    const refused = await fix();
    expect([refused.code, kinds(refused), codes(refused)]).toEqual([5, [], ['proxy-diverged']]);
    expect(await proxy.client(3).get(key)).toBe('only here');

    await wrong.client(3).del(key);
    expect(kinds(succeeded(await fix()))).toEqual(['resync-proxy']);
  });

  test('a move that a live run is making is unfinished, and nothing else', async () => {
    const [source, target] = cluster.servers;
    await whileLocked(cluster, async (writer) => {
      await writer.update((topology) =>
        withSlots(topology, [30], (slot) => ({ ...slot, action: { state: 'pending', target_id: 2 } })),
      );
      await misroute(cluster.proxies[0]!, 30, target!, { migrate_from: source!.address });
      await cluster.proxies[0]!.client().set(keyInSlot(30), 'moved');
      expect(await check('--deep')).toMatchObject({
        code: 0,
        json: { findings: [{ code: 'move-unfinished', running: true }, ...TWO_WARNINGS] },
      });
      expect(kinds(succeeded(await fix('--lock-timeout', '0')))).toEqual([]);
      await writer.update((topology) =>
        withSlots(topology, [30], (slot) => ({ ...slot, action: { state: 'migrating', target_id: 2 } })),
      );
      await misroute(cluster.proxies[1]!, 30, target!, { migrate_from: source!.address });
    });
    expect(kinds(succeeded(await fix()))).toEqual(['move-slots']);
    expect(await cluster.proxies[1]!.client().get(keyInSlot(30))).toBe('moved');
  });

  test('a corrupt node is named, is not taken for an unassigned slot, and stops every fix', async () => {
    const [slot, group] = [node('slots/slot-0040'), node('group/group-0002')];
    const saved = [slot, group].map((path) => [path, readFileSync(path)] as const);
    for (const [path] of saved) writeFileSync(path, '{"id": ');
    await misroute(cluster.proxies[0]!, 41, cluster.servers[0]!, { locked: true });
    const result = await fix('--deep');
    expect([result.code, kinds(result)]).toEqual([5, []]);
    expect(codes(result)).toEqual(['corrupt-node', 'corrupt-node', 'proxy-locked']);
    expect(result.json.findings[1].path).toBe(`/codis3/${cluster.product}/slots/slot-0040`);
    expect(result.json.error.hint).toMatch(/config rebuild.*config restore/);
    for (const [path, data] of saved) writeFileSync(path, data);
    succeeded(await fix());
  });

  test("a dead dashboard's lock is reported and never removed", async () => {
    const lock = JSON.stringify({ token: 'abc', admin_addr: `127.0.0.1:${await reservePort()}`, pid: 1 });
    writeFileSync(node('topom'), lock);
    expect(await fix()).toMatchObject({
      code: 5,
      json: { changed: false, findings: [{ code: 'lock-stale', hint: 'codis-admin lock remove' }, ...TWO_WARNINGS] },
    });
    expect(readFileSync(node('topom'), 'utf8')).toBe(lock);
    rmSync(node('topom'));
  });

  test('a wrong password is told from a dead server, and is not printed', async () => {
    const result = await check('--auth', 'hunter2');
    expect(new Set(codes(result))).toEqual(new Set(['auth-failed']));
    expect(result.stdout + result.stderr).not.toMatch(/hunter2|s3cret/);
  });

  test('warnings alone exit 0', async () => {
    await editBehindTheProxies(cluster, (topology) => ({
      ...topology,
      groups: topology.groups.map((group) => ({ ...group, out_of_sync: group.id === 1 })),
    }));
    expect(codes(succeeded(await check()), 'warning')).toEqual(['group-out-of-sync', ...NO_REPLICAS]);
    expect(kinds(succeeded(await fix()))).toEqual(['resync-group']);
  });
});

describe.each(['codis', 'redis'] as const)('on %s servers', (servers) => {
  let cluster: Cluster;
  beforeAll(async () => {
    cluster = await startCluster({ servers, groups: 3 });
    await loadMixedKeys(cluster.proxies[0]!, 1000);
  });

  test('--deep gives server, database, slot and count of stray keys, and deletes nothing', async () => {
    const drained = cluster.servers[2]!;
    await editBehindTheProxies(cluster, (topology) => withJournal(topology, { drained: [3] }));
    await drained.client(0).mset(keyInSlot(5, 'a'), 1, keyInSlot(5, 'b'), 2);
    await drained.client(15).set(keyInSlot(900), 3);
    succeeded(await cluster.cli('check'));
    const result = await cluster.cli('check', '--deep', '--fix', '--yes', '--json');
    const keys = [
      { database: 0, slot: 5, count: 2 },
      { database: 15, slot: 900, count: 1 },
    ];
    expect(result).toMatchObject({
      code: 5,
      json: {
        findings: [
          { code: 'stray-keys', address: drained.address, keys },
          { code: 'single-proxy' },
          { code: 'no-replica' },
        ],
      },
    });
    expect((await cluster.cli('check', '--deep')).stdout).toMatch(new RegExp(`${drained.address} +15 +900 +1\n`));
    expect((await snapshot([drained])).size).toBe(3);
    await drained.client().flushall();
  });

  test('a real move is never a problem, and --fix finishes it once its run is killed', async () => {
    const before = await snapshot(cluster);
    const run = cluster.spawn('slot-migrate', '--slots', '0-99', '--target', 2, '--batch', 1, '--pause', '2s');
    await waitFor(async () => codes(await cluster.cli('check', '--json'), 'warning').includes('move-unfinished'));
    for (let looks = 0; looks < 6; looks++) {
      expect(codes(await cluster.cli('check', '--deep', '--json'))).toEqual([]);
    }
    run.kill('SIGKILL');
    await run.done;
    // The repair would keep the move's pace.
    succeeded(await cluster.cli('move', 'pace', '--pause', 'none', '--batch', 'none'));
    const result = succeeded(await cluster.cli('check', '--deep', '--fix', '--yes', '--json', '--lock-timeout', '1m'));
    expect(kinds(result)).toContain('move-slots');
    await expectKeysInPlace(cluster, before);
  });
});

test('unassigned slots, and a proxy that Jodis advertises unregistered, are problems', async () => {
  const cluster = await startCluster({ groups: 1, proxies: 0, assign: { 1: '0-999' } });
  const stranger = await startProxy({ product: cluster.product, jodis: cluster.coordinator });
  await stranger.put('start');
  await expect
    .poll(async () => (await cluster.cli('check', '--json')).json.findings)
    .toMatchObject([
      { code: 'slots-unassigned', slots: '1000-1023' },
      { code: 'proxy-unregistered', address: stranger.adminAddress },
      { code: 'no-proxy' },
      { code: 'no-replica' },
    ]);
  succeeded(await cluster.cli('proxy', 'add', stranger.adminAddress));
  expect(codes(await cluster.cli('check', '--json'))).toEqual(['slots-unassigned']);
});

test.skipIf(!hasRealCodis)('beside a real dashboard, check and --fix work, and its death is found', async () => {
  const cluster = await startCluster({ assign: HALVES });
  const dashboard = await startDashboard(cluster);
  const alone = (...args: string[]) => runInProcess(['--dashboard', dashboard.address, '--json', ...args]);
  expect(succeeded(await alone('check', '--deep')).json.findings).toMatchObject([
    { code: 'single-proxy' },
    ...TWO_WARNINGS,
  ]);
  expect(succeeded(await alone('status')).json).toMatchObject({ via: 'dashboard', lock: { kind: 'dashboard' } });
  await misroute(cluster.proxies[0]!, 7, cluster.servers[0]!, { locked: true });
  expect(kinds(succeeded(await cluster.cli('check', '--fix', '--yes', '--json')))).toEqual(['resync-proxy']);

  const watch = cluster.spawn('status', '--interval', '100ms', '--json', '--timeout', '30s');
  await watch.waitForStdout(/"verdict":"healthy"/);
  await dashboard.kill();
  await watch.waitForStdout(/"code":"lock-stale"/);
  watch.kill();
  expect(codes(await cluster.cli('check', '--json'))).toEqual(['lock-stale']);
});
