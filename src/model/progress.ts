export type Phase = 'copy' | 'move' | 'clean' | 'follow' | 'verify' | 'scan' | 'delete' | 'expire' | 'done';

export interface MoveProgress {
  /**
   * A move has `copy`, `verify`, `move` and `clean`, perhaps for each wave, then `done`. A cutover has `follow`
   * and no `clean`, and SLOTSMGRT only `move`. The `key` commands have `scan`, `delete` and `expire`.
   */
  readonly phase: Phase;
  /** A whole number, over all phases. It never falls, in a resumed move either, and is 100 only at the end. */
  readonly percent: number;
  /** Of the whole move, with what earlier runs did of it. */
  readonly slotsDone: number;
  readonly slotsTotal: number;
  /** Of the whole move, with what earlier runs did of it. */
  readonly keysDone: number;
  /** An estimate, never below `keysDone`. */
  readonly keysTotal: number;
  /** Of `keysTotal`. Null in a move that has no such phase. */
  readonly keysCompared: number | null;
  /** Of `keysTotal`. Null in a move that has no such phase. */
  readonly keysPurged: number | null;
  readonly elapsedMs: number;
  /** Of copied keys, over the last few seconds; 0 while it waits; over the whole run once it is done. */
  readonly keysPerSecond: number;
  /** For all phases, with `--rate` and `--pause`. Null at first, and while it is paused or follows writes. */
  readonly remainingMs: number | null;
  /** Why no keys move just now. `lending` is of the lock, to urgent work. */
  readonly waiting: 'paused' | 'between-waves' | 'lending' | null;
  /** Only in a cutover: the written keys that wait to be copied again, and how long the copy has lagged. */
  readonly behind?: { readonly keys: number; readonly ms: number };
}

const PHASE_WORDS: Readonly<Record<Phase, string>> = {
  copy: 'copying',
  verify: 'comparing',
  follow: 'following writes',
  move: 'moving',
  clean: 'cleaning up',
  scan: 'scanning',
  delete: 'deleting',
  expire: 'setting TTLs',
  done: 'done',
};
const WAIT_WORDS = { paused: 'paused', 'between-waves': 'waiting between waves', lending: 'waiting for urgent work' };

/** What the move is doing, in the words of both the terminal and the page. */
export function describeActivity({ phase, waiting, keysCompared }: MoveProgress): string {
  if (waiting !== null) return WAIT_WORDS[waiting];
  // Keys that were compared are on the target already, and only the routes change.
  return phase === 'move' && keysCompared !== null ? 'switching' : PHASE_WORDS[phase];
}

/** How the lower layers report to the operator while they work. */
export interface Reporter {
  /** A recently printed line is dropped, unless `repeat` is `always`. */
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

export function addTotals(a: MoveTotals | undefined, b: MoveTotals): MoveTotals {
  if (a === undefined) return b;
  const evicted = (a.evicted ?? b.evicted) === undefined ? {} : { evicted: (a.evicted ?? 0) + (b.evicted ?? 0) };
  return { slots: a.slots + b.slots, keys: a.keys + b.keys, elapsedMs: a.elapsedMs + b.elapsedMs, ...evicted };
}
