/** An abort is checked whole, since one that stops half-way leaves slots that can go neither forward nor back. */
import { takeCensus, totalOver } from '../../keyspace/census.js';
import { describeSlots } from '../../model/change.js';
import { CodisError, hasCode, refused } from '../../model/errors.js';
import { unfinishedSlots } from '../../model/moves.js';
import { formatBytes } from '../../model/quantities.js';
import { isSplit, servingGroup } from '../../model/routes.js';
import { allEnded } from '../../model/stop.js';
import { slotOf, UNASSIGNED } from '../../model/topology.js';
import type { Move } from '../../model/topology.js';
import { refuseFailovers } from '../../routing/failovers.js';
import { freeMemory, hintWhenFull, mayEvict } from '../memory-guard.js';
import type { Pair, PairCheck } from '../mover.js';
import { moversInJournal } from '../movers.js';
import { checkMaster } from './masters.js';
import { checkPair } from './pair.js';
import { checkProxies } from './proxies.js';
import { refuseStaleJournal } from './stale-journal.js';
import { tryTransfers } from './trial-transfer.js';

export const NO_RETURN_HINT =
  'to cancel the rest and leave these slots where they are: codis-admin slot-migrate --abort --force';

export async function checkAbort(context: PairCheck, moves: readonly Move[], force: boolean): Promise<void> {
  const { remotes, report, topology, viaDashboard } = context;
  const groups = moves.flatMap(({ source, target }) => [source, target]);
  await refuseFailovers(remotes, topology, groups);
  const tables = await checkProxies(context, topology);
  // A dashboard goes on moving while it is looked at.
  if (!viaDashboard) refuseStaleJournal(topology, tables);
  for (const move of moves.filter(({ source }) => source !== UNASSIGNED)) {
    try {
      for (const part of moversInJournal(topology, move)) await part.mover.checkAbort?.(context, part.move);
      const obstacle = await whyNoReturn(context, returnTripOf(context, move));
      const isDashboards = viaDashboard && move.slots.some((slot) => slotOf(topology, slot).action.state !== undefined);
      if (obstacle !== undefined && (!force || isDashboards)) throw obstacle;
      if (obstacle !== undefined) report.warn(obstacle.message);
    } catch (error) {
      // An abort must be able to unlock and cancel while one of the servers is down.
      if (!hasCode(error, 'server-unreachable')) throw error;
    }
  }
}

/** The refusal that a return trip would meet, if any. */
export async function whyNoReturn(context: PairCheck, trip: Move): Promise<CodisError | undefined> {
  const { topology } = context;
  if (trip.slots.length === 0) return undefined;
  const [source, target] = await Promise.all([
    checkMaster(context, topology, trip.source),
    checkMaster(context, topology, trip.target),
  ]);
  const pair = { move: trip, source, target };
  try {
    const parts = await checkPair(context, pair);
    await refuseNoRoom(context, pair);
    await tryTransfers(context, parts);
    return undefined;
  } catch (error) {
    if (!(error instanceof CodisError) || error.kind !== 'refused') throw error;
    const message = `${describeSlots(trip.slots)} cannot return to group ${trip.target}: ${error.message}`;
    const remedy = error.code === 'target-full' ? `${error.hint}; ` : '';
    const hint = `${remedy}to finish the move: codis-admin slot-migrate --resume; ${NO_RETURN_HINT}`;
    return refused(error.code, message, { hint, cause: error });
  }
}

/** The slots that clients may have written on the target, which an abort has to move back. */
function returnTripOf({ topology }: PairCheck, { source, target, slots }: Move): Move {
  const outbound = new Set(unfinishedSlots(topology).flatMap(({ slot, returnTrip }) => (returnTrip ? [] : slot)));
  const arrived = slots.filter((slot) => outbound.has(slot) && servingGroup(slotOf(topology, slot)) === target);
  return { source: target, target: source, slots: arrived };
}

/** What the old owner still holds of the slots leaves it first: as leftovers, or, from a split slot, to come back. */
async function refuseNoRoom(context: PairCheck, { move, source, target }: Pair): Promise<void> {
  if (source.usedMemory <= freeMemory(target) || mayEvict(context.pacing, target)) return;
  const [away, home] = await allEnded(
    [source, target].map(async ({ address }) => (await takeCensus(context, address, { bytes: true })).bytes),
  );
  const split = move.slots.filter((slot) => isSplit(slotOf(context.topology, slot)));
  const usedMemory = target.usedMemory - totalOver(home ?? [], move.slots);
  // A split slot's keys were there before, so they may fill the share that a move leaves free.
  const room = split.length > 0 ? Math.max(0, target.maxMemory - usedMemory) : freeMemory({ ...target, usedMemory });
  const needed = totalOver(away ?? [], move.slots) + totalOver(home ?? [], split);
  if (needed <= room) return;
  const message = `${target.address} has room for ${formatBytes(room)}, and about ${formatBytes(needed)} would move to it`;
  throw refused('target-full', message, { hint: hintWhenFull(target) });
}
