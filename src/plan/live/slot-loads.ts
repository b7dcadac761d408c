import type { Context } from '../../clients/context.js';
import { takeCensus } from '../../keyspace/census.js';
import { unfinishedSlots } from '../../model/moves.js';
import { allEnded } from '../../model/stop.js';
import { masterOf, slotsOwnedBy } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';

/** The keys or bytes of each of the 1024 slots. What a server holds of slots that are not its own does not count. */
export async function measureSlots(context: Context, topology: Topology, unit: 'keys' | 'bytes'): Promise<number[]> {
  const moving = new Map(unfinishedSlots(topology).map((move) => [move.slot, move]));
  const targets = new Set([...moving.values()].map(({ target }) => target));
  const figures = new Map<number, readonly number[]>();
  await allEnded(
    topology.groups.map(async ({ id }) => {
      const master = masterOf(topology, id);
      if (master === undefined || (slotsOwnedBy(topology, id).length === 0 && !targets.has(id))) return;
      figures.set(id, (await takeCensus(context, master, { bytes: unit === 'bytes' }))[unit]);
    }),
  );
  return topology.slots.map(({ id, group_id }) => {
    const on = (group: number): number => figures.get(group)?.[id] ?? 0;
    const move = moving.get(id);
    if (move === undefined) return on(group_id);
    // A codis-server's slot is split between the two while it moves; a stock server's is whole on one of them.
    if (move.state === 'finished') return on(move.target);
    return on(move.source) + (move.state === 'copying' ? 0 : on(move.target));
  });
}
