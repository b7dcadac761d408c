import { beforeAll, describe, expect, test } from 'vitest';
import { addReplica, times } from '../inspect/arrange.js';
import {
  type Cluster,
  expectKeysInPlace,
  keyInSlot,
  loadMixedKeys,
  type Server,
  type ServerKind,
  snapshot,
  startCluster,
  startRelay,
  startServer,
  succeeded,
  waitFor,
} from '../support/index.js';

const FOREVER = '9223372036854775807';

describe.each<[ServerKind, ServerKind]>([
  ['codis', 'codis'],
  ['redis', 'redis'],
  ['redis', 'codis'],
  ['codis', 'redis'],
])('strays on %s of slots on %s', (strayKind, ownerKind) => {
  let cluster: Cluster;
  let owner: Server, stray: Server;
  const strays = (...args) => cluster.cli('key', 'strays', '--json', ...args);
  const flush = () => Promise.all([owner.client().flushall(), stray.client().flushall()]);

  beforeAll(async () => {
    cluster = await startCluster({ servers: ownerKind, groups: 1, coordinator: 'filesystem', auth: 'hunter2' });
    [owner, stray] = [cluster.servers[0], await startServer(strayKind, { password: 'hunter2' })];
    cluster.servers.push(stray);
    succeeded(await cluster.cli('group', 'add', 2));
    succeeded(await cluster.cli('server', 'add', stray.address, '--group', 2));
  });

  test('are told apart, and only the absent and the equal are dealt with', async () => {
    expect(await strays()).toMatchObject({ code: 0, json: { total: 0 } });
    await loadMixedKeys(stray, 600);
    const expected = await snapshot([stray]);
    await Promise.all([owner, stray].map((server) => server.client(3).hmset('same', 'a', 1, 'b', 2)));
    await Promise.all([owner.client().set('newer', 'new'), stray.client().set('newer', 'old')]);
    await Promise.all([owner.client().set('ending', 'v', 'EX', 86_400), stray.client().set('ending', 'v')]);
    await stray.client().set('codis-admin:receipt:other:1', 'ours');
    for (const [name, value] of await snapshot([owner])) expected.set(name, value);

    const listed = await strays('--limit', 2);
    expect(listed).toMatchObject({ code: 5, json: { absent: 600, equal: 1, conflicting: 2, total: 603 } });
    expect(listed.json.strays).toHaveLength(5);
    expect(listed.json.strays.at(-1)).toMatchObject({ key: 'same', state: 'equal', database: 3, group: 2, owner: 1 });
    expect(await strays('--return', '--dry-run')).toMatchObject({ code: 0, json: { changed: false, total: 603 } });
    expect((await strays('--drop')).json.error.code).toBe('confirmation-needed');

    expect(await strays('--return')).toMatchObject({ code: 5, json: { returned: 600, deleted: 601, conflicting: 2 } });
    expect(await stray.client().get('newer')).toBe('old');
    expect(await strays('--drop', '--yes')).toMatchObject({ code: 0, json: { deleted: 2, total: 0 } });
    expect(await stray.client().del('codis-admin:receipt:other:1')).toBe(1);
    await expectKeysInPlace(cluster, expected);
  });

  test('come back whole when they are big, or expire at the end of time', async () => {
    await flush();
    const client = stray.client(15);
    const members = times(12_000, (index) => `member${index}`);
    await client.hmset('hash', ...members.flatMap((member) => [member, 'v']));
    await client.zadd('zset', ...members.flatMap((member, index) => [index === 0 ? 'inf' : index / 10, member]));
    await client.rpush('list', ...times(50, (index) => `${index}`.repeat(100_000)));
    await client.set('string', 'x'.repeat(5_000_000), 'EX', 86_400);
    await client.set('medium', 'y'.repeat(100_000));
    await client.sadd('marked', 'a');
    const expected = await snapshot([stray]);
    for (const key of ['hash', 'marked']) await client.pexpireat(key, FOREVER);

    expect(await strays('--return')).toMatchObject({ code: 0, json: { returned: 6, deleted: 6 } });
    for (const key of ['hash', 'marked']) {
      expect(Number(await owner.client(15).pttl(key))).toBeGreaterThan(9e18);
      await owner.client(15).persist(key);
    }
    await expectKeysInPlace(cluster, expected);
  });

  test('are kept to a group and to slots', async () => {
    await flush();
    await stray.client().mset(keyInSlot(5), 1, keyInSlot(6), 2);
    expect(await strays('--group', 1)).toMatchObject({ code: 0 });
    expect(await strays('--slots', 5, '--drop', '--yes')).toMatchObject({ code: 0, json: { deleted: 1 } });
    expect(await stray.client().keys('*')).toEqual([keyInSlot(6)]);
  });
});

describe('a return', () => {
  let cluster: Cluster;
  let owner: Server, stray: Server, relay;
  const strays = (...args) => cluster.cli('key', 'strays', '--json', ...args);

  /** Holds the transaction that stores the strays, until `meanwhile` is done. */
  async function returnWhile(meanwhile: () => Promise<unknown>) {
    let happened = false;
    relay.intercept(async ({ from, text }) => {
      if (from === 'client' && text.includes('MULTI') && !happened) {
        happened = true;
        await meanwhile();
      }
      return 'pass';
    });
    const result = await strays('--return');
    expect(happened).toBe(true);
    return result;
  }

  beforeAll(async () => {
    cluster = await startCluster({ servers: 'redis', groups: 1, coordinator: 'filesystem', assign: {} });
    [stray, owner] = [cluster.servers[0], await startServer('redis', { args: ['--rename-command', 'EVAL', ''] })];
    relay = await startRelay(owner.address);
    cluster.servers.push(owner);
    succeeded(await cluster.cli('group', 'add', 2));
    succeeded(await cluster.cli('server', 'add', relay.address, '--group', 2));
    succeeded(await cluster.cli('slot-init', '--slots', '0-1022', '--group', 2));
  });

  test('overwrites nothing that a client writes at the last moment, nor its TTL', async () => {
    await stray.client().pipeline().set('plain', 'old').set('timed', 'old', 'EX', 500).sadd('set', 'old').exec();
    const result = await returnWhile(() => owner.client().mset('plain', 'new', 'timed', 'new', 'set', 'new'));
    expect(result).toMatchObject({ code: 5, json: { returned: 0, deleted: 0, conflicting: 3 } });
    expect(await owner.client().mget('plain', 'timed', 'set')).toEqual(['new', 'new', 'new']);
    expect([await owner.client().ttl('timed'), await owner.client().dbsize()]).toEqual([-1, 3]);
    await stray.client().flushall();
  });

  test('keeps a stray that is written after it was read', async () => {
    await stray.client().set('written', 'first');
    expect(await returnWhile(() => stray.client().set('written', 'second'))).toMatchObject({ code: 5 });
    expect(await stray.client().get('written')).toBe('second');
    await stray.client().flushall();
  });

  test('empties a server that is full', async () => {
    await stray.client().mset('a', 1, 'b', 2);
    await stray.client().config('SET', 'maxmemory', 1);
    await expect(stray.client().set('c', 3)).rejects.toThrow('OOM');
    expect(await strays('--return')).toMatchObject({ code: 0, json: { returned: 2, deleted: 2 } });
    await stray.client().config('SET', 'maxmemory', 0);
  });

  test('leaves keys of a slot with no group, and says how to serve them', async () => {
    await stray.client().set(keyInSlot(1023), 'v');
    expect(await cluster.cli('key', 'strays', '--return')).toMatchObject({
      code: 5,
      stdout: expect.stringContaining('slot-init --slots 1023 --group 1'),
    });
    await stray.client().flushall();
  });

  test('is refused, as is a drop, while a proxy sends the slot to the server', async () => {
    await stray.client().set(keyInSlot(9), 'live');
    await cluster.proxies[0].put('fillslots', [{ id: 9, backend_addr: stray.address, backend_addr_group_id: 1 }]);
    expect((await strays()).stderr).toContain('config rebuild');
    expect((await strays('--return', '--dry-run')).code).toBe(3);
    for (const action of ['--return', '--drop']) {
      expect(await strays(action, '--yes')).toMatchObject({ code: 3, json: { error: { code: 'deletion-unsafe' } } });
    }
    expect([await stray.client().dbsize(), await owner.client().exists(keyInSlot(9))]).toEqual([1, 0]);
    await cluster.proxies[0].put('fillslots', [{ id: 9, backend_addr: relay.address, backend_addr_group_id: 2 }]);
  });

  test("keeps the strays until the owner's replica has them", async () => {
    const replica = await addReplica(cluster, 'redis', 2);
    await waitFor(async () => (await owner.client().info('replication')).includes('state=online'));
    replica.freeze();
    const held = await strays('--return', '--timeout', '2s');
    expect(held).toMatchObject({ code: 1, json: { error: { code: 'replica-behind' } } });
    expect(await stray.client().dbsize()).toBe(1);
    replica.thaw();
    expect(await strays('--return')).toMatchObject({ code: 0, json: { deleted: 1 } });
    expect(await replica.client().get(keyInSlot(9))).toBe('live');
  });
});
