/** What a move must not miss, and must not do, while it follows a hardened source. */
import { expect, it } from 'vitest';
import { startCluster, succeeded } from '../support/index.js';
import { settingsOf, stat } from '../transfer/feed-support.js';
import { migrate } from './moments.js';
import { keepWriting } from './stock-support.js';

const COUNT_UNSEEN = `redis.replicate_commands() redis.set_repl(redis.REPL_NONE) return redis.call('INCR', KEYS[1])`;
const COUNT_UNDECLARED = `return redis.call('INCR', KEYS[1] .. ':undeclared')`;
const TAGS = 50;

it('keeps the writes that scripts hide or do not declare, with no DEBUG and no fork', async () => {
  const cluster = await startCluster({ coordinator: 'filesystem', serverArgs: ['--rename-command', 'DEBUG', ''] });
  const client = cluster.proxies[0]!.client();
  const before = await Promise.all(cluster.servers.map(settingsOf));
  let turns = 0;
  const stop = keepWriting(async () => {
    const key = `{${turns++ % TAGS}}`;
    await Promise.all([client.eval(COUNT_UNSEEN, 1, key), client.eval(COUNT_UNDECLARED, 1, key)]);
  });
  const moved = await migrate(cluster, '0-127');
  await stop();
  expect(succeeded(moved).stderr).not.toContain('again');

  const total = async (suffix: string) => {
    const counts = await client.mget(Array.from({ length: TAGS }, (_, tag) => `{${tag}}${suffix}`));
    return counts.reduce((sum, count) => sum + Number(count), 0);
  };
  expect(turns).toBeGreaterThan(0);
  expect([await total(''), await total(':undeclared')]).toEqual([turns, turns]);
  expect(await Promise.all(cluster.servers.map((server) => stat(server, 'latest_fork_usec')))).toEqual([0, 0]);
  expect(await Promise.all(cluster.servers.map(settingsOf))).toEqual(before);
});
