import { execFileSync } from 'node:child_process';
import { readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { gunzipSync } from 'node:zlib';
import { beforeAll, describe, expect, it } from 'vitest';
import { replacingOutput } from '../../src/backup/file/output.js';
import { BackupWriter } from '../../src/backup/file/writer.js';
import {
  CLI_PATH,
  cleanEnv,
  expectKeysInPlace,
  keyInSlot,
  loadMixedKeys,
  projectRoot,
  runInProcess,
  snapshot,
  startCluster,
  startRedis,
  succeeded,
} from '../support/index.js';
import type { Cluster, Snapshot } from '../support/index.js';
import { fill } from '../transfer/big-values.js';
import { newFile, PATIENT, pipeInto, twoGroups } from './support.js';

const AUTH = 'not-for-backups';
let source: Cluster;
let other: Cluster;
let keys: Snapshot;
let file: string;

async function emptied(cluster: Cluster): Promise<Cluster> {
  await Promise.all(cluster.servers.map((server) => server.client().flushall()));
  return cluster;
}

beforeAll(async () => {
  [source, other] = await Promise.all([
    twoGroups({ auth: AUTH }),
    startCluster({ servers: 'redis', groups: 3, assign: { 1: '0-99', 2: '100-899', 3: '900-1023' } }),
  ]);
  const proxy = source.proxies[0]!;
  await loadMixedKeys(proxy, 3000);
  for (const type of ['hash', 'set', 'zset', 'list', 'string'] as const)
    await fill(proxy.client(3), `big:${type}`, type);
  await proxy.client(3).expire('big:list', 86_400);
  await proxy.client().set('', '');
  await proxy.client().set('medium', 'x'.repeat(400_000));
  keys = await snapshot(source);
  file = newFile();
  succeeded(await source.cli('backup', 'create', file, ...PATIENT));
});

describe('a backup', () => {
  it('says what it holds, with no cluster, and has the metadata and no password', async () => {
    const { json } = succeeded(await runInProcess(['backup', 'verify', file, '--json']));
    expect(json).toMatchObject({ valid: true, version: 1, product: source.product, keys: keys.size, expired: 0 });
    expect(json.databases.map(({ database }: any) => database)).toEqual([0, 3, 15]);
    const metadata = succeeded(await runInProcess(['backup', 'verify', file, '--metadata']));
    expect(metadata.json).toEqual(succeeded(await source.cli('config', 'dump')).json);
    expect(gunzipSync(readFileSync(file)).includes(AUTH)).toBe(false);
    expect([statSync(file).mode & 0o777, readdirSync(dirname(file))]).toEqual([0o600, ['backup.gz']]);
  });

  it('loads into a plain Redis without this tool', async () => {
    const redis = await startRedis();
    expect(pipeInto(redis, file)).toContain('errors: 0');
    expect(await snapshot([redis])).toEqual(keys);
  });

  it('restores into another layout and kind of server, through pipes', async () => {
    const run = (env: Cluster['env'], args: string[], input?: Buffer): Buffer =>
      execFileSync(process.execPath, [CLI_PATH, 'backup', ...args, '-q'], {
        env: cleanEnv(env),
        input,
        maxBuffer: 1e8,
      });
    const piped = run(source.env, ['create', '-', ...PATIENT]);
    const result = JSON.parse(String(run((await emptied(other)).env, ['restore', '-', '--json'], piped)));
    expect(result).toMatchObject({ restored: keys.size, compared: keys.size, kept: 0, changed: { count: 0 } });
    await expectKeysInPlace(other, keys);
  });

  it('keeps live keys, unless told to replace them', async () => {
    const client = source.proxies[0]!.client(3);
    await client.del('big:set', 'key:7');
    await client.hset('big:hash', 'live', 1);
    await client.del('key:10');
    await fill(client, 'key:10', 'set');
    const kept = succeeded(await source.cli('backup', 'restore', file, '--json'));
    expect(kept.json).toMatchObject({ restored: 2, kept: keys.size - 2, changed: { count: 0 } });
    expect([await client.hget('big:hash', 'live'), await client.type('key:10')]).toEqual(['1', 'set']);

    expect((await source.cli('backup', 'restore', file, '--replace')).code).toBe(2);
    const replaced = succeeded(await source.cli('backup', 'restore', file, '--replace', '--yes', '--json'));
    expect(replaced.json).toMatchObject({ restored: keys.size, replaced: keys.size, changed: { count: 0 } });
    await expectKeysInPlace(source, keys);
    expect(succeeded(await source.cli('history')).stdout).toContain('backup restore');
  });

  it('takes and restores only what matches, and a dry run nothing', async () => {
    const part = newFile();
    succeeded(await source.cli('backup', 'create', part, '--dry-run'));
    expect(readdirSync(dirname(part))).toEqual([]);
    succeeded(await source.cli('backup', 'create', part, '--match', 'big:*', '--match', 'medium', ...PATIENT));
    succeeded(await (await emptied(other)).cli('backup', 'restore', part, '--dry-run'));
    await expectKeysInPlace(other, new Map());
    succeeded(await other.cli('backup', 'restore', part, '--match', '*[sz]et', '--match', 'key:*'));
    await expectKeysInPlace(other, new Map([...keys].filter(([name]) => /big:z?set/.test(name))));
  });

  it('leaves out the keys that have expired since', async () => {
    const [brief, big, small] = [newFile(), Buffer.from('big'), Buffer.from('small')];
    const writer = new BackupWriter(await replacingOutput(brief), {
      kind: 'backup',
      product: 'old',
      match: [],
      metadata: null,
    });
    writer.beginBigKey(0, big);
    writer.addParts(0, [['SADD', big, 'member']]);
    writer.addKeys(0, [{ key: small, type: 'string', commands: [['SET', small, 'old']], expireTime: 1000n }]);
    writer.endBigKey(0, big, 1, 1000n);
    await writer.finish();
    await (await emptied(other)).proxies[0]!.client().set('small', 'live');
    const { json } = succeeded(await other.cli('backup', 'restore', brief, '--replace', '--yes', '--json'));
    expect(json).toMatchObject({ restored: 0, expired: 2 });
    await expectKeysInPlace(other, new Map([['0/small', 'string ["live"]']]));
  });

  it('takes strays and says so, and refuses two keys of one name', async () => {
    const [stray, strays] = [keyInSlot(1000, 'stray'), newFile()];
    await (await emptied(other)).servers[0]!.client().set(stray, 'on the wrong group');
    const made = succeeded(await other.cli('backup', 'create', strays, '--json', ...PATIENT));
    expect([made.json.strays, made.stderr]).toEqual([1, expect.stringContaining(stray)]);
    succeeded(await other.cli('backup', 'restore', strays));
    expect(await other.proxies[0]!.client().get(stray)).toBe('on the wrong group');

    const clash = await other.cli('backup', 'create', strays, '--json', ...PATIENT);
    expect([clash.code, clash.json.error.code]).toEqual([3, 'strays-clash']);
    const left = succeeded(await other.cli('backup', 'create', strays, '--strays', 'leave', '--json', ...PATIENT));
    expect(left.json).toMatchObject({ keys: 1, strays: 1 });
  });

  it('of format version 1 stays readable', async () => {
    const recorded = join(projectRoot, 'test/recordings/backup-v1.gz');
    const { json } = succeeded(await (await emptied(other)).cli('backup', 'restore', recorded, '--json'));
    expect(json).toMatchObject({ restored: 5, expired: 1, changed: { count: 0 } });
    const expected = {
      '0/string': 'string ["new"]',
      '0/hash': 'hash [["f","v"]] expires',
      '0/zset': 'zset ["m","1.5"]',
      '3/set': 'set ["m"]',
      '3/list': 'list ["z","b","c"]',
    };
    await expectKeysInPlace(other, new Map(Object.entries(expected)));
  });

  it('frees the slots that a killed one has left locked', async () => {
    const proxy = other.proxies[0]!;
    await proxy.put(
      'fillslots',
      (await proxy.routes()).map((route) => ({ ...route, locked: true })),
    );
    expect(succeeded(await other.cli('backup', 'create', newFile(), ...PATIENT)).stderr).toContain('freed the proxies');
    expect((await proxy.routes()).filter(({ locked }) => locked)).toEqual([]);
  });

  it('replaces only an earlier backup of the same keys, unless forced, and never another file', async () => {
    const [name, deleted, notes] = [newFile(), newFile(), newFile()];
    const create = (cluster: Cluster, ...args: string[]) =>
      cluster.cli('backup', 'create', ...args, '--json', ...PATIENT);
    async function expectRefused(cluster: Cluster, path: string, ...args: string[]): Promise<void> {
      const before = readFileSync(path);
      const { code, json } = await create(cluster, path, ...args);
      expect([code, json.error.code, readFileSync(path)]).toEqual([3, 'file-exists', before]);
    }
    await (await emptied(other)).proxies[0]!.client().mset('a1', 1, 'a2', 2, 'b', 3);
    succeeded(await create(other, name, '--match', 'a*'));
    await expectRefused(other, name, '--match', 'b*');
    expect(succeeded(await create(other, name)).stderr).toContain('replaces the backup of');
    succeeded(await create(other, name));
    await expectRefused(other, name, '--match', 'a*');
    await expectRefused(source, name);
    succeeded(await other.cli('key', 'delete', '--match', 'a*', '--backup', deleted, '--yes'));
    await expectRefused(other, name);
    await expectRefused(other, name, '--dry-run');
    expect(succeeded(await create(other, name, '--force')).json.keys).toBe(1);
    writeFileSync(notes, 'notes');
    for (const path of [deleted, notes]) await expectRefused(other, path, '--force');
  });
});

describe('a restore writes nothing', () => {
  it('from a file that is cut, damaged or foreign', async () => {
    const bytes = readFileSync(file);
    const flipped = Buffer.from(bytes);
    flipped[bytes.length >> 1]! ^= 1;
    await emptied(other);
    for (const content of [bytes.subarray(0, -20), flipped, Buffer.from('REDIS0007'), Buffer.alloc(0)]) {
      const bad = newFile();
      writeFileSync(bad, content);
      expect((await runInProcess(['backup', 'verify', bad])).code).toBe(5);
      const { code, json } = await other.cli('backup', 'restore', bad, '--json');
      expect([code, json.error.code]).toEqual([2, 'bad-backup']);
    }
    await expectKeysInPlace(other, new Map());
  });

  it('into servers that cannot hold a key', async () => {
    const streams = newFile();
    await (await emptied(other)).servers[0]!.client().xadd(keyInSlot(1, 'events'), '*', 'a', 1);
    await other.proxies[0]!.client().set('plain', 1);
    succeeded(await other.cli('backup', 'create', streams, ...PATIENT));
    const { code, json } = await source.cli('backup', 'restore', streams, '--json');
    expect([code, json.error.message]).toEqual([3, expect.stringMatching(/key events\d+ is a stream/)]);
    await expectKeysInPlace(source, keys);
  });
});
