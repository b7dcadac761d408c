/** The document of `status --json`, which is also all that its screen shows. Null means unknown, or none. */
import type { CoordinatorStatus } from './coordinator.js';
import type { Finding } from './finding.js';
import type { LockStatus } from './lock-owner.js';
import type { UnfinishedSlot } from './moves.js';
import type { Observation, ObservationFailure } from './observation.js';
import type { MoveStatus } from './run.js';

/**
 * Whether a server is in its recorded role. `loading` and `not-a-master` apply to a master; the next four, to a
 * replica.
 */
export type ServerCondition =
  | 'ok'
  | 'loading'
  | 'not-a-master'
  | 'syncing'
  | 'link-down'
  | 'detached'
  | 'misdirected'
  | ObservationFailure['state'];

export interface ServerStatus {
  readonly address: string;
  readonly datacenter: string;
  readonly replicaReads: boolean;
  readonly state: 'up' | 'loading' | ObservationFailure['state'];
  /**
   * `loading` and `not-a-master` are of a master. `syncing`, `link-down`, `detached` and `misdirected` (it
   * follows another server) are of a replica.
   */
  readonly condition: ServerCondition;
  readonly software: string | null;
  /** As the server reports it, which may differ from the metadata. */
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
  readonly state: 'online' | 'offline' | ObservationFailure['state'];
  /** The proxy is running, but gives no answer while it waits for a server. */
  readonly busy: boolean;
  readonly clients: number | null;
  readonly opsPerSecond: number | null;
}

interface SentinelStatus {
  readonly address: string;
  readonly state: 'up' | ObservationFailure['state'];
  readonly groupsWatched: number | null;
}

/** The unfinished slots between two groups. */
export interface PairStatus {
  readonly source: number;
  readonly target: number;
  readonly slotCount: number;
  /** How many of the slots the target serves already. */
  readonly slotsSwitched: number;
  /** Ranges. */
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
    /** Ranges that some proxy holds locked, so that their clients wait. */
    readonly locked: string;
  };
  /** The keys that clients can reach. Null while a master is silent, or a move has copies. */
  readonly keys: number | null;
  readonly groups: readonly GroupStatus[];
  readonly proxies: readonly ProxyStatus[];
  readonly sentinels: readonly SentinelStatus[];
  /** Null for a folder. */
  readonly coordinator: CoordinatorStatus | null;
  readonly lock: LockStatus | null;
  readonly moves: readonly PairStatus[];
  /** The document of `move status`. */
  readonly move: MoveStatus;
  /** Null unless the product has been cut over. */
  readonly cutover: { readonly target: string; readonly switchedAt: string; readonly forward: string | null } | null;
}
