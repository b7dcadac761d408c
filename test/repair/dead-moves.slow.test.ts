import { describe, expect, test } from 'vitest';
import { splitSlot, times } from '../inspect/arrange.js';
import { beforePush, locks } from '../migrate/moments.js';
import {
  type Cluster,
  expectKeysInPlace,
  keyInSlot,
  loadMixedKeys,
  runInProcess,
  snapshot,
  startCluster,
  startDashboard,
  succeeded,
  waitFor,
} from '../support/index.js';

const strays = (cluster: Cluster, ...args) => cluster.cli('key', 'strays', '--json', ...args);

describe('a stock move that stopped after its first wave', () => {
  async function stopped() {
    const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem' });
    await loadMixedKeys(cluster.proxies[0], 3000);
    const keys = await snapshot(cluster);
    await cluster.proxies[0].client().mset(keyInSlot(1, 'early'), 1, keyInSlot(100, 'late'), 1);
    const stop = new AbortController();
    beforePush(locks(0), () => stop.abort('SIGTERM'));
    const args = ['slot-migrate', '--slots', '0-127', '--target', 2, '--batch', 64];
    expect(await runInProcess(args, { env: cluster.env, signal: stop.signal })).toMatchObject({ code: 143 });
    return { cluster, keys, extra: [keyInSlot(1, 'early'), keyInSlot(100, 'late')] };
  }

  test('has no strays, so that no deleted key comes back', async () => {
    const { cluster, keys, extra } = await stopped();
    expect(await cluster.proxies[0].client().del(extra)).toBe(2);
    const result = await strays(cluster, '--return');
    expect(result).toMatchObject({ code: 0, json: { changed: false }, stderr: expect.stringContaining('--resume') });
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    await expectKeysInPlace(cluster, keys);
  });

  test('is rebuilt from the servers alone with the end of each slot that has the newer values', async () => {
    const { cluster, extra } = await stopped();
    await cluster.proxies[0].client().mset(extra[0], 'newer', extra[1], 'newer');
    succeeded(await cluster.cli('product', 'remove', cluster.product, '--force', '--yes'));
    const servers = cluster.servers.map(({ address }) => address).join();
    succeeded(await cluster.cli('config', 'rebuild', '--server', servers, '--yes'));
    succeeded(await cluster.cli('proxy', 'add', cluster.proxies[0].adminAddress));
    expect(await cluster.proxies[0].client().mget(extra)).toEqual(['newer', 'newer']);
  });

  test('goes on once the last copies are given up', async () => {
    const { cluster, extra } = await stopped();
    await cluster.servers[1].client().flushall();
    expect(succeeded(await strays(cluster, '--drop', '--yes')).json.deleted).toBeGreaterThan(100);
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    expect(await cluster.proxies[0].client().mget(extra)).toEqual([null, '1']);
  });

  test.each([
    ['target', 1, '--resume'],
    ['source', 0, '--abort'],
  ])('gives the last copies back to a %s that was flushed', async (_, flushed, way) => {
    const { cluster, extra } = await stopped();
    const [client, other] = [cluster.proxies[0].client(), cluster.servers[1 - flushed].client()];
    await cluster.servers[flushed].client().flushall();
    expect(await other.mget(extra)).toEqual(['1', '1']);
    expect((await cluster.cli('slot-migrate', way, '--json')).json.error.code).toBe('last-copy');
    const { json } = succeeded(await strays(cluster, '--return'));
    expect(json.returned).toBeGreaterThan(100);
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    expect(await client.mget(extra)).toEqual(['1', '1']);
    succeeded(await cluster.cli('check', '--deep'));
  });
});

test('a split slot has no strays, until a forced assignment names and hides those on its target', async () => {
  const cluster = await startCluster({ coordinator: 'filesystem' });
  const names = times(5, (index) => keyInSlot(7, `k${index}:`));
  await splitSlot(cluster, 7);
  await Promise.all(names.map((name, index) => cluster.servers[Number(index < 3)].client().set(name, name)));
  expect(await strays(cluster)).toMatchObject({ code: 0, json: { total: 0 } });

  const force = ['slot-init', '--slots', '0-63', '--group', 1, '--force'];
  const named = expect.stringMatching(/3 keys that group 2 has in slot 7.*key strays --return/);
  expect(await cluster.cli(...force)).toMatchObject({ code: 2, stderr: named });
  succeeded(await cluster.cli(...force, '--yes'));
  expect((await cluster.cli('group', 'remove', 2, '--dry-run')).stderr).toContain('still holds 3 keys');
  expect(await strays(cluster, '--return')).toMatchObject({ code: 0, json: { returned: 3 } });
  expect(await cluster.proxies[0].client().mget(names)).toEqual(names);
});

test('a long return gives way to other commands, and one beside a dashboard takes no lock', async () => {
  const cluster = await startCluster({ coordinator: 'filesystem' });
  const stray = cluster.servers[1].client();
  await stray.mset(times(2000, (index) => [`k${index}`, index]).flat());
  const slow = strays(cluster, '--return', '--rate', 10);
  await waitFor(async () => (await stray.dbsize()) < 2000);
  succeeded(await cluster.cli('group', 'add', 3, '--lock-timeout', '1m'));
  expect(await slow).toMatchObject({ code: 1, json: { error: { code: 'metadata-changed' } } });

  await startDashboard(cluster);
  expect(await strays(cluster, '--return')).toMatchObject({ code: 0, json: { changed: true } });
  expect([await cluster.servers[0].client().dbsize(), await stray.dbsize()]).toEqual([2000, 0]);
});
