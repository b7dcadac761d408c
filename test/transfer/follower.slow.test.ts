/** A copy whose source is written faster than it can follow. */
import { afterEach, beforeAll, expect, it, onTestFinished, vi } from 'vitest';
import { BigKeyCopy } from '../../src/transfer/big-keys/big-key-copy.js';
import type { Destination } from '../../src/transfer/destination.js';
import { Follower, type FollowerOptions } from '../../src/transfer/follower.js';
import { readTraits } from '../../src/transfer/server-traits.js';
import { Meter } from '../../src/live/meter.js';
import { slotOfKey } from '../../src/model/slots.js';
import { Remotes } from '../../src/remote/remotes.js';
import { load, named } from '../migrate/codis-support.js';
import { keyInSlot, onCleanup, type Server, startRedis } from '../support/index.js';

const TIMEOUT_MS = 30_000;
const [quiet, busy] = [keyInSlot(1), keyInSlot(2)];
let source: Server;
let target: Server;

beforeAll(async () => void ([source, target] = await Promise.all([startRedis(), startRedis()])));
afterEach(() => Promise.all([source, target].map((server) => server.client().flushall())));

/** `beforeStore` runs before each batch is stored, so that the writes keep pace with the copy on any machine. */
async function follow(
  options: Pick<FollowerOptions, 'whenBehind' | 'logBytes' | 'silentStreams'>,
  beforeStore: () => unknown,
  signal = new AbortController().signal,
) {
  const remotes = new Remotes({ auth: '' }, TIMEOUT_MS);
  onCleanup(() => remotes.close());
  const connection = await remotes.connect(target.address);
  const traits = await readTraits(connection);
  const destination: Destination = {
    name: 'the target',
    send: async (database, commands) => {
      await beforeStore();
      return Promise.all(commands.map((command) => connection.callIn(database, command)));
    },
    deleteKeys: async (database, keys) => void (await connection.callIn(database, ['DEL', ...keys])),
    deleteMembers: () => Promise.reject(new Error('no key is big')),
    traitsFor: () => traits,
  };
  const report = { note() {}, warn() {}, detail() {}, progress() {} };
  const context = { settings: { timeoutMs: TIMEOUT_MS } as any, remotes, report, signal, meter: new Meter(report) };
  const routes = [{ slots: [1, 2], destination }];
  const follower = await Follower.start(context, { source: source.address, routes, logBytes: 200_000, ...options });
  onCleanup(() => follower.close());
  return follower;
}

function flood() {
  let round = 0;
  return () => load(source, named(`{${busy}}${round++}:`, 3000));
}

it('gives up the slot whose writes overflow its log, and finishes the other', async () => {
  await load(source, named(`{${quiet}}`, 5000));
  const follower = await follow({ whenBehind: 'narrow' }, flood());
  await follower.copyAll();
  await follower.catchUp();
  expect(await follower.drain([1], Infinity)).toBe(true);
  expect([follower.follows([2]), follower.pendingKeys(), await follower.drain([2], Infinity)]).toEqual([
    false,
    0,
    false,
  ]);
  expect((await target.client().keysBuffer('*')).filter((key) => slotOfKey(key) === 1)).toHaveLength(5000);
});

it('says that it cannot converge, with both rates, if it must follow every slot', async () => {
  await load(source, named(`{${quiet}}`, 5000));
  const follower = await follow({ whenBehind: 'fail' }, flood());
  await expect(follower.copyAll().then(() => follower.catchUp())).rejects.toMatchObject({
    code: 'move-stalled',
    message: expect.stringMatching(/[1-9][\d,]* keys\/s are written, and [1-9][\d,]* keys\/s can be copied/),
    hint: expect.stringContaining('quieter time'),
  });
});

it('stops on a signal within a few batches, however much is left to copy again', async () => {
  const stop = new AbortController();
  let batches = 0;
  const follower = await follow(
    { whenBehind: 'narrow', logBytes: 1e8 },
    () => (batches++, stop.abort('SIGINT')),
    stop.signal,
  );
  await load(source, named(`{${busy}}`, 50_000));
  await follower.barrier();
  await expect(follower.catchUp()).rejects.toMatchObject({ code: 'interrupted' });
  expect(batches).toBeLessThanOrEqual(12);
});

it("leaves this tool's own keys alone on both sides", async () => {
  const [scanned, written] = ['a', 'b'].map((name) => `codis-admin:receipt:{${quiet}}${name}`);
  await source.client().set(scanned, 'of the source');
  await target.client().set(written, 'of the target');
  const follower = await follow({ whenBehind: 'fail' }, () => {});
  await follower.copyAll();
  await source.client().multi().set(written, 1).del(written).exec();
  expect(await follower.drain([1], Infinity)).toBe(true);
  expect(await target.client().keys('*')).toEqual([written]);
});

it('takes one step at a time on a big key that it finds among many written keys', async () => {
  const follower = await follow({ whenBehind: 'fail', logBytes: 1e8 }, () => {});
  await follower.copyAll();
  await source.client().sadd(quiet, named('member:', 60_000));
  await load(source, named(`{${busy}}`, 20_000));
  await follower.barrier();
  const { step } = BigKeyCopy.prototype;
  let [running, most] = [0, 0];
  vi.spyOn(BigKeyCopy.prototype, 'step').mockImplementation(function (this: BigKeyCopy) {
    most = Math.max(most, ++running);
    return step.call(this).finally(() => running--);
  });
  await follower.catchUp().finally(() => vi.restoreAllMocks());
  expect([most, await target.client().scard(quiet)]).toEqual([1, 60_000]);
});

it.for(['the scan', 'a write'])('thins its log during the pass over a big key that %s finds', async (finder) => {
  const addBigKey = () => source.client().sadd(quiet, named('member:', 60_000));
  if (finder === 'the scan') await addBigKey();
  const follower = await follow({ whenBehind: 'fail', logBytes: 100_000 }, () => {});
  const { step } = BigKeyCopy.prototype;
  let written = 0;
  vi.spyOn(BigKeyCopy.prototype, 'step').mockImplementation(async function (this: BigKeyCopy) {
    await load(source, named(`{${busy}}${written}:`, 300));
    written += 300;
    await follower.barrier();
    return step.call(this);
  });
  onTestFinished(() => void vi.restoreAllMocks());
  await follower.copyAll();
  if (finder === 'a write') await addBigKey().then(() => follower.barrier());
  await follower.catchUp();
  expect(await follower.drain([1, 2], Infinity)).toBe(true);
  // The log holds about 1,000.
  expect(written).toBeGreaterThan(1400);
  expect([await target.client().scard(quiet), await target.client().dbsize()]).toEqual([60_000, written + 1]);
});

it('leaves no idle stream to be copied under the lock, once there are many', async () => {
  await Promise.all(named(`{${quiet}}`, 30).map((key) => source.client().xadd(key, '*', 'field', 'value')));
  let stores = 0;
  const follower = await follow({ whenBehind: 'fail', silentStreams: 20 }, () => stores++);
  await follower.copyAll();
  await follower.catchUp();
  stores = 0;
  expect([await follower.drain([1], Infinity), stores, await target.client().dbsize()]).toEqual([true, 0, 30]);
});
