/** The record of a command that moves keys, the requests that control it, and the status derived from it. */
import type { Caller } from './audit.js';
import type { ErrorCode } from './error-codes.js';
import type { FailureKind } from './errors.js';
import type { LockOwner } from './lock-owner.js';
import { slotsOfMoves, unfinishedSlots } from './moves.js';
import { describeActivity } from './progress.js';
import type { MoveProgress } from './progress.js';
import { formatDuration } from './quantities.js';
import type { Pacing } from './settings.js';
import { slotOf } from './topology.js';
import type { Move, Topology } from './topology.js';

/** `stopped` is on purpose, and nothing resumes it by itself. `interrupted` is a failure, or a process that died. */
export type RunState = 'running' | 'paused' | 'stopped' | 'interrupted';

/** The `reason` in `heldBy` of a run that SIGINT stopped. */
export const CTRL_C = 'Ctrl-C';

/** What messages call each kind of run. */
export const RUN_NAMES = {
  move: 'move',
  'dashboard-move': 'move',
  cutover: 'cutover',
  cleanup: 'cleanup',
  undo: 'undo',
  import: 'import',
  export: 'export',
  backup: 'backup',
  restore: 'restore',
  'key-list': 'listing',
  'key-delete': 'deletion',
  'key-expire': 'expiry',
} as const;

export type RunKind = keyof typeof RUN_NAMES;

export function isSlotMove({ kind }: { readonly kind: RunKind | null }): boolean {
  return kind === 'move' || kind === 'dashboard-move';
}

/** A job, such as a backup, leaves nothing that `move resume` could finish. Its command is run again. */
export function isJob({ kind }: { readonly kind: RunKind | null }): boolean {
  return kind !== null && kind !== 'cutover' && !isSlotMove({ kind });
}

export function runTitle(kind: RunKind | null): string {
  return RUN_NAMES[kind ?? 'move'].replace(/^./, (first) => first.toUpperCase());
}

export interface RunRecord extends Caller {
  readonly id: string;
  /** Only a `move` holds the product's lock. */
  readonly kind: RunKind;
  readonly state: RunState;
  readonly pid: number;
  readonly startedAt: string;
  /** When the runner last wrote this record, by its own clock. It writes about once a second. */
  readonly updatedAt: string;
  readonly pace: Pacing;
  readonly progress: MoveProgress;
  readonly moves: readonly Move[];
  /** Whether the run has released the product's lock for urgent work, and will take it back. */
  readonly lending: boolean;
  /** Who paused or stopped it. */
  readonly heldBy: Caller | null;
  readonly detail: RunDetail;
}

/** Fields specific to a kind of run. */
export interface RunDetail {
  /** The rate that `--max-latency` has set. */
  readonly slowedToRate?: number | null;
  /** True for an abort. */
  readonly abort?: boolean;
  /** True for a copy beside a dashboard. */
  readonly journalled?: boolean;
  /** Where a cutover, an import or an export copies to or from: a URL without a login. */
  readonly target?: string;
  /** What tells one import or export from another. */
  readonly name?: string;
  /** An import or export has `--follow`. */
  readonly follow?: boolean;
  /** Written keys that wait to be copied again. */
  readonly pendingKeys?: number | null;
  /** The time since the copy was last caught up. */
  readonly lagMs?: number | null;
  /** The copy has been compared. */
  readonly verified?: boolean;
  /** A loss that a cutover found after its switch. It is reported until someone accepts it. */
  readonly loss?: Readonly<{ code: ErrorCode; message: string }>;
  /** A cutover's flags, with which `move resume` runs it again. They hold no password. */
  readonly options?: CutoverOptions;
}

export type CutoverOptions = Readonly<{
  user?: string;
  database?: number;
  strays?: string;
  forward?: string;
  maxHoldMs: number;
  switch: boolean;
  tlsCa?: string;
  tlsCert?: string;
  tlsKey?: string;
  tlsServerName?: string;
}>;

/** Null lifts a limit, and an absent field leaves it as it is. */
export type PaceChange = { readonly [Limit in 'rate' | 'batch' | 'pauseMs' | 'maxLatencyMs']?: number | null };

export type RunRequest = Readonly<
  | { action: 'pause' | 'resume' | 'stop' | 'lend' }
  | { action: 'pace'; pace: PaceChange }
  | { action: 'other'; name: string; args: Readonly<Record<string, unknown>> }
>;

export interface PostedRequest {
  readonly id: string;
  readonly run: string;
  readonly by: Caller;
  readonly request: RunRequest;
}

export interface RunAnswer {
  readonly result?: unknown;
  readonly error?: Readonly<{ kind: FailureKind; code: ErrorCode; message: string; hint?: string }>;
}

export function isLive({ state }: Pick<RunRecord, 'state'>): boolean {
  return state === 'running' || state === 'paused';
}

export function withPaceChange(pace: Pacing, change: PaceChange): Pacing {
  return withoutUnsetLimits({
    ...pace,
    ...Object.fromEntries(Object.entries(change).filter(([, to]) => to !== undefined)),
  });
}

export function withoutUnsetLimits(pace: Pacing | PaceChange): Pacing {
  return Object.fromEntries(Object.entries(pace).filter(([, value]) => value !== undefined && value !== null));
}

/** The pace as the flags that would set it. Empty for a move with no limit. */
export function describePace(pace: Pacing): string {
  const duration = (milliseconds?: number): string | undefined =>
    milliseconds ? formatDuration(milliseconds) : undefined;
  const values = {
    rate: pace.rate,
    batch: pace.batch,
    pause: duration(pace.pauseMs),
    'max-latency': duration(pace.maxLatencyMs),
    parallel: pace.parallel,
    method: pace.method,
  };
  const flags = Object.entries(values).flatMap(([name, value]) => (value === undefined ? [] : `--${name} ${value}`));
  return [
    ...flags,
    ...(pace.allowEviction ? ['--allow-eviction'] : []),
    ...(pace.allowCrossSlot ? ['--allow-cross-slot'] : []),
  ].join(' ');
}

type OrNull<T> = { readonly [Field in keyof T]: T[Field] | null };

/** The document of `move status`. A field is null with no move, or when the move left no record. */
export interface MoveStatus
  extends
    OrNull<MoveProgress>,
    OrNull<Pick<RunRecord, keyof Caller | 'id' | 'kind' | 'pid' | 'startedAt' | 'updatedAt'>> {
  /** With `none`, or a move that left no record, what is not known is null. */
  readonly state: RunState | 'none';
  /** The phase or the wait in words, as the terminal and the page show it. */
  readonly activity: string | null;
  /** What is left out has no limit, or its default. */
  readonly pace: Pacing;
  /** Who paused or stopped it. */
  readonly heldBy: Caller | null;
  readonly detail: RunRecord['detail'];
}

/** The runs that still matter: live before ended, and a move before any other. */
export function currentRuns(runs: readonly RunRecord[], topology: Topology): RunRecord[] {
  const rank = (run: RunRecord): number => (isLive(run) ? 0 : 2) + (isSlotMove(run) ? 0 : 1);
  return runs
    .filter((run) => isLive(run) || run.kind === 'cutover' || movesLeftBy(run, topology).length > 0)
    .sort((a, b) => rank(a) - rank(b));
}

/**
 * The part of a run's moves that is not done. A dashboard is given one wave at a time, so only the run record knows of
 * the slots not yet queued; a copy made beside a dashboard is journalled in full.
 */
export function movesLeftBy({ kind, moves, detail }: RunRecord, topology: Topology): Move[] {
  const unfinished = new Map(unfinishedSlots(topology).map(({ slot, source, target }) => [slot, [source, target]]));
  const isLeft = ({ source, target }: Move, slot: number): boolean =>
    // The two groups match in either direction, since an abort sends slots back.
    unfinished.get(slot)?.every((group) => group === source || group === target) ??
    (kind === 'dashboard-move' && detail.journalled !== true && slotOf(topology, slot).group_id === source);
  return moves
    .map((move) => ({ ...move, slots: move.slots.filter((slot) => isLeft(move, slot)) }))
    .filter(({ slots }) => slots.length > 0);
}

/** The ended runs that these moves continue, newest first. */
export function runsContinuedBy(runs: readonly RunRecord[], topology: Topology, moves: readonly Move[]): RunRecord[] {
  const slots = new Set(slotsOfMoves(moves));
  return runs.filter((run) => !isLive(run) && slotsOfMoves(movesLeftBy(run, topology)).some((slot) => slots.has(slot)));
}

/** `lockOwner` may be moving the unfinished slots without a run record: a dashboard, or an earlier release. */
export function moveStatus(runs: readonly RunRecord[], topology: Topology, lockOwner?: LockOwner): MoveStatus {
  const unfinished = unfinishedSlots(topology).length;
  const canMove = lockOwner?.kind !== 'dashboard' || topology.slots.some(({ action }) => action.state !== undefined);
  const hasMover = lockOwner !== undefined && lockOwner.alive !== false && lockOwner.command === undefined && canMove;
  // Neither of those honours a stop, so their activity overrides the record of a stopped move.
  const isOverruled = (run: RunRecord): boolean => !isSlotMove(run) || (hasMover && run.kind === 'move');
  const [run] = currentRuns(runs, topology).filter((each) => isLive(each) || !unfinished || !isOverruled(each));
  if (run === undefined) {
    if (unfinished === 0) return NO_MOVE;
    return { ...NO_MOVE, state: hasMover ? 'running' : 'interrupted', slotsDone: 0, slotsTotal: unfinished };
  }
  const { id, state, kind, user, host, command, reason, pid, startedAt, updatedAt, pace, heldBy, detail } = run;
  const progress = isLive(run) ? run.progress : progressAtEnd(run, topology);
  const who = { user, host, command, reason, pid };
  const activity = describeActivity(progress);
  return { state, kind, ...progress, activity, pace, ...who, id, startedAt, updatedAt, heldBy, detail };
}

/** The metadata may be ahead of the record: a killed run's last one is a moment old, and a dashboard goes on alone. */
function progressAtEnd(run: RunRecord, topology: Topology): MoveProgress {
  const { progress } = run;
  const arrived = isSlotMove(run) ? progress.slotsTotal - slotsOfMoves(movesLeftBy(run, topology)).length : 0;
  const slotsDone = Math.max(progress.slotsDone, arrived);
  return { ...progress, slotsDone, keysPerSecond: 0, remainingMs: null, waiting: null };
}

const NO_MOVE: MoveStatus = {
  state: 'none',
  kind: null,
  phase: null,
  activity: null,
  percent: null,
  slotsDone: null,
  slotsTotal: null,
  keysDone: null,
  keysTotal: null,
  keysCompared: null,
  keysPurged: null,
  elapsedMs: null,
  keysPerSecond: null,
  remainingMs: null,
  waiting: null,
  pace: {},
  user: null,
  host: null,
  command: null,
  reason: null,
  pid: null,
  id: null,
  startedAt: null,
  updatedAt: null,
  heldBy: null,
  detail: {},
};
