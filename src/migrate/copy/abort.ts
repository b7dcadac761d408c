/**
 * Aborts a copy: drops the copies of slots that have not switched, and purges those that have before their return trip.
 */
import { describeSlots } from '../../model/change.js';
import { hasCode, messageOf } from '../../model/errors.js';
import { withoutCopies } from '../../model/moves.js';
import { requireMaster } from '../../model/topology.js';
import type { Move } from '../../model/topology.js';
import type { WriteContext } from '../../routing/write-context.js';
import { refuseLastCopies } from '../../transfer/purge.js';
import { withMoveConnections } from '../connections.js';
import type { CheckContext } from '../mover.js';
import { switchedSlots, unswitchedSlots } from './journal.js';
import { groupByReceipt, refuseLossOfPurged, sourceAsKeeper, targetAsKeeper } from './keepers.js';
import { dropCopies, leftoversOn, purgeSource, unthrottled } from './purge.js';

/** Refuses an abort that would come to delete the last copy of a key, on either side. */
export function refuseUnsafeAbort({ remotes, topology, pacing, signal }: CheckContext, move: Move): Promise<void> {
  const switched = { ...move, slots: switchedSlots(topology, move) };
  const unswitched = { ...move, slots: unswitchedSlots(topology, move) };
  return remotes.withConnection(requireMaster(topology, move.source), (source) =>
    remotes.withConnection(requireMaster(topology, move.target), async (target) => {
      const connections = { source, target };
      if (switched.slots.length > 0) {
        await refuseLastCopies(unthrottled(signal), {
          leftovers: leftoversOn(source),
          keepers: [targetAsKeeper(topology, switched, connections, pacing)],
        });
      }
      for (const part of await groupByReceipt(topology, unswitched, target)) {
        await refuseLastCopies(unthrottled(signal), {
          leftovers: leftoversOn(target),
          keepers: [sourceAsKeeper(topology, part, connections)],
        });
      }
    }),
  );
}

export async function abortCopy(context: WriteContext, move: Move, force: boolean): Promise<void> {
  const { topology } = context.writer;
  const unswitched = unswitchedSlots(topology, move);
  if (unswitched.length > 0) await cancelCopy(context, { ...move, slots: unswitched }, force);
  else await refuseLossOfPurged(context, move);
  const switched = { ...move, slots: switchedSlots(topology, move) };
  if (switched.slots.length > 0)
    await withMoveConnections(context, [switched], (connections) => purgeSource(context, connections, true));
}

/** With the source down, the copies may be all that is left, so they stay as they do when the target is down. */
async function cancelCopy(context: WriteContext, move: Move, force: boolean): Promise<void> {
  try {
    await refuseLossOfPurged(context, move);
    await dropCopies(context, move, { isLast: true });
  } catch (error) {
    if (!hasCode(error, 'server-unreachable')) throw error;
    if (!force) {
      throw error.withHint(
        'replace it: codis-admin server promote ADDR --force; ' +
          'or leave the copies on the target: codis-admin slot-migrate --abort --force',
      );
    }
    const copies = `group ${move.target} keeps its copies of ${describeSlots(move.slots)}`;
    context.report.warn(`${messageOf(error)}; ${copies}, which codis-admin key strays lists`);
  }
  await context.writer.update((topology) => withoutCopies(topology, move.slots));
}
