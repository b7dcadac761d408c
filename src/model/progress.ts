export interface MoveProgress {
  /** `copy` and `clean` happen only between stock servers, before and after the waves. */
  readonly phase: 'copy' | 'move' | 'clean' | 'done';
  readonly slotsDone: number;
  readonly slotsTotal: number;
  readonly keysDone: number;
  /** An estimate, never below `keysDone`. */
  readonly keysTotal: number;
  readonly elapsedMs: number;
}

/** How the lower layers speak to the operator while they work. */
export interface Reporter {
  note(message: string): void;
  warn(message: string): void;
  /** Shown only with `--verbose`. */
  detail(message: string): void;
  progress(progress: MoveProgress): void;
}

export interface MoveTotals {
  readonly slots: number;
  readonly keys: number;
  readonly elapsedMs: number;
}

export interface MoveEstimate {
  readonly keys: number;
  readonly bytes: number;
}
