import { beforeAll, describe, expect, test } from 'vitest';
import { slotOfKey } from '../../src/model/slots.js';
import {
  type Cluster,
  hasRealCodis,
  hasValkey,
  keyInSlot,
  type Server,
  startCluster,
  succeeded,
  waitFor,
} from '../support/index.js';
import { addReplica, HALVES, splitSlot, times } from './arrange.js';

const PASSWORD = 'hunter2';
const VALUE = 'private-value';

describe.each(['codis', 'redis', ...(hasValkey ? ['valkey'] : [])])('key hot on %s', (servers: any) => {
  let cluster: Cluster;
  let replica: Server;
  const everyServer = () => [...cluster.servers, replica];
  const isMonitored = async (server) => /flags=\w*O/.test(await server.client().client('LIST'));
  const repeat = (count, request) => Promise.all(times(count, request));
  const hitsOf = ({ json }) => Object.fromEntries(json.keys.map(({ key, hits }) => [key, hits]));

  /** Watches `traffic`, then ends the run by using up its commands with ones that have no key. */
  async function watch(traffic: () => Promise<unknown>, ...args) {
    let ended = false;
    const run = cluster
      .cli('key', 'hot', '--duration', '5m', '--max-commands', 4000, ...args)
      .finally(() => (ended = true));
    for (const server of everyServer()) await waitFor(() => isMonitored(server));
    await traffic();
    while (!ended) await Promise.all(everyServer().map((server) => repeat(100, () => server.client().echo(VALUE))));
    for (const server of everyServer()) await waitFor(async () => !(await isMonitored(server)));
    const result = succeeded(await run);
    expect(result.stdout + result.stderr).not.toMatch(new RegExp(`${PASSWORD}|${VALUE}`));
    return result;
  }

  beforeAll(async () => {
    cluster = await startCluster({ servers, coordinator: 'filesystem', assign: HALVES, auth: PASSWORD });
    replica = await addReplica(cluster, servers, 1);
  });

  test('finds the hot key and slot, counting replica reads but not replicated writes', async () => {
    const [proxy] = cluster.proxies;
    const key = keyInSlot(7);
    const { json, stderr } = await watch(async () => {
      await repeat(100, () => proxy.client(3).set(key, VALUE));
      await repeat(200, () => replica.client(3).get(key));
      await repeat(100, (index) => proxy.client().set(`{${keyInSlot(600)}}${index}`, VALUE));
    }, '--json');
    expect(json.keys[0]).toMatchObject({ key, database: 3, slot: 7, group: 1, hits: 300, share: 0.75 });
    expect(json.keys[0].commands).toEqual({ GET: 200, SET: 100 });
    expect(json.slots).toMatchObject([
      { slot: 7, hits: 300 },
      { slot: 600, hits: 100, group: 2 },
    ]);
    expect(json).toMatchObject({ hits: 400, commandsSeen: 4000, stoppedBy: 'max-commands' });
    expect(stderr).toContain('throughput');
  });

  test('finds the keys of scripts and multi-key commands, and nothing else', async () => {
    const client = cluster.servers[0].client();
    const result = await watch(async () => {
      await client.mset('{}a', VALUE, '{}b', VALUE);
      await client.eval("return redis.call('SET', KEYS[1], ARGV[1])", 2, '{}c', '{}d', VALUE);
      await client.eval("return redis.call('GET', '{}e')", 0, VALUE);
      await client.eval('return 1', 999_999_999, VALUE).catch(() => undefined);
      await client.zunionstore('{}f', 2, '{}g', '{}h', 'WEIGHTS', 1, 2);
      await client.object('ENCODING', '{}a');
      await client.publish(VALUE, VALUE);
      await client.auth(PASSWORD);
      await client.set('{}i', VALUE.repeat(200_000));
    }, '--json');
    expect(hitsOf(result)).toEqual({
      '{}a': 2,
      ...Object.fromEntries([...'bcdefghi'].map((name) => [`{}${name}`, 1])),
    });
  });

  test('recovers any key name, and keeps to the chosen slots', async () => {
    const key = Buffer.concat([
      Buffer.from('{}a" "\\x41\\'),
      Buffer.from(times(150, (index) => (index * 7) % 256)),
      Buffer.from('" '),
    ]);
    const traffic = async () => {
      await cluster.proxies[0].client().set(key, VALUE);
      await cluster.proxies[0].client().get(keyInSlot(1));
    };
    const { json } = await watch(traffic, '--json', '--slots', '0,600');
    expect(json.keys).toMatchObject([{ keyHex: key.toString('hex'), slot: slotOfKey(key) }]);
    expect((await watch(traffic)).stdout).toMatch(/^[ -~\n]+$/);
  });

  test.runIf(servers === 'codis')('counts a request to a moving slot once', async () => {
    const client = cluster.proxies[0].client();
    const [unmoved, absent] = [keyInSlot(9, 'old'), keyInSlot(9, 'new')];
    await client.set(unmoved, VALUE);
    await splitSlot(cluster, 9);
    const { json } = await watch(() => repeat(30, (index) => client.get(index < 20 ? unmoved : absent)), '--json');
    expect(json.keys).toMatchObject([
      { key: unmoved, commands: { GET: 20 } },
      { key: absent, commands: { GET: 10 } },
    ]);
    // The stand-in's wrapper looks the key up with a command of its own.
    if (hasRealCodis) expect(json.hits).toBe(30);
  });

  test('ends by its duration, or on a signal', async () => {
    expect((await cluster.cli('key', 'hot', '--duration', '50ms')).stdout).toMatch(/^No key was used on 3 servers/);
    expect((await cluster.cli('key', 'hot', '--duration', '1h')).code).toBe(2);
    const running = cluster.spawn('key', 'hot', '--duration', '5m');
    await running.waitForStderr(/Watching/);
    running.kill('SIGINT');
    expect((await running.done).code).toBe(130);
  });

  test('goes on past a server that dies meanwhile', async () => {
    const run = cluster.cli('key', 'hot', '--json', '--duration', '5m', '--max-commands', 2000);
    let ended = false;
    void run.finally(() => (ended = true));
    await waitFor(() => isMonitored(replica));
    await replica.kill();
    while (!ended) await repeat(100, () => cluster.servers[0].client().ping());
    expect(succeeded(await run).json.unanswered).toMatchObject([{ address: replica.address }]);
  });
});

test('says so when a server refuses MONITOR', async () => {
  const serverArgs = ['--rename-command', 'MONITOR', ''];
  const cluster = await startCluster({
    servers: 'redis',
    coordinator: 'filesystem',
    groups: 1,
    proxies: 0,
    serverArgs,
  });
  expect(await cluster.cli('key', 'hot', '--duration', '5m')).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('refused MONITOR'),
  });
});
