import { describe, expect, test } from 'vitest';
import type { LockOwner } from '../../src/model/lock-owner.js';
import type { Observation } from '../../src/model/observation.js';
import { withMaster } from '../../src/model/change.js';
import { ALL_SLOTS } from '../../src/model/slots.js';
import { type SlotState, withGroup, withJournal, withSlots } from '../../src/model/topology.js';
import { diagnose as diagnoseAll } from '../../src/health/diagnose.js';
import { precautions } from '../../src/health/findings/precautions.js';
import { conditionOf } from '../../src/health/findings/servers.js';
import { withSlotsCutOver } from '../../src/model/cutover.js';
import { evenTopology, masterName, observed, PROXY, replicaName } from './observation.js';

const base = evenTopology(2);
const [one, two, replica] = [masterName(1), masterName(2), replicaName(1)];
const liveRun: LockOwner = { kind: 'codis-admin', token: 't', adminAddress: '', hostname: 'ci', pid: 7, alive: true };
const moving = (state: SlotState) => withSlots(base, [7], (slot) => ({ ...slot, action: { state, target_id: 2 } }));

/** Without the warning that every one of these products earns. */
const diagnose = (seen: Observation) => diagnoseAll(seen).filter(({ code }) => code !== 'single-proxy');

/** Each finding as `code`, or `code>kind of fix`. */
const summary = (seen: Observation) => diagnose(seen).map(({ code, fix }) => (fix ? `${code}>${fix.kind}` : code));

function holding(server: string, ...slots: number[]): Observation['keyCounts'] {
  const byDatabase = new Map([[0, ALL_SLOTS.map((slot) => Number(slots.includes(slot)))]]);
  return new Map([[server, { state: 'up', byDatabase }]]);
}

test('a sound cluster has no finding', () => {
  const proxies = [PROXY, { ...PROXY, id: 2, token: 'def', admin_addr: 'proxy2.example:11080' }];
  expect(diagnoseAll(observed({ ...base, proxies }))).toEqual([]);
});

describe('a proxy that writes elsewhere', () => {
  const routes = [{ id: 7, backend_addr: two }];

  test.each([
    ['holds no key of the slot', holding(two, 600), 'proxy-stale>resync-proxy'],
    ['holds a key of the slot', holding(two, 7), 'proxy-diverged'],
    ['cannot be counted', new Map([[two, { state: 'unreachable', error: 'gone' } as const]]), 'proxy-diverged'],
    ['was not counted', new Map(), 'proxy-stale'],
  ])('to a server that %s', (_, keyCounts, expected) => {
    expect(summary(observed(base, { routes, keyCounts }))).toEqual([expected]);
  });

  test('blocks every fix that would push that slot', () => {
    const topology = withGroup(moving('pending'), 1, (group) => ({ ...group, out_of_sync: true }));
    const locked = { id: 8, backend_addr: one, locked: true };
    const seen = observed(topology, { routes: [...routes, locked], keyCounts: holding(two, 7) });
    expect(summary(seen)).toEqual(['proxy-diverged', 'proxy-locked', 'move-unfinished', 'group-out-of-sync']);
  });

  test('to the source alone of a split slot has diverged', () => {
    const seen = observed(moving('migrating'), { routes: [{ id: 7, backend_addr: one }], keyCounts: holding(one, 7) });
    expect(summary(seen)).toEqual(['proxy-diverged', 'move-unfinished']);
  });

  test('is not blamed for a slot that changed while it was asked', () => {
    expect(summary(observed(base, { routes, changing: new Set([7]) }))).toEqual([]);
  });

  test('is blamed for slots that a live move does not touch', () => {
    const seen = observed(moving('migrating'), { lock: liveRun, routes: [{ id: 9, backend_addr: two }] });
    expect(summary(seen)).toContain('proxy-stale');
  });
});

describe('an unfinished move', () => {
  test('that died with the old route locked is safe to finish', () => {
    const seen = observed(moving('finished'), { routes: [{ id: 7, backend_addr: one, locked: true }] });
    expect(summary(seen)).toEqual(['proxy-locked>resync-proxy', 'move-unfinished>move-slots']);
  });

  test('that may have an async transfer in flight is resumed before any resync', () => {
    const split = { id: 7, backend_addr: two, migrate_from: one, forward_method: 1 };
    const seen = observed(moving('migrating'), { routes: [split, { id: 8, backend_addr: one, locked: true }] });
    expect(summary(seen)).toEqual(['proxy-locked', 'move-unfinished>move-slots']);
  });

  test('allows keys on its target only once it has started', () => {
    const deep = { deep: true, keyCounts: holding(two, 7) };
    const copying = withJournal(base, { copies: [{ source: 1, target: 2, slots: [7] }] });
    expect(summary(observed(moving('pending'), deep))).toContain('stray-keys');
    expect(summary(observed(moving('migrating'), deep))).not.toContain('stray-keys');
    expect(summary(observed(copying, deep))).not.toContain('stray-keys');
  });
});

describe('a replica', () => {
  const upstream = (master: string, link: 'up' | 'syncing' | 'down' = 'up') => ({ upstream: { master, link } });

  test.each([
    [{ upstream: undefined, keys: 0 }, 'replica-detached>sync-server'],
    [{ upstream: undefined, keys: 1 }, 'replica-detached'],
    [{ upstream: undefined, keys: null }, 'replica-detached'],
    [{ upstream: undefined, keys: 0, loading: true }, 'replica-detached'],
    [{ upstream: undefined, keys: 0, canLoadMaster: false }, 'replica-incompatible'],
    [{ ...upstream(two), keys: 5 }, 'replica-misdirected'],
    [upstream(one, 'syncing'), 'replica-syncing'],
    [upstream(one, 'down'), 'replica-link-down'],
    [{ skippedWrites: true }, 'replica-diverged'],
    [{ runId: one }, 'server-duplicate'],
  ])('that says %j is %s', (facts, expected) => {
    expect(summary(observed(base, { servers: { [replica]: facts } }))).toEqual([expected]);
  });

  test.each([
    { upstream: undefined },
    { upstream: undefined, keys: null },
    { upstream: undefined, keys: 0, loading: true },
    { upstream: undefined, config: { persists: true, databases: 1 } },
    upstream(two, 'down'),
    { upstream: { master: one, link: 'down', hasRestarted: true } },
  ] as const)('that says %j may have the newest writes, so no hint erases it', (facts) => {
    const servers = { [one]: { config: { persists: true, databases: 16 } }, [replica]: facts };
    const hints = diagnose(observed(base, { servers })).map(({ hint }) => hint);
    expect(hints).toEqual([expect.stringContaining(`server remove ${replica}`)]);
    expect(hints[0]).not.toContain('server sync');
  });

  test('that is too old for its master is emptied only if it follows that master', () => {
    const findings = (master: string) =>
      diagnose(observed(base, { servers: { [replica]: { ...upstream(master, 'down'), canLoadMaster: false } } }));
    expect(findings(one)).toMatchObject([{ severity: 'problem', message: expect.stringContaining('is emptied') }]);
    expect(findings(two)).toMatchObject([
      { severity: 'warning', message: expect.stringContaining(`replica of ${two}`) },
    ]);
  });

  test('is left alone while its master is dead or a replica itself', () => {
    const detached = { [replica]: { upstream: undefined, keys: 0 } };
    expect(summary(observed(base, { servers: { ...detached, [one]: 'unreachable' } }))).toEqual(['server-unreachable']);
    expect(diagnose(observed(base, { servers: { ...detached, [one]: upstream(replica) } }))).toMatchObject([
      { code: 'not-a-master', hint: `codis-admin server promote ${replica}` },
    ]);
  });

  test('that is kept as the way back is a warning, unless it takes reads', () => {
    const servers = { [replica]: { upstream: undefined, canLoadMaster: false } };
    const [finding] = diagnose(observed(base, { servers }));
    expect(finding).toMatchObject({ severity: 'warning', hint: expect.stringContaining('server remove') });
    const reading = withGroup(base, 1, (group) => ({
      ...group,
      servers: group.servers.map((member) => ({ ...member, replica_group: true })),
    }));
    expect(summary(observed(reading, { servers }))).toEqual(['replica-reads-stale', 'replica-incompatible']);
  });
});

describe('after a failover', () => {
  const recorded = { ...base, sentinels: { servers: ['sentinel.example:26379'], out_of_sync: true } };
  const topology = withMaster(recorded, 1, replica);
  const masters = new Map([1, 2].map((id) => [id, id === 1 ? replica : two]));
  const sentinels = [{ address: 'sentinel.example:26379', state: 'up', masters, failingOver: false } as const];

  test('the new master is recorded before the sentinels are touched', () => {
    expect(summary(observed(topology, { recorded, sentinels, servers: { [one]: 'unreachable' } }))).toEqual([
      'failover-unrecorded>adopt-master',
      'server-unreachable',
      'sentinels-out-of-sync',
    ]);
    expect(summary(observed(topology, { sentinels }))).toEqual(['sentinels-out-of-sync>resync-sentinels']);
  });

  test('an old master that is back with its own data is not emptied', () => {
    const findings = diagnose(observed(topology, { recorded, sentinels, servers: { [one]: { upstream: undefined } } }));
    expect(findings.filter(({ fix }) => fix)).toEqual([]);
    expect(findings[0]?.hint).toContain(`save what only ${one} holds`);
    expect(findings[0]?.hint).toContain('SENTINEL REMOVE orders-1');
  });

  test('a watch of a group that is gone is a problem', () => {
    const synced = { ...topology, sentinels: { ...recorded.sentinels, out_of_sync: false } };
    expect(summary(observed(synced, { sentinels }))).toEqual([]);
    const stale = [{ ...sentinels[0]!, masters: new Map([...masters, [9, 'redis9.example:6379']]) }];
    expect(summary(observed(synced, { sentinels: stale }))).toEqual(['sentinels-out-of-sync>resync-sentinels']);
  });
});

test('a loopback proxy or dashboard is a warning only where the servers are remote', () => {
  const topology = { ...base, proxies: [{ ...PROXY, admin_addr: '127.0.0.1:11080' }] };
  const lock = { kind: 'dashboard', token: 't', adminAddress: 'localhost:18080', alive: true } as const;
  expect(diagnose(observed(topology, { lock }))).toMatchObject([
    { code: 'loopback-address', severity: 'warning', address: '127.0.0.1:11080' },
    { code: 'loopback-address', severity: 'warning', address: 'localhost:18080' },
  ]);
  expect(summary(observed({ ...topology, groups: [] }, { lock }))).not.toContain('loopback-address');
});

test('slots of a group with no server, and a master near its limit, are found', () => {
  const topology = withGroup(base, 2, (group) => ({ ...group, servers: [] }));
  const seen = observed(topology, { servers: { [one]: { usedMemory: 95, maxMemory: 100 } } });
  expect(summary(seen)).toEqual(['slots-orphaned', 'memory-high']);
});

test('outside text in a hint stays one word', () => {
  const topology = { ...base, proxies: [{ ...PROXY, admin_addr: 'a;b $(c):1' }] };
  const [finding] = diagnose(observed(topology, { routes: [{ id: 7 }] }));
  expect(finding?.hint).toBe("codis-admin proxy resync 'a;b $(c):1'");
});

describe('a move with a record', () => {
  const topology = moving('migrating');
  const run = (state: string): any => ({
    kind: 'move',
    state,
    moves: [{ source: 1, target: 2, slots: [7] }],
    reason: null,
  });

  test.each([
    ['running', undefined, 'warning', undefined],
    ['paused', liveRun, 'warning', undefined],
    ['stopped', undefined, 'warning', undefined],
    ['interrupted', undefined, 'problem', 'move-slots'],
    ['interrupted', liveRun, 'problem', 'move-slots'],
  ])('that is %s, whoever holds the lock', (state, lock, severity, fix) => {
    const [finding] = diagnose(observed(topology, { runs: [run(state)], lock }));
    expect([finding?.severity, finding?.fix?.kind]).toEqual([severity, fix]);
  });

  test('that Ctrl-C stopped is a problem, which nothing resumes by itself', () => {
    const runs = [{ ...run('stopped'), heldBy: { user: 'ann', host: 'ops', reason: 'Ctrl-C' } }];
    const [finding] = diagnose(observed(topology, { runs }));
    expect([finding?.severity, finding?.fix]).toEqual(['problem', undefined]);
  });

  test('is no excuse for a locked slot that it does not move', () => {
    const faults = { lock: liveRun, runs: [run('running')], routes: [{ id: 8, backend_addr: one, locked: true }] };
    expect(summary(observed(topology, faults))).toEqual(['proxy-locked>resync-proxy', 'move-unfinished']);
  });

  test('cannot be resumed without its master', () => {
    const findings = diagnose(observed(topology, { servers: { [two]: 'unreachable' } }));
    expect(findings.at(-1)).toMatchObject({ code: 'move-unfinished', blocked: 'group 2 has no working master' });
  });

  test('answers for its locks only while it shows signs of life', () => {
    const faults = { lock: liveRun, routes: [{ id: 7, backend_addr: two, migrate_from: one, locked: true }] };
    expect(summary(observed(topology, faults))).toEqual(['move-unfinished']);
    expect(diagnose(observed(topology, { ...faults, holderStalled: true }))[0]).toMatchObject({
      code: 'proxy-locked',
      severity: 'problem',
      slots: '7',
    });
  });
});

test('after a cutover the old servers are no concern, and the only repair closes them', () => {
  const cutover = { target: 'redis://new.example:6379', switched_at: '2024-01-01T00:00:00Z', owners: [] };
  const stored = withJournal(base, { cutover });
  const topology = withSlotsCutOver(stored, cutover);
  const faults = { servers: { [one]: 'unreachable' as const }, deep: true, keyCounts: holding(two, 600) };
  expect(summary(observed(topology, faults))).toEqual(['cut-over']);
  expect(precautions(observed(topology))).toEqual([]);
  const routes = [{ id: 600, backend_addr: two }];
  expect(summary(observed(topology, { ...faults, routes }))).toEqual(['proxy-stale>resync-proxy', 'cut-over']);
  expect(summary(observed(stored))).toEqual(['cutover-unfinished']);
  const undone = withJournal(base, { cutover: { ...cutover, undone: true } });
  expect(summary(observed(undone, { routes: [{ id: 7 }] }))).toEqual(['cutover-unfinished', 'proxy-stale']);
});

test.each([
  [one, {}, 'ok'],
  [one, { loading: true }, 'loading'],
  [one, { upstream: { master: two, link: 'up' } }, 'not-a-master'],
  [replica, {}, 'ok'],
  [replica, { loading: true }, 'syncing'],
  [replica, { upstream: { master: one, link: 'down' } }, 'link-down'],
  [replica, { upstream: { master: two, link: 'up' } }, 'misdirected'],
  [replica, { upstream: undefined }, 'detached'],
  [replica, 'unreachable', 'unreachable'],
] as const)('%s, saying %j, is %s', (address, facts, condition) => {
  const { servers } = observed(base, { servers: { [address]: facts } });
  expect(conditionOf(servers.get(address), address, one)).toBe(condition);
});
