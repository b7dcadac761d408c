/** Collections and keys that expire are compared by digest, where the target runs the script. */
import { afterEach, expect, it } from 'vitest';
import { startRedis, stopAll } from '../support/index.js';
import { startProduct } from './support.js';
import { startTargetCluster } from './targets.js';

afterEach(stopAll);

it.for(['a cluster', 'a server without scripts'])('finds each kind of difference on %s', async (kind) => {
  const cluster = await startProduct({ groups: 1, assign: { 1: '0-1023' }, proxies: 0 });
  const target =
    kind === 'a cluster'
      ? await startTargetCluster({ replicas: 0 })
      : await startRedis({ args: ['--rename-command', 'EVAL', 'hidden'] });
  const [client, tomorrow] = [target.client(), Date.now() + 86_400_000];
  for (const side of [cluster.servers[0]!.client(), client]) {
    const write = (n: number): Promise<unknown> =>
      n % 2
        ? side.set(`key:${n}`, n).then(() => side.pexpireat(`key:${n}`, tomorrow))
        : side.hmset(`key:${n}`, 'a', n, 'b', n);
    await Promise.all(Array.from({ length: 2500 }, (_, n) => write(n)));
  }
  await Promise.all([client.hset('key:10', 'b', 'other'), client.expire('key:20', 9999), client.del('key:30')]);
  await Promise.all([client.persist('key:11'), client.set('key:21', 'other', 'KEEPTTL'), client.set('key:40', '40')]);

  const url = 'url' in target ? target.url : target.address;
  const { code, json } = await cluster.cli('cutover', 'verify', url, '--json', '--timeout', '30s');

  expect([code, json]).toMatchObject([5, { compared: 2500, missing: 1, different: 5, extra: 0 }]);
  if (!('nodes' in target)) return;
  // One script for each key would mean that they were read one by one.
  const scripts = /cmdstat_eval:calls=(\d+)/.exec(await target.nodes[0]!.client().info('commandstats'))?.[1];
  expect(Number(scripts)).toBeLessThan(100);
});
