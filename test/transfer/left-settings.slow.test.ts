import { expect, test } from 'vitest';
import { startCluster, succeeded, waitFor } from '../support/index.js';
import { follow, settingsOf, stat } from './feed-support.js';

test.each([
  ['check', '--fix', '--yes'],
  ['cutover', 'abort', '--yes'],
  ['group', 'add', '7'],
])('check reports the settings of a killed run, and %s %s puts them back', async (...command) => {
  const cluster = await startCluster({ coordinator: 'filesystem', servers: 'redis', groups: 1 });
  const server = cluster.servers[0]!;
  const before = await settingsOf(server);
  const reported = async () => (await cluster.cli('check', '--json')).stdout.includes('settings-changed');
  const { context, feed } = await follow(server.address);
  expect(await reported()).toBe(false);
  succeeded(await cluster.cli(...command));
  await feed.barrier();

  context.remotes.close();
  await waitFor(async () => (await stat(server, 'pubsub_channels')) === 0);
  expect(await reported()).toBe(true);
  succeeded(await cluster.cli(...command));
  expect(await settingsOf(server)).toEqual(before);
  expect(await server.client().dbsize()).toBe(0);
});
