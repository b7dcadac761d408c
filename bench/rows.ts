import { bareLoop, codisDashboard, type Measurement, redisCliReshard, thisTool, type Workload } from './contenders.js';
import { bareNode, help, originalSlotsAssign, slotInit } from './start-up.js';

export interface Row {
  readonly name: string;
  readonly needsCodis: boolean;
  /** This tool comes first. */
  readonly contenders: Readonly<Record<string, () => Promise<Measurement>>>;
}

const PEERS = { dashboard: codisDashboard, 'bare loop': bareLoop, 'redis-cli': redisCliReshard };

function moveRow(
  name: string,
  given: Omit<Workload, 'valueBytes'> & Partial<Workload>,
  ...peers: (keyof typeof PEERS)[]
): Row {
  const workload = { valueBytes: 100, ...given };
  const others = peers.map((peer) => [peer, () => PEERS[peer](workload)] as const);
  return {
    name,
    needsCodis: workload.servers === 'codis',
    contenders: { 'codis-admin': () => thisTool(workload), ...Object.fromEntries(others) },
  };
}

export const ROWS: readonly Row[] = [
  moveRow('codis-20k', { servers: 'codis', keys: 20_000 }, 'dashboard'),
  moveRow('codis-1m', { servers: 'codis', keys: 1_000_000 }, 'dashboard', 'bare loop'),
  moveRow('codis-sync-100k', { servers: 'codis', keys: 100_000, method: 'sync' }, 'dashboard'),
  moveRow('codis-clients', { servers: 'codis', keys: 1_000_000, clients: true }, 'dashboard'),
  moveRow('codis-clients-20k', { servers: 'codis', keys: 20_000, clients: true }, 'dashboard'),
  moveRow('codis-10m', { servers: 'codis', keys: 10_000_000 }, 'bare loop'),
  moveRow('codis-1mb-values', { servers: 'codis', keys: 2000, valueBytes: 1 << 20 }),
  moveRow('redis-20k', { servers: 'redis', keys: 20_000 }, 'redis-cli'),
  moveRow('redis-1m', { servers: 'redis', keys: 1_000_000 }, 'redis-cli'),
  moveRow('redis-clients', { servers: 'redis', keys: 1_000_000, clients: true }),
  moveRow('redis-10m', { servers: 'redis', keys: 10_000_000 }),
  moveRow('redis-1mb-values', { servers: 'redis', keys: 2000, valueBytes: 1 << 20 }),
  { name: 'help', needsCodis: false, contenders: { 'codis-admin': help, 'node -e 0': bareNode } },
  { name: 'slot-init', needsCodis: true, contenders: { 'codis-admin': slotInit, original: originalSlotsAssign } },
];
