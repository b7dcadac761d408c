/** Keys on a group that does not serve their slot, so that no client sees them. */
import type { Unanswered } from './inspection.js';
import type { KeyFields } from './key-name.js';

/** How a stray compares with the key that clients see. An equal one has the same value and expiry. */
export type StrayState = 'absent' | 'equal' | 'conflicting';

export type StrayCounts = Record<StrayState, number>;

export interface Stray extends KeyFields {
  readonly state: StrayState;
  readonly database: number;
  readonly slot: number;
  /** The group that holds it. */
  readonly group: number;
  /** The group that serves its slot; null if none does. */
  readonly owner: number | null;
}

/** The strays that one group holds of one owner's slots. */
export interface StrayTally extends Readonly<StrayCounts> {
  readonly group: number;
  readonly server: string;
  readonly owner: number | null;
  /** As ranges. */
  readonly slots: string;
}

/** Also the JSON document of `key strays`. */
export interface StrayReport extends Readonly<StrayCounts> {
  readonly total: number;
  /** Up to a limit of each state. */
  readonly strays: readonly Stray[];
  readonly groups: readonly StrayTally[];
  readonly unanswered: readonly Unanswered[];
}

export type StrayAction = 'return' | 'drop';

export interface StrayWork {
  /** Keys stored on their owner. */
  returned: number;
  /** Strays deleted, those that were returned among them. */
  deleted: number;
  /** Keys that the owners evicted meanwhile. Only under `--allow-eviction`. */
  evicted?: number;
}
