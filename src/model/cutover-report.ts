/** What the `cutover` commands find and do, as their JSON has it. */
import type { KeyFields } from './key-name.js';

/** What becomes of keys on a group that does not own their slot. */
export type StrayChoice = 'copy' | 'leave';

export interface CutoverFinding {
  /** Pipelines match on it, so none is ever renamed. */
  readonly code: string;
  /** A problem stops the copy. A warning is for the operator to weigh. */
  readonly severity: 'problem' | 'warning';
  readonly message: string;
  readonly hint: string;
  /** Of keys, calls or slots. */
  readonly count?: number;
  /** Key names as `quoteKey` gives them, or the names of commands. */
  readonly examples?: readonly string[];
}

export interface Difference extends KeyFields {
  /** `missing` is only on Codis, and `extra` only on the target. */
  readonly kind: 'missing' | 'extra' | 'different';
  /** What differs, where both have the key. */
  readonly in?: 'type' | 'value' | 'ttl';
  /** On Codis. */
  readonly database: number;
}

export interface Comparison {
  /** Keys that Codis serves. */
  readonly compared: number;
  readonly missing: number;
  readonly extra: number;
  readonly different: number;
  /** Keys that both sides changed too often to be seen equal. They are not verified. */
  readonly changing: number;
  readonly examples: readonly Difference[];
}

export interface SwitchResult {
  /** False if the product had been switched already. */
  readonly changed: boolean;
  readonly target: string;
  readonly forward: string | null;
  /** Null in a dry run. */
  readonly switchedAt: string | null;
  /** From the first lock to the last new route. These two are null unless this run made the switch. */
  readonly heldMs: number | null;
  readonly verified: Comparison | null;
  /** Keys that the target evicted during the run; more than 0 only under `--allow-eviction`. */
  readonly evicted?: number;
  /** Copies that someone changed on the target before the switch, and that got Codis's value again. */
  readonly repaired?: { readonly count: number; readonly examples: readonly string[] };
  /** Keys on a group that does not own their slot, copied or left as `--strays` said. */
  readonly strays?: number;
}

export function countDifferences({ missing, extra, different }: Comparison): number {
  return missing + extra + different;
}

export interface UndoPlan {
  readonly target: string;
  readonly switchedAt: string;
  /** What Codis would serve. None if the metadata is lost: the undo then only allows a restore or a rebuild. */
  readonly groups: readonly { readonly group: number; readonly master: string; readonly keys: number | null }[];
}
