/** Slots go from a codis-server to a stock server while clients write. */
import { expect, it, vi } from 'vitest';
import { expectKeysInPlace, hasValkey, keyInSlot, loadMixedKeys, runInProcess, snapshot } from '../support/index.js';
import { startServer, startTraffic, succeeded } from '../support/index.js';
import { beforePush, fillSlots, interruptAt, locks, migrate, storesKeys } from './moments.js';
import { startPair } from './stock-support.js';

it('upgrades a cluster slot by slot, by slot-migrate, rebalance and group drain', async () => {
  const { cluster, source, proxy } = await startPair('codis', 'redis', { auth: 'secret' });
  await loadMixedKeys(proxy, 3000);
  const before = await snapshot(cluster);
  const traffic = startTraffic(cluster.proxies, { scripts: true });
  await traffic.progress();
  succeeded(await migrate(cluster, '0-127'));
  succeeded(await cluster.cli('rebalance', '--yes', '--batch', 256));

  const third = await startServer(hasValkey ? 'valkey' : 'redis', { password: 'secret' });
  cluster.servers.push(third);
  succeeded(await cluster.cli('group', 'add', 3));
  succeeded(await cluster.cli('server', 'add', third.address, '--group', 3));
  succeeded(await cluster.cli('group', 'drain', 1, '--yes', '--batch', 256));
  expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
  await expectKeysInPlace(cluster, before);
  expect(await source.client().info('keyspace')).not.toContain('keys=');
  expect(await source.client().info('replication')).toContain('connected_slaves:0');
});

it('aborts what has not switched, and returns what has', async () => {
  const { cluster, target } = await startPair('codis', 'redis');
  await fillSlots(cluster, [4, 5, 6], 3);
  const before = await snapshot(cluster);
  await interruptAt(cluster, storesKeys, '4-6');
  succeeded(await cluster.cli('slot-migrate', '--abort'));
  expect(await target.client().dbsize()).toBe(0);

  const stop = new AbortController();
  beforePush(locks(4), () => stop.abort('SIGINT'));
  const args = ['slot-migrate', '--slots', '4-6', '--target', 2, '--batch', 1];
  expect(await runInProcess(args, { env: cluster.env, signal: stop.signal })).toMatchObject({ code: 130 });
  vi.restoreAllMocks();
  expect(await target.client().exists(keyInSlot(4, 'k0:'))).toBe(1);
  succeeded(await cluster.cli('slot-migrate', '--abort'));
  await expectKeysInPlace(cluster, before);
  expect(await target.client().dbsize()).toBe(0);
});
