import { existsSync } from 'node:fs';
import { open } from 'node:fs/promises';
import { join } from 'node:path';
import { expect, test, vi } from 'vitest';
import { beforeCommand, migrate } from '../migrate/moments.js';
import { failure } from '../replication/support.js';
import { order, statusWhen } from '../run/support.js';
import {
  type Cluster,
  expectKeysInPlace,
  loadMixedKeys,
  snapshot,
  startCluster,
  succeeded,
  tempDir,
} from '../support/index.js';
import { deleteMatching, fillHash, HALVES, ownerOf, part, trashOf } from './support.js';

const newFile = () => join(tempDir(), 'deleted.gz');
const restore = async (cluster: Cluster, file: string) =>
  succeeded(await cluster.cli('backup', 'restore', file, '--yes'));

async function loaded(servers: 'codis' | 'redis' = 'codis'): Promise<Cluster> {
  const cluster = await startCluster({ assign: HALVES, servers });
  for (const prefix of ['old:', 'keep:']) await loadMixedKeys(cluster.proxies[0]!, 300, { prefix });
  return cluster;
}

test.each(['codis', 'redis'] as const)('a restore undoes a deletion on %s that ran during a move', async (servers) => {
  const cluster = await loaded(servers);
  await fillHash(cluster, 'old:big', 6000);
  await cluster.proxies[0]!.client().set('old:long', 'x'.repeat(2 << 20));
  const before = await snapshot(cluster);
  const move = migrate(cluster, '0-255', '--batch', 128, '--pause', '1h');
  await statusWhen(cluster, ({ waiting }) => waiting === 'between-waves');
  const file = newFile();
  expect(await deleteMatching(cluster, 'old:*', '--backup', file)).toMatchObject({ deleted: 302, backup: file });
  await order(cluster, 'pace', '--pause', 'none');
  succeeded(await move);
  await expectKeysInPlace(cluster, part(before, 'keep:'));
  expect(await trashOf(cluster)).toEqual([]);
  const again = await cluster.cli('key', 'delete', '--match', 'keep:*', '--backup', file, '--yes', '--json');
  expect(failure(again)).toEqual([3, 'file-exists']);
  await restore(cluster, file);
  await expectKeysInPlace(cluster, before);
});

test('a write between the saving and the deletion is saved, and one after it stays', async () => {
  const cluster = await startCluster({ assign: HALVES });
  const server = ownerOf(cluster, '{a}').client();
  await Promise.all([server.rpush('{a}late', 1), server.set('{a}gone', 1), server.rpush('{a}again', 1)]);
  const [file, other] = [newFile(), newFile()];
  const sync = vi.spyOn(await fileHandles(), 'datasync');
  sync.mockImplementationOnce(
    async () => void (await Promise.all([server.rpush('{a}late', 2), server.del('{a}gone')])),
  );
  expect(await deleteMatching(cluster, '{a}[lg]*', '--backup', file)).toMatchObject({ deleted: 1 });
  await restore(cluster, file);
  expect([await server.lrange('{a}late', 0, -1), await server.exists('{a}gone')]).toEqual([['1', '2'], 0]);

  let isDeleted = false;
  beforeCommand(
    ([name]) => (isDeleted ||= name === 'EXEC') && name === 'INFO',
    () => server.rpush('{a}again', 2),
  );
  expect(await deleteMatching(cluster, '{a}again', '--backup', other)).toMatchObject({ deleted: 1 });
  expect(await server.lpop('{a}again')).toBe('2');
  await restore(cluster, other);
  expect(await server.lrange('{a}again', 0, -1)).toEqual(['1']);

  // A key that is written during each try is never deleted.
  vi.spyOn(await fileHandles(), 'datasync').mockImplementation(async () => void (await server.rpush('{a}late', 3)));
  const busy = await cluster.cli('key', 'delete', '--match', '{a}*', '--backup', newFile(), '--yes', '--json');
  expect([failure(busy), await server.keys('{a}*')]).toEqual([[1, 'keys-left'], ['{a}late']]);
});

test('what was deleted before a kill or a full disk can be restored', async () => {
  const cluster = await loaded();
  const before = await snapshot(cluster);
  const killed = newFile();
  const child = cluster.spawn('key', 'delete', '--match', 'old:*', '--backup', killed, '--yes', '--rate', 10);
  await statusWhen(cluster, ({ keysDone }) => keysDone > 3);
  child.kill('SIGKILL');
  await child.done;
  expect((await snapshot(cluster)).size).toBeLessThan(before.size);
  await restore(cluster, killed);
  await expectKeysInPlace(cluster, before);

  const handles = await fileHandles();
  const { appendFile } = handles;
  let writes = 0;
  vi.spyOn(handles, 'appendFile').mockImplementation(async function (this: unknown, bytes) {
    await appendFile.call(this, ++writes < 3 ? bytes : (bytes as Buffer).subarray(0, 20));
    if (writes >= 3) throw Object.assign(new Error('no space left on device'), { code: 'ENOSPC' });
  });
  const full = newFile();
  const failed = await cluster.cli('key', 'delete', '--match', 'old:*', '--backup', full, '--yes', '--json');
  vi.restoreAllMocks();
  expect([failure(failed), existsSync(full)]).toEqual([[1, 'cannot-write'], true]);
  expect((await snapshot(cluster)).size).toBeLessThan(before.size);
  await restore(cluster, full);
  await expectKeysInPlace(cluster, before);
});

async function fileHandles(): Promise<Awaited<ReturnType<typeof open>>> {
  const handle = await open(import.meta.filename);
  await handle.close();
  return Object.getPrototypeOf(handle);
}
