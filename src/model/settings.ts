/** Where the metadata lives. `auth` is `USER:PASSWORD`. */
export type CoordinatorSettings =
  | { readonly kind: 'zookeeper'; readonly address: string; readonly auth?: string }
  | { readonly kind: 'etcd'; readonly address: string; readonly auth?: string }
  | { readonly kind: 'filesystem'; readonly address: string };

export type ForwardMethod = 'sync' | 'semi-async';

/** The `migration_*` settings of dashboard.toml. */
export interface MigrationSettings {
  readonly method: ForwardMethod;
  readonly asyncMaxBulks: number;
  readonly asyncMaxBytes: number;
  readonly asyncNumKeys: number;
  /** How long one transfer between two servers may stay silent. */
  readonly timeoutMs: number;
}

/** The `sentinel_*` settings of dashboard.toml. */
export interface SentinelSettings {
  readonly quorum: number;
  readonly parallelSyncs: number;
  readonly downAfterMs: number;
  readonly failoverTimeoutMs: number;
  readonly notificationScript: string;
  readonly clientReconfigScript: string;
}

/** Flags, environment and config file, merged. */
export interface Settings {
  readonly coordinator?: CoordinatorSettings;
  readonly dashboard?: string;
  readonly product?: string;
  /** `product_auth`; empty for none. */
  readonly auth: string;
  /** The ACL user on stock servers; absent for the default user. */
  readonly user?: string;
  /** Why the operator runs this command, for the lock and the history. */
  readonly reason?: string;
  readonly timeoutMs: number;
  readonly lockTimeoutMs: number;
  /** The most worker threads, for a copy of any size. If absent, a large copy gets one for each core. */
  readonly threads?: number;
  readonly migration: MigrationSettings;
  readonly sentinel: SentinelSettings;
}

export const DEFAULT_PARALLEL = 4;

/** How fast slots move. A field that the operator did not give is absent. */
export interface Pacing {
  /** Most slots in a wave. */
  readonly batch?: number;
  readonly pauseMs?: number;
  /** Keys a second, over all pairs of groups. */
  readonly rate?: number;
  /** Most disjoint pairs of groups that move at once. */
  readonly parallel?: number;
  readonly method?: ForwardMethod | 'auto' | 'copy';
  /** Slow down while a server answers more slowly than this. */
  readonly maxLatencyMs?: number;
  /** Go on although the target is full and evicts. */
  readonly allowEviction?: boolean;
  /** Move a part of a group although clients write keys of several slots in one command. */
  readonly allowCrossSlot?: boolean;
  /** Go on after a loss that a run has reported. For one run only, so it is never recorded. */
  readonly acceptLoss?: boolean;
}
