import { spawnSync } from 'node:child_process';
import { readdirSync, readFileSync } from 'node:fs';
import { dirname } from 'node:path';
import { afterEach, describe, expect, it, vi } from 'vitest';
import { RedisConnection } from '../../src/clients/redis.js';
import { failed } from '../../src/model/errors.js';
import { startBesideDashboard } from '../dashboard/support.js';
import { beforeCommand } from '../migrate/moments.js';
import { addReplica, failure } from '../replication/support.js';
import {
  cleanEnv,
  CLI_PATH,
  expectKeysInPlace,
  hasRealCodis,
  keyInSlot,
  loadMixedKeys,
  seededRandom,
  snapshot,
  startCluster,
  startRedis,
  stopAll,
  succeeded,
  waitFor,
} from '../support/index.js';
import type { CliArgs, CliProcess, CliResult, Cluster } from '../support/index.js';
import { contents, fill, randomWrite } from '../transfer/big-values.js';
import { newFile, PATIENT, pipeInto, twoGroups } from './support.js';

afterEach(stopAll);

const KEYS = 3000;

/** Starts the command at a crawl, and returns once it has done some keys. */
async function crawling(cluster: Cluster, ...args: CliArgs): Promise<CliProcess> {
  const run = cluster.spawn('backup', ...args, '--rate', 10, '--progress', 'json', '--json');
  await run.waitForStderr(/"keysDone":[1-9]/);
  return run;
}

async function finished(cluster: Cluster, run: CliProcess): Promise<CliResult> {
  succeeded(await cluster.cli('move', 'pace', '--rate', 'none'));
  return succeeded(await run.done);
}

async function backedUp(cluster: Cluster) {
  await loadMixedKeys(cluster.proxies[0]!, KEYS);
  const [file, keys] = [newFile(), await snapshot(cluster.servers.slice(0, 2))];
  succeeded(await cluster.cli('backup', 'create', file, ...PATIENT));
  return { file, keys };
}

async function flush({ servers }: Cluster): Promise<void> {
  await Promise.all(servers.slice(0, 2).map((server) => server.client().flushall()));
}

const storesKeys = ([, script]: readonly unknown[]): boolean => String(script).includes('MSETNX');

describe('a backup under writes', () => {
  it.each(['alone', 'beside a dashboard'])('is one moment across groups and databases, %s', async (where) => {
    const assign = { 1: '0-511', 2: '512-1023' };
    const cluster = await (where === 'alone' ? startCluster : startBesideDashboard)({ assign, proxies: 2 });
    await loadMixedKeys(cluster.proxies[0]!, KEYS);
    // Each round counts the keys up in this order, so at any one moment they fall at most once, and by one.
    const counters = Array.from({ length: 12 }, (_, n) => ({ key: keyInSlot(n + (n % 2) * 512, 'count'), db: n % 3 }));
    let [rounds, isStopped] = [0, false];
    const writing = (async () => {
      for (; !isStopped; rounds++) {
        for (const [n, { key, db }] of counters.entries()) await cluster.proxies[n % 2]!.client(db).incr(key);
      }
    })();
    await waitFor(() => rounds > 0);
    const [file, first] = [newFile(), rounds];
    succeeded(await cluster.cli('backup', 'create', file, ...PATIENT));
    const last = rounds;
    await waitFor(() => rounds > last + 1);
    isStopped = true;
    await writing;

    const redis = await startRedis();
    pipeInto(redis, file);
    const counts = await Promise.all(counters.map(async ({ key, db }) => Number(await redis.client(db).get(key))));
    expect(counts).toEqual(counts.toSorted((a, b) => b - a));
    expect(counts[0]! - counts.at(-1)!).toBeLessThanOrEqual(1);
    expect(counts.at(-1)).toBeGreaterThanOrEqual(first);
  });

  it.each(['codis', 'redis'] as const)('follows big keys of every type on %s', async (servers) => {
    const cluster = await twoGroups({ servers });
    const [busy, slow] = cluster.servers;
    const types = [
      'hash',
      'set',
      'zset',
      'list',
      'string',
      ...(servers === 'redis' ? (['stream'] as const) : []),
    ] as const;
    const nameOf = (type: string): string => keyInSlot(1, type);
    const client = busy!.client();
    for (const type of types) await fill(client, nameOf(type), type);
    await slow!.client().mset(Array.from({ length: KEYS }, (_, n) => [`{${keyInSlot(600)}}${n}`, 'x']).flat());
    const file = newFile();
    const run = await crawling(cluster, 'create', file, ...PATIENT);
    const random = seededRandom(7);
    for (let round = 0; round < 12; round++) {
      const lines = types.flatMap((type) => Array.from({ length: 40 }, () => randomWrite(nameOf(type), type, random)));
      // An edit in the middle costs a new pass, which would hide a mistake in following the others.
      const isEdit = ([name, , first]: (typeof lines)[number]): boolean =>
        name === 'LREM' || name === 'LINSERT' || (name === 'ZREMRANGEBYRANK' && first !== 0);
      lines.push(['ZADD', nameOf('zset'), -round, `low${round}`], ['ZREMRANGEBYRANK', nameOf('zset'), -2, -1]);
      const chosen = lines.filter((line) => round === 1 || !isEdit(line));
      await Promise.allSettled(chosen.map(([name, ...words]) => client.call(String(name), words)));
      await new Promise((resolve) => setTimeout(resolve, 100));
    }
    await finished(cluster, run);

    const read = (from: typeof client) => Promise.all(types.map((type) => contents(from, nameOf(type))));
    const [expected, redis] = [await read(client), await startRedis()];
    expect(pipeInto(redis, file)).toContain('errors: 0');
    expect(await read(redis.client())).toEqual(expected);
    await flush(cluster);
    expect(succeeded(await cluster.cli('backup', 'restore', file, '--json')).json.changed.count).toBe(0);
    expect(await read(client)).toEqual(expected);
  });

  it('starts again after slots have moved', async () => {
    const cluster = await twoGroups();
    await loadMixedKeys(cluster.proxies[0]!, KEYS);
    const [file, keys] = [newFile(), await snapshot(cluster)];
    const run = await crawling(cluster, 'create', file, ...PATIENT);
    succeeded(await cluster.cli('slot-migrate', '--slots', '0-31', '--target', 2, '--yes'));
    expect((await finished(cluster, run)).stderr).toContain('trying again');
    const redis = await startRedis();
    pipeInto(redis, file);
    expect(await snapshot([redis])).toEqual(keys);
  });

  it('harms no earlier backup when it is killed, or the disk is full', async () => {
    const cluster = await twoGroups({ coordinator: 'filesystem' });
    const { file } = await backedUp(cluster);
    const earlier = readFileSync(file);
    const run = await crawling(cluster, 'create', file);
    run.kill('SIGKILL');
    await run.done;
    const partial = readdirSync(dirname(file)).find((name) => name.endsWith('.partial'));
    expect((await cluster.cli('backup', 'verify', `${dirname(file)}/${partial}`)).code).toBe(5);

    const line = [process.execPath, CLI_PATH, 'backup', 'create', file, '--json', ...PATIENT];
    // A file over this limit gets an error from the system, as on a full disk. The coordinator's files are smaller.
    const full = spawnSync('bash', ['-c', 'ulimit -f 16; exec "$@"', '-', ...line], { env: cleanEnv(cluster.env) });
    expect([full.status, JSON.parse(String(full.stdout)).error.code]).toEqual([1, 'cannot-write']);
    expect([readFileSync(file).equals(earlier), readdirSync(dirname(file))]).toEqual([true, ['backup.gz']]);
  });
});

describe('a restore', () => {
  it.each(['this tool', 'a dashboard'])(
    'is right when %s moves slots meanwhile, and keeps a new key',
    async (mover) => {
      const assign = { 1: '0-511', 2: '512-1023' };
      const beside = mover === 'a dashboard' ? await startBesideDashboard({ assign, method: 'sync' }) : undefined;
      const cluster = beside ?? (await twoGroups());
      const { file, keys } = await backedUp(cluster);
      await flush(cluster);
      const run = await crawling(cluster, 'restore', file);
      const client = cluster.proxies[0]!.client(15);
      await client.set('key:2999', 'live');
      keys.set('15/key:2999', 'string ["live"]');
      if (beside === undefined) succeeded(await cluster.cli('slot-migrate', '--slots', '0-31', '--target', 2, '--yes'));
      else await beside.original('--slot-action --create-range --beg=0 --end=31 --gid=2');
      await waitFor(async () => (await cluster.topology()).slots.slice(0, 32).every(({ group_id }) => group_id === 2));
      const { json, stderr } = await finished(cluster, run);
      expect(stderr).toContain('trying again');
      expect(json.restored + json.kept).toBe(keys.size);
      await expectKeysInPlace(cluster, keys);
    },
  );

  // Only a real codis-server counts these commands where a script can see it.
  it.skipIf(!hasRealCodis)('writes nothing to a master that has begun to send keys away', async () => {
    const cluster = await twoGroups({ coordinator: 'filesystem' });
    const { file, keys } = await backedUp(cluster);
    await flush(cluster);
    const run = await crawling(cluster, 'restore', file);
    const [from, to] = cluster.servers;
    await from!.client().call('SLOTSMGRTTAGONE', '127.0.0.1', to!.port, 1000, 'absent');
    const { json, stderr } = await finished(cluster, run);
    expect([stderr, json.restored]).toEqual([expect.stringContaining('has begun to send keys'), keys.size]);
    await expectKeysInPlace(cluster, keys);
  });

  it('finds in its comparison each key that was written since, and leaves it', async () => {
    const cluster = await twoGroups({ coordinator: 'filesystem' });
    const client = cluster.proxies[0]!.client();
    // All on one master, whose database 0 is restored first.
    const names = ['{a}value', '{a}ttl', '{a}hash', '{a}list'];
    await client.mset(names[0]!, 1, names[1]!, 1);
    await client.hset(names[2]!, 'f', 1);
    await client.rpush(names[3]!, 1);
    await cluster.proxies[0]!.client(1).mset(Array.from({ length: KEYS }, (_, n) => [`{a}${n}`, 'x']).flat());
    const file = newFile();
    succeeded(await cluster.cli('backup', 'create', file, ...PATIENT));
    await flush(cluster);
    const run = await crawling(cluster, 'restore', file);
    for (const name of names) await waitFor(() => client.exists(name));
    await client.set(names[0]!, 2);
    await client.expire(names[1]!, 1000);
    await client.hset(names[2]!, 'f', 2);
    await client.rpush(names[3]!, 2);
    const { changed } = (await finished(cluster, run)).json;
    expect([changed.count, await client.get(names[0]!)]).toEqual([4, '2']);
  });

  it('excuses no difference that a client has not made', async () => {
    const cluster = await startCluster({ groups: 1, coordinator: 'filesystem' });
    const [server, file] = [cluster.servers[0]!.client(), newFile()];
    await server.set('string', 'right');
    await server.hset('hash', 'field', 'right');
    succeeded(await cluster.cli('backup', 'create', file, ...PATIENT));
    const restore = (...args: CliArgs) => cluster.cli('backup', 'restore', file, '--json', ...args);
    for (const key of ['string', 'hash']) {
      await server.flushall();
      let sent: readonly unknown[] = [];
      beforeCommand(
        (args) => storesKeys((sent = args)),
        () => {
          const pack = sent.find((word) => Buffer.isBuffer(word) && word.includes('right')) as Buffer;
          pack.write('wrong', pack.indexOf('right'));
        },
      );
      expect(failure(await restore('--match', key))).toEqual([1, 'copy-differs']);
      vi.restoreAllMocks();
    }

    // After a lost answer, a key that is in place counts as restored only if it is equal.
    const { call } = RedisConnection.prototype;
    let answers = 0;
    vi.spyOn(RedisConnection.prototype, 'call').mockImplementation(async function (this: RedisConnection, ...args) {
      const reply = await call.apply(this, args);
      if (storesKeys(args[0]) && ++answers === 1) throw failed('server-unreachable', 'the connection was cut');
      return reply;
    });
    expect(succeeded(await restore()).json).toMatchObject({ restored: 1, kept: 1, changed: { count: 0 } });
    expect(answers).toBe(2);
  });

  it.each([
    ['a script', 'codis', [], storesKeys],
    ['a command', 'redis', ['--rename-command', 'EVAL', ''], ([name]: readonly unknown[]) => name === 'RENAMENX'],
  ] as const)('says that a server is full when it refuses %s', async (_, servers, serverArgs, writes) => {
    const cluster = await startCluster({ groups: 1, coordinator: 'filesystem', servers, serverArgs });
    const [server, file] = [cluster.servers[0]!.client(), newFile()];
    for (const database of [0, 1]) await cluster.servers[0]!.client(database).sadd('set', 'member');
    succeeded(await cluster.cli('backup', 'create', file, ...PATIENT));
    await server.flushall();
    beforeCommand(writes, () => server.config('SET', 'maxmemory', 1));
    // At this rate the second key waits for the first.
    expect(failure(await cluster.cli('backup', 'restore', file, '--rate', 10, '--json'))).toEqual([1, 'target-full']);
  });

  it('puts back what a failover has lost', async () => {
    const cluster = await twoGroups();
    const { file, keys } = await backedUp(cluster);
    await flush(cluster);
    const replica = await addReplica(cluster, 'codis');
    const run = await crawling(cluster, 'restore', file);
    const master = cluster.servers[0]!;
    await replica.client().slaveof('NO', 'ONE');
    const before = await replica.client().info('keyspace');
    await waitFor(async () => (await master.client().info('keyspace')) !== before);
    await replica.client().flushall();
    await master.kill();
    succeeded(await cluster.cli('server', 'promote', replica.address, '--force', '--yes'));
    expect((await finished(cluster, run)).json).toMatchObject({ restored: keys.size, kept: 0, changed: { count: 0 } });
    await expectKeysInPlace({ ...cluster, servers: cluster.servers.slice(1) }, keys);
  });

  it('needs no scripts, and evicts nothing from a full server', async () => {
    const cluster = await twoGroups({ servers: 'redis', serverArgs: ['--rename-command', 'EVAL', ''] });
    await cluster.proxies[0]!.client().set('large', 'x'.repeat(600_000));
    const { file, keys } = await backedUp(cluster);
    await flush(cluster);
    for (const server of cluster.servers) {
      const [, used] = /used_memory:(\d+)/.exec(await server.client().info('memory'))!;
      await server.client().config('SET', 'maxmemory', Number(used) + 1_600_000, 'maxmemory-policy', 'allkeys-lru');
    }
    expect((await cluster.cli('backup', 'restore', file, '--json')).json.error.code).toBe('target-full');
    for (const server of cluster.servers) {
      expect(await server.client().info('stats')).toContain('evicted_keys:0');
      await server.client().config('SET', 'maxmemory', 0);
    }
    succeeded(await cluster.cli('backup', 'restore', file));
    await expectKeysInPlace(cluster, keys);
  });
});
