/** A move takes shortcuts by what it remembers of its source. None may hide a write, or a loss on the target. */
import { expect, it, vi } from 'vitest';
import { GroupSink } from '../../src/migrate/copy/sink.js';
import { CopyState } from '../../src/transfer/copy-state.js';
import { keyInSlot, type Server, succeeded } from '../support/index.js';
import { load, named, startCodisCluster } from './codis-support.js';
import { beforePush, locks, migrate, unlocks } from './moments.js';
import { expectError, startPair } from './stock-support.js';

const TAG = `{${keyInSlot(5)}}`;
const { copy, scan } = GroupSink.prototype;

/** Runs `act` once the first keys are on the target, and lets the feed report its writes before the move goes on. */
function afterFirstCopy(act: () => Promise<unknown>) {
  vi.spyOn(GroupSink.prototype, 'copy').mockImplementationOnce(async function (this: GroupSink, ...args) {
    const result = await copy.apply(this, args);
    await act();
    await args[0].barrier();
    return result;
  });
}

/** Writes more names than a move remembers, so that it stops following the slot. */
async function overrun(source: Server) {
  for (const name of named(`${TAG}${'n'.repeat(100_000)}`, 180)) {
    await source.client().set(name, '');
    await source.client().del(name);
  }
}

it('a key that is deleted while writes overrun its slot stays deleted, though a new key evens the count', async () => {
  const cluster = await startCodisCluster();
  const [source, target] = cluster.servers;
  const [deleted] = await load(source, named(TAG, 10));
  const stale = vi.spyOn(CopyState.prototype, 'markBusiestSlotsStale');
  afterFirstCopy(() =>
    source
      .client()
      .del(deleted)
      .then(() => overrun(source)),
  );
  vi.spyOn(GroupSink.prototype, 'scan').mockImplementationOnce(async function* (this: GroupSink, ...args) {
    await source.client().set(`${TAG}new`, 'v');
    yield* scan.apply(this, args);
  });

  succeeded(await migrate(cluster, '5', '--timeout', '30s'));
  expect(stale).toHaveBeenCalled();
  expect(await target.client().mget(deleted, `${TAG}new`)).toEqual([null, 'v']);
});

it("a stream's groups are followed though the engine has only compared it, as after a worker thread's copy", async () => {
  const { cluster, source, target } = await startPair('redis', 'redis');
  await load(source, named(TAG, 10));
  const stream = `${TAG}stream`;
  const stale = vi.spyOn(CopyState.prototype, 'markBusiestSlotsStale');
  afterFirstCopy(async () => {
    await source.client().xadd(stream, '1-1', 'field', 'value');
    await source.client().xgroup('CREATE', stream, 'group', 0);
    await source.client().xgroup('CREATECONSUMER', stream, 'group', 'consumer');
    await target.client().restore(stream, 0, await source.client().dumpBuffer(stream));
    await overrun(source);
  });
  beforePush(locks(5), () => source.client().xreadgroup('GROUP', 'group', 'consumer', 'STREAMS', stream, '>'));

  succeeded(await migrate(cluster, '5', '--timeout', '30s'));
  expect(stale).toHaveBeenCalled();
  expect(await target.client().xpending(stream, 'group')).toEqual([1, '1-1', '1-1', [['consumer', '1']]]);
});

it('keeps the last copies of a slot that has vanished from the target, though one of its keys was deleted', async () => {
  const cluster = await startCodisCluster();
  const [source, target] = cluster.servers;
  const [deleted, ...keys] = await load(source, named(TAG, 100));
  afterFirstCopy(() => source.client().del(deleted));
  beforePush(unlocks(5), () => target.client().del(keys));

  expectError(await migrate(cluster, '5'), 1, 'last-copy');
  expect(await source.client().exists(keys)).toBe(keys.length);
});
