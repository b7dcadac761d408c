/** What one run has learnt of a late write or a purge is not lost with that run. */
import { describe, expect, it, vi } from 'vitest';
import { RedisConnection } from '../../src/clients/redis.js';
import { runScripted } from '../crash/faults.js';
import { failure } from '../replication/support.js';
import { type Cluster, runInProcess, succeeded } from '../support/index.js';
import { missingThroughProxy, startCodisCluster } from './codis-support.js';
import { beforePush, fillSlots, locks, migrate, unlocks } from './moments.js';

const RESUME = ['slot-migrate', '--resume', '--json'];
const ABORT = ['slot-migrate', '--abort', '--json'];
const move = (slots: string) => ['slot-migrate', '--slots', slots, '--target', 2, '--json'];

describe('a late write that was reported', () => {
  async function start() {
    const cluster = await startCodisCluster();
    const [source, target] = cluster.servers;
    const [key] = await fillSlots(cluster, [5], 3);
    const write = () => Promise.all([source.client().set(key, 'late'), target.client().set(key, 'new')]);
    async function expectKept() {
      for (const command of [RESUME, ABORT]) expect((await cluster.cli(...command)).json.error?.code).toBe('last-copy');
      expect(await source.client().get(key)).toBe('late');
      succeeded(await cluster.cli('key', 'strays', '--drop', '--yes'));
      succeeded(await cluster.cli(...RESUME));
    }
    return { cluster, key, write, expectKept };
  }

  it('outlives a run with --allow-cross-slot that is stopped', async () => {
    const { cluster, key, write, expectKept } = await start();
    const stop = new AbortController();
    beforePush(unlocks(5), () => write().then(() => stop.abort('SIGINT')));
    const first = await runInProcess([...move('5'), '--allow-cross-slot'], { env: cluster.env, signal: stop.signal });
    expect([first.code, first.stderr]).toEqual([130, expect.stringContaining(key)]);
    await expectKept();
  });

  it('does not stop a run with --allow-cross-slot', async () => {
    const { cluster, key, write } = await start();
    beforePush(unlocks(5), write);
    succeeded(await migrate(cluster, '5', '--allow-cross-slot'));
    expect(await cluster.servers[0].client().keys('*')).toEqual([key]);
  });

  it('is kept though the target is too full to record it', async () => {
    const { cluster, write, expectKept } = await start();
    const limit = (bytes: number) => cluster.servers[1].client().config('SET', 'maxmemory', bytes);
    await cluster.servers[1].client().config('SET', 'maxmemory-policy', 'noeviction');
    beforePush(unlocks(5), write);
    const { call } = RedisConnection.prototype;
    let wasFull = false;
    vi.spyOn(RedisConnection.prototype, 'call').mockImplementation(async function (this: RedisConnection, ...args) {
      if (args[0][0] !== 'SET' || !String(args[0][2]).includes('-d-')) return call.apply(this, args);
      wasFull = (await limit(1)) === 'OK';
      return call.apply(this, args).finally(() => limit(0));
    });
    const first = await migrate(cluster, '5');
    expect(wasFull).toBe(true);
    await expectKept();
    expect(failure(first)).toEqual([1, 'late-write']);
  });
});

describe('a target that is flushed after keys were purged', () => {
  async function expectLoss(cluster: Cluster, commands: string[][]) {
    for (const command of commands) expect(failure(await cluster.cli(...command))).toEqual([1, 'keys-lost']);
    expect(succeeded(await cluster.cli(...RESUME, '--accept-loss')).stderr).toContain('are lost');
  }

  it('fails an abort that finds only switched slots', async () => {
    const cluster = await startCodisCluster();
    await fillSlots(cluster, [4, 5], 3);
    const stop = new AbortController();
    beforePush(locks(5), () => stop.abort('SIGINT'));
    expect((await runInProcess([...move('4-5'), '--batch', 1], { env: cluster.env, signal: stop.signal })).code).toBe(
      130,
    );
    await cluster.servers[1].client().flushall();
    succeeded(await cluster.cli('key', 'strays', '--return', '--yes'));
    await expectLoss(cluster, [ABORT]);
  });

  it('fails the runs after one that was killed in its purge, once the keys that the source has are back', async () => {
    const cluster = await startCodisCluster();
    const [source, target] = cluster.servers;
    const keys = await fillSlots(cluster, [5], 3);
    await cluster.proxies[0].client(3).set(keys[0], 'v');
    let hasSwitched = false;
    await runScripted(cluster, move('5'), {
      fault(effect) {
        hasSwitched ||= effect.includes('5=finished');
        return hasSwitched && effect === 'EVAL in database 3' && 'crash';
      },
    });
    expect([await source.client().exists(keys), await source.client(3).exists(keys)]).toEqual([0, 1]);
    await target.client().flushall();
    expect(failure(await cluster.cli(...RESUME))).toEqual([1, 'last-copy']);
    succeeded(await cluster.cli('key', 'strays', '--return', '--yes'));
    await expectLoss(cluster, [RESUME, ABORT]);
    expect([await missingThroughProxy(cluster, keys), await cluster.proxies[0].client(3).get(keys[0])]).toEqual([
      3,
      'v',
    ]);
  });
});
