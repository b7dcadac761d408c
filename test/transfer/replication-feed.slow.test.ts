import { describe, expect, test } from 'vitest';
import { startReplicationFeed } from '../../src/transfer/feeds/replication.js';
import { readInfo } from '../../src/remote/server-info.js';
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
import { feedContext, KINDS, recorder } from './feed-support.js';

const stat = async (server: Server, name: string) =>
  Number(new RegExp(`^${name}:(\\d+)`, 'm').exec(await server.client().info())?.[1]);

async function follow(address: string) {
  const [context, heard] = [feedContext(), recorder()];
  return { context, heard, feed: await startReplicationFeed(context, address, heard) };
}

async function startReplica(kind: ServerKind, master: Server) {
  const replica = await startServer(kind);
  await replica.client().slaveof('127.0.0.1', portOf(master.address));
  await waitFor(async () => (await replica.client().info('replication')).includes('master_link_status:up'));
  return replica;
}

describe.each(KINDS)('on %s', (kind) => {
  test('it says so before it makes a backlog, and needs no full sync once there is one', async () => {
    const server = await startServer(kind);
    const first = await follow(server.address);
    expect(first.context.warnings).toEqual([expect.stringContaining('fork')]);
    await first.feed.close();
    await server.client(3).set('early', 1);

    const { context, heard, feed } = await follow(server.address);
    expect(context.warnings).toEqual([]);
    expect(await stat(server, 'sync_full')).toBe(1);

    // The stream is already in database 3, and does not say so again.
    await server.client(3).set('before-select', 1);
    await server.client(5).set('after-select', 1);
    await feed.barrier();
    expect(heard.writes).toEqual([
      { key: 'before-select', database: undefined },
      { key: 'after-select', database: 5 },
    ]);

    await server.client().set('waited-for', 1);
    await feed.barrier();
    expect(await server.client().wait(1, 1000)).toBe(0);
    expect((await readInfo(await context.remotes.server(server.address))).replicas).toEqual([]);
  });

  test('a barrier waits for the stream, which resumes where it was cut unless the backlog has moved on', async () => {
    const server = await startServer(kind, { args: ['--repl-backlog-size', '16384'] });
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
    relay.release();
    await barrier;
    expect(heard.keys()).toEqual(['held-key']);

    let wasHalved = false;
    relay.intercept(({ text, data }) => {
      if (wasHalved || !text.includes('split-key')) return 'pass';
      wasHalved = true;
      setTimeout(relay.cutAll, 50);
      return data.subarray(0, text.indexOf('split-key') + 4);
    });
    await client.set('split-key', 1);
    await waitFor(() => heard.keys().length === 2);
    await relay.stop();
    await client.set(Buffer.from('\xff\r\nwhile-away', 'latin1'), 1);
    await relay.restart();
    await feed.barrier();
    expect(wasHalved).toBe(true);
    expect(heard.keys()).toEqual(['held-key', 'split-key', '\xff\r\nwhile-away']);

    await relay.stop();
    await waitFor(async () => (await stat(server, 'connected_slaves')) === 0);
    for (let count = 0; count < 20; count++) await client.set('large', 'x'.repeat(20_000));
    await relay.restart();
    await expect(feed.barrier()).rejects.toMatchObject({
      code: 'feed-broken',
      hint: expect.stringMatching(/repl-backlog-size/),
    });
    await expect(feed.barrier()).rejects.toMatchObject({ code: 'feed-broken' });
    expect(await stat(server, 'sync_full')).toBe(1);
  });

  test('a command that it does not know, a demotion and a restart each break it', async () => {
    const server = await startServer(kind, { args: ['--rename-command', 'INCR', 'COUNT-UP'] });
    const renamed = await follow(server.address);
    await server.client().call('COUNT-UP', 'counter');
    await expect(renamed.feed.barrier()).rejects.toMatchObject({
      code: 'unknown-write',
      message: expect.stringMatching(/COUNT-UP/),
    });

    const restarted = await follow(server.address);
    await server.restart();
    await expect(restarted.feed.barrier()).rejects.toMatchObject({ code: 'feed-broken' });

    const demoted = await follow(server.address);
    await server.client().slaveof('127.0.0.1', portOf((await startServer(kind)).address));
    await expect(demoted.feed.barrier()).rejects.toMatchObject({ code: 'feed-broken' });
  });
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

test('it names what to allow where PSYNC is forbidden', async () => {
  const server = await startServer('redis');
  await server.client().acl('SETUSER', 'default', '-psync');
  await expect(follow(server.address)).rejects.toMatchObject({
    code: 'feed-refused',
    hint: expect.stringMatching(/\+psync/),
  });
});

test('it warns that it counts for min-slaves-to-write', async () => {
  const server = await startServer('redis', { args: ['--min-replicas-to-write', '1'] });
  expect((await follow(server.address)).context.warnings).toContainEqual(
    expect.stringContaining('min-slaves-to-write'),
  );
});

describe.runIf(hasRealCodis)('scripts on codis-server', () => {
  const INCREMENT = "return redis.call('INCR', 'counter')";
  const replicatesEffects = (server: Server) =>
    server
      .client()
      .eval('redis.set_repl(redis.REPL_ALL)', 0)
      .then(
        () => true,
        () => false,
      );

  test('they are replicated as writes until the last feed has closed', async () => {
    const server = await startServer('codis');
    const [first, second] = [await follow(server.address), await follow(server.address)];
    await first.feed.close();
    expect(await replicatesEffects(server)).toBe(true);
    await second.feed.close();
    expect(await replicatesEffects(server)).toBe(false);
  });

  test('without DEBUG, the first one that writes breaks the feed', async () => {
    const server = await startServer('codis', { args: ['--rename-command', 'DEBUG', ''] });
    const { feed } = await follow(server.address);
    await server.client().eval('return 1', 0);
    await feed.barrier();
    await server.client().eval(INCREMENT, 0);
    await expect(feed.barrier()).rejects.toMatchObject({ code: 'unknown-write' });
  });

  test('one in a slot under a semi-async move ends the feed, and leaves no replica stuck in a transaction', async () => {
    const server = await startServer('codis');
    const replica = await startReplica('codis', server);
    const { feed } = await follow(server.address);
    await server.client().set('counter', 0);
    await server.client().call('SLOTSMGRT-EXEC-WRAPPER', 'counter', 'EVAL', INCREMENT, 0);
    await server.client().set('later', 1);
    await expect.poll(() => replica.client().get('later')).toBe('1');
    expect(await replicatesEffects(server)).toBe(false);
    await expect(feed.barrier()).rejects.toMatchObject({ code: 'unknown-write' });
  });
});
