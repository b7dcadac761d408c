/** A proxy sends a script to the group of its first key, so an untagged second key lives there too. */
import { describe, expect, it } from 'vitest';
import { slotOfKey } from '../../src/model/slots.js';
import { keyInSlot, startCluster, succeeded } from '../support/index.js';
import type { Cluster } from '../support/index.js';
import { named } from './codis-support.js';
import { beforeCommand, fillSlots, migrate, recordPushes, storesKeys } from './moments.js';
import { expectError, keepWriting } from './stock-support.js';

const PAY = "redis.call('INCR', KEYS[1]) return redis.call('INCR', KEYS[2])";
const READ = "return redis.call('GET', KEYS[2])";
const slotOf = (key: string) => slotOfKey(Buffer.from(key));

/** Pays into `balance:N` through the slots of group 1, and can tell whether each payment is still there. */
function payments(cluster: Cluster, ownedBelow: number, isUsed = (slot: number) => slot >= 0) {
  const client = cluster.proxies[0].connect();
  const accounts = named('', 200).filter((n) => slotOf(`payments:${n}`) < ownedBelow && isUsed(slotOf(`balance:${n}`)));
  const paid = new Map<string, number>();
  const call = (script: string, n: string) => client.eval(script, 2, `payments:${n}`, `balance:${n}`);
  return {
    accounts,
    async pay(turn: number) {
      const n = accounts[turn % accounts.length];
      await call(PAY, n);
      paid.set(n, (paid.get(n) ?? 0) + 1);
    },
    async expectKept() {
      const found = await Promise.all([...paid.keys()].map(async (n) => [n, Number(await call(READ, n))]));
      expect(found).toEqual([...paid]);
    },
  };
}

describe.for(['codis', 'redis'] as const)('on %s', (servers) => {
  it.for([
    ['before', []],
    ['before', ['--batch', 64]],
    ['after', []],
  ] as const)('a whole group keeps the writes of scripts that begin %s the move %j', async ([when, flags]) => {
    const cluster = await startCluster({ servers });
    await fillSlots(cluster, [0, 500, 1000], 5);
    const { pay, expectKept } = payments(cluster, 1024);
    let stop = when === 'before' ? (await pay(0), keepWriting(pay)) : undefined;
    if (when === 'after') beforeCommand(storesKeys, async () => (await pay(0), (stop = keepWriting(pay))));
    succeeded(await migrate(cluster, '0-1023', ...flags));
    expect(await stop!()).toBeGreaterThan(0);
    await expectKept();
  });

  it("a whole group takes along the keys that it holds in other groups' slots", async () => {
    const cluster = await startCluster({ servers, groups: 3, assign: { 1: '0-399', 2: '400-699', 3: '700-1023' } });
    const { accounts, pay, expectKept } = payments(cluster, 400, (slot) => slot < 400 || slot >= 700);
    expect(accounts.some((n) => slotOf(`balance:${n}`) >= 700)).toBe(true);
    const [own] = await fillSlots(cluster, [500], 1, 'of the target');
    for (const turn of accounts.keys()) await pay(turn);
    // The last half are idle during the move.
    const stop = keepWriting((turn) => pay(turn % (accounts.length >> 1)));
    const { stderr } = succeeded(await migrate(cluster, '0-399'));
    await stop();
    expect(stderr).toMatch(/copied \d+ keys of slots that group 1 did not own/);
    await expectKept();
    expect(await cluster.proxies[0].client().get(own)).toBe('of the target');
  });

  it('a stray is not copied into a slot that the target serves, where clients would see it before the switch', async () => {
    const cluster = await startCluster({ servers, assign: { 1: '0-511', 2: '512-1023' } });
    const { accounts, pay, expectKept } = payments(cluster, 512, (slot) => slot >= 512);
    const stray = `balance:${accounts[0]}`;
    const stop = (await pay(0), keepWriting(() => pay(0)));
    const result = await migrate(cluster, '0-511').finally(stop);
    expect(await cluster.proxies[0].client().get(stray)).toBeNull();
    expect(expectError(result, 1, 'cross-slot').message).toContain(stray);
    await expectKept();
  });

  it('the copy of a stray that an earlier run left does not bring back a key that a script has deleted', async () => {
    const cluster = await startCluster({ servers, groups: 3, assign: { 1: '0-511', 3: '512-1023' } });
    const { pay } = payments(cluster, 512, (slot) => slot >= 512);
    const deleted = keyInSlot(600);
    await cluster.servers[1].client().set(deleted, 'copied before an abort');
    const stop = (await pay(0), keepWriting(pay));
    expect(expectError(await migrate(cluster, '0-511').finally(stop), 1, 'cross-slot').message).toContain(deleted);
  });

  it('a stray that may be stale does not come to life on a target that serves its slot', async () => {
    const cluster = await startCluster({ servers, assign: { 1: '0-511', 2: '512-1023' } });
    const [client, stale] = [cluster.proxies[0].client(), keyInSlot(600)];
    await cluster.servers[0].client().set(stale, 'deleted long ago');
    await client.eval('return 1', 1, keyInSlot(5));
    await expect.poll(async () => (await cluster.cli('proxy', 'stats', '--json')).stdout).toContain('EVAL');
    expect(expectError(await migrate(cluster, '0-511'), 1, 'cross-slot').message).toContain(stale);
    succeeded(await migrate(cluster, '0-511', '--allow-cross-slot'));
    expect(await client.get(stale)).toBeNull();
  });

  it('a part of a group stops before its first switch, and names the keys', async () => {
    const cluster = await startCluster({ servers });
    const { pay, expectKept } = payments(cluster, 1024);
    await pay(0);
    await expect.poll(async () => (await cluster.cli('proxy', 'stats', '--json')).stdout).toContain('EVAL');
    const stop = keepWriting(pay);
    const pushes = recordPushes();
    const { message, hint } = expectError(await migrate(cluster, '0-511'), 1, 'cross-slot');
    await stop();
    expect([message, hint]).toEqual([
      expect.stringMatching(/balance:\d+/),
      expect.stringContaining('--allow-cross-slot'),
    ]);
    expect(pushes.flat().filter((route) => route.backend_addr_group_id === 2)).toEqual([]);
    await expectKept();
    const goingOn = keepWriting(pay);
    const result = await migrate(cluster, '0-511', '--allow-cross-slot');
    await goingOn();
    succeeded(result);
  });
});
