/** Ways in which a move between codis-servers can lose a key or a write with no failover. */
import { setTimeout as sleep } from 'node:timers/promises';
import { afterEach, describe, expect, it } from 'vitest';
import { unfinishedSlots } from '../../src/model/moves.js';
import { slotOfKey } from '../../src/model/slots.js';
import { runScripted } from '../crash/faults.js';
import { failure } from '../replication/support.js';
import { keyInSlot, runInProcess, stopAll, succeeded, waitFor } from '../support/index.js';
import { clusterWithRelayedTarget, isAsyncBatch, load, named } from './codis-support.js';
import { nthBatch, startCodisCluster } from './codis-support.js';
import { beforeCommand, beforePush, fillSlots, locks, sendSlots, SEMI_ASYNC } from './moments.js';

afterEach(stopAll);

const LAST_MOMENT = '9223372036854775807';
const inSlots = (keys: string[], last: number) => keys.filter((key) => slotOfKey(Buffer.from(key)) <= last);

describe('a request that waits in a proxy keeps the forwarder that it began with', () => {
  it('so a script that waits for the lock of a sync wave is run in sync', async () => {
    const cluster = await startCodisCluster();
    const client = cluster.proxies[0].client();
    const [absent, counter] = ['absent', 'counter'].map((name) => `{${keyInSlot(5)}}${name}`);
    await client.set(counter, 41);
    let inFlight: Promise<unknown> | undefined;
    let reply: Promise<unknown> | undefined;
    // The lock waits for a request in flight, and the script comes meanwhile.
    beforePush(locks(5), async () => {
      await cluster.servers[0].client().client('PAUSE', 800);
      inFlight = cluster.proxies[0].connect().get(counter);
      await sleep(200);
      reply = sleep(200).then(() => client.eval("return redis.call('INCR', KEYS[2])", 2, absent, counter));
    });
    succeeded(await sendSlots(cluster, '5', '--method', 'sync'));
    await inFlight;
    expect([await reply, await client.get(counter)]).toEqual([42, '42']);
  });

  it.for(['stalls', 'breaks'])('so a DEL that waits for a batch that %s must leave no copy', async (fault) => {
    const { cluster, relay, client } = await clusterWithRelayedTarget();
    const [doomed, kept] = await fillSlots(cluster, [5], 2);
    let transfer: number | undefined;
    let deleted: Promise<number> | undefined;
    beforeCommand(isAsyncBatch, () =>
      relay.intercept(async ({ from, text, connection }) => {
        if (transfer === undefined && /RESTORE/i.test(text)) transfer = connection;
        if (connection !== transfer || from !== 'server') return 'pass';
        deleted ??= client.del(doomed);
        await sleep(200);
        return fault === 'stalls' ? 'hold' : 'cut';
      }),
    );
    // Gives the DEL its turn before the wave is finished in sync.
    beforePush(
      ([route]) => transfer !== undefined && !route.locked,
      () => beforeCommand(nthBatch(1), () => deleted),
    );
    succeeded(await sendSlots(cluster, '5', '--timeout', '2s'));
    expect([await deleted, await client.mget(doomed, kept)]).toEqual([1, [null, 'v']]);
  });
});

it('semi-async warns before the next wave when clients begin to use scripts', async () => {
  const cluster = await startCodisCluster();
  const keys = await fillSlots(cluster, [4, 5], 2);
  const client = cluster.proxies[0].client();
  // A proxy publishes a connection's counts only with a later command.
  const isCounted = async () => JSON.stringify(await cluster.proxies[0].stats()).includes('EVAL');
  beforeCommand(nthBatch(1), () => waitFor(() => client.eval('return 1', 1, keys[0]).then(isCounted)));
  const { stderr } = succeeded(await sendSlots(cluster, '4-5', '--batch', 1));
  expect(stderr).toMatch(/warning: clients use EVAL/);
  expect(await cluster.servers[1].client().exists(keys)).toBe(keys.length);
});

describe('an expiry so late that the target would overflow it', () => {
  it.for([
    ['semi-async', 'before', []],
    ['sync', 'before', []],
    ['semi-async', 'during', []],
    ['semi-async', 'before', ['--rename-command', 'EVAL', '']],
  ] as const)('is kept by %s when set %s the move, on servers with %j', async ([method, when, serverArgs]) => {
    const { cluster, target, relay, client } = await clusterWithRelayedTarget(serverArgs);
    const keys = await fillSlots(cluster, [4, 5], 10);
    const expire = () => Promise.all(keys.map((key) => client.pexpireat(key, LAST_MOMENT)));
    // The overflow needs a millisecond in transit.
    relay.intercept(({ text }) => (/RESTORE/i.test(text) ? sleep(5) : undefined));
    if (when === 'before') await expire();
    else beforeCommand(([name]) => name === 'SLOTSSCAN', expire);
    // A client's request makes the proxy move its key.
    if (method === 'sync')
      beforeCommand(
        ([name]) => name === 'SLOTSMGRTTAGONE',
        () => client.get(keys[15]),
      );
    succeeded(await sendSlots(cluster, '4-5', '--method', method));
    await sleep(500);
    expect(await target.client().exists(keys)).toBe(keys.length);
    expect(Number(await target.client().pttl(keys[0]))).toBeGreaterThan(9e18);
  });

  it('is kept when a semi-async wave is killed, and a resync turns its routes to sync', async () => {
    const { cluster, relay, client } = await clusterWithRelayedTarget([]);
    const keys = await fillSlots(cluster, [5], 5);
    await Promise.all(keys.map((key) => client.pexpireat(key, LAST_MOMENT)));
    relay.intercept(({ text }) => (/RESTORE/i.test(text) ? sleep(5) : undefined));
    const { effects } = await runScripted(cluster, ['slot-migrate', '--slots', 5, '--target', 2, ...SEMI_ASYNC], {
      fault: (effect) => effect === 'store 5=migrating' && 'crash',
    });
    expect(effects.at(-1)).toBe('store 5=migrating');
    succeeded(await cluster.cli('proxy', 'resync'));
    expect(await client.mget(keys)).toEqual(keys.map(() => 'v'));
  });
});

it('a target with an append-only file gets the command that fixes its expiries', async () => {
  const cluster = await startCodisCluster({ serverArgs: ['--appendonly', 'yes'] });
  await cluster.proxies[0].client().set(keyInSlot(5), 'v', 'EX', 1000);
  expect(succeeded(await sendSlots(cluster, '5')).stderr).toContain(`-p ${cluster.servers[1].port} BGREWRITEAOF`);
});

describe('what the target holds is compared with what the source held', () => {
  it.for(['flush', 'delete', 'restart'] as const)('so a %s on the target never ends in exit 0', async (fault) => {
    const cluster = await startCodisCluster();
    const [source, target] = cluster.servers;
    const keys = await load(source, inSlots(named('k', 20_000), 7));
    let lost = 0;
    let restart: Promise<unknown> | undefined;
    beforeCommand(nthBatch(2), async () => {
      const arrived = await target.client().keys('*');
      lost = arrived.length;
      if (fault === 'restart') await (restart = target.restart());
      else await (fault === 'flush' ? target.client().flushall() : target.client().del(arrived));
    });
    let result = await sendSlots(cluster, '0-7', '--batch', 2);
    // A target that is still down cannot be counted, so the next run does that.
    if (restart && result.json.error?.code === 'server-unreachable') {
      await restart;
      result = await cluster.cli('slot-migrate', '--resume', '--json');
    }
    expect(failure(result)).toEqual([1, 'keys-lost']);
    expect(result.json.error.message).toContain(`${lost} keys`);
    expect(failure(await cluster.cli('slot-migrate', '--resume', '--json'))).toEqual([1, 'keys-lost']);
    succeeded(await cluster.cli('slot-migrate', '--resume', '--accept-loss'));
    expect(await target.client().exists(keys)).toBe(keys.length - lost);
  });

  it.for([20, 2])('also of %i keys, beside a stalled batch that has 5 on both servers', async (lost) => {
    const { cluster, target, relay } = await clusterWithRelayedTarget();
    await fillSlots(cluster, [4], lost);
    await fillSlots(cluster, [5], 5);
    let transfer: number | undefined;
    beforeCommand(nthBatch(2), async () => {
      // However long the restart takes, the move learns of it only once the batch is on its way.
      beforeCommand(
        (_, address) => address === relay.address,
        () => waitFor(() => transfer !== undefined),
      );
      await target.restart();
      relay.intercept(({ from, text, connection }) => {
        if (transfer === undefined && /RESTORE/i.test(text)) transfer = connection;
        return connection === transfer && from === 'server' ? 'hold' : 'pass';
      });
    });
    const result = await sendSlots(cluster, '4-5', '--batch', 1, '--timeout', '2s');
    expect(transfer).toBeDefined();
    expect(failure(result)).toEqual([1, 'keys-lost']);
    expect(result.json.error.message).toContain(`lacks ${lost} keys`);
  });

  it.for(['flush', 'restart'] as const)('also after a %s while no run was there to see it', async (fault) => {
    const cluster = await startCodisCluster();
    const keys = await load(cluster.servers[0], inSlots(named('k', 20_000), 7));
    const target = cluster.servers[1];
    beforePush(
      ([route]) => route.id === 4,
      () => cluster.proxies[0].kill(),
    );
    expect((await sendSlots(cluster, '0-7', '--batch', 2)).code).toBe(1);
    await cluster.proxies[0].restart();
    const lost = await target.client().dbsize();
    await (fault === 'flush' ? target.client().flushall() : target.restart());
    const result = await cluster.cli('slot-migrate', '--resume', '--json');
    expect(failure(result)).toEqual([1, 'keys-lost']);
    expect(result.json.error.message).toContain(`${lost} keys`);
    expect(failure(await cluster.cli('slot-migrate', '--resume', '--json'))).toEqual([1, 'keys-lost']);
    succeeded(await cluster.cli('slot-migrate', '--resume', '--accept-loss'));
    expect(await target.client().exists(keys)).toBe(keys.length - lost);
  });

  it('and what clients delete raises no alarm', async () => {
    const cluster = await startCodisCluster();
    const keys = await fillSlots(cluster, [4, 5, 6], 20);
    const tagged = await load(cluster.servers[0], named(`{${keyInSlot(4)}}`, 20));
    const client = cluster.proxies[0].client();
    beforeCommand(nthBatch(2), async () => {
      await client.del(keys.slice(10, 30));
      await client.eval("return redis.call('DEL', unpack(KEYS))", tagged.length, tagged);
    });
    succeeded(await sendSlots(cluster, '4-6', '--batch', 1));
    expect(await cluster.servers[1].client().dbsize()).toBe(40);
  });
});

describe('a loss is reported until it is accepted', () => {
  it('by every command that would go on, although it was in the last wave', async () => {
    const cluster = await startCodisCluster();
    await fillSlots(cluster, [4, 5], 3);
    beforeCommand(nthBatch(2), () => cluster.servers[1].client().flushall());
    expect(failure(await sendSlots(cluster, '4-5', '--batch', 1))).toEqual([1, 'keys-lost']);
    const rerun = 'slot-migrate --slots 4-5 --target 2';
    for (const line of [rerun, 'slot-migrate --resume', 'slot-migrate --abort', 'move resume']) {
      const result = await cluster.cli(...line.split(' '), '--json');
      expect([...failure(result), result.json.error.hint], line).toEqual([
        1,
        'keys-lost',
        expect.stringContaining('--accept-loss'),
      ]);
    }
    const fix = await cluster.cli('check', '--fix', '--yes');
    expect([fix.code === 0, fix.stdout + fix.stderr]).toEqual([false, expect.stringContaining('was flushed')]);
    expect(succeeded(await cluster.cli('move', 'resume', '--accept-loss')).stderr).toContain('was flushed');
    expect(unfinishedSlots(await cluster.topology())).toEqual([]);
  });

  it.for([['--abort'], ['--resume', '--method', 'copy']])('between two waves, by %s', async (flags) => {
    const cluster = await startCodisCluster();
    await fillSlots(cluster, [4, 5], 3);
    const stop = new AbortController();
    const args = ['slot-migrate', '--slots', '4-5', '--target', 2, '--batch', 1, '--pause', '1h', ...SEMI_ASYNC];
    const move = runInProcess(args, { env: cluster.env, signal: stop.signal });
    await waitFor(async () => (await cluster.topology()).slots[4].group_id === 2);
    stop.abort('SIGINT');
    expect((await move).code).toBe(130);
    await cluster.servers[1].client().flushall();
    for (let run = 0; run < 2; run++) {
      expect(failure(await cluster.cli('slot-migrate', ...flags, '--json'))).toEqual([1, 'keys-lost']);
    }
    succeeded(await cluster.cli('slot-migrate', ...flags, '--accept-loss'));
    expect(unfinishedSlots(await cluster.topology())).toEqual([]);
  });

  it('and the run that accepts one accepts no other, nor do those that resume it', async () => {
    const cluster = await startCodisCluster();
    const flush = () => cluster.servers[1].client().flushall();
    await fillSlots(cluster, [4, 5, 6], 3);
    beforeCommand(nthBatch(2), flush);
    expect(failure(await sendSlots(cluster, '4-6', '--batch', 1))).toEqual([1, 'keys-lost']);
    beforeCommand(isAsyncBatch, flush);
    expect(failure(await cluster.cli('slot-migrate', '--resume', '--accept-loss', '--json'))).toEqual([1, 'keys-lost']);
    expect(failure(await cluster.cli('move', 'resume', '--json'))).toEqual([1, 'keys-lost']);
  });
});
