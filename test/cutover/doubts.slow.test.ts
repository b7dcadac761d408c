/** A cutover that cannot be sure says so, and names the cause. */
import { afterEach, expect, it, vi } from 'vitest';
import { RedisConnection } from '../../src/clients/redis.js';
import { keyInSlot, startRedis, startRelay, startSentinel, stopAll, succeeded, waitFor } from '../support/index.js';
import { runScripted } from '../crash/faults.js';
import { destinations, failure, follow, keysOn, PATIENT, startProduct } from './support.js';

afterEach(stopAll);
afterEach(() => vi.restoreAllMocks());

async function startPair() {
  const [cluster, master, replica] = await Promise.all([
    startProduct({ servers: 'redis' }),
    startRedis(),
    startRedis(),
  ]);
  await replica.client().replicaof('127.0.0.1', master.port);
  await waitFor(async () => (await master.client().info('replication')).includes('state=online'));
  return { cluster, master, replica };
}

it('does not switch to a single server whose replica has been promoted, though it still says that it is a master', async () => {
  const { cluster, master, replica } = await startPair();
  const run = await follow(cluster, master.address);

  await replica.client().replicaof('NO', 'ONE');
  await cluster.proxies[0]!.client().set('since', 'kept');
  expect((await cluster.cli('cutover', 'switch')).code).not.toBe(0);
  const ended = await run.done;
  expect([...failure(ended), ended.json.error.hint]).toEqual([
    1,
    'target-replaced',
    expect.stringContaining(replica.address),
  ]);
  expect(await destinations(cluster)).toEqual(cluster.servers.map(({ address }) => address).sort());

  succeeded(await cluster.cli('cutover', 'run', replica.address, '--switch', ...PATIENT));
  expect(await replica.client().get('since')).toBe('kept');
});

it('does not begin on a server that Sentinel has just replaced', async () => {
  const [{ cluster, master, replica }, sentinel] = await Promise.all([startPair(), startSentinel()]);
  // It stays a master, as it does for the first seconds after any failover.
  await master.client().acl('SETUSER', 'default', '-replicaof', '-slaveof');
  const ask = (...words: (string | number)[]) => sentinel.client().call('SENTINEL', ...words);
  await ask('MONITOR', 'target', '127.0.0.1', master.port, 1);
  await waitFor(() => ask('FAILOVER', 'target'));
  await waitFor(async () => String(await ask('REPLICAS', 'target')).includes(master.address));
  await waitFor(async () => (await master.client().pubsub('NUMSUB', '__sentinel__:hello'))[1] === 1);

  const refusal = await cluster.cli('cutover', 'run', master.address, '--switch', '--json', ...PATIENT);
  expect([...failure(refusal), refusal.json.error.hint]).toEqual([
    3,
    'target-replaced',
    expect.stringContaining(replica.address),
  ]);
});

it('reports a write that Codis takes behind the last look at the lock, until the loss is accepted', async () => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
  const key = keyInSlot(1);
  const result = await runScripted(cluster, ['cutover', 'run', target.address, '--switch', '--json', ...PATIENT], {
    beforePush: async ([route]) => void (route?.locked || (await cluster.servers[0]!.client().set(key, 'late'))),
  });
  expect([...failure(result), result.json.error.message]).toEqual([1, 'late-write', expect.stringContaining(key)]);

  expect(failure(await cluster.cli('cutover', 'switch', '--json'))).toEqual([1, 'late-write']);
  succeeded(await cluster.cli('cutover', 'run', target.address, '--accept-loss'));
  succeeded(await cluster.cli('cutover', 'switch'));
});

it.for([
  ['codis', 'PSYNC'],
  ['redis', 'HSCAN'],
] as const)('a check and a dry run find that a %s server lacks %s', async ([servers, command]) => {
  const serverArgs = ['--rename-command', command, ''];
  const [cluster, target] = await Promise.all([startProduct({ servers, serverArgs }), startRedis()]);

  const { code, json } = await cluster.cli('cutover', 'check', target.address, '--json');
  expect([code, json.findings[0].message]).toEqual([5, expect.stringContaining(command)]);
  expect((await cluster.cli('cutover', 'run', target.address, '--dry-run')).code).toBe(3);
});

it('names the cause of each restart, and gives up when they do not end', async () => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
  await cluster.proxies[0]!.client().set('poison', 'value');
  const relay = await startRelay(target.address, ({ text }) => (text.includes('poison') ? 'cut' : 'pass'));

  const ended = await cluster.cli('cutover', 'run', relay.address, '--json', ...PATIENT);
  expect(failure(ended)).toEqual([1, 'server-unreachable']);
  expect(ended.stderr.match(/is unreachable: .*trying again/g)).toHaveLength(10);
});

it('deletes the copies of deleted keys on a target whose INFO does not list its databases', async () => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
  const relay = await startRelay(target.address, ({ from, text }) =>
    from === 'server' ? Buffer.from(text.replaceAll(/^db(\d+:keys)/gm, 'xx$1'), 'latin1') : 'pass',
  );
  for (const database of [0, 3]) await cluster.proxies[0]!.client(database).mset('gone', 1, 'kept', 1);
  const run = await follow(cluster, relay.address);
  run.kill('SIGKILL');
  await run.done;
  await Promise.all([cluster.proxies[0]!.client().del('gone'), cluster.proxies[0]!.client(3).del('gone', 'kept')]);

  succeeded(await cluster.cli('cutover', 'run', relay.address, '--switch', ...PATIENT));
  expect([await keysOn(target.client()), await keysOn(target.client(3))]).toEqual([['kept'], []]);
});

it('verifies a key that the scan of a codis-server has skipped', async () => {
  const [cluster, target] = await Promise.all([startProduct({ proxies: 0 }), startRedis()]);
  const pairs = Array.from({ length: 2500 }, (_, n) => [`{${keyInSlot(1)}}${n}`, n]);
  await Promise.all([cluster.servers[0]!.client().mset(pairs.flat()), target.client().mset(pairs.slice(1).flat())]);
  let hasSkipped = false;
  const { call } = RedisConnection.prototype;
  // As Redis 3.2 does when a table shrinks between two pages.
  vi.spyOn(RedisConnection.prototype, 'call').mockImplementation(async function (this: RedisConnection, ...args) {
    const reply: any = await call.apply(this, args);
    if (args[0][0] !== 'SLOTSSCAN' || hasSkipped) return reply;
    const others = reply[1].filter((key: Buffer) => String(key) !== pairs[0]![0]);
    hasSkipped = others.length < reply[1].length;
    return [reply[0], others];
  });

  expect(await cluster.cli('cutover', 'verify', target.address, '--json')).toMatchObject({
    code: 5,
    json: { missing: 1 },
  });
  expect(hasSkipped).toBe(true);
});
