import fc from 'fast-check';
import { expect, test } from 'vitest';
import { resolveSettings } from '../../src/commands/settings.js';
import { CodisError } from '../../src/model/errors.js';
import { parseDashboardConfig } from '../../src/plan/formats/dashboard-config.js';
import { runInProcess } from '../support/index.js';
import { fileOf } from '../zk-store/product.js';

const CONFIG = `# 订单 cluster
coordinator_name = "zookeeper"
coordinator_addr = "zk1.example:2181, zk2.example:2181"
coordinator_auth = "codis:filepass"
product_name = "orders"
product_auth = "s3cret"
migration_method = "sync"
migration_async_maxbytes = "1mb"
migration_timeout = 45
sentinel_down_after = "1.5s"
fork_offset = 18446744073709551615
`;

test('the file gives the settings, and defaults fill the rest', async () => {
  expect(await resolveSettings({}, { CODIS_CONFIG: fileOf(CONFIG) })).toMatchObject({
    coordinator: { kind: 'zookeeper', address: 'zk1.example:2181, zk2.example:2181', auth: 'codis:filepass' },
    product: 'orders',
    auth: 's3cret',
    migration: { method: 'sync', asyncMaxBytes: 2 ** 20, asyncNumKeys: 500, timeoutMs: 45_000 },
    sentinel: { downAfterMs: 1500, quorum: 2 },
  });
  const bare = await resolveSettings({ timeout: '2s' }, {});
  expect([bare.coordinator, bare.migration.timeoutMs]).toEqual([undefined, 12_000]);
});

test('a flag beats the environment, which beats the file; an empty variable is unset', async () => {
  const config = fileOf(CONFIG);
  const env = { CODIS_ETCD: 'etcd:2379', CODIS_ZOOKEEPER: '', CODIS_PRODUCT: 'env', CODIS_AUTH: '' };
  expect(await resolveSettings({ config }, env)).toMatchObject({
    coordinator: { kind: 'etcd', auth: undefined },
    product: 'env',
    auth: 's3cret',
  });
  expect(await resolveSettings({ config, zookeeper: 'flag:1', product: 'flag', auth: '' }, env)).toMatchObject({
    coordinator: { kind: 'zookeeper', address: 'flag:1', auth: 'codis:filepass' },
    product: 'flag',
    auth: '',
  });
});

test('a dashboard and a coordinator from different levels are never mixed', async () => {
  expect((await resolveSettings({ dashboard: 'd:1' }, { CODIS_ETCD: 'e:1' })).coordinator).toBeUndefined();
  expect((await resolveSettings({ etcd: 'e:1' }, { CODIS_DASHBOARD: 'd:1' })).dashboard).toBeUndefined();
});

test.each([
  [{ etcd: 'a:1', filesystem: 'b' }, {}, '--etcd and --filesystem'],
  [{}, { CODIS_ZOOKEEPER: 'a:1', CODIS_ETCD: 'b:1' }, 'CODIS_ZOOKEEPER and CODIS_ETCD'],
  [{ zookeeper: '' }, { CODIS_ETCD: 'b:1' }, '--zookeeper is empty'],
  [{ timeout: '0' }, {}, '--timeout'],
  [{ config: '/no/such/file' }, {}, 'no such file'],
])('%j with %j is a usage error', async (flags, env, cause) => {
  await expect(resolveSettings(flags, env)).rejects.toMatchObject({
    kind: 'usage',
    message: expect.stringContaining(cause),
  });
});

test("a fork's coordinator is an error only where it would be used", async () => {
  const config = fileOf(CONFIG.replace('"zookeeper"', '"consul"'));
  await expect(resolveSettings({ config }, {})).rejects.toThrow('"consul": use zookeeper, etcd or filesystem');
  expect((await resolveSettings({ config, filesystem: 'here' }, {})).product).toBe('orders');
});

test('line ends, a BOM, comments, spacing and case change nothing', async () => {
  const clean = await resolveSettings({ config: fileOf(CONFIG) }, {});
  const gap = fc.stringMatching(/^[ \t]{0,3}$/);
  const habits = fc.tuple(
    fc.constantFrom('', '\ufeff'),
    fc.constantFrom('\n', '\r\n'),
    gap,
    fc.constantFrom('', '# é = "'),
    fc.boolean(),
  );
  const property = fc.asyncProperty(habits, async ([mark, end, space, comment, upper]) => {
    const text = CONFIG.replace(
      /^(\w+) = /gm,
      (_, key) => `${space}${upper ? key.toUpperCase() : key}${space}=${space}`,
    );
    const config = fileOf(mark + text.replaceAll('\n', space + comment + end));
    expect(await resolveSettings({ config }, {})).toEqual(clean);
  });
  await fc.assert(property, { seed: 1, numRuns: 40 });
});

test("what the dashboard's parser takes is read", async () => {
  const lines = [
    '# \xb6\xa9\xb5\xa5 \x1b[0m',
    'product_name = "orders" # \xbc\xaf\x5c',
    'product_auth = "a=007#\\"=01"',
    'sentinel_quorum = 03',
    'migration_async_numkeys = 010',
    'migration_async_maxbytes = ".5mb"',
    'sentinel_down_after = ".5s"',
    'sentinel_failover_timeout = "1000h"',
    'migration_timeout = "1000h"',
    'fork = [01, -02, 00.5]',
  ];
  expect(await resolveSettings({ config: fileOf(Buffer.from(lines.join('\r'), 'latin1')) }, {})).toMatchObject({
    auth: 'a=007#"=01',
    migration: { asyncNumKeys: 10, asyncMaxBytes: 2 ** 19, timeoutMs: 24 * 86_400_000 },
    sentinel: { quorum: 3, downAfterMs: 500, failoverTimeoutMs: 3_600_000_000 },
  });
});

test.each([
  ['Codis 2 config.ini', 'zk=zk1.example:2181\nproduct=orders\npassword=s3cret\n'],
  ['is a proxy.toml', 'product_name = "orders"\nproduct_auth = "s3cret"\nproxy_addr = "0.0.0.0:19000"\n'],
  ['is not a dashboard.toml', 'product = "orders"\n[[group]]\nid = 1\n'],
  ['is not valid TOML: line 6', CONFIG.replace('"s3cret"', 's3cret')],
  ['product_auth must be a string', CONFIG.replace('"s3cret"', '["s3cret"]')],
  ['migration_method: the value must be one of sync, semi-async', CONFIG.replace('"sync"', '"fast"')],
  ['sentinel_quorum', `${CONFIG}sentinel_quorum = 0`],
  ['max_slot_num is 4096', `${CONFIG}max_slot_num = 4096`],
  ['is not UTF-8', Buffer.from(`\ufeff${CONFIG}`, 'utf16le')],
  ['product_auth is not UTF-8', Buffer.from('product_name = "a"\nproduct_auth = "s3cret\xb6\xa9"', 'latin1')],
  ['larger than the limit of 1.0 MB', CONFIG + '#'.repeat(2 ** 20)],
  ['nested', `${CONFIG}deep = ${'['.repeat(100_000)}`],
  ['more than 32 levels', `${CONFIG}${'a.'.repeat(100_000)}a = 1`],
])('a bad file exits 2 with "%s", and shows no password', async (cause, contents) => {
  const { code, stdout, stderr } = await runInProcess(['group', 'list', '-v', '-c', fileOf(contents)]);
  expect([code, stderr]).toEqual([2, expect.stringContaining(cause)]);
  expect(stdout + stderr).not.toMatch(/s3cret|filepass/);
});

test('no damage to a file gives anything but a usage error', async () => {
  const damage = fc.tuple(fc.nat(CONFIG.length), fc.nat(5), fc.string({ maxLength: 3 }));
  const property = fc.asyncProperty(damage, async ([at, cut, added]) => {
    const outcome = await parseDashboardConfig(CONFIG.slice(0, at) + added + CONFIG.slice(at + cut), 'x').catch(
      (e) => e,
    );
    return !(outcome instanceof Error) || (outcome instanceof CodisError && !outcome.message.includes('s3cret'));
  });
  await fc.assert(property, { seed: 1, numRuns: 500 });
});
