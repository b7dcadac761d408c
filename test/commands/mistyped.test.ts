import { expect, test } from 'vitest';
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
  '--etcd http://admin:s3cret,x@127.0.0.1:1 product list',
])('%s is refused without showing the password', async (line) => {
  const { code, stdout, stderr } = await runInProcess([...line.split(' '), '-v']);
  expect(code).toBe(2);
  expect(stdout + stderr).not.toContain('s3cret');
});

test('a mistyped command after a password still gets its suggestion', async () => {
  expect((await runInProcess(['--auth', 's3cret', 'stauts'])).stderr).toContain('Did you mean status?');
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
