/** The changes that the page of `serve` can ask for, and the answers that it gets. */
import type { Finding } from './finding.js';
import type { HintPart } from './page.js';
import type { Forecast } from './reports.js';

/** The fields of each action's form. Their values are sent as typed, and an empty one is not given. */
export interface ActionFields {
  readonly 'move-pause': never;
  readonly 'move-resume': never;
  readonly 'move-pace': 'rate' | 'maxLatency' | 'batch' | 'pause';
  readonly 'move-stop': never;
  readonly 'slot-migrate': 'slots' | 'target' | 'rate' | 'maxLatency';
  readonly rebalance: 'rate' | 'maxLatency';
  readonly 'group-drain': 'group' | 'rate' | 'maxLatency';
  readonly 'group-add': 'group';
  readonly 'server-add': 'address' | 'group' | 'datacenter';
  readonly 'server-promote': 'address';
  readonly 'proxy-add': 'address';
  readonly fix: 'finding';
}

export type ActionName = keyof ActionFields;
export type FieldName = ActionFields[ActionName];
export type FieldValues = Readonly<Partial<Record<FieldName, string>>>;

export interface CommandError {
  readonly code: string;
  readonly message: string;
  readonly hint?: string;
}

export interface ActionError extends Omit<CommandError, 'hint'> {
  readonly hint: readonly HintPart[];
}

/** What a command's dry run would do. */
export interface DryRun {
  /** One line each. With none, there is nothing to confirm. */
  readonly changes: readonly string[];
  /** The groups whose slots would change. */
  readonly groups: readonly { readonly id: number; readonly slotsBefore: number; readonly slotsAfter: number }[];
  readonly forecast: Forecast | null;
}

export interface Preview extends DryRun {
  /** Confirms this preview, once. */
  readonly id: string;
  /** The equal command line. */
  readonly command: string;
  readonly messages: readonly CommandMessage[];
  /** Why there is nothing to do, if so. */
  readonly summary: string;
}

export interface CommandMessage {
  readonly severity: 'note' | Extract<Finding['severity'], 'warning'>;
  readonly text: string;
}

/** A confirmed action. It has the id of its preview. */
export interface Job {
  readonly id: string;
  readonly changes: readonly string[];
  readonly movesSlots: boolean;
  /** `checking` lasts until the plan has been found equal to the preview. `stale` means that it was not. */
  readonly state: 'checking' | 'running' | 'done' | 'unchanged' | 'stale' | 'stopped' | 'failed';
  readonly messages: readonly CommandMessage[];
  /** At its end: the totals of a move, or why there was nothing to do. */
  readonly summary: string;
  readonly error: ActionError | null;
}
