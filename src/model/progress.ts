export interface MoveProgress {
  /** `copy` and `clean` come before and after the waves of a stock move. It has `verify` if that is slow, and a cutover `follow`. */
  readonly phase: 'copy' | 'move' | 'clean' | 'follow' | 'verify' | 'done';
  /** These four count the whole move, with what earlier runs did of it. */
  readonly slotsDone: number;
  readonly slotsTotal: number;
  readonly keysDone: number;
  /** An estimate, never below `keysDone`. */
  readonly keysTotal: number;
  readonly elapsedMs: number;
  /** Over the last few seconds; 0 while it waits; over the whole run once it is done. */
  readonly keysPerSecond: number;
  readonly remainingMs: number | null;
  /** Why no keys move just now. */
  readonly waiting: 'paused' | 'between-waves' | 'lending' | null;
  /** Only in a cutover: the written keys that wait to be copied again, and for how long it has not been caught up. */
  readonly behind?: { readonly keys: number; readonly ms: number };
}

/** How the lower layers speak to the operator while they work. */
export interface Reporter {
  /** A line that was said a moment ago is dropped, unless it tells of an event that may `always` come again. */
  note(message: string, repeat?: 'always'): void;
  warn(message: string): void;
  /** Shown only with `--verbose`. */
  detail(message: string): void;
  progress(progress: MoveProgress): void;
}

export interface MoveTotals {
  readonly slots: number;
  readonly keys: number;
  readonly elapsedMs: number;
  /** Keys that the targets evicted meanwhile. Only under `--allow-eviction`. */
  readonly evicted?: number;
}
