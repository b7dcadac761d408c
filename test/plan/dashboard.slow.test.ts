import { expect, test } from 'vitest';
import {
  expectKeysInPlace,
  hasRealCodis,
  loadMixedKeys,
  runInProcess,
  snapshot,
  startCluster,
  startCodisServer,
  startDashboard,
  succeeded,
} from '../support/index.js';
import { fileOf, groupsOf, HALVES, slotCounts } from './files.js';

test.runIf(hasRealCodis)('apply and drain work through a dashboard alone, and a rerun finds nothing', async () => {
  const cluster = await startCluster({ assign: HALVES });
  cluster.servers.push(await startCodisServer());
  await loadMixedKeys(cluster.proxies[0]!, 300, { databases: [0] });
  const before = await snapshot(cluster);
  const dashboard = await startDashboard(cluster);
  const cli = (...args: string[]) => runInProcess([...args, '--dashboard', dashboard.address, '--json']);

  const [first, second, third] = groupsOf(cluster.servers);
  const file = fileOf({ product: cluster.product, group: [first, second, { ...third, slots: '0-3' }] });
  succeeded(await cli('apply', file, '--yes'));
  expect(await slotCounts(cluster)).toEqual([510, 510, 4]);
  expect((await cli('plan', file)).code).toBe(0);

  succeeded(await cli('group', 'drain', '3', '--yes'));
  expect(await slotCounts(cluster)).toEqual([512, 512, 0]);
  expect(succeeded(await cli('group', 'drain', '3')).json.changed).toBe(false);
  expect((await cli('plan', fileOf({ group: [first, second, { ...third, weight: 0 }] }))).code).toBe(0);
  await expectKeysInPlace(cluster, before);
});
