import { describe, expect, test, vi } from 'vitest';
import { RedisConnection } from '../../src/clients/redis.js';
import { failed } from '../../src/model/errors.js';
import { beforeCommand } from '../migrate/moments.js';
import { failure } from '../replication/support.js';
import { moveStatus, order, statusWhen } from '../run/support.js';
import {
  type Cluster,
  expectKeysInPlace,
  keyInSlot,
  loadMixedKeys,
  snapshot,
  startCluster,
  succeeded,
  waitFor,
} from '../support/index.js';
import {
  deleteMatching,
  entriesOf,
  expireMatching,
  fillHash,
  HALVES,
  listed,
  ownerOf,
  part,
  trashOf,
} from './support.js';

const NO_SCRIPTS = ['--rename-command', 'EVAL', 'HIDDEN-EVAL'];

async function loaded(options: Parameters<typeof startCluster>[0] = {}): Promise<Cluster> {
  const cluster = await startCluster({ assign: HALVES, ...options });
  for (const prefix of ['old:', 'keep:']) await loadMixedKeys(cluster.proxies[0]!, 600, { prefix });
  return cluster;
}

test.each([
  ['codis-servers', { servers: 'codis' }],
  ['stock servers without scripts', { servers: 'redis', serverArgs: NO_SCRIPTS }],
] as const)('keys are listed, expired and deleted in every group and database of %s', async (_, options) => {
  const cluster = await loaded(options);
  const before = await snapshot(cluster);
  const old = part(before, 'old:');
  const lasting = new Map([...old].filter(([, value]) => !value.endsWith(' expires')));
  expect(await listed(cluster)).toEqual(entriesOf(before));
  expect(await listed(cluster, '--match', 'old:*', '--match', 'old:1*')).toEqual(entriesOf(old));
  expect(await listed(cluster, '--match', 'old:*', '--no-ttl')).toEqual(entriesOf(lasting));
  expect(await listed(cluster, '--db', 3)).toEqual(entriesOf(before).filter((entry) => entry.startsWith('3/')));
  expect(await listed(cluster, '--limit', 7)).toHaveLength(7);
  expect(await listed(cluster, '--match', 'none')).toEqual([]);

  const expired = await expireMatching(cluster, 'old:*', '--ttl', '100d', '--spread', '100d');
  expect(expired).toMatchObject({ changed: true, expired: lasting.size });
  const days = new Map<string, number>();
  for (const entry of old.keys()) {
    const [database, key] = [parseInt(entry), Buffer.from(entry.slice(entry.indexOf('/') + 1), 'latin1')];
    days.set(entry, Math.round((await cluster.proxies[0]!.client(database).ttl(key)) / 86_400));
  }
  expect([...days].filter(([entry, ttl]) => (lasting.has(entry) ? ttl < 100 || ttl > 200 : ttl !== 1))).toEqual([]);
  expect(new Set(days.values()).size).toBeGreaterThan(90);

  const planned = await deleteMatching(cluster, 'old:*', '--dry-run');
  expect(planned).toMatchObject({ changed: false, dryRun: true, matched: old.size, examples: { length: 10 } });
  expect(await deleteMatching(cluster, 'old:*')).toMatchObject({ changed: true, deleted: old.size });
  await expectKeysInPlace(cluster, part(before, 'keep:'));
  expect(await deleteMatching(cluster, 'old:*')).toMatchObject({ changed: false, deleted: 0 });
  const history = succeeded(await cluster.cli('history')).stdout.replace(/\s+/g, ' ');
  expect(history).toContain(`delete the keys that match 'old:*': 600 keys deleted`);
});

describe('on one product', () => {
  test('nothing is deleted or expires without a pattern, a confirmation, or --force for every key', async () => {
    const cluster = await loaded();
    const before = await snapshot(cluster);
    const attempt = async (...args: string[]) => failure(await cluster.cli('key', ...args, '--json'));
    expect(await attempt('delete', '--yes')).toEqual([2, 'usage']);
    expect(await attempt('delete', '--match', '', '--yes')).toEqual([2, 'usage']);
    expect(await attempt('delete', '--match', '?*', '--yes')).toEqual([3, 'matches-all']);
    expect(await attempt('expire', '--match', 'old:*', '--ttl', '0')).toEqual([2, 'bad-duration']);
    expect(await attempt('expire', '--match', '*', '--ttl', '1d', '--yes')).toEqual([3, 'matches-all']);
    expect((await attempt('expire', '--match', '*', '--ttl', '1d', '--force'))[0]).toBe(2);
    const planned = await cluster.cli(...'key expire --match old:* --db 3 --ttl 60h --spread 30s --dry-run'.split(' '));
    expect(planned.stdout).toMatch(/^would give \d+ keys matching 'old:\*' in database 3 a TTL of 2d12h to 2d12h30s\n/);
    expect(await attempt('list', '--product', 'absent')).toEqual([3, 'product-missing']);
    const unconfirmed = await cluster.cli('key', 'delete', '--match', 'old:*');
    expect(unconfirmed).toMatchObject({ code: 2, stderr: expect.stringContaining('will delete 600 keys') });
    await expectKeysInPlace(cluster, before);

    // Strays and this tool's own keys stay, even then.
    const [first, second] = [cluster.servers[0]!.client(), cluster.servers[1]!.client()];
    const own = keyInSlot(1, 'codis-admin:receipt:');
    await first.set(own, 'x');
    await second.mset(keyInSlot(1, 'old:stray'), 'x', keyInSlot(1, 'other'), 'x');
    expect(await listed(cluster)).toEqual(entriesOf(before));
    expect(await deleteMatching(cluster, '*', '--force')).toMatchObject({ deleted: before.size, strays: 2 });
    expect(await first.keys('*')).toEqual([own]);
    expect((await cluster.cli('key', 'strays', '--match', 'old:*', '--json')).json.total).toBe(1);
    succeeded(await cluster.cli('key', 'strays', '--match', 'old:*', '--drop', '--yes'));
    expect(await second.keys('*')).toEqual([keyInSlot(1, 'other')]);

    await cluster.proxies[0]!.client().mset('a\n\x1b[2J', '', Buffer.from([0x61, 0xff]), '', 'a订单', '');
    const { stdout } = succeeded(await cluster.cli('key', 'list'));
    expect(stdout.split('\n').sort()).toEqual(['', '"a\\x0a\\x1b[2J"', '"a\\xff"', 'a订单']);
  });

  test('a big key goes from its clients at once and is freed in parts, and a rerun frees what a kill left', async () => {
    const cluster = await startCluster({ assign: HALVES });
    const server = ownerOf(cluster, 'big').client();
    await fillHash(cluster, 'big', 30_000);
    const child = cluster.spawn('key', 'delete', '--match', 'big', '--yes', '--rate', 100);
    const trash = await waitFor(async () => (await trashOf(cluster))[0]);
    await waitFor(async () => (await server.hlen(trash)) < 30_000);
    expect(await server.exists('big')).toBe(0);
    await server.hset('big', 'new', 'value');
    child.kill('SIGKILL');
    await child.done;
    expect(await server.hlen(trash)).toBeGreaterThan(0);
    expect(await listed(cluster)).toEqual(['0/big']);
    expect((await cluster.cli('key', 'list')).stderr).toContain('has yet to free');
    expect(await deleteMatching(cluster, 'none')).toMatchObject({ deleted: 0 });
    expect([await trashOf(cluster), await server.hgetall('big')]).toEqual([[], { new: 'value' }]);
  });

  test('a deletion whose answer is lost never passes for no change', async () => {
    const cluster = await startCluster({ groups: 1 });
    const master = cluster.servers[0]!;
    const server = master.client();
    const { call } = RedisConnection.prototype;
    async function deleteUnanswered(then?: () => Promise<unknown>) {
      await server.set('old', 1);
      vi.spyOn(RedisConnection.prototype, 'call').mockImplementation(async function (this: RedisConnection, ...args) {
        const reply = await call.apply(this, args);
        if (!['DEL', 'UNLINK'].includes(String(args[0][0]))) return reply;
        await then?.();
        throw failed('server-unreachable', 'the connection was cut');
      });
      const result = await cluster.cli('key', 'delete', '--match', 'old', '--yes', '--json', '--timeout', '2s');
      expect(await server.exists('old')).toBe(0);
      return result;
    }
    expect.soft(succeeded(await deleteUnanswered()).json).toMatchObject({ changed: true });
    const demoted = await deleteUnanswered(() => server.slaveof('127.0.0.1', master.port));
    expect(failure(demoted)).toEqual([1, 'not-a-master']);
    expect(demoted.json.error.message).toContain('0 keys deleted, or more');
  });

  test('a TTL that a client sets at the last moment stays', async () => {
    const cluster = await startCluster({ assign: HALVES });
    const server = ownerOf(cluster, 'key').client();
    await server.set('key', 'x');
    beforeCommand(
      (args) => String(args[1]).includes('PEXPIRE'),
      () => server.expire('key', 1000),
    );
    expect((await expireMatching(cluster, 'key', '--ttl', '1d')).expired).toBe(0);
    expect(await server.ttl('key')).toBeLessThanOrEqual(1000);
  });

  test('the move commands steer a deletion, and say how to go on after it', async () => {
    const cluster = await loaded();
    const deletion = cluster.cli('key', 'delete', '--match', 'old:*', '--yes', '--rate', 10, '--json');
    await statusWhen(
      cluster,
      ({ kind, phase, keysDone }) => kind === 'key-delete' && phase === 'delete' && keysDone > 0,
    );
    const { id } = await order(cluster, 'pause');
    expect(succeeded(await cluster.cli('move', 'status')).stdout).toMatch(/^Deletion +paused: \d+%, \d+ keys?\n/);

    // A move beside it comes first, and the deletion can still be named.
    const move = cluster.cli('slot-migrate', '--slots', '0-9', '--target', 2, '--batch', 1, '--pause', '1h');
    expect((await statusWhen(cluster, ({ waiting }) => waiting === 'between-waves')).others).toMatchObject([{ id }]);
    expect(await order(cluster, 'pace', '--rate', 11, '--run', id)).toMatchObject({ id, pace: { rate: 11 } });
    await order(cluster, 'stop');
    await move;
    expect(await order(cluster, 'resume')).toMatchObject({ id, state: 'running' });
    expect(succeeded(await cluster.cli('move', 'stop')).stdout).toMatch(/stop the deletion\n.*run its command again/);
    const { code, json } = await deletion;
    const left = (await listed(cluster, '--match', 'old:*')).length;
    expect([code, json.error.message]).toEqual([130, expect.stringMatching(`; ${600 - left} keys? deleted$`)]);

    succeeded(await cluster.cli('slot-migrate', '--abort', '--yes'));
    expect(await moveStatus(cluster)).toMatchObject({ state: 'none', others: [] });
    expect(succeeded(await cluster.cli('move', 'resume')).stdout).toMatch(/^Nothing to do.*\n.*run its command again/);
  });
});
