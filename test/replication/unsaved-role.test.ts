import { mkdirSync, readFileSync, renameSync, rmdirSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { startCluster, succeeded } from '../support/index.js';
import { addReplica, expectReplicating, expectServing, failure } from './support.js';

test('a promotion is finished, but is no success until the config file has the new role', async () => {
  const cluster = await startCluster({ groups: 1, servers: 'redis', coordinator: 'filesystem' });
  const replica = await addReplica(cluster, 'redis');
  const file = join(replica.dir, 'server.conf');
  // No permission stops root, but a folder in the file's place does.
  renameSync(file, `${file}.kept`);
  mkdirSync(file);
  const promote = () => cluster.cli('server', 'promote', replica.address, '--json');
  expect(failure(await promote())).toEqual([1, 'role-unsaved']);
  await expectServing(cluster, replica);
  await expectReplicating(cluster.servers[0]!, replica);
  expect(failure(await promote())).toEqual([1, 'role-unsaved']);

  rmdirSync(file);
  renameSync(`${file}.kept`, file);
  expect(readFileSync(file, 'utf8')).toContain('replicaof');
  succeeded(await promote());
  expect(readFileSync(file, 'utf8')).not.toContain('replicaof');
});
