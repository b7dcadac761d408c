/** What a move or an abort does first after a kill, or after it has lost the product's lock and taken it again. */
import { STALE_SIDE_HINT } from '../deletion/guard.js';
import { takeCensus } from '../keyspace/census.js';
import { describeSlots } from '../model/change.js';
import type { ChangeOf } from '../model/change.js';
import { failed } from '../model/errors.js';
import { groupByPair, slotsOfMoves, unfinishedSlots } from '../model/moves.js';
import { servingGroup } from '../model/routes.js';
import { requireMaster, slotOf, UNASSIGNED } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { readResponsiveTables } from '../routing/proxy-tables.js';
import type { WriteContext } from '../routing/write-context.js';
import { refuseStaleJournal } from './check-proxies.js';
import { forgetMovedByOthers } from './copy/moved-by-others.js';
import { clearStaleLocks } from './move.js';

/**
 * Unlocks slots that a killed run left locked. It runs before the checks, so that clients do not wait on a check that a
 * dead proxy or server fails. It changes no key, and no slot's state. `known` is the metadata as the command first saw
 * it, which is older if it has lost the lock and taken it again.
 */
export async function freeLockedSlots(context: WriteContext, known: Topology): Promise<void> {
  await failIfEndedMeanwhile(context, known);
  await forgetMovedByOthers(context);
  const { topology } = context.writer;
  const started = unfinishedSlots(topology).filter(({ state }) => state !== 'pending');
  if (started.length === 0 || topology.corrupt.length > 0) return;
  const tables = await readResponsiveTables(context.remotes, topology);
  const locked = started.filter(({ slot }) => tables.some(({ routes }) => routes[slot]?.locked));
  if (locked.length === 0) return;
  refuseStaleJournal(topology, tables);
  await clearStaleLocks(context, groupByPair(locked));
}

async function failIfEndedMeanwhile({ writer, router }: WriteContext, known: Topology): Promise<void> {
  const unfinished = new Set(unfinishedSlots(writer.topology).map(({ slot }) => slot));
  const ended = unfinishedSlots(known).filter(({ slot }) => !unfinished.has(slot));
  if (ended.length === 0) return;
  const slots = ended.map(({ slot }) => slot);
  // This run's last push may have landed after the other run's pushes.
  await router.push(slots);
  const arrived = ended.every(({ slot, target }) => slotOf(writer.topology, slot).group_id === target);
  throw endedByAnotherRun(arrived ? 'finished' : 'aborted', slots);
}

/** Restores the routes, and fails if another run has ended the move. `known` is the metadata from before the loss. */
export async function resumeAfterLockLoss(
  context: WriteContext,
  change: ChangeOf<'move-slots' | 'abort-moves'>,
  known: Topology,
): Promise<void> {
  const { topology } = context.writer;
  const slots = slotsOfMoves(change.moves);
  const unfinished = unfinishedSlots(topology).filter(({ slot }) => slots.includes(slot));
  await refuseRolledBack(context, slots, known);
  await clearStaleLocks(context, groupByPair(unfinished));
  // The last push may have been missed, or have landed after those of a run that took over.
  const atRest = new Set(slots.filter((slot) => !unfinished.some((each) => each.slot === slot)));
  await context.router.push([...atRest]);

  // To go on would undo the other run's work, and on servers that this run has not checked since.
  const journalled = new Set(unfinishedSlots(known).map(({ slot }) => slot));
  const aborting = change.kind === 'abort-moves';
  const overruled = change.moves.flatMap(({ source, target, slots: moving }) => {
    const wanted = aborting && source !== UNASSIGNED ? source : target;
    const isElsewhere = (slot: number): boolean => ![wanted, UNASSIGNED].includes(slotOf(topology, slot).group_id);
    const wasBegun = (slot: number): boolean => journalled.has(slot) || slotOf(known, slot).group_id === wanted;
    return moving.filter((slot) => wasBegun(slot) && atRest.has(slot) && isElsewhere(slot));
  });
  if (overruled.length > 0) throw endedByAnotherRun(aborting ? 'finished' : 'aborted', overruled);
}

function endedByAnotherRun(outcome: 'finished' | 'aborted', slots: readonly number[]): Error {
  const message = `another run has ${outcome} the move of ${describeSlots(slots)}, while this one had lost the lock`;
  return failed('metadata-changed', message, { hint: 'codis-admin status' });
}

/**
 * A coordinator can come back with older data. Another run's abort looks the same in the metadata, but it takes the
 * keys back too, so the servers tell the two apart.
 */
async function refuseRolledBack(context: WriteContext, slots: readonly number[], known: Topology): Promise<void> {
  const { topology } = context.writer;
  const moving = new Map(unfinishedSlots(topology).map((each) => [each.slot, each]));
  const changed = slots
    .map((slot) => ({ slot, source: servingGroup(slotOf(known, slot)), target: servingGroup(slotOf(topology, slot)) }))
    .filter(({ source, target }) => source !== target && source !== UNASSIGNED)
    // A slot that has moved on leaves keys behind until it is cleaned up.
    .filter(({ slot, source }) => moving.get(slot)?.source !== source);
  for (const { source, slots: left } of groupByPair(changed)) {
    const { keys } = await takeCensus(context, requireMaster(known, source));
    const hidden = left.filter((slot) => keys[slot] !== 0);
    if (hidden.length === 0) continue;
    const message = `the metadata has gone back to before group ${source} took over ${describeSlots(hidden)}`;
    throw failed('journal-stale', message, { hint: STALE_SIDE_HINT });
  }
}
