import { beforeAll, expect, test } from 'vitest';
import { sum } from '../../src/model/quantities.js';
import { type Cluster, startCluster, succeeded, waitFor } from '../support/index.js';
import { times } from './arrange.js';

let cluster: Cluster;
const stats = async (...args) => succeeded(await cluster.cli('proxy', 'stats', '--json', ...args)).json;

beforeAll(async () => {
  cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem', groups: 1, proxies: 2 });
  for (const proxy of cluster.proxies) {
    const client = proxy.connect();
    await Promise.all(times(30, () => client.set('text', 'v')));
    await expect(client.incr('text')).rejects.toThrow();
    // A proxy adds a client's counts to its own when the client leaves.
    client.disconnect();
  }
  for (const proxy of cluster.proxies)
    await waitFor(async () => sum((await proxy.stats()).ops.cmd.map(({ calls }) => calls)) === 31);
});

test('adds up each command across the proxies', async () => {
  const { commands } = await stats();
  expect(commands).toMatchObject([
    { command: 'SET', calls: 60, failures: 0, errors: 0 },
    { command: 'INCR', calls: 2, failures: 0, errors: 2 },
  ]);
  expect(commands[0].meanMicroseconds).toBeGreaterThan(0);
  expect((await cluster.cli('proxy', 'stats')).stdout).toMatch(/^SET +60 +0 +0 +[\d.]+ms +96\.8%$/m);
});

test('keeps to one proxy', async () => {
  const { adminAddress } = cluster.proxies[1];
  expect((await stats(adminAddress)).proxies).toMatchObject([{ adminAddress, calls: 31 }]);
  expect((await cluster.cli('proxy', 'stats', 99)).code).toBe(3);
});

test('counts only what happens in --duration', async () => {
  expect(await stats('--duration', '10ms')).toMatchObject({ commands: [], durationMs: 10 });
  await expect
    .poll(async () => {
      const client = cluster.proxies[0].client();
      const reads: Promise<unknown>[] = [];
      const timer = setInterval(() => reads.push(client.get('text')), 5);
      const { commands } = await stats('--duration', '300ms').finally(() => clearInterval(timer));
      await Promise.all(reads);
      return commands.map(({ command }) => command);
    })
    .toEqual(['GET']);
});

test('goes on past a dead proxy, and fails if none answers', async () => {
  await cluster.proxies[0].kill();
  expect(await stats()).toMatchObject({
    proxies: [{ calls: 31 }],
    unanswered: [{ address: cluster.proxies[0].adminAddress }],
  });
  await cluster.proxies[1].kill();
  expect((await cluster.cli('proxy', 'stats')).code).toBe(1);
});
