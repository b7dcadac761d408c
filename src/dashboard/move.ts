/** Moves slots beside a dashboard. This tool copies them, unless they are the dashboard's to move. */
import { failed } from '../model/errors.js';
import { addTotals } from '../model/progress.js';
import type { MoveTotals } from '../model/progress.js';
import type { Topology } from '../model/topology.js';
import { readTopology } from './context.js';
import type { DashboardContext, Steps } from './context.js';
import { carryOutCopy, reclaimCopies } from './copy.js';
import type { MoveChange } from './copy.js';
import type { JournalLock } from './journal.js';
import { abortByDashboard, moveByDashboard } from './move-by-dashboard.js';
import { partByJournal, partMoves } from './movers.js';

/** What a run's steps share with the orders that it takes. */
export interface MoveState {
  /** Undefined when the coordinator is out of reach. */
  readonly journal: JournalLock | undefined;
  isDashboardMoving: boolean;
  standByEvents: number;
}

export function moveSteps(state: MoveState, checkAgain: () => Promise<void>): Steps<'move-slots' | 'abort-moves'> {
  const { journal } = state;
  const read = (context: DashboardContext): Promise<Topology> =>
    journal === undefined ? readTopology(context) : reclaimCopies(context, journal);

  /** The dashboard's part comes first, since it goes on with its queue whatever we do. */
  async function inTurn(
    context: DashboardContext,
    dashboardsPart: (() => Promise<MoveTotals | void>) | undefined,
    copy: MoveChange,
  ): Promise<MoveTotals | void> {
    const hasCopies = copy.moves.length > 0;
    state.isDashboardMoving = dashboardsPart !== undefined;
    const first = dashboardsPart && (await context.meter.beforeOtherMoves(Number(hasCopies), dashboardsPart));
    state.isDashboardMoving = false;
    if (!hasCopies) return first;
    if (journal === undefined) throw failed('no-coordinator', 'a copy needs the coordinator for its journal');
    if (first) context.meter.restarted();
    const second = await carryOutCopy(context, journal, copy, { standByEvents: () => state.standByEvents, checkAgain });
    return second ? addTotals(first ?? undefined, second) : first;
  }

  return {
    async 'move-slots'(context, change) {
      const { copied, byDashboard } = await partMoves(context, await read(context), change.moves);
      const part = byDashboard.length > 0 ? () => moveByDashboard(context, byDashboard) : undefined;
      return inTurn(context, part, { ...change, moves: copied });
    },

    async 'abort-moves'(context, change) {
      const { copied, byDashboard } = partByJournal(await read(context), change.moves);
      const part = byDashboard.length > 0 ? () => abortByDashboard(context, byDashboard) : undefined;
      return inTurn(context, part, { ...change, moves: copied });
    },
  };
}
