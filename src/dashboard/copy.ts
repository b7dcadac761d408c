/** Runs the same moves and aborts as without a dashboard, on a writer and a router that go through it. */
import pLimit from 'p-limit';
import { reconnectAfter } from '../edit/direct-editor.js';
import { abortMoves } from '../migrate/abort.js';
import { withPromotionHint } from '../migrate/check-master.js';
import { refuseStaleJournal } from '../migrate/check-proxies.js';
import { forgetMovedByOthers } from '../migrate/copy/moved-by-others.js';
import { clearStaleLocks, moveSlots, withResumeHint } from '../migrate/move.js';
import { resumeAfterLockLoss } from '../migrate/recovery.js';
import type { ChangeOf } from '../model/change.js';
import type { ErrorCode } from '../model/error-codes.js';
import { hasCode, messageOf } from '../model/errors.js';
import { groupByPair, hasSwitched, queuedSlots, unfinishedSlots, withoutCopies } from '../model/moves.js';
import type { SlotMove } from '../model/moves.js';
import type { MoveTotals } from '../model/progress.js';
import { allEnded, endsWithin } from '../model/stop.js';
import { slotOf, withSlots } from '../model/topology.js';
import type { Proxy, Topology } from '../model/topology.js';
import { idsOf, slotBySlot } from '../plan/dashboard-waves.js';
import { refuseFailovers } from '../routing/failovers.js';
import { readResponsiveTables } from '../routing/proxy-tables.js';
import { Router } from '../routing/router.js';
import type { WriteContext } from '../routing/write-context.js';
import { readTopology } from './context.js';
import type { DashboardContext } from './context.js';
import { DashboardWriter } from './copy-writer.js';
import type { JournalLock } from './journal-lock.js';
import { cancelPending, waitForSlots } from './queue.js';

export type MoveChange = ChangeOf<'move-slots' | 'abort-moves'>;

interface CopyContext extends WriteContext {
  readonly writer: DashboardWriter;
}

/** Lets a move that stood by for urgent work find out whether it may continue. */
interface UrgentWork {
  /** Goes up as each request to stand by begins and ends. */
  standByEvents(): number;
  checkAgain(): Promise<void>;
}

type Send = (slots: readonly number[]) => Promise<void>;

/** How long clients of locked slots wait for the coordinator. */
const READ_TIMEOUT_MS = 1000;

/** Errors not retried after a promotion: a retry would hide them, or they have their own recovery. */
const FINAL_ERRORS: readonly ErrorCode[] = [
  'interrupted',
  'coordinator-lost',
  'late-write',
  'keys-lost',
  'switch-unconfirmed',
];

/** Starts again from the journal after a lost coordinator, or a promotion for which it stood by. */
export async function executeCopy(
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
        if (known !== undefined) await resumeAfterLockLoss(attempt, change, known);
        if (isAfterPromotion) await withResumeHint(attempt, change.moves, () => urgent.checkAgain());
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
  await forgetMovedByOthers(copy);
  const topology = onlyCopies(copy.writer.topology);
  if (topology.corrupt.length > 0) return;
  const tables = await readResponsiveTables(context.remotes, topology);
  const locked = unfinishedSlots(topology).filter(({ slot }) => tables.some(({ routes }) => routes[slot]?.locked));
  if (locked.length === 0) return;
  refuseStaleJournal(topology, tables);
  await clearStaleLocks(copy, groupByPair(locked));
}

/** Returns the metadata once no journalled slot is in the dashboard's queue too. */
export async function reclaimCopies(context: DashboardContext, journal: JournalLock): Promise<Topology> {
  const { copies } = (await journal.take()).topology.journal;
  if (copies.length > 0) {
    const topology = await readTopology(context);
    const inState = (state: string): SlotMove[] =>
      slotBySlot(copies).filter(({ slot, source, target }) => {
        const { group_id, action } = slotOf(topology, slot);
        return action.state === state && group_id === source && action.target_id === target;
      });
    // Cancel them: a move by the dashboard would make the stale copies live, and our copy has the same target anyway.
    await cancelPending(context, inState('pending'));
    // A run without a dashboard switched these. The dashboard only stores their owner.
    await waitForSlots(context, topology, idsOf(inState('finished')), () => Promise.resolve());
  }
  const copy = await openCopyContext(context, journal);
  await forgetMovedByOthers(copy);
  return copy.writer.topology;
}

async function openCopyContext(context: DashboardContext, journal: JournalLock): Promise<CopyContext> {
  const writer = await DashboardWriter.open(context, journal.store, await journal.take());
  return { ...context, writer, router: new DashboardRouter(context, writer) };
}

/**
 * An assignment marks its group as out of sync. A resync pushes all of the group's slots, so call this when none is
 * locked.
 */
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

/** The metadata with no unfinished move but the copies. A dashboard goes on with its own while they are looked at. */
export function onlyCopies(topology: Topology): Topology {
  const queued = queuedSlots(topology);
  return withoutCopies(
    withSlots(topology, queued, (slot) => ({ ...slot, action: {} })),
    queued,
  );
}

/** Locks and unlocks a copy's slots on the proxies, without undoing a push of the dashboard's. */
class DashboardRouter extends Router {
  /** A dashboard takes one call at a time, so a second locked wave would only wait for the first. */
  private readonly oneLockAtATime = pLimit(1);
  private lastPush: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly dashboard: DashboardContext,
    private readonly metadata: DashboardWriter,
  ) {
    super(dashboard, metadata);
  }

  override whileLocked<T>(slots: readonly number[], work: () => Promise<T>): Promise<T> {
    return this.oneLockAtATime(async () => {
      // Late writes to slots that have switched are carried over even if the dashboard has died since.
      const needsDashboard = !this.haveSwitched(slots);
      await allEnded<unknown>([
        this.metadata.confirmSlots(slots),
        needsDashboard ? this.metadata.confirmDashboard() : Promise.resolve(),
      ]);
      return super.whileLocked(slots, work);
    });
  }

  /** An unlock that is still reading the metadata must not land after this. */
  override async lock(slots: readonly number[]): Promise<void> {
    await this.lastPush;
    return super.lock(slots);
  }

  override push(slots: readonly number[]): Promise<void> {
    return this.pushAsStored(slots, this.metadata.read(slots), (some) => super.push(some));
  }

  /** While the coordinator is silent a dashboard stores nothing, so what was read before the lock still holds. */
  protected override unlock(slots: readonly number[]): Promise<void> {
    return this.pushAsStored(slots, endsWithin(this.metadata.read(slots), READ_TIMEOUT_MS), (some) =>
      super.unlock(some),
    );
  }

  /** The last check before the commit, so it also detects a proxy that has joined, and a dashboard that has hung. */
  override async findUnlockedProxy(slots: readonly number[]): Promise<string | undefined> {
    const unlocked = this.metadata.confirmSlots(slots).then(() => super.findUnlockedProxy(slots));
    await allEnded<unknown>([unlocked, this.metadata.confirmDashboard()]);
    return unlocked;
  }

  override async verify(slots: readonly number[], proxies?: readonly Proxy[]): Promise<void> {
    await this.metadata.read(slots);
    return super.verify(this.inState(slots, undefined), proxies);
  }

  /** The dashboard pushes the whole table, which would end a lock. */
  override bringOnline({ token }: Proxy): Promise<void> {
    return this.oneLockAtATime(async () => void (await this.dashboard.api.put('proxy/reinit', [token])));
  }

  /** Every push goes through here. It skips slots that the dashboard has begun to move, or may still reassign. */
  private pushAsStored(slots: readonly number[], reading: Promise<unknown>, send: Send): Promise<void> {
    const pushing = reading.then(async () => {
      await allEnded([send(this.inState(slots, undefined)), this.pushQueued(this.inState(slots, 'pending'), send)]);
    });
    this.lastPush = Promise.allSettled([this.lastPush, pushing]).then(() => undefined);
    return pushing;
  }

  /** The dashboard may start moving these slots at any moment, so only its own push is sure to arrive in order. */
  private async pushQueued(slots: readonly number[], send: Send): Promise<void> {
    const groups = new Set(slots.map((slot) => slotOf(this.metadata.topology, slot).group_id));
    try {
      for (const group of groups) await this.dashboard.api.put('group/resync', [group]);
    } catch (error) {
      if (!hasCode(error, 'dashboard-unreachable')) throw error;
      await send(slots);
    }
  }

  private inState(slots: readonly number[], state: 'pending' | undefined): number[] {
    const { topology, slotsInDoubt } = this.metadata;
    return slots.filter((slot) => slotOf(topology, slot).action.state === state && !slotsInDoubt.has(slot));
  }

  private haveSwitched(slots: readonly number[]): boolean {
    const { topology } = this.metadata;
    return slots.every((slot) =>
      topology.journal.copies.some(
        (copy) => copy.slots.includes(slot) && hasSwitched(slotOf(topology, slot), copy.target),
      ),
    );
  }
}
