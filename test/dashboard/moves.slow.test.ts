import { afterAll, afterEach, beforeAll, describe, expect, test } from 'vitest';
import { slotRange } from '../../src/model/slots.js';
import {
  expectKeysInPlace,
  keyInSlot,
  loadMixedKeys,
  snapshot,
  startTraffic,
  succeeded,
  waitFor,
} from '../support/index.js';
import { type DashboardCluster, fillSlot, ownersOf, queuedSlots, startBesideDashboard } from './support.js';

const BY_DASHBOARD = ['--method', 'semi-async'];

describe('a semi-async dashboard', () => {
  let cluster: DashboardCluster;
  beforeAll(async () => {
    cluster = await startBesideDashboard({ proxies: 2, auth: 'test-password' });
    await loadMixedKeys(cluster.proxies[0]!, 3000);
  });
  afterAll(() => cluster.stop());

  test('moves slots under traffic', async () => {
    const before = await snapshot(cluster);
    const traffic = startTraffic(cluster.proxies, { slots: slotRange(0, 19) });
    await traffic.progress();
    const { stderr, json } = succeeded(
      await cluster.cli('slot-migrate', '--slots', '0-19', '--target', 2, ...BY_DASHBOARD, '--json'),
    );
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
    expect(stderr).toContain(`through the dashboard at ${cluster.dashboard.address}`);
    expect(json).toMatchObject({ changed: true, moved: { slots: 20 } });
    expect(await ownersOf(cluster, 0, 19)).toEqual([2]);
    await expectKeysInPlace(cluster, before);
    expect((await cluster.viaFlag('slot-migrate', '--slots', '0-19', '--target', 2, '--json')).json.changed).toBe(
      false,
    );
  });

  test('is given one wave at a time, and a signal in a pause leaves nothing queued', async () => {
    const move = ['slot-migrate', '--slots', '30-35', '--target', 2, '--batch', 2, ...BY_DASHBOARD];
    const run = cluster.spawn(...move, '--pause', '1h');
    await waitFor(async () => (await ownersOf(cluster, 30, 31)).join() === '2');
    run.kill('SIGINT');
    expect(await run.done).toMatchObject({ code: 130 });
    expect([await queuedSlots(cluster), await ownersOf(cluster, 32, 35)]).toEqual([[], [1]]);
    succeeded(await cluster.cli(...move, '--parallel', 1));
    expect(await ownersOf(cluster, 30, 35)).toEqual([2]);
  });

  test.each([
    ['--method semi-async --rate 100', 'cannot keep to --rate'],
    ['--method semi-async --rate 100 --dry-run', 'cannot keep to --rate'],
    ['--method sync', 'moves keys in semi-async, not sync'],
  ])('cannot honour %s', async (pacing, cause) => {
    const result = await cluster.cli('slot-migrate', '--slots', 40, '--target', 2, ...pacing.split(' '));
    expect(result).toMatchObject({ code: 2, stderr: expect.stringContaining(cause) });
    expect([await queuedSlots(cluster), await ownersOf(cluster, 40, 40)]).toEqual([[], [1]]);
  });

  test('with actions disabled, refuses a move but cancels a queue', async () => {
    await cluster.original('--slot-action --disabled=1');
    const result = await cluster.cli('slot-migrate', '--slots', 50, '--target', 2, ...BY_DASHBOARD);
    expect(result).toMatchObject({ code: 3, stderr: expect.stringContaining('--slot-action --disabled=0') });
    await cluster.original('--slot-action --create-range --beg=50 --end=59 --gid=2');
    expect((await cluster.cli('slot-migrate', '--resume', '--batch', 3)).code).toBe(2);
    succeeded(await cluster.viaFlag('slot-migrate', '--abort', '--yes'));
    await cluster.original('--slot-action --disabled=0');
    expect([await queuedSlots(cluster), await ownersOf(cluster, 50, 59)]).toEqual([[], [1]]);
  });

  test('once clients use scripts, moves slots only when asked to, and with a warning', async () => {
    await cluster.proxies[0]!.client().eval('return 1', 1, keyInSlot(60));
    await waitFor(async () => (await cluster.proxies[0]!.stats()).ops.cmd.some(({ opstr }: any) => opstr === 'EVAL'));
    const move = (slot: number, ...more: string[]) =>
      cluster.cli('slot-migrate', '--slots', slot, '--target', 2, ...more);
    expect(succeeded(await move(60)).stderr).not.toContain('EVAL, which can lose');
    expect(succeeded(await move(61, ...BY_DASHBOARD)).stderr).toContain('EVAL, which can lose');
  });
});

describe('in the middle of a slot', () => {
  let cluster: DashboardCluster;
  afterEach(() => cluster.stop());

  /** Slot 0 takes five minutes, until `hurry`. */
  async function startSlowMove(serverArgs: string[] = []) {
    cluster = await startBesideDashboard({ method: 'sync', proxies: 2, serverArgs });
    await fillSlot(cluster.servers[0]!, 0, 300);
    await fillSlot(cluster.servers[0]!, 1, 5);
    const before = await snapshot(cluster);
    await cluster.original('--slot-action --interval=1000000');
    const run = cluster.spawn('slot-migrate', '--slots', '0-3', '--target', 2, '--method', 'sync');
    // More than the probe key, which passes through before anything is queued.
    await waitFor(async () => (await cluster.servers[1]!.client().dbsize()) > 1);
    return { run, before };
  }
  const hurry = () => cluster.original('--slot-action --interval=0');

  test('a signal stops the waiting, and --abort returns the slot', async () => {
    const { run, before } = await startSlowMove();
    run.kill('SIGTERM');
    expect(await run.done).toMatchObject({ code: 143, stderr: expect.stringContaining('the dashboard goes on') });
    const abort = cluster.cli('slot-migrate', '--abort', '--yes');
    await waitFor(async () => (await queuedSlots(cluster)).length === 1);
    await hurry();
    succeeded(await abort);
    expect([await queuedSlots(cluster), await ownersOf(cluster, 0, 3)]).toEqual([[], [1]]);
    await expectKeysInPlace(cluster, before);
  });

  test('disabled actions are reported, and --resume finishes', async () => {
    const { run, before } = await startSlowMove();
    await cluster.original('--slot-action --disabled=1');
    expect(await run.done).toMatchObject({ code: 1, stderr: expect.stringContaining('slot actions are disabled') });
    await hurry();
    await cluster.original('--slot-action --disabled=0');
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    expect(await ownersOf(cluster, 0, 3)).toEqual([2]);
    await expectKeysInPlace(cluster, before);
  });

  test.each(['kill', 'freeze'] as const)('a proxy that is lost by %s is named', async (fault) => {
    const { run } = await startSlowMove();
    await cluster.proxies[1]![fault]();
    await hurry();
    const cause = `proxy ${cluster.proxies[1]!.adminAddress} is unreachable`;
    expect(await run.done).toMatchObject({ code: 1, stderr: expect.stringContaining(cause) });
  });

  test("a dead target is reported in the dashboard's words", async () => {
    const { run } = await startSlowMove();
    await cluster.servers[1]!.kill();
    expect(await run.done).toMatchObject({ code: 1, stderr: expect.stringContaining('it reports [ERROR]') });
  });

  test('a target that fills up has the slots cancelled that have not started', async () => {
    const { run } = await startSlowMove(['--maxmemory', '1gb']);
    await cluster.servers[1]!.client().config('SET', 'maxmemory', '100000');
    expect(await run.done).toMatchObject({ code: 1, stderr: expect.stringContaining('running out of memory') });
    expect(await queuedSlots(cluster)).toEqual([0]);
  });

  test('a dead dashboard is reported, and its lock leaves reads alone and stops edits', async () => {
    const { run } = await startSlowMove();
    await cluster.dashboard.kill();
    const cause = `dashboard ${cluster.dashboard.address} is unreachable`;
    expect(await run.done).toMatchObject({ code: 1, stderr: expect.stringContaining(cause) });
    expect(succeeded(await cluster.cli('group', 'list', '--json')).json.groups).toHaveLength(2);
    expect((await cluster.cli('slot-migrate', '--resume')).code).toBe(4);
  });
});
