/** A cutover whose target is another Codis product. */
import { expect, it } from 'vitest';
import {
  type Cluster,
  expectKeysInPlace,
  loadMixedKeys,
  snapshot,
  startCluster,
  startDashboard,
  startTraffic,
  succeeded,
} from '../support/index.js';
import { failure, PATIENT, productUrl, startProduct } from './support.js';

const withoutOwnKeys = async (cluster: Cluster) =>
  new Map([...(await snapshot(cluster))].filter(([entry]) => !entry.includes('/codis-admin:')));

it('merges into a product with its own layout, password and dashboard, and comes back after its reshard', async () => {
  const [cluster, other] = await Promise.all([
    startProduct({ auth: 'ours' }),
    startCluster({
      groups: 3,
      auth: 'theirs',
      coordinator: 'filesystem',
      assign: { 1: '0-99', 2: '100-899', 3: '900-1023' },
      proxyOptions: { sessionAuth: 'ours' },
    }),
  ]);
  await startDashboard({ product: other.product, auth: other.auth, coordinator: other.coordinator });
  await loadMixedKeys(cluster.proxies[0]!, 1500);
  await other.servers[1]!.client().set('theirs:1', 'stays');
  const [ours, theirs] = [await snapshot(cluster), await snapshot(other)];
  const traffic = startTraffic(cluster.proxies, { scripts: true, pauseMs: 5 });
  const [url, withLogin] = [productUrl(other), productUrl(other, ':theirs@')];
  expect(failure(await cluster.cli('cutover', 'run', productUrl(cluster, ':ours@'), '--json'))).toEqual([
    3,
    'target-is-codis',
  ]);

  const run = cluster.spawn('cutover', 'run', withLogin, ...PATIENT, '--json');
  await run.waitForStderr(/following writes; next/);
  const { json } = succeeded(
    await cluster.cli('cutover', 'switch', '--forward', other.proxies[0]!.proxyAddress, '--json'),
  );
  expect(json.target).toBe(url);
  expect(succeeded(await run.done).stderr).not.toContain('theirs@');
  await traffic.progress();
  await expectKeysInPlace(other, new Map([...ours, ...theirs]));

  succeeded(await other.cli('slot-migrate', '--slots', '100-199', '--target', 3, '--yes'));
  expect(await cluster.proxies[0]!.client().del('key:6')).toBe(1);
  ours.delete('0/key:6');
  const mine = ['--match', 'key:*', '--match', 'traffic:*'];
  succeeded(await cluster.cli('cutover', 'undo', withLogin, ...mine, '--yes', ...PATIENT));
  await traffic.progress();
  expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
  await expectKeysInPlace(cluster, ours);
  expect(await withoutOwnKeys(other)).toEqual(new Map([...ours, ...theirs]));
});

it("follows a move of the target's slots during the copy", async () => {
  const [cluster, other] = await Promise.all([startProduct(), startCluster({ coordinator: 'zookeeper' })]);
  await loadMixedKeys(cluster.proxies[0]!, 1500);
  const run = cluster.spawn('cutover', 'run', productUrl(other), ...PATIENT, '--json');
  await run.waitForStderr(/following writes; next/);
  succeeded(await other.cli('slot-migrate', '--slots', '300-799', '--target', 2, '--yes'));
  await run.waitForStderr(/trying again/);
  await cluster.proxies[0]!.client().del('key:6', 'key:9', 'key:12');
  await loadMixedKeys(cluster.proxies[0]!, 300, { prefix: 'later:' });
  succeeded(await cluster.cli('cutover', 'switch'));
  succeeded(await run.done);
  await expectKeysInPlace(other, await snapshot(cluster));
  succeeded(await cluster.cli('cutover', 'verify', productUrl(other)));
});
