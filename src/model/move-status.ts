/** What the run records and the metadata together say of the move under way. */
import type { LockOwner } from './lock-owner.js';
import { slotsOfMoves, unfinishedSlots } from './moves.js';
import { describeActivity, type MoveProgress } from './progress.js';
import { isLive } from './run.js';
import type { Caller, RunRecord, RunState } from './run.js';
import type { Pacing } from './settings.js';
import { slotOf } from './topology.js';
import type { Move, Topology } from './topology.js';

type OrNull<T> = { readonly [Field in keyof T]: T[Field] | null };

/** The document of `move status`. A field is null with no move, or when the move left no record. */
export interface MoveStatus
  extends
    OrNull<MoveProgress>,
    OrNull<Pick<RunRecord, keyof Caller | 'id' | 'kind' | 'pid' | 'startedAt' | 'updatedAt'>> {
  readonly state: RunState | 'none';
  /** The phase, or the wait, in words. */
  readonly activity: string | null;
  readonly pace: Pacing;
  readonly heldBy: Caller | null;
  readonly detail: RunRecord['detail'];
}

/** The runs that still matter: live before ended, and a move before a cutover. */
export function currentRuns(runs: readonly RunRecord[], topology: Topology): RunRecord[] {
  const rank = (run: RunRecord): number => (isLive(run) ? 0 : 2) + (run.kind === 'cutover' ? 1 : 0);
  return runs
    .filter((run) => isLive(run) || run.kind === 'cutover' || movesLeftBy(run, topology).length > 0)
    .sort((a, b) => rank(a) - rank(b));
}

/**
 * A dashboard is handed a wave at a time, so only the record knows of the slots that it was never given. A copy beside
 * it is journalled whole.
 */
export function movesLeftBy({ kind, moves, detail }: RunRecord, topology: Topology): Move[] {
  const unfinished = new Map(unfinishedSlots(topology).map(({ slot, source, target }) => [slot, [source, target]]));
  const isLeft = ({ source, target }: Move, slot: number): boolean =>
    // Either way round, since an abort sends slots back.
    unfinished.get(slot)?.every((group) => group === source || group === target) ??
    (kind === 'dashboard-move' && detail.journalled !== true && slotOf(topology, slot).group_id === source);
  return moves
    .map((move) => ({ ...move, slots: move.slots.filter((slot) => isLeft(move, slot)) }))
    .filter(({ slots }) => slots.length > 0);
}

/** The ended runs whose work these moves take up, newest first. */
export function runsContinuedBy(runs: readonly RunRecord[], topology: Topology, moves: readonly Move[]): RunRecord[] {
  const slots = new Set(slotsOfMoves(moves));
  return runs.filter((run) => !isLive(run) && slotsOfMoves(movesLeftBy(run, topology)).some((slot) => slots.has(slot)));
}

/** `lockOwner` may keep no record, and yet be at work on the unfinished slots: a dashboard, or an earlier release. */
export function moveStatus(runs: readonly RunRecord[], topology: Topology, lockOwner?: LockOwner): MoveStatus {
  const unfinished = unfinishedSlots(topology).length;
  const canMove = lockOwner?.kind !== 'dashboard' || topology.slots.some(({ action }) => action.state !== undefined);
  const hasMover = lockOwner !== undefined && lockOwner.alive !== false && lockOwner.command === undefined && canMove;
  // Neither of those two knows that a move was stopped.
  const isOverruled = (run: RunRecord): boolean => run.kind === 'cutover' || (hasMover && run.kind === 'move');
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
  const arrived = run.kind === 'cutover' ? 0 : progress.slotsTotal - slotsOfMoves(movesLeftBy(run, topology)).length;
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
