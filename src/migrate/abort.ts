/** `slot-migrate --abort`: its steps, then its checks. */
/**
 * Cancels what has not started. A slot that clients may have written on the target can only go forward: it is
 * finished, and then sent back by a marked return trip, which a later abort leaves alone.
 */
import { takeCensus, totalOver } from '../keyspace/census.js';
import { describeSlots } from '../model/change.js';
import { CodisError, hasCode, refused } from '../model/errors.js';
import { groupByPair, slotsOfMoves, unfinishedSlots } from '../model/moves.js';
import type { UnfinishedSlot } from '../model/moves.js';
import type { MoveTotals } from '../model/progress.js';
import { formatBytes } from '../model/quantities.js';
import { isSplit, servingGroup } from '../model/routes.js';
import { allEnded } from '../model/stop.js';
import { slotOf, UNASSIGNED, withSlots } from '../model/topology.js';
import type { Move } from '../model/topology.js';
import { refuseFailovers } from '../routing/failovers.js';
import type { WriteContext } from '../routing/write-context.js';
import { checkMaster } from './check-master.js';
import { checkPair, sendProbeKeys } from './check-pair.js';
import { checkProxies, refuseStaleJournal } from './check-proxies.js';
import { moversInJournal } from './choose-mover.js';
import { freeMemory, hintWhenFull, mayEvict } from './memory-guard.js';
import { clearStaleLocks, moveSlots, withResumeHint } from './move.js';
import type { CheckContext, Pair } from './mover.js';
import { refuseLossBetweenWaves } from './slotsmgrt/loss.js';

export async function abortMoves(
  context: WriteContext,
  moves: readonly Move[],
  force: boolean,
): Promise<MoveTotals | void> {
  const { writer, router } = context;
  const slots = new Set(slotsOfMoves(moves));
  const select = (matches: (each: UnfinishedSlot) => boolean): Move[] =>
    groupByPair(unfinishedSlots(writer.topology).filter((each) => slots.has(each.slot) && matches(each)));
  const forward = (matches: (each: UnfinishedSlot) => boolean): Move[] =>
    select((each) => !each.returnTrip && matches(each));

  await withResumeHint(context, moves, async () => {
    await refuseLossBetweenWaves(context, moves);
    await cancelQueued(context, forward(isQueued));
    await clearStaleLocks(
      context,
      select(() => true),
    );
    // Slots that had no owner have nowhere to go back to.
    for (const move of forward(({ source }) => source !== UNASSIGNED)) {
      for (const part of moversInJournal(writer.topology, move)) await part.mover.abort(context, part.move, force);
    }
    if (force) for (const trip of select((each) => each.returnTrip)) await cancelIfImpossible(context, trip);
    await router.verify([...slots]);
  });
  const rest = select(() => true);
  if (rest.length > 0) return moveSlots({ ...context, meter: context.meter.restarted() }, rest);
}

function isQueued({ state }: UnfinishedSlot): boolean {
  return state === 'pending' || state === 'preparing';
}

async function cancelQueued(context: WriteContext, moves: readonly Move[]): Promise<void> {
  const slots = slotsOfMoves(moves);
  // Unlocked before the journal forgets them, since nothing else records that they may be locked.
  await clearStaleLocks(context, moves);
  await context.writer.update((topology) => withSlots(topology, slots, (slot) => ({ ...slot, action: {} })));
  await context.router.push(slots);
}

/** Cancels a return trip that cannot be made. Its slots stay on the group that serves them now. */
async function cancelIfImpossible(context: WriteContext, trip: Move): Promise<void> {
  const { topology } = context.writer;
  if ((await whyNoReturn({ ...context, topology, viaDashboard: false }, trip)) === undefined) return;
  const unfinished = unfinishedSlots(topology).filter(({ slot }) => trip.slots.includes(slot));
  const copying = unfinished.filter(({ state }) => state === 'copying');
  await cancelQueued(context, groupByPair(unfinished.filter(isQueued)));
  for (const { mover, move } of groupByPair(copying).flatMap((each) => moversInJournal(topology, each))) {
    await mover.abort(context, move, true);
  }
  const staying = [...unfinished.filter(isQueued), ...copying].map(({ slot }) => slot);
  if (staying.length > 0) context.report.warn(`group ${trip.source} keeps ${describeSlots(staying)}`);
}

export const NO_RETURN_HINT =
  'to cancel the rest and leave these slots where they are: codis-admin slot-migrate --abort --force';

/**
 * The whole abort is checked first, since one that stops half-way leaves slots that can go neither forward nor back.
 */
export async function checkAbort(context: CheckContext, moves: readonly Move[], force: boolean): Promise<void> {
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
async function whyNoReturn(context: CheckContext, trip: Move): Promise<CodisError | undefined> {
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
    await sendProbeKeys(context, parts);
    return undefined;
  } catch (error) {
    if (!(error instanceof CodisError) || error.kind !== 'refused') throw error;
    const message = `${describeSlots(trip.slots)} cannot return to group ${trip.target}: ${error.message}`;
    const remedy = ['target-full', 'key-too-large', 'key-unsupported'].includes(error.code) ? `${error.hint}; ` : '';
    const hint = `${remedy}to finish the move: codis-admin slot-migrate --resume; ${NO_RETURN_HINT}`;
    return refused(error.code, message, { hint, cause: error });
  }
}

/** The slots that clients may have written on the target, which an abort has to move back. */
function returnTripOf({ topology }: CheckContext, { source, target, slots }: Move): Move {
  const outbound = new Set(unfinishedSlots(topology).flatMap(({ slot, returnTrip }) => (returnTrip ? [] : slot)));
  const arrived = slots.filter((slot) => outbound.has(slot) && servingGroup(slotOf(topology, slot)) === target);
  return { source: target, target: source, slots: arrived };
}

/**
 * The old owner's keys of these slots free its memory first: leftovers are purged, and a split slot's keys move out.
 */
async function refuseNoRoom(context: CheckContext, { move, source, target }: Pair): Promise<void> {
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
