/** Holds the stand-ins to recordings of Codis 3.2.2, and to its hazards. With CODIS_BIN it tests the real programs. */
import { readFileSync } from 'node:fs';
import { beforeAll, beforeEach, describe, expect, test } from 'vitest';
import { ALL_SLOTS, slotOfKey } from '../../src/model/slots.js';
import {
  connectRedis,
  httpCall,
  keyInSlot,
  loadMixedKeys,
  snapshot,
  startCodisServer,
  startProxy,
  startRelay,
  startSentinel,
  startTraffic,
  waitFor,
} from '../support/index.js';

const recording = (name) => JSON.parse(readFileSync(new URL(`../recordings/${name}.json`, import.meta.url), 'utf8'));
const slotOf = (key) => slotOfKey(Buffer.from(key));
const password = 's3cret';

let source, target;
beforeAll(async () => {
  [source, target] = await Promise.all([startCodisServer({ password }), startCodisServer({ password })]);
});
beforeEach(() => Promise.all([source.client().flushall(), target.client().flushall()]));

const moveAsync = (client, to, slot, timeoutMs = 30_000) =>
  client.call('SLOTSMGRTTAGSLOT-ASYNC', '127.0.0.1', to.address.split(':')[1], timeoutMs, 200, 1 << 20, slot, 500);
const moveSync = (client, to, slot) => client.call('SLOTSMGRTTAGSLOT', '127.0.0.1', to.port, 30_000, slot);

/** A way to the target that withholds its acknowledgement of a stored key. */
async function silentTarget() {
  return startRelay(target.address, ({ from }) => (from === 'server' ? 'hold' : 'pass'));
}

async function onlineProxy(route, options = {}) {
  const proxy = await startProxy({ product: 'demo', auth: password, ...options });
  await proxy.put(
    'fillslots',
    ALL_SLOTS.map((id) => ({ id, ...route })),
  );
  await proxy.put('start');
  return proxy;
}

describe('codis-server', () => {
  test('is Redis 3.2 to its clients', async () => {
    expect(await source.client().info('server')).toMatch(
      new RegExp(`redis_version:3.2.11\r[^]*tcp_port:${source.port}\r`),
    );
    await expect(source.client().unlink('a')).rejects.toThrow("unknown command 'unlink'");
    await expect(
      source.client().call('MIGRATE', '127.0.0.1', target.port, 'a', 0, 100, 'AUTH', password),
    ).rejects.toThrow('syntax');
    await expect(connectRedis(source.address).call('SLOTSINFO')).rejects.toThrow('NOAUTH');
    await expect(connectRedis(source.address).auth('wrong')).rejects.toThrow('ERR invalid password');
  });

  test('hashes keys as recorded', async () => {
    const vectors = recording('slot-vectors');
    const slots = await source.client().call(
      'SLOTSHASHKEY',
      vectors.map(({ key_hex }) => Buffer.from(key_hex, 'hex')),
    );
    expect(slots).toEqual(vectors.map(({ slot }) => slot));
  });

  test('counts the keys of the selected database, however they come and go', async () => {
    const client = source.client(3);
    const [a, b] = [keyInSlot(5), keyInSlot(9)];
    expect(await client.call('SLOTSINFO')).toEqual([]);
    await client.pipeline().set(a, 1).eval("redis.call('rpush', KEYS[1], 1)", 1, b).exec();
    expect(await client.call('SLOTSINFO')).toEqual([
      [5, 1],
      [9, 1],
    ]);
    expect(await client.call('SLOTSINFO', 6, 4)).toEqual([[9, 1]]);
    expect(await source.client(0).call('SLOTSINFO')).toEqual([]);
    await client.pipeline().lpop(b).pexpire(a, 1).exec();
    await expect.poll(() => client.call('SLOTSINFO')).toEqual([]);
  });

  test('scans all of a slot while its keys are deleted', async () => {
    const client = source.client();
    await client.mset(Array.from({ length: 100 }, (_, n) => [`{t}${n}`, n]).flat());
    let cursor = '0';
    do {
      let keys;
      [cursor, keys] = await client.call('SLOTSSCAN', slotOf('t'), cursor, 'COUNT', 7);
      if (keys.length > 0) await client.del(keys);
    } while (cursor !== '0');
    expect(await client.dbsize()).toBe(0);
  });

  test('moves a whole tag together, and overwrites the target', async () => {
    await source.client().mset('{t}a', 1, '{t}b', 2, '{t}c', 3);
    await target.client().set('{t}b', 'old');
    const move = (command, key) => source.client().call(command, '127.0.0.1', target.port, 30_000, key);
    expect(await move('SLOTSMGRTONE', '{t}a')).toBe(1);
    expect(await move('SLOTSMGRTTAGONE', '{t}absent')).toBe(2);
    expect(await target.client().mget('{t}a', '{t}b', '{t}c')).toEqual(['1', '2', '3']);
    expect(await source.client().dbsize()).toBe(0);
  });

  test('counts the keys left after a sync move, but before an async one', async () => {
    await source.client().mset('{t}a', 1, '{t}b', 2);
    expect(await moveSync(source.client(), target, slotOf('t'))).toEqual([2, 0]);
    expect(await moveAsync(target.client(), source, slotOf('t'))).toEqual([2, 2]);
    expect(await moveAsync(target.client(), source, slotOf('t'))).toEqual([0, 0]);
  });

  test('moves named keys with or without the rest of their hash tag', async () => {
    const moveNamed = (name, ...keys) => source.client().call(name, '127.0.0.1', target.port, 30_000, 200, 0, ...keys);
    await source.client().mset('{t}a', 1, '{t}b', 2, '{t}c', 3, 'plain', 4);
    expect(await moveNamed('SLOTSMGRTONE-ASYNC', '{t}a', 'absent')).toBe(1);
    expect(await moveNamed('SLOTSMGRTTAGONE-ASYNC', '{t}b', 'plain')).toBe(3);
    expect(await moveNamed('SLOTSMGRTTAGONE-ASYNC', 'absent')).toBe(0);
    expect(await target.client().dbsize()).toBe(4);
  });

  test('logs in to the target with its own password', async () => {
    const stranger = await startCodisServer({ password: 'other' });
    await source.client().set('a', 1);
    await expect(moveSync(source.client(), stranger, slotOf('a'))).rejects.toThrow('auth failed');
    await expect(moveAsync(source.client(), stranger, slotOf('a'))).rejects.toThrow('connection closed');
    expect([await source.client().get('a'), await stranger.client().get('a')]).toEqual(['1', null]);
  });

  test('leaves a key on both servers when a batch times out', async () => {
    await source.client().set('a', 1);
    await expect(moveAsync(source.client(), await silentTarget(), slotOf('a'), 500)).rejects.toThrow(
      'migration timeout',
    );
    await expect.poll(() => target.client().get('a')).toBe('1');
    expect(await source.client().get('a')).toBe('1');
  });

  test('runs one batch in a database, which bars writes to its keys until it is cancelled', async () => {
    const client = source.client();
    const wrap = (...command) => client.call('SLOTSMGRT-EXEC-WRAPPER', ...command);
    await client.mset('a', 1, 'b', 1);
    await source.client(3).set('a', 1);
    const batch = moveAsync(source.connect(), await silentTarget(), slotOf('a')).catch(String);
    await expect.poll(() => target.client().get('a')).toBe('1');
    const fence = source.connect().call('SLOTSMGRT-ASYNC-FENCE').catch(String);
    await expect.poll(async () => (await client.call('SLOTSMGRT-ASYNC-STATUS')).join()).toContain('blocked_clients,2');

    expect((await client.call('SLOTSMGRT-ASYNC-STATUS')).join()).toMatch(/since_lastuse,\d+,/);
    expect(await target.client().client('LIST')).toContain(' cmd=slotsrestore-async');

    await expect(moveAsync(client, target, slotOf('b'))).rejects.toThrow('DB is being migrated');
    expect(await moveAsync(source.client(3), target, slotOf('a'))).toEqual([1, 1]);
    expect(await wrap('a', 'GET', 'a')).toEqual([2, '1']);
    expect((await wrap('a', 'INCR', 'a'))[0]).toBe(1);
    expect((await wrap('absent', 'INCR', 'absent'))[0]).toBe(0);
    // Only the first key is checked.
    expect(await wrap('b', 'EVAL', "return redis.call('incr', KEYS[2])", 2, 'b', 'a')).toEqual([2, 2]);

    expect(await client.call('SLOTSMGRT-ASYNC-CANCEL')).toBe(1);
    for (const outcome of [batch, fence]) expect(await outcome).toContain('interrupted: canceled');
    expect(await client.call('SLOTSMGRT-ASYNC-STATUS')).toBeNull();
    expect(await client.call('SLOTSMGRT-ASYNC-FENCE')).toBe('OK');
    expect([await client.get('a'), await target.client().get('a')]).toEqual(['2', '1']);
  });

  test('kills a client that it lists by name', async () => {
    const victim = source.connect();
    await victim.client('SETNAME', 'victim');
    const [, address] = /\baddr=(\S+).* name=victim /.exec(await source.client().client('LIST'));
    expect(await source.client().client('KILL', 'ADDR', address)).toBe(1);
    await expect(victim.call('SLOTSINFO')).rejects.toThrow();
  });

  test('restarts after CONFIG REWRITE', async () => {
    const server = await startCodisServer({ password });
    expect(await server.client().config('REWRITE')).toBe('OK');
    await server.restart();
    await server.client().set('a', 1);
    expect(await server.client().call('SLOTSINFO')).toEqual([[slotOf('a'), 1]]);
  });
});

describe('codis-proxy', () => {
  test('starts offline and empty, as recorded, and again after a restart with the same token', async () => {
    const proxy = await onlineProxy({ backend_addr: source.address });
    await proxy.restart();
    expect(await proxy.routes()).toEqual(expect.arrayContaining(recording('proxy-api/slots-unfilled-trimmed')));
    const { online, closed, sentinels, ops, sessions, backend } = recording('proxy-api/stats-offline');
    expect(await proxy.stats()).toMatchObject({ online, closed, sentinels, ops, sessions, backend });
    const model = await proxy.model();
    expect(Object.keys(model)).toEqual(Object.keys(recording('proxy-api/model')));
    expect(model).toMatchObject({ token: proxy.token, pid: proxy.pid, proxy_addr: proxy.proxyAddress });
    await expect(proxy.client().get('a')).rejects.toThrow(/not online|closed/);
  });

  test('gives the recorded errors, and shows the recorded routes as they were pushed', async () => {
    const proxy = await startProxy({ product: 'demo' });
    for (const { method, path, request_body, status, body } of recording('proxy-api/errors')) {
      const ownPath = path.replace(/e973\w+/, proxy.xauth);
      expect(await httpCall(method, proxy.address, ownPath, request_body ?? undefined)).toMatchObject({
        status,
        text: body,
      });
    }
    for (const { body } of recording('proxy-api/fillslots-migration').filter(({ kind }) => kind === 'http')) {
      const local = body.replace(/[\d.]+:\d+/g, source.address);
      await proxy.put('fillslots', local);
      expect(JSON.stringify([(await proxy.routes())[7]], null, 4)).toBe(local);
    }
    await proxy.put('shutdown');
    await expect.poll(() => proxy.running).toBe(false);
  });

  test('routes each key of a command, and counts commands', async () => {
    const proxy = await onlineProxy({ backend_addr: source.address }, { sessionAuth: 'front' });
    await proxy.put('fillslots', [{ id: slotOf('b'), backend_addr: target.address }, { id: slotOf('c') }]);
    const client = proxy.connect(3);
    await client.mset('a', 1, 'b', 2);
    expect(await client.mget('a', 'b')).toEqual(['1', '2']);
    expect(await target.client(3).keys('*')).toEqual(['b']);
    expect(await client.del('a', 'b', 'd')).toBe(2);
    await expect(client.get('c')).rejects.toThrow('ERR handle request, slot is not ready, may be offline');
    await expect(connectRedis(proxy.proxyAddress).get('a')).rejects.toThrow('NOAUTH');
    await client.quit();
    const mset = await waitFor(async () => (await proxy.stats()).ops.cmd.find(({ opstr }) => opstr === 'MSET'));
    expect(Object.keys(mset)).toEqual(Object.keys(recording('proxy-api/stats').ops.cmd[0]));
    expect(mset.calls).toBe(1);
  });

  test('locks a slot once its requests have drained, and then stalls the connections that touch it', async () => {
    const relay = await startRelay(source.address);
    const proxy = await onlineProxy({ backend_addr: relay.address });
    const events = [];
    await proxy.client().set('a', 1);
    relay.intercept(({ text }) => (text.startsWith(':2') ? 'hold' : 'pass'));
    const inFlight = proxy.client().incr('a');
    await expect.poll(() => source.client().get('a')).toBe('2');
    const lock = proxy.put('fillslots', [{ id: slotOf('a'), locked: true }]).then(() => events.push('locked'));
    await proxy.model();
    events.push('released');
    await expect.poll(() => (relay.release(), events.length)).toBe(2);
    await Promise.all([inFlight, lock]);

    const stalled = ['a', 'b'].map((key) =>
      proxy
        .client()
        .get(key)
        .then(() => events.push(key)),
    );
    await proxy.connect().get('b');
    events.push('unlocked');
    await proxy.put('fillslots', [{ id: slotOf('a'), backend_addr: source.address }]);
    await Promise.all(stalled);
    expect(events).toEqual(['released', 'locked', 'unlocked', 'a', 'b']);
  });

  test.for([
    { method: 'sync', forward_method: 0, move: moveSync, scripts: true },
    { method: 'semi-async', forward_method: 1, move: moveAsync, scripts: false },
  ])('serves clients while keys move in $method', async ({ forward_method, move, scripts }) => {
    const proxy = await onlineProxy({ backend_addr: source.address });
    await loadMixedKeys(proxy, 3000);
    const before = await snapshot([source]);
    const traffic = startTraffic([proxy], { scripts });
    await traffic.progress();
    await proxy.put(
      'fillslots',
      ALL_SLOTS.map((id) => ({ id, backend_addr: target.address, migrate_from: source.address, forward_method })),
    );
    for (const client of [0, 3, 15].map((db) => source.client(db))) {
      for (const [slot] of await client.call('SLOTSINFO')) while ((await move(client, target, slot))[1] > 0);
    }
    expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
    expect(await snapshot([target])).toEqual(before);
    expect(await source.client().info('keyspace')).not.toContain('keys=');
  });

  test('reads from a replica, and follows Sentinel to it', async () => {
    const [master, replica, sentinel] = await Promise.all([
      startCodisServer({ password }),
      startCodisServer({ password }),
      startSentinel(),
    ]);
    await replica.client().slaveof('127.0.0.1', master.port);
    const proxy = await onlineProxy({
      backend_addr: master.address,
      backend_addr_group_id: 1,
      replica_groups: [[replica.address]],
    });
    await proxy.client().set('a', 1);
    await expect.poll(() => replica.client().call('SLOTSINFO')).toEqual([[slotOf('a'), 1]]);
    await expect
      .poll(() =>
        proxy
          .client()
          .get('a')
          .then(() => replica.client().info('commandstats')),
      )
      .toContain('cmdstat_get:');

    const tell = (...words) => sentinel.client().call('SENTINEL', ...words);
    await tell('MONITOR', 'demo-1', '127.0.0.1', master.port, 1);
    await tell('SET', 'demo-1', 'auth-pass', password);
    await proxy.put('sentinels', { servers: [sentinel.address] });
    await expect.poll(async () => (await proxy.stats()).sentinels.masters).toEqual({ 1: master.address });
    await waitFor(() => tell('FAILOVER', 'demo-1'));
    await expect.poll(async () => (await proxy.routes())[0].backend_addr).toBe(replica.address);
    expect((await proxy.stats()).sentinels.switched).toBe(true);
    expect(await replica.connect().call('SLOTSINFO')).toEqual([[slotOf('a'), 1]]);
  });
});
