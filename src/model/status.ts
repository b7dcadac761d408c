/** The document of `status --json`, which is also all that its screen shows. Null means unknown, or none. */
import type { Finding } from './finding.js';
import type { LockStatus } from './lock-owner.js';
import type { UnfinishedSlot } from './moves.js';
import type { Observation, Silence } from './observation.js';

export interface ServerStatus {
  readonly address: string;
  readonly datacenter: string;
  readonly replicaReads: boolean;
  readonly state: 'up' | 'loading' | Silence['state'];
  readonly software: string | null;
  /** As the server says, whatever the metadata does. */
  readonly role: 'master' | 'replica' | null;
  readonly keys: number | null;
  readonly usedMemory: number | null;
  /** 0 for no limit. */
  readonly maxMemory: number | null;
  readonly opsPerSecond: number | null;
  readonly replicaOf: string | null;
  readonly link: 'up' | 'syncing' | 'down' | null;
  readonly lagBytes: number | null;
}

export interface GroupStatus {
  readonly id: number;
  readonly slotCount: number;
  /** Ranges, such as `0-511,600`. */
  readonly slots: string;
  readonly drained: boolean;
  /** Differs from the master after a Sentinel failover that is not recorded. */
  readonly recordedMaster: string | null;
  readonly master: ServerStatus | null;
  readonly replicas: readonly ServerStatus[];
}

export interface ProxyStatus {
  readonly id: number;
  readonly token: string;
  readonly adminAddress: string;
  readonly proxyAddress: string;
  readonly state: 'online' | 'offline' | Silence['state'];
  readonly clients: number | null;
  readonly opsPerSecond: number | null;
}

interface SentinelStatus {
  readonly address: string;
  readonly state: 'up' | Silence['state'];
  readonly groupsWatched: number | null;
}

export interface MoveStatus {
  readonly source: number;
  readonly target: number;
  readonly slotCount: number;
  readonly slots: string;
  /** The same slots, by state. */
  readonly states: Readonly<Partial<Record<UnfinishedSlot['state'], string>>>;
}

export interface Status {
  readonly product: string;
  readonly via: Observation['via'];
  readonly observedAt: string;
  /** `busy`: nothing is wrong but a move or a promotion that a live process is making. */
  readonly verdict: 'healthy' | 'busy' | 'degraded';
  readonly findings: readonly Finding[];
  readonly slots: {
    readonly assigned: number;
    readonly moving: number;
    /** Ranges. */
    readonly unassigned: string;
  };
  readonly groups: readonly GroupStatus[];
  readonly proxies: readonly ProxyStatus[];
  readonly sentinels: readonly SentinelStatus[];
  readonly lock: LockStatus | null;
  readonly moves: readonly MoveStatus[];
}
