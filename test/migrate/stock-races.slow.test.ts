/** What servers and clients do by themselves in the midst of a copy must lose no key, and stop no move. */
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { connect, type Socket } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { beforeAll, beforeEach, describe, expect, it, vi } from 'vitest';
import { slotOfKey } from '../../src/model/slots.js';
import { RedisConnection } from '../../src/clients/redis.js';
import { DUMP_KEY } from '../../src/transfer/redis/key-reader.js';
import { hasValkey, keyInSlot, onCleanup, runInProcess, startCluster, succeeded } from '../support/index.js';
import { load, missingThroughProxy, named } from './codis-support.js';
import { beforeCommand, beforePush, fillSlots, interruptAt, locks, migrate, storesKeys } from './moments.js';
import { listsClientsOf } from './moments.js';
import { expectError, keepWriting, startPair } from './stock-support.js';

const { call } = RedisConnection.prototype;
type Pair = Awaited<ReturnType<typeof startPair>>;

describe('from a codis-server', () => {
  let pair: Pair;
  beforeAll(async () => void (pair = await startPair('codis', 'redis')));

  /** The scan of Redis 3.2 skips some buckets when its table begins to shrink. Which ones depends on chance. */
  function skipOnce(key: string, isDue: () => boolean) {
    const fault = { happened: false };
    vi.spyOn(RedisConnection.prototype, 'call').mockImplementation(async function (this: RedisConnection, ...args) {
      const reply: any = await call.apply(this, args);
      if (fault.happened || args[0][0] !== 'SLOTSSCAN' || this.address !== pair.source.address || !isDue())
        return reply;
      const page = reply[1].filter((name: Buffer) => String(name) !== key);
      fault.happened = page.length < reply[1].length;
      return [reply[0], page];
    });
    return fault;
  }

  it('a key that the scan of the copy skips is not lost', async () => {
    const keys = await fillSlots(pair.cluster, [0], 5);
    const fault = skipOnce(keys[0], () => true);
    const first = await migrate(pair.cluster, '0');
    expect([fault.happened, await missingThroughProxy(pair.cluster, keys)]).toEqual([true, 0]);
    expectError(first, 1, 'copy-differs');
    succeeded(await pair.cluster.cli('slot-migrate', '--resume'));
    expect(await missingThroughProxy(pair.cluster, keys)).toBe(0);
  });

  it('a key that the scan of the purge skips is not left behind', async () => {
    const keys = await fillSlots(pair.cluster, [1], 5);
    // A run that has not copied the slot has to scan it.
    const stop = new AbortController();
    beforePush(locks(1), () => stop.abort('SIGINT'));
    const args = ['slot-migrate', '--slots', 1, '--target', 2];
    expect((await runInProcess(args, { env: pair.cluster.env, signal: stop.signal })).code).toBe(130);
    const fault = skipOnce(keys[0], () => true);
    succeeded(await migrate(pair.cluster, '1'));
    expect([fault.happened, await pair.source.client().exists(...keys)]).toEqual([true, 0]);
  });

  it('hashes of a few large fields are read a few at a time', async () => {
    const keys = named(`{${keyInSlot(2)}}`, 60);
    for (const key of keys) await pair.source.client().hset(key, 'field', randomBytes(300_000));
    let [reading, most] = [0, 0];
    vi.spyOn(RedisConnection.prototype, 'call').mockImplementation(function (this: RedisConnection, ...args) {
      if (args[0][1] !== DUMP_KEY) return call.apply(this, args);
      most = Math.max(most, ++reading);
      return call.apply(this, args).finally(() => reading--);
    });
    succeeded(await migrate(pair.cluster, '2'));
    expect(await pair.target.client().exists(...keys)).toBe(keys.length);
    expect(most).toBeGreaterThan(0);
    expect(most).toBeLessThanOrEqual(32);
  });

  it('a drain leaves nothing, though it shrinks the table that it scans', async () => {
    await pair.source.client().config('SET', 'hz', 500);
    await pair.source.client().config('SET', 'activerehashing', 'no');
    const keys = named('key:', process.env.CODIS_BIN ? 100_000 : 1000);
    await load(
      pair.source,
      keys.filter((key) => slotOfKey(Buffer.from(key)) >= 3),
    );
    succeeded(await migrate(pair.cluster, '3-1023', '--batch', 1024));
    expect(await pair.source.client().dbsize()).toBe(0);
  });
});

describe('between stock servers', () => {
  let pair: Pair;
  beforeAll(async () => void (pair = await startPair('redis', 'redis')));
  beforeEach(() => Promise.all([pair.source, pair.target].map((server) => server.client().flushall())).then(() => {}));

  it('a large value that expires while it is read under the lock does not come back', async () => {
    const [key, source] = [keyInSlot(0), pair.source.client()];
    await source.set(key, 'v'.repeat(50_000));
    let isLocked = false;
    beforePush(locks(0), () => source.pexpire(key, 60_000).then(() => (isLocked = true)));
    // Stands for the end of that minute, between the look at its size and the reading of its value.
    beforeCommand(
      ([name]) => isLocked && name === 'GETRANGE',
      () => source.pexpireat(key, 1),
    );
    succeeded(await migrate(pair.cluster, '0'));
    expect(await pair.proxy.client().exists(key)).toBe(0);
  });

  it('a large value that expires while a slow target stores it is not missed there', async () => {
    const [key, source] = [keyInSlot(1), pair.source.client()];
    await source.set(key, 'v');
    let isWritten = false;
    beforePush(locks(1), () => source.set(key, 'v'.repeat(50_000), 'PX', 2500).then(() => (isWritten = true)));
    beforeCommand(
      ([name, each]) => isWritten && name === 'SET' && String(each) === key,
      () => pair.target.client().call('CLIENT', 'PAUSE', 2600),
    );
    succeeded(await migrate(pair.cluster, '1'));
  });

  it('a database whose few keys are all replaced by others, as those of jobs are, has lost nothing', async () => {
    const jobs = (first: number) => Array.from({ length: 10 }, (_, index) => keyInSlot(first + 2 * index));
    const client = pair.proxy.client(5);
    await client.mset(jobs(100).flatMap((key) => [key, 'waiting']));
    beforePush(locks(164), async () => {
      await client.del(...jobs(100));
      await client.mset(jobs(101).flatMap((key) => [key, 'waiting']));
    });
    succeeded(await migrate(pair.cluster, '100-170', '--batch', 64));
    expect([await pair.source.client(5).dbsize(), await pair.target.client(5).dbsize()]).toEqual([0, 10]);
  });
});

it.skipIf(!hasValkey)('hashes that end with their last field stop no move', async () => {
  const { cluster, source } = await startPair('valkey', 'valkey');
  const keys = await load(source, named('key:', 3000));
  const client = cluster.proxies[0].connect();
  const stop = keepWriting((turn) =>
    Promise.all(
      named(`brief:${turn}:`, 10).map((key, n) => client.call('HSETEX', key, 'PX', 20 + 40 * n, 'FIELDS', 1, 'f', 1)),
    ),
  );
  const result = await migrate(cluster, '0-511', '--rate', 3000);
  expect(await stop()).toBeGreaterThan(0);
  succeeded(result);
  expect(await missingThroughProxy(cluster, keys)).toBe(0);
});

/** Resumes a move beside a connection to the target that says nothing for 4.5 s. */
async function resumeBesideSilentConnection(firstWords: string, watch: (socket: Socket) => void) {
  const cluster = await startCluster({ servers: 'redis' });
  const target = cluster.servers[1];
  await fillSlots(cluster, [5], 2);
  await interruptAt(cluster, storesKeys, '5');
  beforeCommand(listsClientsOf(target), async () => {
    const socket = connect(target.port, '127.0.0.1').on('error', () => {});
    onCleanup(() => socket.destroy());
    watch(socket);
    await sleep(4100);
    setTimeout(() => socket.write(firstWords), 400);
  });
  succeeded(await cluster.cli('slot-migrate', '--resume'));
}

it("a resume spares a proxy's unused connection to the target that is about to send its first ping", async () => {
  let answer: Promise<unknown> | undefined;
  await resumeBesideSilentConnection('PING\r\n', (socket) => {
    answer = Promise.race([once(socket, 'data').then(String), once(socket, 'end').then(() => 'closed')]);
  });
  expect(await answer).toBe('+PONG\r\n');
});

it('closes a silent connection on which a MIGRATE begins to arrive while a resume waits for its first words', async () => {
  let closed: Promise<unknown> | undefined;
  await resumeBesideSilentConnection('SELECT 0\r\n*5\r\n$7\r\nRESTORE\r\n$100\r\nhalf a name', (socket) => {
    closed = new Promise((resolve) => socket.resume().on('close', resolve));
  });
  expect(await Promise.race([closed?.then(() => 'closed'), sleep(20_000, 'open', { ref: false })])).toBe('closed');
});
