/** Runs the same moves and aborts as without a dashboard, on a writer and a router that go through it. */
import { reconnectAfter } from '../edit/direct/editor.js';
import { abortMoves } from '../migrate/abort.js';
import { withPromotionHint } from '../migrate/check-master.js';
import { refuseStaleJournal } from '../migrate/check-proxies.js';
import { forgetOvertaken } from '../migrate/copy/overtaken.js';
import { moveSlots, unlockLeftovers, withRemainder } from '../migrate/move.js';
import { rejoin } from '../migrate/recovery.js';
import type { ChangeOf } from '../model/change.js';
import { hasCode, messageOf } from '../model/errors.js';
import { groupByPair, unfinishedSlots } from '../model/moves.js';
import type { SlotMove } from '../model/moves.js';
import type { MoveTotals } from '../model/progress.js';
import { slotOf } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { idsOf, slotBySlot } from '../plan/dashboard-waves.js';
import { refuseFailovers } from '../routing/failovers.js';
import { readPromptTables } from '../routing/proxy-tables.js';
import type { WriteContext } from '../routing/write-context.js';
import { readTopology } from './context.js';
import type { DashboardContext } from './context.js';
import { DashboardRouter } from './copy-router.js';
import { DashboardWriter } from './copy-writer.js';
import { cancelPending } from './enqueue.js';
import type { JournalLock } from './journal.js';
import { onlyCopies } from './movers.js';
import { waitForSlots } from './queue.js';

export type MoveChange = ChangeOf<'move-slots' | 'abort-moves'>;

interface CopyContext extends WriteContext {
  readonly writer: DashboardWriter;
}

/** How a move that has stood by for urgent work finds out whether it may go on. */
interface UrgentWork {
  /** Goes up as each request to stand by begins and ends. */
  standByEvents(): number;
  checkAgain(): Promise<void>;
}

/** What a second try would only hide, or has its own way back. */
const FINAL_ERRORS = ['interrupted', 'coordinator-lost', 'late-write', 'keys-lost', 'switch-unconfirmed'];

/** Starts again from the journal after a lost coordinator, or a promotion for which it stood by. */
export async function carryOutCopy(
  context: DashboardContext,
  journal: JournalLock,
  change: MoveChange,
  urgent: UrgentWork,
): Promise<MoveTotals | void> {
  const groups = [...new Set(change.moves.flatMap(({ source, target }) => [source, target]))];
  let attempt: CopyContext | undefined;
  let known: Topology | undefined;
  let isAfterPromotion = false;
  try {
    for (let recoveries = 0; ;) {
      const standByEvents = urgent.standByEvents();
      try {
        if (isAfterPromotion) await context.meter.checkpoint(context.signal);
        attempt = await openCopyContext(context, journal);
        if (known !== undefined) await rejoin(attempt, change, known);
        if (isAfterPromotion) await withRemainder(attempt, change.moves, () => urgent.checkAgain());
        if (change.kind === 'move-slots') return await moveSlots(attempt, change.moves);
        return await abortMoves(attempt, change.moves, change.force);
      } catch (error) {
        known = attempt?.writer.topology ?? known;
        const mayBePromoted = urgent.standByEvents() > standByEvents && !hasCode(error, ...FINAL_ERRORS);
        isAfterPromotion = mayBePromoted && (await attempt?.writer.haveGroupsChanged(groups)) === true;
        if (isAfterPromotion) continue;
        const hinted = known === undefined ? error : withPromotionHint(error, known);
        await reconnectAfter(context, await journal.take(), hinted, recoveries++);
      }
    }
  } finally {
    // A resync would unlock the slots that the dashboard may yet switch.
    if (attempt?.writer.slotsInDoubt.size === 0) await clearOutOfSync(context, groups);
  }
}

/** Before a command's checks: takes the lock, and ends the locks that a killed copy has left on the proxies. */
export async function freeCopiedSlots(context: DashboardContext, journal: JournalLock): Promise<void> {
  if ((await journal.take()).topology.journal.copies.length === 0) return;
  const copy = await openCopyContext(context, journal);
  await forgetOvertaken(copy);
  const topology = onlyCopies(copy.writer.topology);
  if (topology.corrupt.length > 0) return;
  const tables = await readPromptTables(context.remotes, topology);
  const locked = unfinishedSlots(topology).filter(({ slot }) => tables.some(({ routes }) => routes[slot]?.locked));
  if (locked.length === 0) return;
  refuseStaleJournal(topology, tables);
  await unlockLeftovers(copy, groupByPair(locked));
}

/** Gives the metadata once no journalled slot is in the dashboard's queue too. */
export async function reclaimCopies(context: DashboardContext, journal: JournalLock): Promise<Topology> {
  const { copies } = (await journal.take()).topology.journal;
  if (copies.length > 0) {
    const topology = await readTopology(context);
    const inState = (state: string): SlotMove[] =>
      slotBySlot(copies).filter(({ slot, source, target }) => {
        const { group_id, action } = slotOf(topology, slot);
        return action.state === state && group_id === source && action.target_id === target;
      });
    // It would bring the copies to life, and the slots get to the same group.
    await cancelPending(context, inState('pending'));
    // A run without a dashboard switched these. The dashboard only stores their owner.
    await waitForSlots(context, topology, idsOf(inState('finished')), () => Promise.resolve());
  }
  const copy = await openCopyContext(context, journal);
  await forgetOvertaken(copy);
  return copy.writer.topology;
}

async function openCopyContext(context: DashboardContext, journal: JournalLock): Promise<CopyContext> {
  const writer = await DashboardWriter.open(context, journal.store, await journal.take());
  return { ...context, writer, router: new DashboardRouter(context, writer) };
}

/** An assignment marks its group. A resync pushes all of that group's slots, so it waits until none is locked. */
async function clearOutOfSync(context: DashboardContext, groups: readonly number[]): Promise<void> {
  const { api, remotes, report } = context;
  // If the dashboard is gone, the move's own error says so.
  const topology = await readTopology(context).catch(() => undefined);
  for (const { id } of topology?.groups.filter(({ id, out_of_sync }) => out_of_sync && groups.includes(id)) ?? []) {
    try {
      await refuseFailovers(remotes, topology as Topology, [id]);
      await api.put('group/resync', [id]);
    } catch (error) {
      report.warn(
        `group ${id} is still marked as out of sync: ${messageOf(error)}; codis-admin check --fix mends that`,
      );
    }
  }
}
