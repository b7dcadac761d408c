import { join } from 'node:path';
import { execFileSync } from 'node:child_process';
import { describe, expect, it } from 'vitest';
import { unfinishedSlots } from '../../src/model/moves.js';
import { formatSlots } from '../../src/model/slots.js';
import { slotsOwnedBy } from '../../src/model/topology.js';
import {
  type Cluster,
  type Dashboard,
  expectKeysInPlace,
  hasRealCodis,
  keyInSlot,
  loadMixedKeys,
  snapshot,
  startCluster,
  startDashboard,
  startTraffic,
  succeeded,
} from '../support/index.js';
import { interruptAt } from './moments.js';

function original(dashboard: Dashboard, ...args: string[]) {
  execFileSync(join(process.env.CODIS_BIN!, 'codis-admin'), [`--dashboard=${dashboard.address}`, ...args]);
}

const states = async (cluster: Cluster) => unfinishedSlots(await cluster.topology()).map(({ state }) => state);

describe.skipIf(!hasRealCodis)('with a real dashboard', () => {
  it('it finishes a move that this tool began', async () => {
    const cluster = await startCluster({ proxies: 2, auth: 's3cret' });
    await loadMixedKeys(cluster.servers[0], 5000);
    const before = await snapshot(cluster);
    const traffic = startTraffic(cluster.proxies, { slots: [0, 5, 12, 19] });
    await interruptAt(cluster, 'SLOTSMGRTTAGONE-ASYNC', '0-19', '--batch', 10, '--method', 'semi-async');
    expect(new Set(await states(cluster))).toEqual(new Set(['migrating', 'pending']));

    await startDashboard(cluster);
    await expect.poll(() => states(cluster)).toEqual([]);
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
    expect(formatSlots(slotsOwnedBy(await cluster.topology(), 2))).toBe('0-19');
    await expectKeysInPlace(cluster, before);
  });

  it('this tool finishes a move that it began, of unassigned slots too', async () => {
    const cluster = await startCluster({ proxies: 2, auth: 's3cret', assign: { 1: '0-1022' } });
    await loadMixedKeys(cluster.servers[0], 50, { prefix: `{${keyInSlot(0)}}` });
    await loadMixedKeys(cluster.servers[0], 50, { prefix: `{${keyInSlot(9)}}` });
    const before = await snapshot(cluster);
    const traffic = startTraffic(cluster.proxies, { slots: [0, 5, 9] });
    const dashboard = await startDashboard({ ...cluster, config: { migration_async_numkeys: 1 } });
    original(dashboard, '--slot-action', '--interval=1000000');
    original(dashboard, '--slot-action', '--create-range', '--beg=0', '--end=9', '--gid=2');
    original(dashboard, '--slot-action', '--create', '--sid=1023', '--gid=2');
    await expect.poll(() => states(cluster)).toContain('migrating');
    await dashboard.kill();

    expect((await cluster.cli('slot-migrate', '--resume')).code).toBe(4);
    succeeded(await cluster.cli('lock', 'remove', '--yes'));
    succeeded(await cluster.cli('slot-migrate', '--resume'));
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
    expect(formatSlots(slotsOwnedBy(await cluster.topology(), 2))).toBe('0-9,1023');
    await expectKeysInPlace(cluster, before);
  });
});
