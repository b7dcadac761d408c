/** Which slots this tool copies, and which the dashboard moves. */
import type { Server } from '../clients/remotes.js';
import { copyMover } from '../migrate/copy/mover.js';
import { chooseMovers } from '../migrate/movers.js';
import { groupByPair, queuedSlots, slotsOfMoves, withoutCopies } from '../model/moves.js';
import type { SlotMove } from '../model/moves.js';
import { allEnded } from '../model/stop.js';
import { requireMaster, UNASSIGNED, withSlots } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import { slotBySlot } from '../plan/dashboard-waves.js';
import type { DashboardContext } from './context.js';

export interface PartedMoves {
  readonly copied: Move[];
  readonly byDashboard: Move[];
}

export async function partMoves(
  context: DashboardContext,
  topology: Topology,
  moves: readonly Move[],
): Promise<PartedMoves> {
  const inspect = (group: number): Promise<Server> => context.remotes.inspect(requireMaster(topology, group));
  const choosing = moves
    .filter(({ source }) => source !== UNASSIGNED)
    .map(async (move) => {
      const [source, target] = await Promise.all([inspect(move.source), inspect(move.target)]);
      return chooseMovers({ ...context, topology, viaDashboard: true }, { move, source, target });
    });
  const parts = (await allEnded(choosing)).flat();
  return part(moves, slotsOfMoves(parts.filter(({ mover }) => mover === copyMover).map(({ move }) => move)));
}

/** For moves that have begun. It asks no server. */
export function partByJournal({ journal }: Topology, moves: readonly Move[]): PartedMoves {
  return part(moves, slotsOfMoves(journal.copies));
}

/** The metadata with no unfinished move but the copies. A dashboard goes on with its own while they are looked at. */
export function onlyCopies(topology: Topology): Topology {
  const queued = queuedSlots(topology);
  return withoutCopies(
    withSlots(topology, queued, (slot) => ({ ...slot, action: {} })),
    queued,
  );
}

function part(moves: readonly Move[], copiedSlots: readonly number[]): PartedMoves {
  const copied = new Set(copiedSlots);
  const select = (matches: (move: SlotMove) => boolean): Move[] => groupByPair(slotBySlot(moves).filter(matches));
  return { copied: select(({ slot }) => copied.has(slot)), byDashboard: select(({ slot }) => !copied.has(slot)) };
}
