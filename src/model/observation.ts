/** One observation of a product: its metadata, and the state that its servers, proxies and sentinels report. */
import type { CoordinatorStatus } from './coordinator.js';
import type { LockOwner } from './lock-owner.js';
import type { Route } from './routes.js';
import { isLive } from './run.js';
import type { RunRecord } from './run.js';
import type { Proxy, Topology } from './topology.js';

/** Why a component could not be observed. */
export interface ObservationFailure {
  readonly state: 'unreachable' | 'wrong-password';
  readonly error: string;
  /** `busy` is a proxy that runs, and is held up by a server. Absent where the component refused the call. */
  readonly cause?: 'no-connection' | 'busy';
}

export type Observed<Facts> = (Facts & { readonly state: 'up' }) | ObservationFailure;

export interface ServerFacts {
  readonly flavour: 'codis' | 'stock' | 'pika';
  /** False if it is too old for the data of its group's master. */
  readonly canLoadMaster: boolean;
  /** Whether the replica has dropped commands from its master that it does not know. */
  readonly skippedWrites: boolean;
  /** Whether the replica has reached a `maxmemory` of its own, at which it drops writes. */
  readonly mayHaveDroppedWrites?: boolean;
  /** For people: `codis-server 3.2.11`, `Valkey 9.1.0`. */
  readonly software: string;
  readonly runId: string;
  readonly loading: boolean;
  /** Null on Pika, which counts its keys only on request. */
  readonly keys: number | null;
  readonly usedMemory: number;
  /** 0 for no limit. */
  readonly maxMemory: number;
  readonly opsPerSecond: number;
  /** Keys evicted since the server started, or since its counters were reset. */
  readonly evictedKeys: number;
  /** What it last failed to write to disk. */
  readonly failedSave?: 'snapshot' | 'AOF';
  /** Present only if the observation asked for it, and CONFIG is allowed. */
  readonly config?: {
    readonly persists: boolean;
    readonly databases: number;
    /** The settings that are compared between servers, by name. */
    readonly values?: Readonly<Record<string, string>>;
    /** As a replica, it would log in with another password than the product's. */
    readonly hasOtherMasterAuth?: boolean;
  };
  /** Settings that a dead run changed and did not restore. Present only if the observation asked for the config. */
  readonly leftSettings?: readonly string[];
  /** How far it is in the replication stream; null on Pika. */
  readonly offset: number | null;
  /** Absent on a master. `master` is spelled as in the metadata, if it is in the same group. */
  readonly upstream?: {
    readonly master: string;
    readonly link: 'up' | 'syncing' | 'down';
    /** The group's master has restarted since the link went down, so it may lack writes that the replica has. */
    readonly hasRestarted?: boolean;
  };
}

export interface ProxyFacts {
  readonly online: boolean;
  readonly clients: number;
  readonly opsPerSecond: number;
  readonly sentinels: readonly string[];
  /** Servers are spelled as in the metadata. */
  readonly routes: readonly Route[];
  /** The slots that it routes otherwise than `Observation.topology` says. */
  readonly stale: readonly number[];
}

export interface SentinelFacts {
  /** By group; spelled as in the metadata, if it is there. */
  readonly masters: ReadonlyMap<number, string>;
  readonly failingOver: boolean;
}

/** For each database that has keys, the count of each of the 1024 slots. */
export interface KeyCounts {
  readonly byDatabase: ReadonlyMap<number, readonly number[]>;
  /** What a `key delete` has yet to free. Only a deep observation looks for it. */
  readonly trash?: readonly StoredKey[];
}

export interface StoredKey {
  readonly database: number;
  readonly key: Buffer;
}

interface JodisEntry {
  readonly token: string;
  readonly adminAddress: string;
  readonly proxyAddress: string;
}

export interface Observation {
  /** How an edit would be carried out. */
  readonly via: 'coordinator' | 'dashboard';
  readonly at: Date;
  readonly recorded: Topology;
  /** As the proxies must see it: with the masters that Sentinel has chosen. */
  readonly topology: Topology;
  /** Slots whose metadata changed during the observation, so that nothing can be concluded about them. */
  readonly changing: ReadonlySet<number>;
  /** Never the lock of this process. */
  readonly lock: LockOwner | undefined;
  /** The lock's holder is a run of this tool that has stopped updating its record: frozen, or dead on another host. */
  readonly holderStalled: boolean;
  /** Newest first. The run of a stalled holder reads as ended. A cutover's result is in the journal. */
  readonly runs: readonly RunRecord[];
  /** Undefined without a coordinator. */
  readonly jodis: readonly JodisEntry[] | undefined;
  /** By address. */
  readonly servers: ReadonlyMap<string, Observed<ServerFacts>>;
  readonly proxies: readonly (Observed<ProxyFacts> & { readonly proxy: Proxy })[];
  readonly sentinels: readonly (Observed<SentinelFacts> & { readonly address: string })[];
  /** Present only if the observation asked for it, and the coordinator is an ensemble. */
  readonly coordinator?: CoordinatorStatus;
  /** Whether the keys of every master were counted. */
  readonly deep: boolean;
  /** By address; only the servers that were counted. */
  readonly keyCounts: ReadonlyMap<string, Observed<KeyCounts>>;
}

/** Undefined unless the server answered. */
export function factsOf({ servers }: Observation, address: string | undefined): ServerFacts | undefined {
  const server = servers.get(address ?? '');
  return server?.state === 'up' ? server : undefined;
}

/** Whether someone else may be changing the cluster right now. */
export function hasLiveWriter({ lock, holderStalled }: Observation): boolean {
  return lock !== undefined && lock.kind !== 'unknown' && lock.alive !== false && !holderStalled;
}

/** Whether a live command of this tool holds the lock for something other than a move, whose slots are known. */
export function hasLiveEdit(seen: Observation): boolean {
  const isMoving = seen.runs.some((run) => run.kind === 'move' && isLive(run) && !run.lending);
  return hasLiveWriter(seen) && seen.lock?.kind === 'codis-admin' && !isMoving;
}

/** Whether a master has so few keys, compared with a replica, that it has probably restarted empty. */
export function hasFarFewerKeys(masterKeys: number, replicaKeys: number): boolean {
  return masterKeys * 2 < replicaKeys;
}
