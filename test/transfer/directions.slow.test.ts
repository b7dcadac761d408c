/** Moves and cutovers between servers whose dumps do not fit, and the keys that stop them. */
import { describe, expect, it } from 'vitest';
import { slotRange } from '../../src/model/slots.js';
import { destinations, PATIENT, startProduct } from '../cutover/support.js';
import { startTargetCluster } from '../cutover/targets.js';
import { load, named } from '../migrate/codis-support.js';
import { beforePush, fillSlots, lockedSlots, locks, migrate } from '../migrate/moments.js';
import { callsOf, expectError, startPair } from '../migrate/stock-support.js';
import { BigValues } from '../soak/big-values.js';
import { Clients, type KindName } from '../soak/clients.js';
import { hasRedis8, hasValkey, keyInSlot, startServer, succeeded } from '../support/index.js';
import type { CliArgs, Cluster, Server, ServerKind } from '../support/index.js';
import { fill } from './big-values.js';
import { stat } from './feed-support.js';

const isThere = (kind: ServerKind) => ({ codis: true, redis: true, redis8: hasRedis8, valkey: hasValkey })[kind];
const between = (...pairs: [ServerKind, ServerKind][]) => pairs.filter((pair) => pair.every(isThere));
const without = (...commands: string[]) => commands.flatMap((name) => ['--rename-command', name, '']);
const startOneGroup = (servers: ServerKind) => startProduct({ servers, groups: 1, assign: { 1: '0-1023' } });

/** Clients of every type that both servers have, big values among them. `verify` ends them. */
async function startApplications(cluster: Cluster, hasStreams: boolean) {
  const kinds: KindName[] = ['string', 'hash', 'list', 'set', 'zset', 'script', 'union'];
  if (hasStreams) kinds.push('stream');
  const clients = new Clients(cluster.proxies, { slots: slotRange(0, 15), kinds, keys: 400, seed: 1 });
  const big = new BigValues(cluster.proxies[0], keyInSlot(9), hasStreams);
  await Promise.all([clients.refill(), big.start()]);
  clients.start();
  return async function verify() {
    await clients.pause();
    await clients.verify();
    expect([...clients.wrong, ...(await big.stop())]).toEqual([]);
  };
}

/** Kills one run as it enters each of the phases, and lets the next one end. */
async function runWithKills(cluster: Cluster, phases: string[], ...command: CliArgs) {
  const args = [...command, '--yes', '--json', '--progress', 'json', '--lock-timeout', '60s'];
  for (const phase of phases) {
    const run = cluster.spawn(...args, '--rate', 1000);
    await run.waitForStderr(new RegExp(`"phase":"${phase}"`));
    run.kill('SIGKILL');
    expect((await run.done).code, `the run that is killed in ${phase}`).toBeNull();
  }
  succeeded(await cluster.cli(...args));
}

it.for(
  between(['redis', 'codis'], ['redis8', 'codis'], ['valkey', 'codis'], ['redis8', 'valkey'], ['valkey', 'redis8']),
)('slots move from %s to %s under writes and kills', async ([from, to]) => {
  const { cluster, source, target } = await startPair(from, to);
  const verify = await startApplications(cluster, to !== 'codis');
  await runWithKills(
    cluster,
    ['copy', 'verify', 'move'],
    'slot-migrate',
    '--slots',
    '0-15',
    '--target',
    2,
    '--batch',
    4,
  );
  await verify();
  expect(await source.client().info('keyspace')).not.toContain('keys=');
  expect([await callsOf(source, 'dump'), await callsOf(target, 'restore')]).toEqual([0, 0]);
});

it.for(between(['redis8', 'valkey'], ['valkey', 'redis8']))(
  'a cutover goes from %s to %s under writes and kills',
  async ([from, to]) => {
    const [cluster, target] = await Promise.all([startOneGroup(from), startServer(to)]);
    const verify = await startApplications(cluster, true);
    const command = ['cutover', 'run', target.address, '--switch', '--forward', target.address, ...PATIENT];
    await runWithKills(cluster, ['copy', 'verify'], ...command);
    await verify();
    expect(await destinations(cluster)).toEqual([target.address]);
    expect(await callsOf(target, 'restore')).toBe(0);
  },
);

it('values go by commands once a dump is refused although the versions fit', async () => {
  const { cluster, source, target } = await startPair('redis', 'redis');
  const [small, medium] = [keyInSlot(5, 'small'), keyInSlot(6, 'medium')];
  await Promise.all([fill(source.client(), small, 'list', 3), fill(source.client(), medium, 'list', 4000)]);
  await target.client().acl('SETUSER', 'default', '-restore');
  for (const slot of ['5', '6']) succeeded(await migrate(cluster, slot));
  expect(await target.client().lrange(small, 0, -1)).toEqual(['m1', 'm2', 'm3']);
  expect(await target.client().llen(medium)).toBe(4000);
  expect(await callsOf(source, 'dump')).toBeGreaterThanOrEqual(2);
});

const key = keyInSlot(5, 'odd');
const expiringField = (fields: number) => async (server: Server) => {
  if ((await server.client().exists(key)) === 0) await fill(server.client(), key, 'hash', fields);
  await server.client().call('HEXPIRE', key, 9000, 'FIELDS', 1, 'm2');
};
const UNSUPPORTED = [
  { what: 'a stream', from: 'redis', to: 'codis', write: (server: Server) => server.client().xadd(key, '*', 'f', 'v') },
  { what: 'fields that expire', from: 'valkey', to: 'codis', fields: 3, write: expiringField(3) },
  { what: 'fields that expire', from: 'redis8', to: 'redis', fields: 6000, write: expiringField(6000) },
  {
    ...{ what: 'the type vectorset', from: 'redis8', to: 'valkey' },
    write: (server: Server) => server.client().call('VADD', key, 'VALUES', 2, 1, 1, 'e'),
  },
] as { what: string; from: ServerKind; to: ServerKind; fields?: number; write(server: Server): Promise<unknown> }[];

describe.each(UNSUPPORTED.filter(({ from, to }) => isThere(from) && isThere(to)))(
  '$what, from $from to $to',
  (setup) => {
    it('stops a move before the switch, refuses the next, and is no obstacle to other slots', async () => {
      const { cluster, source, target, proxy } = await startPair(setup.from, setup.to);
      const [plain] = await fillSlots(cluster, [5, 6], 3);
      if (setup.fields) await fill(source.client(), key, 'hash', setup.fields);
      beforePush(locks(5), () => setup.write(source));
      for (const [exitCode, ...flags] of [[1], [3], [3, '--dry-run']] as const) {
        const { message } = expectError(await migrate(cluster, '5', ...flags), exitCode, 'key-unsupported');
        expect(message).toMatch(new RegExp(`${key}.*${setup.what}.*${target.address}`));
        expect(await lockedSlots(proxy)).toEqual([]);
        expect((await proxy.routes())[5].backend_addr).toBe(source.address);
      }
      // A dashboard could bring such copies to life.
      if (setup.to === 'codis') expect(await target.client().exists(plain)).toBe(0);
      succeeded(await cluster.cli('slot-migrate', '--abort'));
      succeeded(await migrate(cluster, '6'));
      expect(await source.client().exists(key, plain)).toBe(2);
    });
  },
);

it.runIf(hasValkey)('fields that expire refuse a cutover, and stop one that runs', async () => {
  const [cluster, target] = await Promise.all([startOneGroup('valkey'), startServer('redis')]);
  const [source, run] = [cluster.servers[0], ['cutover', 'run', target.address, '--switch', ...PATIENT, '--json']];
  await fillSlots(cluster, [5], 3);
  beforePush(locks(5), () => expiringField(3)(source));
  for (const exitCode of [1, 3]) {
    expect(expectError(await cluster.cli(...run), exitCode, 'key-unsupported').message).toContain(key);
    expect(await destinations(cluster)).toEqual([source.address]);
  }
  const { findings } = (await cluster.cli('cutover', 'check', target.address, '--json')).json;
  expect(findings).toContainEqual(expect.objectContaining({ code: 'key-unsupported', severity: 'problem', count: 1 }));
  await source.client().call('HPERSIST', key, 'FIELDS', 1, 'm2');
  succeeded(await cluster.cli(...run));
  expect(await target.client().hlen(key)).toBe(3);
});

describe('a value over the limit of a target without CONFIG', () => {
  const LIMITED = ['--proto-max-bulk-len', '1500000', ...without('CONFIG')];
  const long = crypto.getRandomValues(Buffer.alloc(65_536)).toString('hex').repeat(16);
  const WRITES: Record<string, (source: Server) => Promise<unknown>> = {
    string: (source) => source.client().set(key, long),
    field: (source) => fill(source.client(), key, 'hash').then(() => source.client().hset(key, 'm9', long)),
    item: (source) => fill(source.client(), key, 'list').then(() => source.client().rpush(key, long)),
    entry: (source) => fill(source.client(), key, 'stream').then(() => source.client().xadd(key, '*', 'f', long)),
  };
  const expectNamed = (result: Parameters<typeof expectError>[0], exitCode: number) => {
    const { message, hint } = expectError(result, exitCode, 'key-too-large');
    expect([message, hint]).toEqual([expect.stringContaining(key), expect.stringContaining('proto-max-bulk-len')]);
  };

  it('is refused beforehand, whatever its type, and a big key of short members is not', async () => {
    const [cluster, target] = await Promise.all([startOneGroup('redis'), startServer('redis', { args: LIMITED })]);
    const [source, run] = [cluster.servers[0], ['cutover', 'run', target.address, '--switch', ...PATIENT, '--json']];
    for (const write of Object.values(WRITES)) {
      await write(source);
      expectNamed(await cluster.cli(...run), 3);
      await source.client().del(key);
    }
    await source.client().rpush(key, ...Array.from({ length: 3 }, () => 'x'.repeat(1_500_000)));
    succeeded(await cluster.cli(...run));
    expect(await target.client().llen(key)).toBe(3);
  });

  it.for(['string', 'field'])('is named by the copy where nothing shows the limit: a %s', async (type) => {
    const targetArgs = [...LIMITED, ...without('GETBIT')];
    const [{ cluster, source }, other] = await Promise.all([
      startPair('redis', 'redis', { targetArgs }),
      startServer('redis', { args: targetArgs }),
    ]);
    await WRITES[type](source);
    expectNamed(await cluster.cli('cutover', 'run', other.address, '--switch', ...PATIENT, '--json'), 1);
    expectNamed(await migrate(cluster, '5'), 1);
    expect(await source.client().exists(key)).toBe(1);
  });
});

it.runIf(hasValkey)('a cluster takes values by commands, even in a hash slot that it is moving', async () => {
  const [cluster, target] = await Promise.all([startOneGroup('valkey'), startTargetCluster({ replicas: 0 })]);
  const source = cluster.servers[0].client();
  await Promise.all([fill(source, key, 'list', 3), fill(source, 'stream', 'stream', 30)]);
  const [holder, other] = await (async () => {
    const serves = await Promise.all(
      target.nodes.map((node) =>
        node
          .client()
          .exists(key)
          .then(
            () => true,
            () => false,
          ),
      ),
    );
    return [target.nodes[serves.indexOf(true)].client(), target.nodes[serves.indexOf(false)].client()];
  })();
  const hashSlot = await holder.cluster('KEYSLOT', key);
  const run = cluster.spawn('cutover', 'run', target.url, ...PATIENT, '--json');
  await run.waitForStderr(/following writes; next/);

  await other.cluster('SETSLOT', hashSlot, 'IMPORTING', await holder.cluster('MYID'));
  await holder.cluster('SETSLOT', hashSlot, 'MIGRATING', await other.cluster('MYID'));
  await source.rpush(key, 'new');
  await expect.poll(() => target.client().lrange(key, 0, -1), { timeout: 30_000 }).toEqual(['m1', 'm2', 'm3', 'new']);
  expect(await target.client().xlen('stream')).toBe(await source.xlen('stream'));
  run.kill('SIGINT');
  expect((await run.done).stderr).not.toContain('trying again');
});

it.runIf(hasRedis8)('a nearly full Redis 8, which counts the memory of scripts, evicts nothing', async () => {
  const { cluster, source, target } = await startPair('redis8', 'codis');
  const keys = await load(source, named(`{${key}}`, 1500), 'x'.repeat(8000));
  await source.client().config('SET', 'maxmemory-policy', 'allkeys-lru');
  await source.client().config('SET', 'maxmemory', (await stat(source, 'used_memory')) + 2 * 2 ** 20);
  succeeded(await migrate(cluster, '5'));
  expect([await stat(source, 'evicted_keys'), await target.client().exists(...keys)]).toEqual([0, keys.length]);
});
