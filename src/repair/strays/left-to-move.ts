/**
 * An unfinished move has copies on the end that does not serve. If the serving end has lost nothing, a key that it
 * lacks was deleted by a client, and must not come back. Such copies are the move's to delete, and are no strays.
 */
import type { Context } from '../../clients/context.js';
import { switchedSlots, unswitchedSlots } from '../../migrate/copy/journal.js';
import { partByReceipt, sourceAsKeeper, targetAsKeeper } from '../../migrate/copy/keepers.js';
import { leftoversOn, unpaced } from '../../migrate/copy/leftovers.js';
import { hasCode } from '../../model/errors.js';
import { requireMaster } from '../../model/topology.js';
import type { Move, Topology } from '../../model/topology.js';
import { isKeeperIntact } from '../../transfer/purge.js';

export async function slotsLeftToMoves(
  context: Context,
  topology: Topology,
  asked: readonly number[],
): Promise<number[]> {
  const left: number[] = [];
  for (const copy of topology.journal.copies.filter(({ slots }) => slots.some((slot) => asked.includes(slot)))) {
    try {
      left.push(...(await intactSlots(context, topology, copy)));
    } catch (error) {
      // The search itself reports the server.
      if (!hasCode(error, 'server-unreachable')) throw error;
    }
  }
  return left;
}

function intactSlots({ remotes, signal }: Context, topology: Topology, move: Move): Promise<number[]> {
  return remotes.withConnection(requireMaster(topology, move.source), (source) =>
    remotes.withConnection(requireMaster(topology, move.target), async (target) => {
      const [switched, unswitched] = [switchedSlots(topology, move), unswitchedSlots(topology, move)];
      const ends = { source, target };
      const ofSwitched = targetAsKeeper(topology, { ...move, slots: switched }, ends, {});
      const intact = (await isKeeperIntact(unpaced(signal), leftoversOn(source), ofSwitched)) ? [...switched] : [];
      for (const part of await partByReceipt(topology, { ...move, slots: unswitched }, target)) {
        if (await isKeeperIntact(unpaced(signal), leftoversOn(target), sourceAsKeeper(topology, part, ends)))
          intact.push(...part.slots);
      }
      return intact;
    }),
  );
}
