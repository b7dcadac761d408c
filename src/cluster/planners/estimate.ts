import { takeCensus, totalOver } from '../../live/census.js';
import type { Context } from '../../live/context.js';
import type { Change } from '../../model/change.js';
import { slotsOfMoves } from '../../model/moves.js';
import type { MoveEstimate } from '../../model/progress.js';
import { sum } from '../../model/quantities.js';
import { masterOf } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';

/** The keys and bytes that the changes would move; undefined if they move no slot. */
export async function estimateChanges(
  context: Context,
  plan: { readonly changes: readonly Change[]; readonly before: Topology },
): Promise<MoveEstimate | undefined> {
  const moves = plan.changes.flatMap((change) => (change.kind === 'move-slots' ? change.moves : []));
  if (moves.length === 0) return undefined;
  const estimates = await Promise.all(
    [...new Set(moves.map(({ source }) => source))].map(async (group): Promise<MoveEstimate> => {
      const master = masterOf(plan.before, group);
      if (master === undefined) return { keys: 0, bytes: 0 };
      const census = await takeCensus(context, master, { bytes: true });
      const slots = slotsOfMoves(moves.filter(({ source }) => source === group));
      return { keys: totalOver(census.keys, slots), bytes: totalOver(census.bytes, slots) };
    }),
  );
  return { keys: sum(estimates.map(({ keys }) => keys)), bytes: sum(estimates.map(({ bytes }) => bytes)) };
}
