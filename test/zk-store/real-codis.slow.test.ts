import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { describe, expect, test } from 'vitest';
import {
  codisCommand,
  coordinatorOf,
  hasRealCodis,
  httpCall,
  runInProcess,
  startDashboard,
  succeeded,
} from '../support/index.js';
import { CODIS_2_DUMP, fileOf, productOn, sampleDump } from './product.js';
import { rawAccess, storeOn } from './raw.js';

async function original(...args: string[]): Promise<string> {
  return (await promisify(execFile)(codisCommand('codis-admin')[0]!, args, { maxBuffer: 2 ** 24 })).stdout;
}

describe.runIf(hasRealCodis)('real Codis', () => {
  test.each([
    ['zookeeper', undefined],
    ['zookeeper', 'codis:zkpass'],
    ['etcd', undefined],
    ['filesystem', undefined],
  ] as const)('a dashboard on %s, with auth %s, reads and edits what we wrote', async (kind, auth) => {
    const plain = await coordinatorOf(kind);
    // The shared /codis3 must not be created with an ACL.
    if (auth) await (await rawAccess(plain)).put('/codis3/open/sentinel', '{}');
    const { cli, coordinator, product } = productOn({ ...plain, ...(auth && { auth }) });
    const dump = sampleDump(1000);
    succeeded(await cli('config', 'restore', fileOf({ ...dump, journal: { version: 1, drained: [2] } })));

    const dashboard = await startDashboard({ coordinator, product });
    const stats = (await httpCall('GET', dashboard.address, '/topom/stats')).json;
    expect({ slots: stats.slots, group: stats.group.models }).toEqual(dump);
    await original(`--dashboard=${dashboard.address}`, '--create-group', '--gid=3');
    const shown = await runInProcess(['lock', 'show', '--json', '-c', dashboard.configFile]);
    expect(shown.json.owner).toMatchObject({ kind: 'dashboard', pid: dashboard.pid, alive: true });
    expect((await cli('lock', 'remove', '--yes')).code).toBe(3);

    await dashboard.kill();
    expect((await cli('group', 'add', '4')).code).toBe(4);
    succeeded(await cli('lock', 'remove', '--yes'));
    succeeded(await cli('group', 'add', '4'));
    expect((await cli('config', 'dump')).json.group).toHaveLength(4);
  });

  test('dumps pass both ways, and both programs store the same bytes', async () => {
    const coordinator = await coordinatorOf('zookeeper');
    const [ours, theirs] = [productOn(coordinator), productOn(coordinator)];
    const flags = (product: string) => [`--zookeeper=${coordinator.address}`, `--product=${product}`];
    const proxy = [{ id: 1, token: 'abc', admin_addr: '127.0.0.1:1', datacenter: '<北京&>' }];
    await original(`--config-restore=${fileOf({ ...sampleDump(), proxy })}`, '--confirm', ...flags(theirs.product));
    const theirDump = await original('--config-dump', ...flags(theirs.product));
    succeeded(await ours.cli('config', 'restore', fileOf(theirDump)));
    expect((await ours.cli('config', 'dump')).stdout).toBe(theirDump);
    const raw = await rawAccess(coordinator);
    for (const node of ['slots/slot-0000', 'group/group-0002', 'proxy/proxy-abc']) {
      expect(await raw.get(`${ours.root}/${node}`)).toBe(await raw.get(`${theirs.root}/${node}`));
    }

    await raw.put(`${ours.root}/sentinel`, '{"servers":["127.0.0.1:1"]}');
    const third = productOn(coordinator);
    const ourDump = fileOf((await ours.cli('config', 'dump')).stdout);
    await original(`--config-restore=${ourDump}`, '--confirm', ...flags(third.product));
    expect((await third.cli('config', 'dump')).stdout).toBe(theirDump);
  });

  test('the original reads our lock', async () => {
    const { coordinator, product } = productOn(await coordinatorOf('filesystem'));
    await storeOn(coordinator).tryLock(product);
    const listed = await original('--dashboard-list', `--filesystem=${coordinator.address}`);
    expect(JSON.parse(listed)).toEqual([{ name: product, dashboard: '' }]);
  });

  test('convert prints what the original prints', async () => {
    const file = fileOf(CODIS_2_DUMP);
    expect((await runInProcess(['config', 'convert', file])).stdout).toBe(await original(`--config-convert=${file}`));
  });
});
