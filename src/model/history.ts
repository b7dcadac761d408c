import type { Caller } from './run.js';

/** One command that changed something, or began to. */
export interface HistoryEntry extends Caller {
  /** When it began. */
  readonly at: string;
  /** What it set out to do, a line for each change. */
  readonly changes: readonly string[];
  /** Null while it runs, and for ever if its process was killed. */
  readonly exitCode: number | null;
  readonly elapsedMs: number | null;
  readonly error: string | null;
}

/** Older entries are dropped. */
export const MOST_HISTORY_ENTRIES = 500;
