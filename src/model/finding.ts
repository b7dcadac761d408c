/** What `check` and `status` report as wrong. */
import type { Change } from './change.js';
import type { FindingCode } from './finding-codes.js';

export interface StrayKeys {
  readonly database: number;
  readonly slot: number;
  readonly count: number;
}

export interface Finding {
  /** One of the [findings](findings.md). */
  readonly code: FindingCode;
  /** Only a problem fails `check`. */
  readonly severity: 'problem' | 'warning';
  readonly message: string;
  /** Has the command that mends it. */
  readonly hint: string;
  /** The node that it concerns. */
  readonly path?: string;
  readonly group?: number;
  /** The server, proxy or sentinel. */
  readonly address?: string;
  /** The name of a setting that differs. */
  readonly setting?: string;
  /** The slots, as ranges. */
  readonly slots?: string;
  /** Of strays: their count in each slot. */
  readonly keys?: readonly StrayKeys[];
  /** A live process is working on it, so it is only a warning. */
  readonly running?: boolean;
  /** The change that `--fix` would make. Present only where it is provably safe. */
  readonly fix?: Change;
  /** Why the fix cannot be made just now. */
  readonly blocked?: string;
}

export function problemsOf(findings: readonly Finding[]): Finding[] {
  return findings.filter(({ severity }) => severity === 'problem');
}
