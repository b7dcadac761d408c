import { backUp, restore } from './backup.js';
import {
  bareLoop,
  bareSlotsmgrt,
  codisDashboard,
  doubleGroups,
  drainInto,
  type Measurement,
  redisCliReshard,
  thisTool,
  type Workload,
} from './contenders.js';
import { cutOver, cutoverPeer } from './cutover.js';
import { deleteKeys, listKeys, redisCliDelete, redisCliScan } from './many-keys.js';
import { bareNode, help, originalSlotsAssign, slotInit } from './start-up.js';

export interface Row {
  readonly name: string;
  readonly needsCodis: boolean;
  /** This tool comes first. `scale` multiplies the number of keys and members. */
  readonly contenders: Readonly<Record<string, (scale: number) => Promise<Measurement>>>;
}

const PEERS = {
  dashboard: codisDashboard,
  'bare loop': bareLoop,
  SLOTSMGRT: bareSlotsmgrt,
  'redis-cli': redisCliReshard,
};

const USUAL_PEER = { codis: 'dashboard', redis: 'redis-cli' } as const;

type Given = Omit<Workload, 'valueBytes'> & Partial<Workload>;

function scaled(given: Given, scale: number): Workload {
  const bigKey = given.bigKey && { ...given.bigKey, members: Math.ceil(given.bigKey.members * scale) };
  return { valueBytes: 100, ...given, keys: Math.ceil(given.keys * scale), bigKey };
}

function moveRow(name: string, given: Given, ...peers: (keyof typeof PEERS)[]): Row {
  const others = peers.map((peer) => [peer, (scale: number) => PEERS[peer](scaled(given, scale))] as const);
  return {
    name,
    needsCodis: given.servers === 'codis',
    contenders: { 'codis-admin': (scale) => thisTool(scaled(given, scale)), ...Object.fromEntries(others) },
  };
}

function distanceRow(servers: Workload['servers']): Row {
  const given = { servers, keys: 200_000, clients: true };
  const row = moveRow(`${servers}-far`, given);
  const far = (scale: number): Promise<Measurement> => thisTool(scaled({ ...given, distanceMs: 5 }, scale));
  return { ...row, contenders: { ...row.contenders, '5 ms away': far } };
}

function bigKeyRow(name: string, servers: Workload['servers'], bigKey: Workload['bigKey']): Row {
  return moveRow(`${servers}-${name}`, { servers, keys: 20_000, clients: true, bigKey });
}

function groupsRow(servers: Workload['servers'], groups: number): Row {
  const measure = (scale: number): Promise<Measurement> =>
    doubleGroups(groups, scaled({ servers, keys: 1_000_000 }, scale));
  return {
    name: `${servers}-${groups}-groups`,
    needsCodis: servers === 'codis',
    contenders: { 'codis-admin': measure },
  };
}

const drain = (targets: number) => (scale: number) =>
  drainInto(targets, scaled({ servers: 'redis', keys: 200_000 }, scale));

function cutoverRow(name: string, given: Omit<Given, 'servers'>, peers: Record<string, typeof cutOver> = {}): Row {
  const contenders = Object.entries({ 'codis-admin': cutOver, ...peers }).map(
    ([each, measure]) => [each, (scale: number) => measure(scaled({ ...given, servers: 'codis' }, scale))] as const,
  );
  return { name, needsCodis: true, contenders: Object.fromEntries(contenders) };
}

/** The same keys between the same servers, by commands and by dumps. */
function commandsRow(name: string, measure: typeof thisTool, given: Given): Row {
  const by = (refusesDumps: boolean) => (scale: number) => measure(scaled({ ...given, refusesDumps }, scale));
  return { name, needsCodis: given.servers === 'codis', contenders: { commands: by(true), dumps: by(false) } };
}

function keysRow(name: string, keys: number, contenders: Record<string, typeof listKeys>): Row {
  const measures = Object.entries(contenders).map(
    ([each, measure]) => [each, (scale: number) => measure(scaled({ servers: 'codis', keys }, scale))] as const,
  );
  return { name, needsCodis: true, contenders: Object.fromEntries(measures) };
}

export const ROWS: readonly Row[] = [
  moveRow('codis-20k', { servers: 'codis', keys: 20_000 }, 'dashboard'),
  moveRow('codis-1m', { servers: 'codis', keys: 1_000_000 }, 'dashboard', 'bare loop'),
  moveRow('codis-sync-100k', { servers: 'codis', keys: 100_000, method: 'sync' }, 'dashboard'),
  moveRow('codis-clients', { servers: 'codis', keys: 1_000_000, clients: true }, 'dashboard'),
  moveRow('codis-scripts', { servers: 'codis', keys: 1_000_000, clients: true, scripts: true }),
  moveRow('codis-clients-20k', { servers: 'codis', keys: 20_000, clients: true }, 'dashboard'),
  moveRow('codis-10m', { servers: 'codis', keys: 10_000_000 }, 'SLOTSMGRT'),
  moveRow('codis-1mb-values', { servers: 'codis', keys: 2000, valueBytes: 1 << 20 }),
  moveRow('redis-20k', { servers: 'redis', keys: 20_000 }, 'redis-cli'),
  moveRow('redis-1m', { servers: 'redis', keys: 1_000_000 }, 'redis-cli', 'bare loop'),
  moveRow('redis-clients', { servers: 'redis', keys: 1_000_000, clients: true }),
  moveRow('redis-10m', { servers: 'redis', keys: 10_000_000 }),
  moveRow('redis-1mb-values', { servers: 'redis', keys: 2000, valueBytes: 1 << 20 }),
  moveRow('codis-to-redis-1m', { servers: 'codis', targetKind: 'redis', keys: 1_000_000, clients: true }),
  ...(['codis', 'redis'] as const).flatMap((servers) => [
    moveRow(`${servers}-10kb-values`, { servers, keys: 50_000, valueBytes: 10_000 }, USUAL_PEER[servers]),
    moveRow(`${servers}-mixed`, { servers, keys: 200_000, isMixed: true }, USUAL_PEER[servers]),
    groupsRow(servers, 32),
  ]),
  commandsRow('redis-by-commands', thisTool, { servers: 'redis', keys: 200_000, isMixed: true }),
  commandsRow('cutover-by-commands', cutOver, { servers: 'codis', keys: 200_000, isMixed: true }),
  {
    ...moveRow('redis-to-codis', { servers: 'redis', targetKind: 'codis', keys: 200_000, isMixed: true }),
    needsCodis: true,
  },
  distanceRow('redis'),
  distanceRow('codis'),
  moveRow('redis-busy-far', { servers: 'redis', keys: 1_000_000, writesPerSecond: 5000, distanceMs: 20 }),
  ...(['hash', 'set', 'zset'] as const).map((type) => bigKeyRow(`big-${type}`, 'redis', { type, members: 500_000 })),
  bigKeyRow('hot-stream', 'redis', { type: 'stream', members: 500_000 }),
  ...(['codis', 'redis'] as const).flatMap((servers) => [
    bigKeyRow('hot-list', servers, { type: 'list', members: 1_000_000 }),
    bigKeyRow('hot-bitmap', servers, { type: 'string', members: 1000, memberBytes: 100_000 }),
    bigKeyRow('wide-hash', servers, { type: 'hash', members: 6000, memberBytes: 50_000, isIdle: true }),
    bigKeyRow('400mb-string', servers, { type: 'string', members: 4000, memberBytes: 100_000, isIdle: true }),
  ]),
  { name: 'redis-five-targets', needsCodis: false, contenders: { 'five targets': drain(5), 'one target': drain(1) } },
  cutoverRow('cutover-1m', { keys: 1_000_000 }, cutoverPeer),
  cutoverRow(
    'cutover-far',
    { keys: 1_000_000 },
    { '5 ms away': (workload) => cutOver({ ...workload, distanceMs: 5 }) },
  ),
  cutoverRow('cutover-10kb', { keys: 100_000, valueBytes: 10_000 }, cutoverPeer),
  cutoverRow('cutover-mixed', { keys: 200_000, isMixed: true }, cutoverPeer),
  cutoverRow('cutover-clients', { keys: 1_000_000, clients: true }),
  cutoverRow('cutover-10m', { keys: 10_000_000 }),
  cutoverRow('cutover-1mb-values', { keys: 2000, valueBytes: 1 << 20 }),
  keysRow('key-list-1m', 1_000_000, { 'codis-admin': listKeys, 'redis-cli': redisCliScan }),
  keysRow('key-delete-1m', 1_000_000, { 'codis-admin': deleteKeys, 'redis-cli': redisCliDelete }),
  keysRow('key-list-10m', 10_000_000, { 'codis-admin': listKeys }),
  keysRow('key-delete-10m', 10_000_000, { 'codis-admin': deleteKeys }),
  cutoverRow('backup-1m', { keys: 1_000_000 }, { 'codis-admin': backUp, cutover: cutOver }),
  cutoverRow('backup-clients', { keys: 1_000_000, clients: true }, { 'codis-admin': backUp }),
  cutoverRow('backup-10m', { keys: 10_000_000 }, { 'codis-admin': backUp }),
  cutoverRow('restore-1m', { keys: 1_000_000 }, { 'codis-admin': restore, cutover: cutOver }),
  cutoverRow('restore-10m', { keys: 10_000_000 }, { 'codis-admin': restore }),
  { name: 'help', needsCodis: false, contenders: { 'codis-admin': help, 'node -e 0': bareNode } },
  { name: 'slot-init', needsCodis: true, contenders: { 'codis-admin': slotInit, original: originalSlotsAssign } },
];
