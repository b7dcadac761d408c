import { mkdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, test } from 'vitest';
import { withOwner } from '../../src/model/moves.js';
import { addReplica, expectServing, failure } from '../replication/support.js';
import {
  type Cluster,
  expectKeysInPlace,
  keyInSlot,
  loadMixedKeys,
  snapshot,
  startCluster,
  startProxy,
  startRelay,
  succeeded,
  waitFor,
} from '../support/index.js';
import { codes, editBehindTheProxies, kinds, misroute, whileLocked } from './support.js';

const HALVES = { 1: '0-511', 2: '512-1023' };

describe('as a cron job', () => {
  let cluster: Cluster;
  const check = (...flags: string[]) => cluster.cli('check', '--json', ...flags);
  const fix = (...flags: string[]) => check('--fix', '--yes', ...flags);
  const moveState = async () => (await cluster.cli('status', '--json')).json.move;
  const isLocked = async (index: number, slot: number) =>
    (await cluster.proxies[index]!.routes())[slot]!.locked === true;

  beforeAll(async () => {
    cluster = await startCluster({
      servers: 'redis',
      groups: 3,
      proxies: 2,
      coordinator: 'filesystem',
      assign: HALVES,
    });
    await loadMixedKeys(cluster.proxies[0]!, 200);
  });

  test('a running move is no problem and hides none, survives a promotion, and stays stopped once stopped', async () => {
    const before = await snapshot(cluster);
    const replica = await addReplica(cluster, 'redis', 2);
    const move = cluster.spawn('slot-migrate', '--slots', '0-9', '--target', 2, '--batch', 2, '--pause', '1h');
    await waitFor(async () => (await moveState()).waiting === 'between-waves');
    expect(succeeded(await check()).json.findings[0]).toMatchObject({ code: 'move-unfinished', running: true });
    expect(succeeded(await fix()).json.changed).toBe(false);
    expect((await cluster.cli('status')).stdout).toMatch(
      /is busy[^]*PROGRESS +running: \d+%, (moving|waiting between waves), 2\/10 slots/,
    );

    const onTarget = (await cluster.cli('status', '--json')).json.groups[1].master.keys;
    const receipts = await cluster.servers[1]!.client().keys('codis-admin:receipt:*');
    const stored = (await cluster.servers[1]!.client().info('keyspace')).matchAll(/keys=(\d+)/g);
    expect([receipts.length, onTarget + 1]).toEqual([1, [...stored].reduce((sum, [, keys]) => sum + Number(keys), 0)]);

    await cluster.servers[2]!.kill();
    expect(codes(await fix())).toEqual(['server-unreachable']);
    await cluster.servers[2]!.restart();
    await cluster.proxies[1]!.restart();
    expect(kinds(succeeded(await fix()))).toEqual(['resync-proxy']);
    succeeded(await cluster.cli('server', 'promote', replica.address));
    await expectServing(cluster, replica, 2);

    succeeded(await cluster.cli('move', 'stop'));
    await move.done;
    expect(succeeded(await fix()).json).toMatchObject({ changed: false });
    expect((await check()).json.findings[0]).toMatchObject({ hint: expect.stringContaining('move resume') });
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    succeeded(await cluster.cli('server', 'remove', cluster.servers[1]!.address));
    cluster.servers.splice(1, 1, cluster.servers.pop()!);
    await expectKeysInPlace(cluster, before);
  });

  test('a run that is frozen under a lock is a problem, and status names the slots', async () => {
    const move = cluster.spawn('slot-migrate', '--slots', '20-29', '--target', 2, '--batch', 2, '--pause', '1h');
    await waitFor(async () => (await moveState()).waiting === 'between-waves');
    move.kill('SIGSTOP');
    await misroute(cluster.proxies[0]!, 25, cluster.servers[0]!, { locked: true, backend_addr_group_id: 1 });

    const { stdout } = await cluster.cli('status');
    expect(stdout).toMatch(/is degraded[^]*slot 25 locked[^]*LOCKED SLOTS +25/);
    const result = await check();
    expect([result.code, codes(result)]).toEqual([5, ['proxy-locked', 'move-unfinished']]);
    move.kill('SIGKILL');
    await move.done;
    expect((await cluster.cli('status', '--json')).json).toMatchObject({
      slots: { locked: '25' },
      move: { state: 'interrupted' },
    });
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    expect(await isLocked(0, 25)).toBe(false);
  });

  test('findings are printed although the lock cannot be had', async () => {
    await cluster.proxies[1]!.restart();
    await whileLocked(cluster, async () => {
      const result = await fix('--lock-timeout', '0');
      expect([result.code, codes(result)]).toEqual([5, ['proxy-offline']]);
      expect(result.json.skipped).toMatchObject([{ reason: expect.stringContaining('is locked by') }]);
    });
    succeeded(await fix());
  });

  test.each([
    ['proxy', 'resync'],
    ['check', '--fix', '--yes'],
  ])('%s %s frees a proxy while another hangs', async (...line) => {
    await misroute(cluster.proxies[1]!, 100, cluster.servers[0]!, { locked: true });
    cluster.proxies[0]!.freeze();
    // With this timeout, a command that waited for the hung proxy would outlast the poll.
    const running = cluster.cli(...line, '--timeout', '100s');
    await expect.poll(() => isLocked(1, 100)).toBe(false);
    cluster.proxies[0]!.thaw();
    succeeded(await running);
  });

  test('a repair that a dead proxy prevents is not promised', async () => {
    await editBehindTheProxies(cluster, (topology) => ({
      ...topology,
      groups: topology.groups.map((group) => ({ ...group, out_of_sync: group.id === 1 })),
    }));
    await cluster.proxies[1]!.kill();
    const { stdout } = await cluster.cli('check');
    expect(stdout).toContain('--fix cannot mend it while proxy');
    expect(stdout).not.toContain('can mend');

    const removal = succeeded(await cluster.cli('proxy', 'remove', cluster.proxies[1]!.address, '--force', '--yes'));
    expect(removal.stdout).toMatch(/^done: remove proxy .*cannot be reached/);
    await cluster.proxies[1]!.restart();
    succeeded(await cluster.cli('proxy', 'add', cluster.proxies[1]!.address));
    succeeded(await fix());
  });

  test('metadata that is older than the proxies is never pushed unasked', async () => {
    const key = keyInSlot(200);
    await cluster.proxies[0]!.client().set(key, 'moved');
    succeeded(await cluster.cli('slot-migrate', '--slots', 200, '--target', 2));
    await editBehindTheProxies(cluster, (topology) => withOwner(topology, [200], 1));
    await cluster.proxies[1]!.restart();

    const result = await fix();
    expect([result.code, kinds(result)]).toEqual([5, []]);
    expect(result.json.error.hint).toMatch(/^codis-admin config rebuild/);
    for (const line of [
      ['proxy', 'resync'],
      ['group', 'resync'],
      ['proxy', 'add', cluster.proxies[1]!.address],
    ]) {
      expect(failure(await cluster.cli(...line, '--json'))).toEqual([3, 'metadata-stale']);
    }
    expect(await cluster.proxies[0]!.client().get(key)).toBe('moved');

    expect(succeeded(await cluster.cli('proxy', 'resync', '--force')).stderr).toContain('key strays --return');
    expect((await check('--deep')).json.error.hint).toMatch(/^codis-admin key strays --group 2/);
  });

  test('evictions and a failed save are warnings', async () => {
    const server = cluster.servers[2]!;
    await server.client().set('victim', 1);
    await server.client().call('CONFIG', 'SET', 'maxmemory-policy', 'allkeys-lru', 'maxmemory', 1);
    await waitFor(async () => (await server.client().dbsize()) === 0);
    await server.client().call('CONFIG', 'SET', 'maxmemory-policy', 'noeviction', 'maxmemory', 0);
    mkdirSync(join(server.dir, 'dump.rdb'));
    await server.client().bgsave();
    const warnings = async () => succeeded(await check()).json.findings.filter(({ group }: any) => group === 3);
    await expect
      .poll(warnings)
      .toMatchObject([{ code: 'keys-evicted' }, { code: 'save-failed', address: server.address }]);
    rmSync(join(server.dir, 'dump.rdb'), { recursive: true });
  });

  test('a proxy whose advertised addresses are swapped is told so', async () => {
    const proxy = await startProxy({ product: cluster.product });
    const swapped = await startRelay(proxy.address, ({ from, text }) => {
      const swap = (found: string) => (found === proxy.address ? proxy.proxyAddress : proxy.address);
      const both = new RegExp(`${proxy.address}|${proxy.proxyAddress}`, 'g');
      return from === 'server' ? Buffer.from(text.replace(both, swap), 'latin1') : 'pass';
    });
    expect((await cluster.cli('proxy', 'add', swapped.address)).stderr).toContain(
      '--host-admin and --host-proxy swapped',
    );
    const { stderr } = await cluster.cli('proxy', 'add', proxy.proxyAddress);
    expect(stderr).toContain('admin_addr');
    expect(stderr).not.toContain('Expected HTTP');
  });
});
