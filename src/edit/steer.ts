/** Reads the status of the running move, and pauses, paces or stops it from any process. */
import { CodisError, refused } from '../model/errors.js';
import type { LockOwner } from '../model/lock-owner.js';
import { slotsOfMoves, unfinishedMoves } from '../model/moves.js';
import {
  currentRuns,
  describePace,
  isJob,
  isLive,
  movesLeftBy,
  moveStatus,
  RUN_NAMES,
  withPaceChange,
} from '../model/run.js';
import type { MoveStatus, PaceChange, RunRecord } from '../model/run.js';
import type { Settings } from '../model/settings.js';
import { pause } from '../model/stop.js';
import { emptyTopology } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { withHistory } from '../product/history.js';
import { readLockOwner } from '../product/lock-removal.js';
import { describeOwner } from '../product/lock.js';
import { askRun } from '../run/requests.js';
import { newRecordId } from '../zk-store/records.js';
import type { Records } from '../zk-store/records.js';

export type Order = Readonly<{ action: 'pause' | 'resume' | 'stop' } | { action: 'pace'; pace: PaceChange }>;

export interface MoveUnderWay {
  readonly status: MoveStatus;
  /** Absent with no move, or when the move left no record. */
  readonly run: RunRecord | undefined;
  /** The other runs that are live. */
  readonly others: readonly RunRecord[];
  /** `topology` and `lockOwner` are read only when no run is live. */
  readonly topology?: Topology;
  readonly lockOwner?: LockOwner;
}

const POLL_MS = 200;

/** Which run is meant, when there are several. */
export interface RunChoice {
  readonly id?: string;
  /** Prefer one that waits to be resumed. */
  readonly isToResume?: boolean;
}

/** Without a choice: a running move or cutover, or else a running job, or else a move that has ended unfinished. */
export async function readMove(cluster: Cluster, choice: RunChoice = {}): Promise<MoveUnderWay> {
  const runs = (await (await cluster.records())?.readRuns()) ?? [];
  const move = await chooseMove(cluster, runs, choice);
  return { ...move, others: runs.filter((run) => isLive(run) && run !== move.run) };
}

type ChosenMove = Omit<MoveUnderWay, 'others'>;

async function chooseMove(
  cluster: Cluster,
  runs: readonly RunRecord[],
  { id, isToResume }: RunChoice,
): Promise<ChosenMove> {
  if (id !== undefined) {
    const move = await moveAmong(
      cluster,
      runs.filter((run) => run.id === id),
    );
    return move.run === undefined ? { status: moveStatus([], emptyTopology('')), run: undefined } : move;
  }
  const paused = runs.filter(({ state }) => state === 'paused');
  if (isToResume && paused.length > 0) return moveAmong(cluster, paused);
  if (isToResume && runs.some(isJob)) {
    const move = await moveAmong(
      cluster,
      runs.filter((run) => !isJob(run)),
    );
    if (move.status.state !== 'none') return move;
  }
  return moveAmong(cluster, runs);
}

async function moveAmong(cluster: Cluster, runs: readonly RunRecord[]): Promise<ChosenMove> {
  const topology = runs.some(isLive) ? undefined : await cluster.read();
  const owner = topology && (await readLockOwner(cluster));
  const lockOwner = owner?.alive === false ? undefined : owner;
  const status = moveStatus(runs, topology ?? emptyTopology(''), lockOwner);
  return { status, run: runs.find(({ id }) => id === status.id), topology, lockOwner };
}

/** As `readMove`, but waits for a command that holds the lock and may still be checking the move that it will make. */
export async function findMove(cluster: Cluster, choice?: RunChoice): Promise<MoveUnderWay> {
  const deadline = Date.now() + cluster.settings.lockTimeoutMs;
  for (; ; await pause(POLL_MS, cluster.signal)) {
    const move = await readMove(cluster, choice);
    if (move.lockOwner?.command === undefined) return move;
    if (Date.now() < deadline) continue;
    const message = `no keys are moving yet, and the lock is held by ${describeOwner(move.lockOwner)}`;
    throw new CodisError('locked', 'locked', message, { hint: 'run the command again, or stop that process' });
  }
}

/**
 * What the order would change, in one line; undefined where its result already holds. Not for resuming an ended
 * run.
 */
export function planOrder({ status, run, lockOwner }: MoveUnderWay, order: Order): string | undefined {
  if (status.state === 'running' && run === undefined && order.action !== 'resume') throw cannotSteer(lockOwner);
  const { state, pace } = status;
  const name = `the ${RUN_NAMES[status.kind ?? 'move']}`;
  const noMove = (message: string, hint: string): CodisError => refused('no-move', message, { hint });
  switch (order.action) {
    case 'pause':
      if (state === 'none') throw noMove('no move is under way', 'codis-admin move status');
      if (state === 'interrupted') {
        throw noMove(`the command that ran ${name} has ended`, 'to keep it from being resumed: codis-admin move stop');
      }
      return state === 'running' ? `pause ${name}` : undefined;
    case 'resume':
      return state === 'paused' ? `resume ${name}` : undefined;
    case 'stop':
      return state === 'none' || state === 'stopped' ? undefined : `stop ${name}`;
    case 'pace': {
      if (state === 'none') throw noMove('no move is under way', 'give the pace to the command that starts one');
      const next = describePace(withPaceChange(pace, order.pace));
      return next === describePace(pace) ? undefined : `set the pace of ${name} to ${next || 'no limit'}`;
    }
  }
}

/** Returns once the running command has obeyed. With none, the order is stored for whoever resumes the move. */
export async function giveOrder(cluster: Cluster, move: MoveUnderWay, order: Order, line: string): Promise<void> {
  const { caller, signal, settings } = cluster;
  const records = await requireRecords(cluster);
  await withHistory(cluster, [line], async () => {
    const run = move.run ?? recordFor(cluster, move.topology ? unfinishedMoves(move.topology) : []);
    // A copy that follows ends with a comparison of every key.
    const timeoutMs = order.action === 'stop' && run.detail.follow === true ? Infinity : replyTimeoutOf(settings);
    if (isLive(run)) await askRun({ records, caller, signal }, run, order, timeoutMs);
    else if (order.action === 'pace') await records.writeRun({ ...run, pace: withPaceChange(run.pace, order.pace) });
    else await records.writeRun({ ...run, state: 'stopped', heldBy: caller });
  });
}

/** Throws `run-gone` for a run that has died, which on another host looks alive for some seconds. */
export async function confirmRunning(cluster: Cluster, run: RunRecord): Promise<void> {
  const { caller, signal, settings } = cluster;
  await askRun(
    { records: await requireRecords(cluster), caller, signal },
    run,
    { action: 'resume' },
    replyTimeoutOf(settings),
  );
}

/** Re-enables the slot actions of a dashboard whose run was killed while it had them disabled. */
export async function releaseDashboard(cluster: Cluster, run: RunRecord): Promise<void> {
  const wasHeld = run.progress.waiting === 'paused' || run.progress.waiting === 'lending';
  if (run.kind !== 'dashboard-move' || !wasHeld) return;
  // A copy is paused without the dashboard.
  if ((await cluster.read()).journal.copies.length === 0) await (await cluster.backend()).endPause?.();
}

/** The slots that ended runs planned to queue on a dashboard, but never did. Only their run records list them. */
export async function readUnqueuedMoves(cluster: Cluster, topology: Topology): Promise<Move[]> {
  const queued = new Set(slotsOfMoves(unfinishedMoves(topology)));
  const [run] = await endedDashboardRuns(cluster, topology);
  return (run ? movesLeftBy(run, topology) : [])
    .map((move) => ({ ...move, slots: move.slots.filter((slot) => !queued.has(slot)) }))
    .filter(({ slots }) => slots.length > 0);
}

export async function forgetUnqueuedMoves(cluster: Cluster): Promise<void> {
  const records = await cluster.records();
  for (const { id } of await endedDashboardRuns(cluster)) await records?.forgetRun(id);
}

export async function requireRecords(cluster: Cluster): Promise<Records> {
  const records = await cluster.records();
  if (records !== undefined) return records;
  throw refused('no-coordinator', `the coordinator of dashboard ${cluster.settings.dashboard} is out of reach`, {
    hint: 'give it with --zookeeper, --etcd or --filesystem, and its password if it has one',
  });
}

async function endedDashboardRuns(cluster: Cluster, topology?: Topology): Promise<RunRecord[]> {
  const runs = (await (await cluster.records())?.readRuns().catch(() => undefined)) ?? [];
  return (topology ? currentRuns(runs, topology) : runs).filter((run) => run.kind === 'dashboard-move' && !isLive(run));
}

/** A server may take this long over one transfer, and a safe point comes after it. */
function replyTimeoutOf({ migration, timeoutMs }: Settings): number {
  return migration.timeoutMs + timeoutMs;
}

function cannotSteer(owner: LockOwner | undefined): CodisError {
  const message = `the slots are being moved by ${owner ? describeOwner(owner) : 'another run'}, which takes no orders`;
  return refused('move-unsteerable', message, {
    hint:
      owner?.kind === 'dashboard'
        ? 'follow its queue with codis-admin slot-migrate --resume, and steer that'
        : 'send that process SIGINT, and go on with codis-admin move resume',
  });
}

/** For a move that left no record, such as one that an earlier release began. */
function recordFor({ caller }: Cluster, moves: readonly Move[]): RunRecord {
  const at = new Date().toISOString();
  const counts = { slotsDone: 0, slotsTotal: slotsOfMoves(moves).length, keysDone: 0, keysTotal: 0 };
  const unknown = { keysCompared: null, keysPurged: null, remainingMs: null, waiting: null };
  return {
    ...{ id: newRecordId(), kind: 'move', state: 'interrupted', ...caller, pid: process.pid },
    ...{ startedAt: at, updatedAt: at, pace: {}, moves, lending: false, heldBy: null, detail: {} },
    progress: { phase: 'move', percent: 0, ...counts, ...unknown, elapsedMs: 0, keysPerSecond: 0 },
  };
}
