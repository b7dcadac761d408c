import { beforeAll, describe, expect, test, vi } from 'vitest';
import { RedisConnection } from '../../src/clients/redis.js';
import { times } from '../inspect/arrange.js';
import { fileOf } from '../zk-store/product.js';
import { type Cluster, keyInSlot, type ServerKind, startCluster, succeeded } from '../support/index.js';

const TAG = `{${keyInSlot(7)}}`;

describe.each<[ServerKind, string[]]>([
  ['codis', []],
  ['codis', ['--rename-command', 'EVAL', '']],
  ['redis', []],
  ['redis', ['--rename-command', 'EVAL', '']],
])('a forecast on %s %j', (servers, serverArgs) => {
  let cluster: Cluster;
  let bytes: number;
  const move = ['slot-migrate', '--slots', '0-99', '--target', 2];
  const usedMemory = async () => Number(/used_memory:(\d+)/.exec(await cluster.servers[0].client().info())![1]);

  beforeAll(async () => {
    cluster = await startCluster({ servers, serverArgs, coordinator: 'filesystem' });
    const client = cluster.servers[0].client(3);
    const before = await usedMemory();
    await client.mset(times(310, (index) => [`${TAG}${index}`, 'v'.repeat(100)]).flat());
    for (let start = 0; start < 30_000; start += 1000) {
      await client.zadd(`${TAG}board`, ...times(1000, (index) => [index, `player:${start + index}`]).flat());
    }
    bytes = (await usedMemory()) - before;
  });

  test('names a key that dwarfs its slot, and is within a factor of two', async () => {
    const { estimate } = succeeded(await cluster.cli(...move, '--dry-run', '--json')).json;
    expect(estimate).toMatchObject({ keys: 311, keysMeasured: 311, groups: [{ group: 1 }, { group: 2 }] });
    expect(estimate.biggestKeys[0]).toMatchObject({ key: `${TAG}board`, type: 'zset', slot: 7, database: 3 });
    expect(Math.abs(Math.log2(estimate.bytes / bytes))).toBeLessThan(1);
    expect(estimate.groups[1].bytesAfter - estimate.groups[1].bytesBefore).toBe(estimate.bytes);
  });

  test.skipIf(serverArgs.length > 0)('follows the pace, also in a plan', async () => {
    const paced = await cluster.cli(...move, '--batch', 10, '--pause', '1m', '--rate', 10, '--dry-run');
    expect(succeeded(paced).stdout).toMatch(/10 waves and about 9m3\ds.*board.*--rate 10.*9 pauses/s);
    const groups = cluster.servers.map(
      ({ address }, index) => `[[group]]\nid = ${index + 1}\nservers = ["${address}"]`,
    );
    const { json } = await cluster.cli('plan', fileOf(groups.join('\n')), '--batch', 128, '--json');
    expect(json.estimate).toMatchObject({ waves: 4, basis: [expect.any(String), expect.any(String)] });
  });

  test.skipIf(serverArgs.length > 0)('is not made for a real move, whose result counts evictions', async () => {
    const calls = vi.spyOn(RedisConnection.prototype, 'call');
    const { stdout } = succeeded(await cluster.cli(...move, '--allow-eviction'));
    expect(calls.mock.calls.filter(([command]) => String(command[1]).includes('hasUsage'))).toEqual([]);
    calls.mockRestore();
    expect(stdout).toContain('0 keys were evicted');
  });
});
