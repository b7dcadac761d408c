/** The harness is what other tests trust, so it must notice the faults that it claims to notice. */
import { describe, expect, test } from 'vitest';
import { ALL_SLOTS } from '../src/model/slots.js';
import { emptyTopology, withSlots } from '../src/model/topology.js';
import {
  connectRedis,
  coordinatorOf,
  expectKeysInPlace,
  hasRealCodis,
  hasValkey,
  loadMixedKeys,
  snapshot,
  startCodisServer,
  startDashboard,
  startProxy,
  startRedis,
  startRelay,
  startSentinel,
  startTraffic,
  startValkey,
  uniqueName,
} from './support/index.js';

function allOnFirst(servers) {
  const groups = servers.map(({ address }, index) => ({ id: index + 1, servers: [{ server: address }] }));
  const topology = withSlots({ ...emptyTopology('demo'), groups }, ALL_SLOTS, (slot) => ({ ...slot, group_id: 1 }));
  return { servers, topology: () => topology };
}

describe('processes', () => {
  test('a server restarts empty, on its port, with its password', async () => {
    const server = await startRedis({ password: 'pass word' });
    await server.client(3).set('key', 'value');
    const { pid } = server;
    server.freeze();
    await server.restart();
    expect(server.pid).not.toBe(pid);
    expect(await server.client(3).get('key')).toBeNull();
    await expect(connectRedis(server.address).get('key')).rejects.toThrow('NOAUTH');
    await server.stop();
    await expect(server.connect().ping()).rejects.toThrow();
  });

  test('a server that cannot start says why', async () => {
    await expect(startRedis({ args: ['--no-such-option', '1'] })).rejects.toThrow('no-such-option');
  });

  test('a sentinel starts with no masters', async () => {
    expect(await (await startSentinel()).client().call('SENTINEL', 'MASTERS')).toEqual([]);
  });

  test.runIf(hasRealCodis).for(['zookeeper', 'etcd', 'filesystem'] as const)('a dashboard runs on %s', async (kind) => {
    const dashboard = await startDashboard({ coordinator: await coordinatorOf(kind), product: uniqueName() });
    await dashboard.stop();
    await dashboard.restart();
    expect(dashboard.running).toBe(true);
  });
});

describe('key checks', () => {
  test('the same keys give the same snapshot on every kind of server', async () => {
    const servers = await Promise.all([startRedis(), startCodisServer(), ...(hasValkey ? [startValkey()] : [])]);
    for (const server of servers) await loadMixedKeys(server, 1200);
    const [first, ...others] = await Promise.all(servers.map((server) => snapshot([server])));
    expect(first.size).toBe(1200);
    for (const other of others) expect(other).toEqual(first);
  });

  test('lost, changed, unexpected and stray keys are each reported', async () => {
    const [owner, other] = await Promise.all([startRedis(), startRedis()]);
    const cluster = allOnFirst([owner, other]);
    await loadMixedKeys(owner, 100, { streams: true, databases: [0] });
    const before = await snapshot(cluster);
    await expectKeysInPlace(cluster, before);

    await owner.client().pipeline().del('key:2').persist('key:7').xack('key:4', 'readers', '1-1').set('new', 1).exec();
    await other.client().set('key:6', 'value 6');
    const { message } = await expectKeysInPlace(cluster, before).catch((error) => error);
    expect(message.match(/^\w+: "[^"]+"/gm).sort()).toEqual([
      'changed: "0/key:4"',
      'changed: "0/key:7"',
      'lost: "0/key:2"',
      'stray: "0/key:6"',
      'unexpected: "0/new"',
    ]);
  });
});

describe('traffic', () => {
  test('is right through two proxies, and notices lost writes', async () => {
    const server = await startCodisServer({ password: 's3cret' });
    const proxies = await Promise.all([1, 2].map(() => startProxy({ product: 'demo', auth: 's3cret' })));
    for (const proxy of proxies) {
      await proxy.put(
        'fillslots',
        ALL_SLOTS.map((id) => ({ id, backend_addr: server.address })),
      );
      await proxy.put('start');
    }
    const healthy = startTraffic(proxies, { scripts: true });
    await healthy.progress(500);
    expect(await healthy.stop()).toMatchObject({ wrong: [], errors: [] });

    const robbed = startTraffic(proxies);
    await robbed.progress();
    await server.client().flushall();
    expect((await robbed.stop()).wrong).not.toEqual([]);
  });
});

describe('the relay', () => {
  test.for([
    ['cut', null],
    ['pass-then-cut', '1'],
  ] as const)('%s loses the reply, and leaves %s', async ([verdict, value]) => {
    const server = await startRedis();
    const relay = await startRelay(server.address, ({ text }) => (text.includes('incr') ? verdict : 'pass'));
    await expect(connectRedis(relay.address).incr('n')).rejects.toThrow('closed');
    expect(await server.client().get('n')).toBe(value);
  });

  test('holds a reply until it is released', async () => {
    const server = await startRedis();
    const relay = await startRelay(server.address, ({ from }) => (from === 'server' ? 'hold' : 'pass'));
    let reply;
    void connectRedis(relay.address)
      .incr('n')
      .then((value) => (reply = value));
    await expect.poll(() => server.client().get('n')).toBe('1');
    expect(reply).toBeUndefined();
    await expect.poll(() => (relay.release(), reply)).toBe(1);
  });
});
