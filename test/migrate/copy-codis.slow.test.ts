/** The default way between codis-servers: copy, compare, switch and purge, wave by wave. */
import { describe, expect, it, vi } from 'vitest';
import { failed } from '../../src/model/errors.js';
import { slotOfKey, slotRange } from '../../src/model/slots.js';
import { ServerSource } from '../../src/transfer/redis/server-source.js';
import { addReplica } from '../replication/support.js';
import {
  expectKeysInPlace,
  hasRealCodis,
  hasRedis8,
  keyInSlot,
  loadMixedKeys,
  runInProcess,
  snapshot,
  succeeded,
} from '../support/index.js';
import type { Cluster } from '../support/index.js';
import { load, missingThroughProxy, named, startCodisCluster } from './codis-support.js';
import { beforeCommand, beforePush, fillSlots, interruptAt, locks, migrate, storesKeys, unlocks } from './moments.js';
import { callsOf, expectError, startPair } from './stock-support.js';

async function start() {
  const cluster = await startCodisCluster();
  const [source, target] = cluster.servers;
  return { cluster, source, target, proxy: cluster.proxies[0] };
}

const usersKeys = async (server: Cluster['servers'][number]) =>
  (await server.connect().keys('*')).filter((key) => !key.startsWith('codis-admin:'));

it('copies by default, and the source shrinks wave by wave', async () => {
  const { cluster, source, target } = await start();
  const keys = await fillSlots(cluster, slotRange(0, 3), 10);
  let counts: number[] = [];
  beforePush(locks(2), async () => (counts = [(await usersKeys(source)).length, (await usersKeys(target)).length]));
  expect(succeeded(await migrate(cluster, '0-3', '--batch', 1)).json.moved).toMatchObject({ slots: 4, keys: 40 });
  expect(counts).toEqual([20, 30]);
  expect(await source.client().info('commandstats')).not.toMatch(/slotsmgrt/);
  expect([await missingThroughProxy(cluster, keys), await target.client().dbsize()]).toEqual([0, 40]);
});

it('keeps the writes of scripts that begin after the move has, whose first key does not exist', async () => {
  const { cluster, source, proxy } = await start();
  const tags = named('u', 3000);
  await load(
    source,
    tags.map((tag) => `{${tag}}:balance`),
    '0',
  );
  const client = proxy.connect();
  const script = "return redis.call('INCRBY', KEYS[2], 1)";
  const payAll = async () => {
    for (let at = 0; at < tags.length; at += 20) {
      await Promise.all(
        tags.slice(at, at + 20).map((tag) => client.eval(script, 2, `{${tag}}:lock`, `{${tag}}:balance`)),
      );
    }
  };
  let paying: Promise<void> | undefined;
  beforeCommand(storesKeys, () => void (paying = payAll()));
  succeeded(await migrate(cluster, '0-511'));
  await paying;
  expect(new Set(await client.mget(tags.map((tag) => `{${tag}}:balance`)))).toEqual(new Set(['1']));
});

it('loses nothing when a target with no replica restarts as the first keys arrive', async () => {
  const { cluster, target, proxy } = await start();
  await loadMixedKeys(proxy, 2000);
  const before = await snapshot(cluster);
  beforePush(locks(0), () => target.restart());
  expect(succeeded(await migrate(cluster, '0-127')).stderr).toContain('starting the copy again');
  await expectKeysInPlace(cluster, before);
});

describe('a copy that someone changes on the target', () => {
  it.for([
    ['value', 'value', ['SET', 'string', 'other']],
    ['field', 'value', ['HSET', 'hash', 'f', 'other']],
    ['TTL', 'TTL', ['EXPIRE', 'string', 500]],
    ['longer TTL', 'TTL', ['EXPIRE', 'hash', 9000]],
  ] as const)('in its %s stops the move, with the source intact', async ([, what, [command, name, ...args]]) => {
    const { cluster, source, target } = await start();
    const tag = `{${keyInSlot(5)}}`;
    await source.client().set(`${tag}string`, 'v');
    await source.client().hset(`${tag}hash`, 'f', 'v');
    await source.client().expire(`${tag}hash`, 5000);
    const before = await snapshot(cluster);
    beforePush(locks(5), () => target.client().call(command, tag + name, ...args));
    expect(expectError(await migrate(cluster, '5'), 1, 'copy-differs').message).toContain(`another ${what} for key`);
    succeeded(await migrate(cluster, '5'));
    await expectKeysInPlace(cluster, before);
  });
});

describe('a target that loses the waves that it has taken over', () => {
  it.for(['during the run', 'between two runs'])('%s fails every run until --accept-loss', async (when) => {
    const { cluster, target } = await start();
    const keys = await fillSlots(cluster, slotRange(0, 3), 10);
    const stop = new AbortController();
    beforePush(locks(2), () => (when === 'during the run' ? target.client().flushall() : stop.abort('SIGINT')));
    const args = ['slot-migrate', '--slots', '0-3', '--target', 2, '--batch', 1, '--json'];
    const first = await runInProcess(args, { env: cluster.env, signal: stop.signal });
    if (when === 'during the run') expect(expectError(first, 1, 'keys-lost').hint).toContain('--accept-loss');
    else {
      // The third wave has switched. Its leftovers are the last copies, and the operator brings them back.
      expect(first.code).toBe(130);
      await target.client().flushall();
      succeeded(await cluster.cli('key', 'strays', '--return', '--yes'));
    }
    for (const again of [args, ['slot-migrate', '--resume', '--json'], ['slot-migrate', '--abort', '--json']]) {
      expect(expectError(await cluster.cli(...again), 1, 'keys-lost').message).toContain('2 slots (0-1)');
    }
    expect(succeeded(await cluster.cli(...args, '--accept-loss')).stderr).toContain('are lost');
    expect(await missingThroughProxy(cluster, keys)).toBe(20);
  });
});

it('takes a failover of the target between two runs for no loss', async () => {
  const { cluster } = await start();
  const replica = await addReplica(cluster, 'codis', 2);
  const keys = await fillSlots(cluster, slotRange(0, 3), 10);
  const stop = new AbortController();
  beforePush(locks(2), () => stop.abort('SIGINT'));
  const args = ['slot-migrate', '--slots', '0-3', '--target', 2, '--batch', 1];
  expect((await runInProcess(args, { env: cluster.env, signal: stop.signal })).code).toBe(130);
  succeeded(await cluster.cli('server', 'promote', replica.address, '--yes'));
  succeeded(await cluster.cli(...args));
  expect(await missingThroughProxy(cluster, keys)).toBe(0);
});

it('drops its copies when it is stopped, since a dashboard would bring them to life', async () => {
  const { cluster, source, target } = await start();
  const keys = await fillSlots(cluster, [5], 10);
  await interruptAt(cluster, storesKeys, '5');
  expect([await callsOf(target, 'del'), await usersKeys(target)]).toEqual([expect.toSatisfy((n) => n > 1), []]);
  expect(await source.client().exists(...keys)).toBe(10);
  succeeded(await cluster.cli('slot-migrate', '--resume'));
  expect(await missingThroughProxy(cluster, keys)).toBe(0);
});

describe('a write that reaches the source after the switch', () => {
  const deletesOn =
    (server: { address: string }) =>
    ([name, script]: readonly unknown[], address: string) =>
      name === 'EVAL' && String(script).includes("call('DEL'") && address === server.address;

  it('is carried over if the target has not been written since', async () => {
    const { cluster, source, proxy } = await start();
    const [changed, deleted] = await fillSlots(cluster, [5], 3);
    const added = `{${changed}}new`;
    beforePush(unlocks(5), async () => {
      await source.client().mset(changed, 'late', added, 'late');
      await source.client().del(deleted);
    });
    succeeded(await migrate(cluster, '5'));
    expect(await proxy.client().mget(changed, deleted, added)).toEqual(['late', null, 'late']);
    expect(await source.client().dbsize()).toBe(0);
  });

  it('is kept and named otherwise, and no later run deletes it', async () => {
    const { cluster, source, target } = await start();
    const [key] = await fillSlots(cluster, [5], 3);
    beforePush(unlocks(5), () => Promise.all([source.client().set(key, 'late'), target.client().set(key, 'new')]));
    expect(expectError(await migrate(cluster, '5'), 1, 'late-write').message).toContain(key);
    expect((await migrate(cluster, '5')).json.error.code).toBe('last-copy');
    expect(await Promise.all([source, target].map((server) => server.client().get(key)))).toEqual(['late', 'new']);
    succeeded(await cluster.cli('key', 'strays', '--drop', '--yes'));
    succeeded(await migrate(cluster, '5'));
  });

  it('is named though the look at it fails', async () => {
    const { cluster, source, target } = await start();
    const [key] = await fillSlots(cluster, [5], 3);
    let look;
    beforePush(unlocks(5), () => {
      look = vi.spyOn(ServerSource.prototype, 'notExpired').mockRejectedValueOnce(failed('server-unreachable', 'cut'));
      return Promise.all([source.client().set(key, 'late'), target.client().set(key, 'new')]);
    });
    expect(expectError(await migrate(cluster, '5'), 1, 'late-write').message).toContain(key);
    expect(look.mock.settledResults[0].type).toBe('rejected');
    expect((await migrate(cluster, '5')).json.error.code).toBe('last-copy');
    expect(await source.client().get(key)).toBe('late');
  });

  it.skipIf(!hasRedis8)('is not taken for the expiry of a field', async () => {
    const { cluster, source, proxy } = await startPair('redis8', 'redis8');
    const [key, expiring] = [keyInSlot(5, 'a'), keyInSlot(5, 'b')];
    await Promise.all([key, expiring].map((name) => proxy.client().hset(name, 'field', 'old')));
    await source.client().call('HEXPIRE', expiring, 3600, 'FIELDS', 1, 'field');
    beforeCommand(deletesOn(source), () => source.client().hset(key, 'field', 'late'));
    expect(expectError(await migrate(cluster, '5'), 1, 'late-write').message).toContain(key);
    expect(await source.client().hget(key, 'field')).toBe('late');
  });

  it('is not purged, though it lands between the look and the deletion', async () => {
    const { cluster, source } = await start();
    const [key] = await fillSlots(cluster, [5], 3);
    beforeCommand(deletesOn(source), () => source.client().set(key, 'late'));
    expect(expectError(await migrate(cluster, '5'), 1, 'late-write').message).toContain(key);
    expect(await usersKeys(source)).toEqual([key]);
  });
});

it('locks again when someone has unlocked the wave', async () => {
  const { cluster, proxy } = await start();
  const [key] = await fillSlots(cluster, [5], 1);
  const route = (await proxy.routes())[slotOfKey(Buffer.from(key))];
  let isLocked = false;
  beforePush(locks(5), () => (isLocked = true));
  beforeCommand(
    (args) => isLocked && args[0] === 'INFO',
    () => proxy.put('fillslots', [route]),
  );
  const { stderr } = succeeded(await migrate(cluster, '5', '--verbose'));
  expect(stderr).toContain('someone else has unlocked the slots');
  expect(await proxy.client().get(key)).toBe('v');
});

it.runIf(hasRealCodis)(
  'does not switch to a group whose replica has dropped the copies for lack of memory',
  async () => {
    const { cluster, source } = await start();
    const replica = await addReplica(cluster, 'codis', 2);
    await replica.client().config('SET', 'maxmemory', '6mb');
    const keys = await load(source, named(`{${keyInSlot(0)}}`, 1000), 'x'.repeat(10_000));
    expect((await migrate(cluster, '0')).json.error).toMatchObject({
      code: 'target-full',
      message: expect.stringContaining(replica.address),
    });
    expect((await usersKeys(source)).length).toBe(1000);

    succeeded(await cluster.cli('server', 'config', 'set', 'maxmemory', 0, '--server', replica.address, '--yes'));
    succeeded(await migrate(cluster, '0'));
    expect([await missingThroughProxy(cluster, keys), await replica.client().exists(keys)]).toEqual([0, 1000]);
  },
);
