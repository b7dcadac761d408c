import { beforeAll, describe, expect, test } from 'vitest';
import { type Cluster, hasValkey, keyInSlot, type Server, startCluster, succeeded, waitFor } from '../support/index.js';
import { addReplica, HALVES, times } from './arrange.js';

const BINARY = Buffer.concat([Buffer.from(`{${keyInSlot(600)}}`), Buffer.from([0xff, 0x1b])]);

describe.each(['codis', 'redis', ...(hasValkey ? ['valkey'] : [])])('key big on %s', (servers: any) => {
  let cluster: Cluster;
  let replica: Server;
  const big = async (...args) => succeeded(await cluster.cli('key', 'big', '--json', ...args)).json;

  beforeAll(async () => {
    cluster = await startCluster({ servers, coordinator: 'filesystem', assign: HALVES, auth: 'hunter2' });
    const [proxy] = cluster.proxies;
    const members = times(2000, (index) => `member${index}`);
    await Promise.all(times(500, (index) => proxy.client().set(`small${index}`, 'v')));
    await proxy.client(15).set(BINARY, 'v'.repeat(1_000_000));
    await proxy.client(3).hmset(keyInSlot(7, 'hash'), ...members.flatMap((member) => [member, 'v'.repeat(100)]));
    await proxy.client().rpush(keyInSlot(8, 'list'), ...members);
    await proxy.client().sadd(keyInSlot(9, 'set'), ...members);
    await proxy.client().zadd(keyInSlot(700, 'zset'), ...members.flatMap((member) => [1, member]));
    replica = await addReplica(cluster, servers, 1);
  });

  test('finds the largest of each type, in every database', async () => {
    const { keys, types } = await big('--top', 1);
    expect(keys).toHaveLength(5);
    expect(keys.slice(0, 2)).toMatchObject([
      { keyHex: BINARY.toString('hex'), type: 'string', length: 1_000_000, database: 15, slot: 600, group: 2 },
      { key: keyInSlot(7, 'hash'), type: 'hash', length: 2000, database: 3, slot: 7, group: 1 },
    ]);
    expect(types[0]).toMatchObject({ type: 'string', keys: 501 });
    expect((await cluster.cli('key', 'big')).stdout).toMatch(/^string .* 1,000,000 +2 +600 +15 +".*\\xff\\x1b"$/m);
  });

  test('keeps to a group, slots or a type', async () => {
    expect(new Set((await big('--group', 2)).keys.map(({ group }) => group))).toEqual(new Set([2]));
    expect(new Set((await big('--from', 7, '--to', 8)).keys.map(({ slot }) => slot))).toEqual(new Set([7, 8]));
    expect((await big('--type', 'set')).keys).toMatchObject([{ key: keyInSlot(9, 'set') }]);
    expect((await cluster.cli('key', 'big', '--group', 2, '--slots', 7)).code).toBe(3);
  });

  test('keeps to its rate, and stops on a signal', async () => {
    const running = cluster.spawn('key', 'big', '--rate', 1);
    await running.waitForStderr(/Scanning 1 replica and 1 master, at up to 1 key\/s each: 4m/);
    await cluster.cli('key', 'big');
    running.kill('SIGTERM');
    expect(await running.done).toMatchObject({ code: 143, stdout: '' });
  });

  test('does not wait for a frozen server after a signal', async () => {
    const connections = async () => /total_connections_received:(\d+)/.exec(await replica.client().info('stats'))![1];
    const before = await connections();
    cluster.servers[1].freeze();
    const running = cluster.spawn('key', 'big', '--timeout', '1h');
    await waitFor(async () => (await connections()) !== before);
    running.kill('SIGINT');
    expect((await running.done).code).toBe(130);
    cluster.servers[1].thaw();
  });

  test('prefers a replica only while it follows its master', async () => {
    const scanned = async (...args) => (await big('--group', 1, ...args)).servers;
    const master = [{ address: cluster.servers[0].address, role: 'master' }];
    expect(await scanned()).toMatchObject([{ address: replica.address, role: 'replica' }]);
    expect(await scanned('--masters')).toMatchObject(master);
    await replica.client().slaveof('NO', 'ONE');
    expect(await scanned()).toMatchObject(master);
    await replica.kill();
    expect(await scanned()).toMatchObject(master);
  });

  test('goes on past a dead server, and fails if none answers', async () => {
    await cluster.servers[0].kill();
    expect(await big()).toMatchObject({
      servers: [{ group: 2 }],
      unanswered: [{ address: cluster.servers[0].address }],
    });
    expect((await cluster.cli('key', 'big', '--group', 1)).code).toBe(1);
  });
});
