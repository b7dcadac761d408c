import { expect, test } from 'vitest';
import { parseLine } from '../../src/commands/parse.js';
import type { Io } from '../../src/terminal/terminal.js';
import { runInProcess, succeeded, tempDir } from '../support/index.js';

test.for([
  '--auth= s3cret status',
  '--auth two s3cret status',
  'group --zookeeper-auth admin s3cret list',
  '--product --auth=s3cret status',
  '--timeout --auth=s3cret status',
  '-c --etcd-auth=admin:s3cret status',
  'status -as3cret',
  '--zookeeper admin:s3cret/x@127.0.0.1:1 product list',
  ...['s3cret', 'admin:s3cret', 'r1:1:s3cret', 'r1:1,password=s3cret', 'redis://:s3cret@r1:1', 'r1:1/?auth=s3cret'].map(
    (address) => `server add --group 1 ${address}`,
  ),
  '--zookeeper 127.0.0.1:1,password=s3cret product list',
  '--zookeeper 127.0.0.1:1/a,s3cret product list',
  '--dashboard s3cret status',
  '--product s3cret! status',
  '--timeout s3cret status',
  '-c redis://:s3cret@r1:1 status',
  '--auth s3cret -c s3cret status',
  '--auth:s3cret status',
  '--auths3cret status',
  's3cret status',
  'group add 1 s3cret',
  'proxy remove admin:s3cret@p1:1',
  ...['--slots', '--from', '--rate', '--pause', '--method', '--target'].map((flag) => `slot-migrate ${flag} s3cret`),
  'rebalance --weight s3cret',
  '--etcd http://admin:s3cret,x@127.0.0.1:1 product list',
])('%s is refused without showing the password', async (line) => {
  const { code, stdout, stderr } = await runInProcess([...line.split(' '), '-v']);
  expect(code).toBe(2);
  expect(stdout + stderr).not.toContain('s3cret');
});

test('a mistyped command after a password still gets its suggestion', async () => {
  expect((await runInProcess(['--auth', 's3cret', 'stauts'])).stderr).toContain('Did you mean status?');
});

test.for([
  'cutover run redis://127.0.0.1:1 --match x',
  'cutover run redis://127.0.0.1:1 --watch',
  'cutover switch --foward 127.0.0.1:1',
  'cutover watch',
  'server promote 127.0.0.1:1 --source 1',
  'server move',
  'slot-migrate --about',
  'apply cluster.toml --run',
  'status --keys',
])('%s gets no suggestion that switches, forces or discards', async (line) => {
  const { code, stderr } = await runInProcess(line.split(' '));
  expect([code, stderr]).toEqual([2, expect.stringContaining('unknown')]);
  expect(stderr).not.toMatch(/Did you mean.*(switch|forward|force|remove|abort|prune|yes)/);
});

test('an option that lost its value does not swallow --dry-run', async () => {
  const env = { CODIS_FILESYSTEM: tempDir() };
  expect(await runInProcess(['product', 'create', 'orders', '--auth', '--dry-run'], { env })).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('--auth needs a value'),
  });
  const listed = await runInProcess(['product', 'list', '--auth=--dry-run', '--json'], { env });
  expect(listed.json).toEqual({ ok: true, products: [] });
});

test('a list of groups takes commas, with or without spaces', async () => {
  const env = { CODIS_FILESYSTEM: tempDir(), CODIS_PRODUCT: 'orders' };
  succeeded(await runInProcess(['product', 'create', 'orders'], { env }));
  const { json } = await runInProcess(['group', 'add', '1,', '2,3', '4, 5', '1', '--json'], { env });
  expect(json.changes).toMatchObject([1, 2, 3, 4, 5].map((group) => ({ group })));
  expect((await runInProcess(['group', 'add', ','], { env })).code).toBe(2);
});

test("the help says that the original's lines work", async () => {
  expect((await runInProcess(['--help'])).stdout).toContain('--dashboard=ADDR --list-group');
});

test.for([
  ['status –json', '--json is mistyped: U+2013 (–) is a typographic dash'],
  ['key locate a —dry-run', '--dry-run is mistyped: U+2014'],
  ['－－auth=s3cret status', '--auth is mistyped: U+FF0D'],
  ['slot-migrate --slots\u00a00-9', '--slots is mistyped: U+00A0'],
  ['ｓｔａｔｕｓ', 'U+FF53'],
  ['slot-migrate --slots 0-1,023', '--slots: "1,023" is ambiguous'],
  ['slot-migrate --source 1,200', '--source: one group id is wanted'],
  ['group add 1,024', 'ambiguous'],
  ['slot-migrate --method fast', '--method must be one of auto, copy, semi-async, sync'],
  ['server add --group 1 10.0.0.7', 'host 10.0.0.7 is not an address: it has no port'],
])('%s is refused with its cause', async ([line, cause]) => {
  expect(await runInProcess(line!.split(' '))).toMatchObject({ code: 2, stderr: expect.stringContaining(cause!) });
});

test('pasted values reach the command as meant', async () => {
  const argv = 'slot-migrate --slots 0–9，20, --slots 30 --target ２ --rate 10,000 --method SEMI_ASYNC --pause'.split(
    ' ',
  );
  const invocation = await parseLine({ argv: [...argv, '5 min'] } as unknown as Io);
  expect(invocation?.command.opts()).toMatchObject({
    slots: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 20, 30],
    target: 2,
    rate: 10_000,
    method: 'semi-async',
    pause: 300_000,
  });
});

test('in a shell that is set up for another product, a suggested command names this one', async () => {
  const env = { CODIS_FILESYSTEM: tempDir(), CODIS_PRODUCT: 'other' };
  const cli = (...args: string[]) => runInProcess([...args, '--product', 'orders'], { env });
  succeeded(await cli('product', 'create', 'orders'));
  const named = `codis-admin --filesystem ${env.CODIS_FILESYSTEM} --product orders`;
  expect((await cli('slot-init', '--slots', '0', '--group', '1')).stderr).toContain(`${named} group add 1`);
  expect((await cli('status')).stdout).toContain(`${named} group add 1`);
  expect((await cli('history')).stdout).toContain('$ codis-admin product create orders');
});
