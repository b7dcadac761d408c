/** An undo on a bad day. */
import { setTimeout } from 'node:timers/promises';
import { describe, expect, it, vi } from 'vitest';
import { LockedProduct } from '../../src/zk-store/writer.js';
import { runScripted } from '../crash/faults.js';
import {
  type Cluster,
  keyInSlot,
  snapshot,
  startDashboard,
  startRedis,
  startRelay,
  succeeded,
  waitFor,
} from '../support/index.js';
import { destinations, failure, PATIENT, productUrl, startProduct } from './support.js';

const UNDO = ['cutover', 'undo', '--yes', '--json', ...PATIENT];
const cutOver = async (cluster: Cluster, url: string, ...flags: string[]) =>
  succeeded(await cluster.cli('cutover', 'run', url, '--switch', ...PATIENT, ...flags));
const ownKeys = async (cluster: Cluster) =>
  (await Promise.all(cluster.servers.map((server) => server.client().keys('codis-admin:*')))).flat();
const owners = async (cluster: Cluster) => [
  ...new Set((await cluster.topology()).slots.map(({ group_id }) => group_id)),
];

async function startCutOver() {
  const [cluster, target] = await Promise.all([startProduct(), startRedis()]);
  await cluster.proxies[0]!.client().set(keyInSlot(1), 'value');
  await cutOver(cluster, target.address);
  return { cluster, target };
}

async function killAfterCommit(cluster: Cluster): Promise<void> {
  const killed = await runScripted(cluster, UNDO, { fault: (name) => name.startsWith('push route') && 'crash' });
  expect(killed.effects.at(-1)).toMatch(/^push route/);
}

it('leaves a big key whole when the target dies while it is sent, and replaces it when that is back', async () => {
  const [cluster, target] = await Promise.all([startProduct(), startRedis()]);
  const codis = cluster.proxies[0]!.client();
  const items = (name: string) => Array.from({ length: 30_000 }, (_, n) => `${name}:${n}`);
  await codis.rpush('queue', items('old'));
  await codis.set('blob', 'o'.repeat(5_000_000));
  const before = await snapshot(cluster);
  await cutOver(cluster, target.address);
  const client = target.client();
  await client.multi().del('queue').rpush('queue', items('new')).expire('queue', 86_400).exec();
  const relay = await startRelay(target.address, async () => {
    const lengths = cluster.servers.map(async (server) => {
      const names = await server.client().keys('*queue');
      return Promise.all(names.map((name) => server.client().llen(name)));
    });
    if ((await Promise.all(lengths)).flat().some((length) => length < 30_000)) void relay.stop();
  });
  const run = cluster.spawn(...UNDO, relay.address);
  await run.waitForStderr(/trying again/);
  run.kill('SIGINT');
  await run.done;
  expect(await ownKeys(cluster)).toContain('codis-admin:staged:key:queue');
  succeeded(await cluster.cli(...UNDO, '--discard-writes'));
  expect(await ownKeys(cluster)).toEqual([]);
  expect(await snapshot(cluster)).toEqual(before);

  await client.flushall();
  await cutOver(cluster, target.address);
  await client.multi().del('queue').rpush('queue', items('new')).expire('queue', 86_400).exec();
  await client.set('blob', 'n'.repeat(4_000_000));
  await client.sadd('members', items('member'));
  succeeded(await cluster.cli(...UNDO));
  const onTarget = [...(await snapshot([target]))].filter(([entry]) => !entry.includes('/codis-admin:'));
  expect(await snapshot(cluster)).toEqual(new Map(onTarget));
  expect(await codis.ttl('queue')).toBeGreaterThan(0);
  expect(await ownKeys(cluster)).toEqual([]);
});

it('leaves a big set whole when the target dies while it is sent', async () => {
  const [cluster, target] = await Promise.all([startProduct(), startRedis()]);
  const [key, server] = [keyInSlot(1), cluster.servers[0]!.client()];
  const members = (name: string) => Array.from({ length: 30_000 }, (_, n) => `${name}:${n}`);
  await server.sadd(key, members('old'));
  const before = await snapshot(cluster);
  await cutOver(cluster, target.address);
  await target.client().multi().del(key).sadd(key, members('new')).exec();
  const relay = await startRelay(target.address, async () => {
    const sizes = await Promise.all([server.scard(key), server.scard(`codis-admin:staged:key:${key}`)]);
    if (sizes[0] + sizes[1] > 30_000) void relay.stop();
  });
  const run = cluster.spawn(...UNDO, relay.address);
  await run.waitForStderr(/trying again/);
  run.kill('SIGINT');
  await run.done;
  succeeded(await cluster.cli(...UNDO, '--discard-writes'));
  expect(await snapshot(cluster)).toEqual(before);
});

it('brings back a big list that is written all the while', async () => {
  const [cluster, target] = await Promise.all([startProduct(), startRedis()]);
  const codis = cluster.proxies[0]!.client();
  const expected = Array.from({ length: 30_000 }, (_, n) => `old:${n}`);
  await codis.rpush('queue', expected);
  await cutOver(cluster, target.address, '--forward', target.address);
  let hasEnded = false;
  const undoing = cluster.spawn(...UNDO).done.finally(() => (hasEnded = true));
  for (let n = 0; !hasEnded; n++, await setTimeout(10)) {
    expect(await codis.rpush('queue', `new:${n}`)).toBe(expected.push(`new:${n}`));
    expect(await codis.lpop('queue')).toBe(expected.shift());
  }
  succeeded(await undoing);
  expect(await codis.lrange('queue', 0, -1)).toEqual(expected);
  expect(await ownKeys(cluster)).toEqual([]);
});

it("refuses a --database that was not the cutover's, and says that it is Codis which is full", async () => {
  const { cluster, target } = await startCutOver();
  await target.client().set('since', 1);
  expect(failure(await cluster.cli(...UNDO, '--database', 3))).toEqual([2, 'usage']);
  for (const server of cluster.servers) await server.client().config('SET', 'maxmemory', '1');
  const full = await cluster.cli(...UNDO);
  expect(failure(full)).toEqual([3, 'target-full']);
  expect(full.json.error.message).toMatch(/back: Codis/);
  expect(await destinations(cluster)).toEqual(['offline']);
});

it('asks about the keys that scripts have put outside their slots on another product', async () => {
  const [cluster, other] = await Promise.all([startProduct(), startProduct()]);
  await cutOver(cluster, productUrl(other));
  const keys = [keyInSlot(1, 'payments:'), keyInSlot(1000, 'balance:')];
  await other.proxies[0]!.client().eval("return redis.call('INCR', KEYS[2])", 2, ...keys);
  expect(failure(await cluster.cli(...UNDO))).toEqual([3, 'strays']);
  succeeded(await cluster.cli(...UNDO, '--strays', 'copy'));
  expect(await cluster.proxies[0]!.client().get(keys[1]!)).toBe('1');
});

describe('after a kill that follows the commit', () => {
  it('reports that Codis has lost its keys, until that is accepted', async () => {
    const { cluster } = await startCutOver();
    await killAfterCommit(cluster);
    await cluster.servers[0]!.client().flushall();
    for (const result of [await cluster.cli(...UNDO), await cluster.cli(...UNDO)]) {
      expect(failure(result)).toEqual([1, 'target-changed']);
      expect(result.json.error.message).toBe('Codis serves again, but Codis was flushed');
    }
    succeeded(await cluster.cli(...UNDO, '--accept-loss'));
  });

  it('does not take the keys of a product that has joined the target for its copies', async () => {
    const [{ cluster, target }, other] = await Promise.all([startCutOver(), startProduct()]);
    await killAfterCommit(cluster);
    await other.proxies[0]!.client().set('theirs', 1);
    await cutOver(other, target.address);
    expect(succeeded(await cluster.cli(...UNDO)).stderr).toContain('needs that target emptied');
    await cluster.cli('cutover', 'run', target.address, '--switch', ...PATIENT);
    expect(await target.client().get('theirs')).toBe('1');
  });
});

describe('beside a dashboard', () => {
  it('closes the slots that a killed undo has left open before it copies', async () => {
    const { cluster, target } = await startCutOver();
    await runScripted(cluster, UNDO, { fault: (name) => name.startsWith('push lock') && 'crash' });
    expect(await owners(cluster)).toEqual([1, 2]);
    await target.client().mset(Object.fromEntries(Array.from({ length: 3000 }, (_, n) => [`since:${n}`, n])));
    const run = cluster.spawn(...UNDO, '--rate', 10);
    await waitFor(async () => String(await owners(cluster)) === '0');
    run.kill('SIGINT');
    expect(failure(await run.done)[1]).toBe('interrupted');
  });

  it("closes the slots before it gives up the product's lock, for which one may be waiting", async () => {
    const { cluster } = await startCutOver();
    const [{ release }, atRelease] = [LockedProduct.prototype, new Set<number>()];
    vi.spyOn(LockedProduct.prototype, 'release').mockImplementation(async function (this: LockedProduct) {
      for (const owner of await owners(cluster)) atRelease.add(owner);
      return release.call(this);
    });
    const { code, effects } = await runScripted(cluster, UNDO, {
      fault: (name) => name.startsWith('push lock') && 'lost-request',
    }).finally(() => vi.restoreAllMocks());
    expect(effects).toContainEqual(expect.stringMatching(/^push lock/));
    expect([code, ...atRelease]).toEqual([1, 0]);
  });

  it('exits 1, and not 3, when one starts after Codis has reopened', async () => {
    const { cluster, target } = await startCutOver();
    let starting: ReturnType<typeof startDashboard> | undefined;
    // The receipts are erased between the last two uses of the product's lock.
    const relay = await startRelay(target.address, async ({ text }) => {
      if (text.includes('HDEL')) await (starting ??= startDashboard(cluster));
    });
    expect(failure(await cluster.cli(...UNDO, relay.address))).toEqual([1, 'dashboard-running']);
    await (await starting!).stop();
    succeeded(await cluster.cli(...UNDO));
  });
});
