/** What `serve` sends to its page. Null means unknown, or none. */
import type { HistoryEntry } from './audit.js';
import type { CoordinatorStatus } from './coordinator.js';
import type { Finding } from './finding.js';
import type { PairStatus, Status } from './status.js';

/** A piece of a hint: prose, or a command to copy. */
export interface HintPart {
  readonly text: string;
  readonly isCommand: boolean;
  /** The words of a command that the reader must replace. */
  readonly placeholders: readonly string[];
}

export interface PageFinding {
  readonly severity: Finding['severity'];
  readonly message: string;
  readonly hint: readonly HintPart[];
  /** Its code, if `check --fix` can mend it now. */
  readonly fix: Finding['code'] | null;
}

/** Adjacent slots with the same owner, target and `trouble`. */
export interface SlotRange {
  readonly from: number;
  readonly to: number;
  readonly group: number | null;
  readonly target: number | null;
  /** Why clients of these slots get no answer. */
  readonly trouble: 'down' | 'locked' | null;
}

export interface SlotKeys {
  /** By slot. */
  readonly counts: readonly (number | null)[];
  /** Some counts come from a sample, since a stock server keeps no count by slot. */
  readonly estimated: boolean;
}

export type MoveAction = `move-${'pause' | 'resume' | 'pace' | 'stop'}`;

export interface PageCluster {
  readonly status: Omit<Status, 'findings'>;
  readonly findings: readonly PageFinding[];
  readonly ranges: readonly SlotRange[];
  readonly slotKeys: SlotKeys;
  /** What the run in `status.move` is called, such as `Move` or `Backup`. */
  readonly moveTitle: string;
  /** The groups between which it moves slots. */
  readonly movePairs: readonly PairStatus[];
  /** The orders that the page offers for it. */
  readonly moveActions: readonly MoveAction[];
  /** The command that pauses or resumes the move. */
  readonly moveCommand: HintPart | null;
  /** Newest first. */
  readonly history: readonly HistoryEntry[];
  /** The entries that are kept and not sent, and the command that lists them. */
  readonly olderHistory: { readonly count: number; readonly hint: readonly HintPart[] };
}

export interface PageView {
  readonly product: string;
  readonly watchdog: boolean;
  /** Whether someone who has the token can make changes. */
  readonly acts: boolean;
  /** The pause between observations. */
  readonly intervalMs: number;
  /** From the last observation, even if that failed. */
  readonly coordinator: CoordinatorStatus | null;
  /** Why the last observation failed. `cluster` is then from an earlier one. */
  readonly failure: PageFinding | null;
  readonly cluster: PageCluster | null;
}

export type TrendName = 'commands' | 'latency' | 'errors' | 'clients' | 'keys' | 'memory';

/** Columns of equal length, oldest first. `at` is in Unix seconds, `latency` in milliseconds, `memory` in bytes. */
export type Trends = { readonly at: number[] } & Readonly<Record<TrendName, (number | null)[]>>;

export interface KeyLookup {
  readonly slot: number;
  /** Two while the slot's keys are split between a source and a target; none if it is unassigned. */
  readonly places: readonly { readonly group: number; readonly server: string | null }[];
  /** The group that the slot is on its way to. */
  readonly target: number | null;
}
