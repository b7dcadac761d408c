import { readdirSync } from 'node:fs';
import { describe, expect, test } from 'vitest';
import { SETTINGS_KEY } from '../../src/model/keys.js';
import { slotOfKey } from '../../src/model/slots.js';
import { REPLICATE_EFFECTS } from '../../src/clients/lua.js';
import { readInfo } from '../../src/clients/server-info.js';
import { startReplicationFeed } from '../../src/transfer/feeds/replication.js';
import { restoreSettings } from '../../src/transfer/feeds/settings.js';
import { whyUnfollowable } from '../../src/transfer/feeds/server-feed.js';
import {
  hasRealCodis,
  portOf,
  type Server,
  type ServerKind,
  startRelay,
  startSentinel,
  startServer,
  waitFor,
} from '../support/index.js';
import { feedContext, follow, KINDS, recorder, settingsOf, stat } from './feed-support.js';

const HIDDEN = 'redis.replicate_commands() redis.set_repl(redis.REPL_NONE)';
/** As Redis 3.2 has them. */
const DISK_SYNCS = ['--repl-diskless-sync', 'no', '--repl-diskless-sync-delay', '0'];

async function startReplica(kind: ServerKind, master: Server) {
  const replica = await startServer(kind);
  await replica.client().slaveof('127.0.0.1', portOf(master.address));
  await waitFor(async () => (await replica.client().info('replication')).includes('master_link_status:up'));
  return replica;
}

describe.each(KINDS)('on %s', (kind) => {
  const isRedis32 = kind === 'codis' && hasRealCodis;
  /** The stand-in keeps its slots by the keyspace events. */
  const isStandIn = kind === 'codis' && !hasRealCodis;

  test('it makes no fork and no file, counts for no WAIT, and leaves nothing changed', async () => {
    const server = await startServer(kind, { args: [...DISK_SYNCS, '--repl-timeout', '1'] });
    await server.client(3).set('early', 1);
    const before = await settingsOf(server);
    const { context, heard, feed } = await follow(server.address);

    await server.client().set('first', 1);
    await server.client(5).set('second', 1);
    // Longer than the master takes to start a sync, and to drop a silent replica.
    expect(await server.client().wait(1, 3100)).toBe(0);
    await feed.barrier();
    expect(heard.writes).toMatchObject([
      { key: 'first', database: 0, command: 'set first 1' },
      { key: 'second', database: 5 },
    ]);
    expect((await readInfo(await context.remotes.server(server.address))).replicas).toEqual([]);

    await feed.close();
    expect(context.warnings).toEqual([]);
    expect(await settingsOf(server)).toEqual(before);
    expect(await server.client().keys('*')).toEqual(['first']);
    expect(await stat(server, 'latest_fork_usec')).toBe(0);
    const [, folder] = (await server.client().config('GET', 'dir')) as string[];
    expect(readdirSync(folder!).filter((name) => name.endsWith('.rdb'))).toEqual([]);
  });

  test('a replica that asks for a sync while the feed joins gets one', async () => {
    const [server, replica] = await Promise.all([startServer(kind, { args: DISK_SYNCS }), startServer(kind)]);
    await server.client().set('early', 1);
    const relay = await startRelay(server.address);
    let isHeld = false;
    relay.intercept(({ text }) => (!isHeld && text.startsWith('PSYNC') && (isHeld = true) ? 'hold' : 'pass'));
    const following = follow(relay.address);
    await waitFor(() => isHeld);
    await replica.client().slaveof('127.0.0.1', portOf(server.address));
    await waitFor(async () => (await server.client().info('replication')).includes('wait_bgsave'));
    relay.release();
    const { feed } = await following;
    await expect.poll(() => replica.client().get('early').catch(String)).toBe('1');
    await feed.barrier();
  });

  test('a barrier waits for the stream, and fails for good once that was cut', async () => {
    const server = await startServer(kind);
    const client = server.client();
    const relay = await startRelay(server.address);
    const { heard, feed } = await follow(relay.address);

    let wasHeld = false;
    relay.intercept(({ text }) => (text.includes('held-key') && (wasHeld = true) ? 'hold' : 'pass'));
    await client.set('held-key', 1);
    let hasPassed = false;
    const barrier = feed.barrier().then(() => (hasPassed = true));
    await waitFor(() => wasHeld);
    await client.wait(1, 200);
    expect(hasPassed).toBe(false);
    relay.intercept(() => 'pass');
    relay.release();
    await barrier;
    expect(heard.keys()).toEqual(['held-key']);

    await client.call('CLIENT', 'KILL', 'TYPE', 'slave');
    await expect(feed.barrier()).rejects.toMatchObject({ code: 'feed-broken' });
    await expect(feed.barrier()).rejects.toMatchObject({ code: 'feed-broken' });
  });

  test('a renamed command is known by its event; one without, a demotion and a restart each break it', async () => {
    const renames = ['--rename-command', 'INCR', 'COUNT-UP', '--rename-command', 'PFCOUNT', 'ESTIMATE'];
    const server = await startServer(kind, { args: renames });
    await server.client().pfadd('visitors', 'a');
    const renamed = await follow(server.address);
    await server.client().call('COUNT-UP', 'counter');
    await renamed.feed.barrier();
    expect(renamed.heard.keys()).toEqual(['counter']);
    await server.client().call('ESTIMATE', 'visitors');
    await expect(renamed.feed.barrier()).rejects.toMatchObject({
      code: 'unknown-write',
      message: expect.stringMatching(/ESTIMATE/),
    });

    const restarted = await follow(server.address);
    await server.restart();
    await expect(restarted.feed.barrier()).rejects.toThrow(server.address);

    const demoted = await follow(server.address);
    await server.client().slaveof('127.0.0.1', portOf((await startServer(kind)).address));
    await expect(demoted.feed.barrier()).rejects.toMatchObject({ code: 'feed-broken' });
  });

  test('without DEBUG it sees what scripts do not declare or replicate, and their replies stay as they were', async () => {
    const server = await startServer(kind, { args: ['--rename-command', 'DEBUG', ''] });
    const client = server.client();
    await client.sadd('letters', ...'qwertyuiop');
    const join = () => client.eval("return table.concat(redis.call('SMEMBERS', 'letters'))", 0);
    const joined = await join();
    const { heard, feed } = await follow(server.address);
    expect(await join()).toBe(joined);

    await client.eval("redis.call('INCR', 'undeclared')", 0);
    await client.eval(`${HIDDEN} redis.call('INCR', 'hidden')`, 0);
    await feed.barrier();
    expect(heard.keys().sort()).toEqual(['hidden', 'undeclared']);

    // The command alone would pass for all that happened to the key.
    heard.clear();
    await Promise.all([client.eval(`${HIDDEN} redis.call('HSET', 'h', 'a', 1)`, 0), client.hset('h', 'b', 2)]);
    await feed.barrier();
    expect(heard.lines().sort()).toEqual(['h', 'hset h b 2']);

    await client.eval(`${HIDDEN} redis.call('FLUSHDB')`, 0);
    await expect(feed.barrier()).rejects.toMatchObject({ code: 'server-flushed' });
  });

  test('commands that send more or fewer events than one are reported once', async () => {
    const server = await startServer(kind);
    const client = server.client();
    await client.sadd('set', ...'abcdefghij');
    const { heard, feed } = await follow(server.address);
    await client
      .pipeline()
      .spop('set', 3)
      .sadd('set', 'k')
      .setex('s', 1000, 1)
      .rpush('l', 1, 2)
      .rpoplpush('l', 'l')
      .exec();
    await feed.barrier();
    expect(new Set(heard.keys())).toEqual(new Set(['set', 's', 'l']));
    expect(heard.writes.filter(({ command }) => command === undefined)).toEqual([]);
  });

  test('a marker is seen at its place among the writes', async () => {
    const server = await startServer(kind);
    const { heard, feed } = await follow(server.address);
    const marker = feed.marker()!;
    let before: string[] = [];
    marker.onSeen(() => (before = heard.lines()));
    await server
      .client()
      .multi([
        ['rpush', 'l', 'a'],
        ['publish', ...marker.command.slice(1)],
        ['rpush', 'l', 'b'],
      ])
      .exec();
    await feed.barrier();
    expect([before, heard.lines()]).toEqual([['rpush l a'], ['rpush l a', 'rpush l b']]);
  });

  test('it names the writes that cross slots, and no others', async () => {
    const server = await startServer(kind);
    const client = server.client();
    await client.rpush('{a}list', 1, 2, 3, 4);
    await client.zadd('{a}scores', 1, 'x');
    const { heard, feed } = await follow(server.address);
    const both = "redis.call('SET', KEYS[1], 1) redis.call('SET', KEYS[2], 1)";

    await client.rpoplpush('{a}list', '{a}other');
    await client.eval(both, 2, '{a}1', '{a}2');
    await client.mset('a', 1, 'b', 2, 'c', 3, 'd', 4);
    await client.del('a', 'b');
    await client.eval(`${REPLICATE_EFFECTS} redis.call('DEL', 'c') redis.call('DEL', 'd')`, 0);
    await client.psetex('brief', 1, 1);
    await client.wait(1, 5);
    await client.eval(
      "redis.call('SET', KEYS[1], 1) redis.call('GET', 'brief') redis.call('SET', '{a}2', 1)",
      1,
      '{a}1',
    );
    await feed.barrier();
    expect(heard.crossings).toEqual([]);
    expect(heard.writes.filter(({ isRemoval }) => isRemoval).map(({ key }) => key)).toEqual([...'abcd', 'brief']);

    // An expiry inside a script, and a client's deletion of the same key right behind it.
    const readExpired = "redis.call('GET', 'brief') redis.call('SET', KEYS[1], 1)";
    await client
      .pipeline()
      .psetex('brief', 1, 1)
      .wait(1, 3)
      .eval(readExpired, 1, '{a}1')
      .set('brief', 1)
      .del('brief')
      .exec();
    await client.rpoplpush('{a}list', 'b');
    await client.zunionstore('c', 1, '{a}scores');
    await client.eval(both, 2, 'a', 'd');
    await client.eval("redis.call('SET', KEYS[1], 1) redis.call('SET', 'e', 1)", 1, 'a');
    await feed.barrier();
    expect(heard.crossings).toEqual([
      ['{a}list', 'b'],
      ['{a}scores', 'c'],
      ['a', 'd'],
      ['a', 'e'],
    ]);
  });

  test.skipIf(isStandIn)(
    "settings stay until the last feed has gone, and the application's flags are kept",
    async () => {
      const server = await startServer(kind, { args: ['--notify-keyspace-events', 'Kx'] });
      const before = await settingsOf(server);
      const [first, second] = [await follow(server.address), await follow(server.address)];
      expect((await settingsOf(server))['notify-keyspace-events']).toMatch(/[xA].*K/);
      await first.feed.close();
      expect(await restoreSettings(first.context.remotes, server.address)).toEqual([]);
      await server.client().eval(`${HIDDEN} redis.call('INCR', 'hidden')`, 0);
      await second.feed.barrier();
      expect(second.heard.keys()).toEqual(['hidden']);

      // As a kill does.
      second.context.remotes.close();
      await waitFor(async () => (await stat(server, 'pubsub_channels')) === 0);
      expect(await restoreSettings(first.context.remotes, server.address)).toEqual(['notify-keyspace-events']);
      expect(await settingsOf(server)).toEqual(before);
      expect(await server.client().exists(SETTINGS_KEY)).toBe(0);
    },
  );

  test.skipIf(isStandIn)('it breaks when notifications are switched off, even for a moment', async () => {
    const server = await startServer(kind);
    const client = server.client();
    const broken = { code: 'feed-broken', message: expect.stringContaining('notify-keyspace-events') };
    const lasting = await follow(server.address);
    await client.config('SET', 'notify-keyspace-events', 'Ex');
    await expect(lasting.feed.barrier()).rejects.toMatchObject(broken);
    await lasting.feed.close();
    expect((await settingsOf(server))['notify-keyspace-events']).toBe('xE');

    const brief = await follow(server.address);
    const flags = (await settingsOf(server))['notify-keyspace-events']!;
    await client
      .multi()
      .config('SET', 'notify-keyspace-events', '')
      .set('a', 1)
      .config('SET', 'notify-keyspace-events', flags)
      .exec();
    await expect(brief.feed.barrier()).rejects.toMatchObject(broken);
  });

  test('a nearly full server evicts nothing for a large backlog, then or afterwards', async () => {
    const server = await startServer(kind, {
      args: ['--repl-backlog-size', '64mb', '--maxmemory-policy', 'allkeys-lru'],
    });
    const client = server.client();
    const [value, before] = ['x'.repeat(100_000), await settingsOf(server)];
    for (let count = 0; count < 400; count++) await client.set(`key:${count}`, value);
    await client.config('SET', 'maxmemory', Math.round((await stat(server, 'used_memory')) / 0.93));
    const { context, heard, feed } = await follow(server.address);
    const rewrite = async () => {
      for (let count = 0; count < 100; count++) await client.set('key:0', value);
    };
    await rewrite();
    await feed.barrier();
    expect(heard.writes).toHaveLength(100);
    await feed.close();
    await rewrite();
    expect(context.warnings).toEqual([]);
    expect(await stat(server, 'evicted_keys')).toBe(0);
    expect(await settingsOf(server)).toEqual(before);
  });

  test("a sink's feed names written keys, and joins the stream only once for all waves", async () => {
    const server = await startServer(kind, { args: DISK_SYNCS });
    const context = feedContext();
    for (const key of ['first', 'second']) {
      await server.client().set('between', 1);
      const { heard, feed } = await follow(server.address, { role: 'sink' }, context);
      await server.client().eval("redis.call('SET', KEYS[1], 1)", 1, key);
      await feed.barrier();
      expect(heard.keys()).toEqual([key]);
      await feed.close();
    }
    expect(await stat(server, 'sync_partial_ok')).toBe(kind === 'codis' ? 1 : 0);
    expect(await stat(server, 'latest_fork_usec')).toBe(0);
  });

  test.runIf(isRedis32)('a big key that scripts write gets its commands, in order', async () => {
    const server = await startServer(kind);
    const client = server.client();
    const { context, heard, feed } = await follow(server.address);
    const push = (key: string) =>
      client.eval("redis.call('RPUSH', KEYS[1], '\"\\n') redis.call('LREM', KEYS[1], 0, 'no')", 1, key);
    feed.wantCommands(Buffer.from('queue'));
    await push('small');
    await feed.barrier();
    expect(await client.call('CLIENT', 'LIST')).not.toMatch(/flags=\w*O/);

    await waitFor(async () => {
      heard.clear();
      await push('queue');
      await feed.barrier();
      return heard.lines()[0] !== 'queue';
    });
    heard.clear();
    await Promise.all([client.lpop('queue'), push('queue'), client.rpush('queue', 'b'), push('queue')]);
    await feed.barrier();
    expect(heard.lines()).toEqual(['lpop queue', 'RPUSH queue "\n', 'rpush queue b', 'RPUSH queue "\n']);
    expect(context.warnings).toEqual([expect.stringContaining('MONITOR')]);

    await client.del('queue');
    await waitFor(async () => !/flags=\w*O/.test(String(await client.call('CLIENT', 'LIST'))));
    heard.clear();
    await push('small');
    await feed.barrier();
    expect(heard.lines().at(-1)).toBe('small');
  });

  test.runIf(isRedis32)("a script's PERSIST breaks it, and the next feed sees such writes", async () => {
    const server = await startServer(kind);
    const client = server.client();
    const persist = () => client.eval(`${HIDDEN} redis.call('PERSIST', 'session')`, 0);
    const first = await follow(server.address);
    await client.setex('session', 1000, 1);
    await client.persist('nothing');
    await first.context.remotes.withConnection(server.address, (own) => own.call(['EVAL', 'return 1', 0]));
    await first.feed.barrier();
    await persist();
    await expect(first.feed.barrier()).rejects.toMatchObject({ code: 'feed-broken' });

    await client.setex('session', 1000, 1);
    const { heard, feed } = await follow(server.address);
    await persist();
    await feed.barrier();
    expect(heard.lines()).toEqual(['PERSIST session']);
  });
});

test('streams count as written at each barrier of their slot, until the feed has changed and reported them', async () => {
  const server = await startServer('redis');
  const client = server.client();
  await client.xgroup('CREATE', 'jobs', 'workers', 0, 'MKSTREAM');
  const relay = await startRelay(server.address);
  const { heard, feed } = await follow(relay.address, {});
  let isHeld = false;
  relay.intercept(({ text }) => (!isHeld && text.startsWith('PSYNC') && (isHeld = true) ? 'hold' : 'pass'));
  const jobs = Buffer.from('jobs');
  feed.foundStreams([jobs]);
  await waitFor(() => isHeld);
  await client.set('meanwhile', 1);
  await feed.barrier([slotOfKey(jobs) + 1]);
  expect(heard.keys()).toEqual(['meanwhile']);
  await feed.barrier([slotOfKey(jobs)]);
  expect(heard.keys()).toEqual(['meanwhile', 'jobs']);

  heard.clear();
  relay.release();
  await feed.upgradeToReplication();
  expect(heard.keys()).toContain('jobs');
  heard.clear();
  // The second was read before the change.
  feed.foundStreams([jobs, Buffer.from('late')]);
  await client.xgroup('SETID', 'jobs', 'workers', '5-5');
  await feed.barrier([slotOfKey(jobs)]);
  expect(heard.lines()).toEqual(['late', 'xgroup SETID jobs workers 5-5']);
});

test('a subscriber that stalls is cut off before a nearly full server evicts', async () => {
  const server = await startServer('redis', { args: ['--maxmemory', '8mb', '--maxmemory-policy', 'allkeys-lru'] });
  const before = await settingsOf(server);
  const { feed } = await follow(server.address, {});
  const limit = Number(/pubsub (\d+)/.exec((await settingsOf(server))['client-output-buffer-limit']!)?.[1]);
  expect(limit).toBeLessThan(4 * 1024 * 1024);
  await feed.close();
  expect(await settingsOf(server)).toEqual(before);
});

test('Sentinel never learns of a feed', async () => {
  const [master, sentinel] = await Promise.all([startServer('redis'), startSentinel()]);
  await follow(master.address);
  const replica = await startReplica('redis', master);
  expect(await stat(master, 'connected_slaves')).toBe(2);
  await sentinel.client().call('SENTINEL', 'MONITOR', 'group', '127.0.0.1', portOf(master.address), 1);
  const known = async () =>
    ((await sentinel.client().call('SENTINEL', 'SLAVES', 'group')) as string[][]).map((r) => r[1]);
  await expect.poll(known).toEqual([replica.address]);
});

test('it names what to allow where PSYNC is forbidden, and tracking then goes on', async () => {
  const server = await startServer('redis');
  const before = await settingsOf(server);
  await server.client().acl('SETUSER', 'default', '-psync');
  await expect(startReplicationFeed(feedContext(), server.address, recorder())).rejects.toMatchObject({
    code: 'feed-refused',
    hint: expect.stringMatching(/\+psync/),
  });
  const { context, heard, feed } = await follow(server.address);
  await server.client().set('a', 1);
  await feed.barrier();
  expect([heard.keys(), context.warnings]).toEqual([['a'], [expect.stringContaining('PSYNC')]]);
  expect(await settingsOf(server)).toEqual(before);
});

test('a missing command is named beforehand, where tracking cannot stand in', async () => {
  const args = ['--rename-command', 'PSYNC', '', '--rename-command', 'PUBLISH', 'SAY'];
  const [whole, codis, stock] = await Promise.all([
    startServer('codis'),
    startServer('codis', { args }),
    startServer('redis', { args }),
  ]);
  const reasons = await Promise.all(
    [whole, codis, stock].map(({ address }) => whyUnfollowable(feedContext(), address)),
  );
  expect(reasons).toEqual([undefined, expect.stringContaining('PSYNC or PUBLISH'), undefined]);
  await expect(follow(codis.address)).rejects.toMatchObject({ code: 'feed-refused', message: reasons[1] });
});

test.for(KINDS)('on %s it leaves a master that only it would keep within min-slaves-to-write', async (kind) => {
  const server = await startServer(kind, { args: ['--min-slaves-to-write', '1'] });
  const replica = await startReplica(kind, server);
  const write = () => server.client().set('key', 1).catch(String);
  await expect.poll(write).toBe('OK');
  const { feed } = await follow(server.address);
  await feed.barrier();
  await replica.kill();
  await expect.poll(write).toContain('NOREPLICAS');
  await expect(feed.barrier()).rejects.toThrow('fewer replicas than min-slaves-to-write');
});
