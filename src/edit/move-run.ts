/** The run record of an edit that moves slots: what it inherits from earlier runs, and leaves for later ones. */
import type { Caller } from '../model/audit.js';
import { movesSlots } from '../model/change.js';
import type { Change } from '../model/change.js';
import { slotsOfMoves } from '../model/moves.js';
import { describePace, isLive, isSlotMove, movesLeftBy, runsContinuedBy, withoutUnsetLimits } from '../model/run.js';
import type { RunRecord } from '../model/run.js';
import type { Pacing } from '../model/settings.js';
import { masterOf } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import type { Backend, Editor } from '../product/backend.js';
import type { Cluster } from '../product/cluster.js';
import { Run } from '../run/run.js';
import { pingsOf } from '../run/steering.js';
import type { Records } from '../zk-store/records.js';

/** A pause this long is there for the operator to inspect the cluster, so a resumed move does not inherit it. */
const INSPECTION_PAUSE_MS = 10_000;

/**
 * The masters are pinged several times a second, and through a dashboard each lookup of their addresses reads all the
 * metadata.
 */
const DASHBOARD_READ_MS = 10_000;

export interface RunPlan {
  readonly kind: 'move' | 'dashboard-move';
  readonly moves: readonly Move[];
  readonly isAbort: boolean;
  readonly pacing: Pacing;
  readonly records: Records | undefined;
  /** How far the run that this one continues had come. */
  readonly earlier: RunRecord['progress'] | undefined;
  /** Ended runs that leave nothing to do once this one is done. */
  readonly replaces: readonly string[];
}

/**
 * Undefined unless the changes move slots. The pace belongs to the move, so a run that continues another keeps it,
 * except for what `given` says. `given` is absent for a command that has no pace flags.
 */
export async function planRun(
  { report }: Cluster,
  backend: Backend,
  { changes, topology, given }: { changes: readonly Change[]; topology: Topology; given: Pacing | undefined },
): Promise<RunPlan | undefined> {
  const moves = changes.filter(movesSlots).flatMap((change) => change.moves);
  if (moves.length === 0) return undefined;
  const kind = backend.via === 'dashboard' ? 'dashboard-move' : 'move';
  const records = await backend.records();
  // Errors are ignored here: the run itself warns if it cannot store its record.
  const runs = ((await records?.readRuns().catch(() => undefined)) ?? []).filter(isSlotMove);
  // A dashboard that moves the keys itself cannot keep to the pace of a move that was made without it.
  const canKeepPace = kind === 'move' || topology.journal.copies.length > 0;
  const continued = runsContinuedBy(runs, topology, moves).find((run) => canKeepPace || run.kind === kind);
  const kept = keptPace(continued?.pace ?? {}, given);
  if (describePace(kept) !== '') {
    report.note(`keeping this move's pace, ${describePace(kept)}; to change it: codis-admin move pace`);
  }
  const isAbort = changes.some((change) => change.kind === 'abort-moves');
  const slots = new Set(slotsOfMoves(moves));
  const isCovered = (run: RunRecord): boolean =>
    isAbort || slotsOfMoves(movesLeftBy(run, topology)).every((slot) => slots.has(slot));
  return {
    ...{ kind, moves, isAbort, records },
    pacing: { ...kept, ...withoutUnsetLimits(given ?? {}) },
    earlier: isAbort === isAbortRun(continued) ? continued?.progress : undefined,
    replaces: runs.filter((run) => !isLive(run) && isCovered(run)).map(({ id }) => id),
  };
}

export function startRun(cluster: Cluster, editor: Editor, plan: RunPlan, caller: Caller): Run {
  const { kind, moves, pacing, records, replaces, isAbort } = plan;
  if (records === undefined) {
    cluster.report.note("without the dashboard's coordinator, other commands cannot see or steer this move");
  }
  const groups = moves.flatMap(({ source, target }) => [source, target]);
  const isJournalled = kind === 'dashboard-move' && pacing.method !== 'sync' && pacing.method !== 'semi-async';
  let read: { topology?: Topology; at: number } = { at: -Infinity };
  const run: Run = Run.start(cluster, {
    ...{ kind, moves, caller, pacing, records, replaces },
    earlier: plan.earlier ?? { slotsDone: 0, slotsTotal: slotsOfMoves(moves).length, keysDone: 0, keysTotal: 0 },
    detail: () => ({ ...(isAbort && { abort: true }), ...(isJournalled && { journalled: true }) }),
    onRequest: (posted) => editor.onRequest(posted, run),
    async pings() {
      if (kind === 'move' || performance.now() - read.at > DASHBOARD_READ_MS) {
        read = { topology: await editor.read(), at: performance.now() };
      }
      const { topology } = read;
      const masters = groups.flatMap((group) => (topology && masterOf(topology, group)) ?? []);
      return pingsOf(cluster.remotes, masters);
    },
  });
  return run;
}

function isAbortRun(run: RunRecord | undefined): boolean {
  return run?.detail.abort === true;
}

function keptPace(stored: Pacing, given: Pacing | undefined): Pacing {
  if (given === undefined) return stored;
  const pauseMs = (stored.pauseMs ?? 0) < INSPECTION_PAUSE_MS ? stored.pauseMs : undefined;
  const overridden = Object.keys(withoutUnsetLimits(given)).map((limit) => [limit, undefined] as const);
  return withoutUnsetLimits({ ...stored, pauseMs, ...Object.fromEntries(overridden) });
}
