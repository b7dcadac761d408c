/** What `check` and `status` report as wrong. */
import type { Change } from './change.js';

/** Scripts match on these, so none is ever renamed. docs/check.md explains each. */
export const FINDING_CODES = [
  'coordinator-no-quorum',
  'coordinator-member-down',
  'corrupt-node',
  'lock-stale',
  'slots-unassigned',
  'slots-orphaned',
  'move-unfinished',
  'copies-left',
  'promotion-unfinished',
  'group-out-of-sync',
  'failover-unrecorded',
  'auth-failed',
  'server-unreachable',
  'server-loading',
  'server-duplicate',
  'memory-high',
  'not-a-master',
  'replica-detached',
  'replica-misdirected',
  'replica-link-down',
  'replica-syncing',
  'replica-diverged',
  'replica-incompatible',
  'replica-reads-stale',
  'no-proxy',
  'single-proxy',
  'proxy-unreachable',
  'proxy-offline',
  'proxy-locked',
  'proxy-stale',
  'proxy-diverged',
  'unsupported-slot-count',
  'proxy-unregistered',
  'jodis-mismatch',
  'sentinel-unreachable',
  'sentinels-out-of-sync',
  'loopback-address',
  'stray-keys',
  'keys-uncounted',
  'no-replica',
  'no-persistence',
  'keys-evicted',
  'save-failed',
  'settings-changed',
  'settings-differ',
  'cut-over',
  'cutover-unfinished',
] as const;

export interface StrayKeys {
  readonly database: number;
  readonly slot: number;
  readonly count: number;
}

export interface Finding {
  readonly code: (typeof FINDING_CODES)[number];
  /** Only a problem fails `check`. */
  readonly severity: 'problem' | 'warning';
  readonly message: string;
  /** The command that fixes it. */
  readonly hint: string;
  readonly path?: string;
  readonly group?: number;
  /** The server, proxy or sentinel. */
  readonly address?: string;
  /** The name of a setting that differs. */
  readonly setting?: string;
  /** The slots, as ranges. */
  readonly slots?: string;
  readonly keys?: readonly StrayKeys[];
  /** A live process is working on it, so it is only a warning. */
  readonly running?: boolean;
  /** Present only where it is provably safe. */
  readonly fix?: Change;
  /** Why the fix cannot be made just now. */
  readonly blocked?: string;
}

export function problemsOf(findings: readonly Finding[]): Finding[] {
  return findings.filter(({ severity }) => severity === 'problem');
}
