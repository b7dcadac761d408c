import * as fs from 'node:fs';
import { join, relative } from 'node:path';
import { expect, test, vi } from 'vitest';
import { openFilesystem } from '../../src/zk-store/filesystem.js';
import { tempDir } from '../support/index.js';

const calls = vi.hoisted(() => [] as [string, string][]);

vi.mock('node:fs', async (original) => {
  const real = await original<typeof fs>();
  const noteSync = (descriptor: number) => calls.push(['sync', real.readlinkSync(`/proc/self/fd/${descriptor}`)]);
  return {
    ...real,
    fsync: (descriptor: number, done: fs.NoParamCallback) => (noteSync(descriptor), real.fsync(descriptor, done)),
    fsyncSync: (descriptor: number) => (noteSync(descriptor), real.fsyncSync(descriptor)),
    renameSync: (from: string, to: string) => (calls.push(['rename', to]), real.renameSync(from, to)),
  };
});

test('contents are synced before they are in place, and each stage before the next', async () => {
  const root = fs.realpathSync(tempDir());
  const lock = await openFilesystem(root).createLock('/p/lock', Buffer.from('mine'));
  calls.length = 0;
  const write = (path: string) => [{ path, data: Buffer.from('x'), expected: undefined }];
  await lock!.commit([write('/p/first'), write('/p/new/second')]);
  expect(calls.map(([call, path]) => `${call} ${relative(root, path).replace(/^temp.*/, 'a draft')}`)).toEqual([
    ...['sync a draft', 'sync a draft', 'rename data/p/first', 'sync data/p'],
    ...['sync data/p', 'rename data/p/new/second', 'sync data/p/new'],
  ]);
  expect(fs.readdirSync(join(root, 'temp'))).toEqual([]);
});
