import fc from 'fast-check';
import { expect, test } from 'vitest';
import { parseDump } from '../../src/plan/formats/dump-file.js';
import { coordinatorOf, runInProcess, succeeded } from '../support/index.js';
import { CODIS_2_DUMP, fileOf, productOn, sampleDump, SILENT } from '../zk-store/product.js';
import { DASHBOARD_LOCK, rawAccess } from '../zk-store/raw.js';

const newProduct = async () => productOn(await coordinatorOf('filesystem'));
const PROXY = { id: 1, token: 'abc', admin_addr: '127.0.0.1:1', product_name: 'other' };

test('a dump goes through every coordinator unchanged, with all that the original drops', async () => {
  const full = {
    ...sampleDump(10),
    proxy: [{ ...PROXY, offset: 'BIG' }],
    sentinel: { servers: ['s.example:26379'], out_of_sync: true },
    journal: { version: 1, copies: [{ source: 1, target: 2, slots: '0,2' }], drained: [2] },
    siblings: { 'fork/deep/er/node': '杭州', note: '' },
  };
  let text = JSON.stringify(full).replace('"BIG"', '18446744073709551615');
  const dumps = new Set<string>();
  for (const kind of ['filesystem', 'zookeeper', 'etcd'] as const) {
    const { cli } = productOn(await coordinatorOf(kind));
    const restored = succeeded(await cli('config', 'restore', fileOf(text), '--json'));
    expect(restored.json).toMatchObject({ changed: true, changes: [{ kind: 'restore-metadata' }] });
    expect(restored.stderr).toMatch(/belongs to product other.*during a move/s);
    expect((await cli('config', 'restore', fileOf(text), '--json')).json).toMatchObject({ ok: true, changed: false });
    dumps.add(succeeded(await cli('config', 'dump')).stdout);
    text = succeeded(await cli('config', 'dump', '--json')).stdout;
  }
  expect(dumps.size).toBe(1);
  expect(text).toContain('"offset": 18446744073709551615');
  expect(JSON.parse(text)).toMatchObject({ ...full, proxy: [PROXY] });
});

test('a dry run writes nothing, and an interrupted restore is finished by a rerun', async () => {
  const { cli, coordinator, root } = await newProduct();
  const [raw, dump] = [await rawAccess(coordinator), sampleDump()];
  expect((await cli('config', 'restore', fileOf(dump), '--dry-run')).stdout).toContain(
    '2 groups, 1,024 assigned slots',
  );
  expect(await raw.get('/')).toBeUndefined();
  for (const group of dump.group) await raw.put(`${root}/group/group-000${group.id}`, JSON.stringify(group));
  await raw.put(`${root}/slots/slot-0000`, JSON.stringify(dump.slots[0]));
  succeeded(await cli('config', 'restore', fileOf(dump)));
  expect((await cli('config', 'dump')).json).toEqual(dump);
});

test('a product that differs is refused, as is one whose proxies would miss the new slots', async () => {
  const { cli } = await newProduct();
  succeeded(await cli('config', 'restore', fileOf({ ...sampleDump(5), proxy: [PROXY] })));
  const before = await cli('config', 'dump');
  for (const [slotCount, slot] of [
    [4, 4],
    [6, 5],
  ]) {
    const result = await cli('config', 'restore', fileOf({ ...sampleDump(slotCount), proxy: [PROXY] }));
    expect(result).toMatchObject({ code: 3, stderr: expect.stringContaining(`differs from the dump in slot ${slot}`) });
  }
  expect(await cli('config', 'dump')).toEqual(before);
});

test('restore needs the lock, and dump refuses a missing or corrupt product', async () => {
  const { cli, coordinator, root } = await newProduct();
  const raw = await rawAccess(coordinator);
  expect((await cli('config', 'dump', '--json')).json.error.code).toBe('product-missing');
  await raw.put(`${root}/topom`, DASHBOARD_LOCK);
  expect((await cli('config', 'restore', fileOf(sampleDump()))).code).toBe(4);
  await raw.put(`${root}/sentinel`, '{');
  expect(await cli('config', 'dump')).toMatchObject({ code: 3, stdout: '' });
});

const { group } = sampleDump();
test.each([
  ['cut short', JSON.stringify(sampleDump()).slice(0, -20)],
  ['cut short', ''],
  ['no slots, group or proxy', { name: 'x' }],
  ['Codis 2 dump', CODIS_2_DUMP],
  ['slots[0].id must be', { slots: [{ id: 1024 }] }],
  ['slot 1 appears twice', { slots: [{ id: 1 }, { id: 1 }] }],
  ['group 1 appears twice', { group: [{ id: 1 }, { id: 1 }] }],
  [`server ${SILENT[0]} appears twice`, { group: [...group, { ...group[0], id: 3 }] }],
  ['group 3, which is missing', { group, slots: [{ id: 1, group_id: 3 }] }],
  ['group 1, which has no server', { group: [{ id: 1 }], slots: [{ id: 1, group_id: 1 }] }],
  ['the move of slot 1', { group, slots: [{ id: 1, group_id: 1, action: { state: 'pending', target_id: 3 } }] }],
  ['token must be', { proxy: [{ token: '../topom' }] }],
  ['not the path of a node', { group, siblings: { '../other/x': '' } }],
  ["Codis's own nodes", { group, siblings: { topom: '' } }],
  ['nested more than 64', '['.repeat(1e6)],
  ['more than 500,000 values', `{"slots":[${'{},'.repeat(1e6)}{}]}`],
  ['more than 10,000 records', { slots: Array(10_001).fill({}) }],
  ['larger than the limit', ' '.repeat(2 ** 24 + 1)],
])('a bad dump exits 2 with "%s", and writes nothing', async (cause, contents) => {
  const { cli, coordinator } = await newProduct();
  expect(await cli('config', 'restore', fileOf(contents))).toMatchObject({
    code: 2,
    stderr: expect.stringContaining(cause),
  });
  expect(await (await rawAccess(coordinator)).get('/')).toBeUndefined();
});

test('spacing, line ends and comments change nothing in a dump, and no prefix of one is taken', () => {
  const dump = { group: [{ ...group[0], note: '// é /* # "' }], slots: [{ id: 3, group_id: 1 }] };
  const text = JSON.stringify(dump, null, 1);
  const filler = fc.constantFrom('', '\r\n', '\t ', '// "a\r\n', '# b\n', '/* {\n" */');
  const property = fc.property(fc.infiniteStream(filler), fc.nat(text.length - 1), (fillers, length) => {
    expect(
      parseDump(
        text.replaceAll('\n', () => fillers.next().value),
        'x',
      ),
    ).toEqual(parseDump(text, 'x'));
    expect(() => parseDump(text.slice(0, length), 'x')).toThrow('cut short');
  });
  fc.assert(property, { seed: 1, numRuns: 40 });
});

test('a Codis 2 product is dumped, converted with its master first, and restored', async () => {
  const { cli, coordinator, product } = await newProduct();
  const raw = await rawAccess(coordinator);
  const leaves = {
    proxy: '',
    ...Object.fromEntries([
      ...Object.entries(CODIS_2_DUMP.slots).map(([name, slot]) => [`slots/${name}`, JSON.stringify(slot)]),
      ...Object.entries(CODIS_2_DUMP.servers.group_1).map(([name, server]) => [
        `servers/group_1/${name}`,
        JSON.stringify(server),
      ]),
    ]),
  };
  for (const [path, text] of Object.entries<string>(leaves)) await raw.put(`/zk/codis/db_${product}/${path}`, text);
  const old = await cli('config', 'dump', '--codis2');
  expect(old.json).toEqual(CODIS_2_DUMP);
  const converted = await runInProcess(['config', 'convert', '-'], { stdin: `\ufeff${old.stdout}` });
  succeeded(await cli('config', 'restore', fileOf(converted.stdout)));
  const groups = [{ id: 1, slots: '2,10', servers: [SILENT[1], SILENT[0]] }];
  expect((await cli('group', 'list', '--json')).json.groups).toMatchObject(groups);
});

test.each([
  ['"online"', '"migrate"', 'finish its move first'],
  ['"master"', '"slave"', 'has 0 masters'],
  ['"id":10', '"id":"10"', 'slots.slot_10.id'],
])('convert refuses a dump with %s changed to %s', async (from, to, cause) => {
  const result = await runInProcess(['config', 'convert', fileOf(JSON.stringify(CODIS_2_DUMP).replace(from, to))]);
  expect(result).toMatchObject({ code: 2, stderr: expect.stringContaining(cause) });
});
