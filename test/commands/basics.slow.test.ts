import { describe, expect, it } from 'vitest';
import { formatSlots } from '../../src/model/slots.js';
import { slotsOwnedBy } from '../../src/model/topology.js';
import { runInProcess, startCluster, startProxy, succeeded, tempDir } from '../support/index.js';

describe('bad usage exits 2 before anything is written', () => {
  it.for([
    'slot-migrate --from 0 --to 1024 --target 2',
    'slot-migrate --from 9 --to 3 --target 2',
    'slot-migrate --from -1 --to 3 --target 2',
    'slot-migrate --from 0.5 --to 3 --target 2',
    'slot-migrate --from 0 --target 2',
    'slot-migrate --slots 1-2-3 --target 2',
    'slot-migrate --slots 1 --count 1 --target 2',
    'slot-migrate --target 2',
    'slot-migrate --slots 1',
    'slot-migrate --source 2 --target 2',
    'slot-migrate --resume --abort',
    'slot-migrate --resume --target 2',
    'slot-migrate --slots 1 --target 2 --batch 0',
    'slot-migrate --slots 1 --target 2 --pause soon',
    'slot-init --group 1 --offline',
    'group add 0',
    'group add 10000',
    'product create ../other',
    'proxy add no-port',
    'group',
  ])('%s', async (line) => {
    const env = { CODIS_FILESYSTEM: tempDir(), CODIS_PRODUCT: 'orders' };
    const result = await runInProcess([...line.split(' '), '--json'], { env });
    expect(result).toMatchObject({ code: 2, json: { ok: false, error: { message: expect.any(String) } } });
    expect((await runInProcess(['product', 'list', '--json'], { env })).json.products).toEqual([]);
  });

  it('has no default coordinator', async () => {
    const result = await runInProcess(['product', 'create', 'orders', '--json']);
    expect(result).toMatchObject({ code: 2, json: { error: { code: 'no-coordinator' } } });
  });

  it("never echoes a mistyped option's value", async () => {
    const { code, stderr } = await runInProcess(['group', 'list', '--auht=s3cret']);
    expect([code, stderr.includes('--auht'), stderr.includes('s3cret')]).toEqual([2, true, false]);
  });
});

describe.for(['zookeeper', 'filesystem', 'etcd'] as const)('on %s', (coordinator) => {
  it('each edit previews, applies once, and then has nothing to do', async () => {
    const cluster = await startCluster({ coordinator, groups: 3, proxies: 0, assign: {} });
    const proxy = await startProxy({ product: cluster.product });
    const edits = [
      ['group', 'add', 4, 5],
      ['proxy', 'add', proxy.adminAddress],
      ['slot-init'],
      ['slot-migrate', '--source', 3, '--target', 2],
      ['group', 'remove', 3],
      ['proxy', 'remove', proxy.proxyAddress],
    ];
    for (const edit of edits) {
      const before = await cluster.topology();
      const preview = succeeded(await cluster.cli(...edit, '--json', '--dry-run')).json;
      expect(await cluster.topology()).toEqual(before);
      const run = async () => succeeded(await cluster.cli(...edit, '--json', '--yes')).json;
      expect(await run()).toMatchObject({ changed: true, changes: preview.changes });
      expect(await run()).toMatchObject({ changed: false, changes: [] });
    }
    const topology = await cluster.topology();
    expect([1, 2].map((id) => formatSlots(slotsOwnedBy(topology, id)))).toEqual(['0-341', '342-1023']);
    expect([topology.groups.map(({ id }) => id), topology.proxies]).toEqual([[1, 2, 4, 5], []]);
    await expect.poll(() => proxy.running).toBe(false);

    const products = async () => (await cluster.cli('product', 'list', '--json')).json.products;
    expect(await cluster.cli('product', 'remove', cluster.product)).toMatchObject({ code: 2 });
    expect(await products()).toContain(cluster.product);
    succeeded(await cluster.cli('product', 'remove', cluster.product, '--yes'));
    expect(await products()).not.toContain(cluster.product);
    expect((await cluster.cli('group', 'add', 1, '--json')).json.error.code).toBe('product-missing');
    expect(await products()).not.toContain(cluster.product);
  });
});

it("keeps a group while a slot or a proxy's table refers to it", async () => {
  const cluster = await startCluster();
  const remove = async (id: number) => (await cluster.cli('group', 'remove', id, '--yes', '--json')).json;
  expect((await remove(1)).error).toMatchObject({ code: 'group-in-use', hint: 'codis-admin group drain 1' });
  await cluster.proxies[0].put('fillslots', [
    { id: 3, backend_addr: cluster.servers[1].address, backend_addr_group_id: 2 },
  ]);
  expect((await remove(2)).error.message).toContain('still routes slot 3');
  succeeded(await cluster.cli('group', 'resync', 1));
  expect(await remove(2)).toMatchObject({ ok: true, changed: true });
});

it('keeps a product that has proxies or keys', async () => {
  const cluster = await startCluster();
  const remove = (...more: string[]) => cluster.cli('product', 'remove', cluster.product, '--yes', ...more);
  await cluster.proxies[0].client().set('k', 'v');
  expect(await remove()).toMatchObject({ code: 3, stderr: expect.stringContaining('1 proxy') });
  succeeded(await cluster.cli('proxy', 'remove', 1, '--yes'));
  expect(await remove()).toMatchObject({ code: 3, stderr: expect.stringContaining('1 key') });
  succeeded(await remove('--force'));
});

describe('proxies', () => {
  it('add brings a restarted one back under its old id', async () => {
    const cluster = await startCluster({ proxies: 2 });
    const list = async () =>
      (await cluster.cli('proxy', 'list', '--json')).json.proxies.map((each: any) => `${each.id} ${each.state}`);
    await cluster.proxies[0].restart();
    expect(await list()).toEqual(['1 offline', '2 online']);
    succeeded(await cluster.cli('proxy', 'add', cluster.proxies[0].adminAddress));
    expect(await list()).toEqual(['1 online', '2 online']);
    expect(await cluster.proxies[0].client().set('k', 'v')).toBe('OK');
  });

  it('add refuses one of another product or password', async () => {
    const cluster = await startCluster({ proxies: 0 });
    const add = async (options: Parameters<typeof startProxy>[0]) =>
      cluster.cli('proxy', 'add', (await startProxy(options)).adminAddress, '--json');
    expect(await add({ product: 'other' })).toMatchObject({ code: 3, json: { error: { code: 'wrong-product' } } });
    expect(await add({ product: cluster.product, auth: 'x' })).toMatchObject({
      code: 3,
      json: { error: { code: 'auth-failed' } },
    });
    expect((await cluster.topology()).proxies).toEqual([]);
  });

  it('resync frees the living before it fails on the dead, and remove needs --force for those', async () => {
    const cluster = await startCluster({ proxies: 2 });
    const [dead, living] = cluster.proxies;
    await living.put('fillslots', [{ id: 3, locked: true }]);
    await dead.kill();
    expect(await cluster.cli('proxy', 'resync')).toMatchObject({
      code: 1,
      stderr: expect.stringContaining(dead.address),
    });
    expect((await living.routes())[3].locked).toBeUndefined();
    expect(await cluster.cli('proxy', 'remove', dead.token, '--yes')).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('--force'),
    });
    succeeded(await cluster.cli('proxy', 'remove', dead.token, '--yes', '--force'));
    expect((await cluster.topology()).proxies.map(({ token }) => token)).toEqual([living.token]);
  });

  it('a rerun of slot-init pushes what a dead run had only stored', async () => {
    const cluster = await startCluster();
    await cluster.proxies[0].put('fillslots', [{ id: 3 }]);
    succeeded(await cluster.cli('slot-init', '--group', 1));
    expect((await cluster.proxies[0].routes())[3].backend_addr).toBe(cluster.servers[0].address);
  });
});
