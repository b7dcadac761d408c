/** The dashboard moves the keys. This queues the slots, waits, and verifies what it has done. */
import { takeCensus } from '../keyspace/census.js';
import { describeSlots } from '../model/change.js';
import { CodisError, failed } from '../model/errors.js';
import { groupByPair } from '../model/moves.js';
import type { SlotMove } from '../model/moves.js';
import type { MoveTotals } from '../model/progress.js';
import { counted, sum } from '../model/quantities.js';
import { formatSlots } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { findGroup, masterOf } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import { hasArrived, idsOf, isQueued, nextWave, slotBySlot } from '../plan/dashboard-waves.js';
import { readTopology, routerFor } from './context.js';
import type { DashboardContext } from './context.js';
import { MoveGuard } from './move-guard.js';
import {
  cancelPending,
  enqueue,
  pauseDashboard,
  refuseChangedByOthers,
  setSlotActions,
  waitForSlots,
} from './queue.js';

export function moveByDashboard(context: DashboardContext, moves: readonly Move[]): Promise<MoveTotals> {
  return moveSlots(context, slotBySlot(moves), 'run the command again to follow it, or slot-migrate --abort');
}

export async function abortByDashboard(context: DashboardContext, moves: readonly Move[]): Promise<MoveTotals | void> {
  const slots = slotBySlot(moves);
  await cancelPending(context, slots);
  // A started slot can only go forward, and the dashboard may have finished some since the plan was made.
  const now = await readTopology(context);
  const started = slots.filter((move) => isQueued(now, move) || hasArrived(now, move));
  if (started.length === 0) return undefined;
  const back = started.map(({ slot, source, target }) => ({ slot, source: target, target: source }));
  // The dashboard keeps no mark on a return trip, so a second --abort would not know of these.
  const commands = groupByPair(back).map(
    ({ slots, target }) => `codis-admin slot-migrate --slots ${formatSlots(slots)} --target ${target}`,
  );
  const advice = `to return the started slots: codis-admin slot-migrate --resume, then ${commands.join(' and ')}`;
  await context.meter.beforeOtherMoves(1, () => moveSlots(context, started, advice));
  return moveSlots({ ...context, meter: context.meter.restarted() }, back, advice);
}

async function moveSlots(context: DashboardContext, slots: readonly SlotMove[], advice: string): Promise<MoveTotals> {
  const { meter, pacing, signal } = context;
  let topology = await readTopology(context);
  const keys = await countKeys(context, topology, slots);
  const guard = await MoveGuard.open(context, topology, slots);
  const done = new Set<SlotMove>();
  meter.expect(slots.length, sum(keys.values()));

  function count(seen: Topology): void {
    const arrived = slots.filter((move) => !done.has(move) && hasArrived(seen, move));
    for (const move of arrived) done.add(move);
    meter.addKeys(sum(arrived.map(({ slot }) => keys.get(slot) ?? 0)));
    meter.addSlots(arrived.length);
  }

  try {
    // What is in the queue already moves whatever we do, so it makes up the first wave.
    let left = slots.toSorted((a, b) => Number(isQueued(topology, b)) - Number(isQueued(topology, a)));
    while (left.length > 0) {
      await (done.size > 0 ? meter.betweenWaves(signal) : meter.checkpoint(signal));
      const wave = new QueuedWave(context, nextWave(left, pacing));
      await guard.beforeWave(wave.slots);
      topology = await wave.run(topology, (seen) => {
        count(seen);
        return guard.duringWave(seen, wave.slots);
      });
      await verify(context, topology, wave.slots);
      await guard.afterWave(topology, wave.slots);
      left = left.filter((move) => !wave.slots.includes(move));
    }
  } catch (error) {
    if (!(error instanceof CodisError)) throw error;
    const moved = `${done.size} of ${counted(slots.length, 'slot')} moved`;
    const hint = error.hint === undefined ? advice : `${error.hint}; then ${advice}`;
    const message = `${error.message}; ${moved}, and the dashboard goes on with any that are queued`;
    throw new CodisError(error.kind, error.code, message, { hint, cause: error });
  }
  meter.enter('done');
  return meter.totals;
}

/** The keys that each slot has on its source. */
async function countKeys(
  context: DashboardContext,
  topology: Topology,
  slots: readonly SlotMove[],
): Promise<Map<number, number>> {
  const counts = new Map<number, number>();
  await allEnded(
    [...new Set(slots.map(({ source }) => source))].map(async (group) => {
      const master = masterOf(topology, group);
      const keys = master === undefined ? [] : (await takeCensus(context, master)).keys;
      for (const { slot, source } of slots) if (source === group) counts.set(slot, keys[slot] ?? 0);
    }),
  );
  return counts;
}

async function verify(context: DashboardContext, topology: Topology, wave: readonly SlotMove[]): Promise<void> {
  refuseChangedByOthers(wave.filter((move) => !hasArrived(topology, move)));
  const behind = await countKeys(context, topology, wave);
  const populated = idsOf(wave).filter((slot) => behind.get(slot) !== 0);
  if (populated.length > 0) {
    const message = `${counted(sum(behind.values()), 'key')} of ${describeSlots(populated)} stayed on the source`;
    throw failed('keys-left', message, { hint: 'codis-admin check --deep' });
  }
  for (const target of new Set(wave.map((move) => move.target))) {
    // The dashboard's last route for a moved slot has no replica reads.
    const reads = findGroup(topology, target)?.servers.some((member) => member.replica_group);
    if (reads) await context.api.put('group/resync', [target]);
  }
  await routerFor(context, topology).verify(idsOf(wave));
}

/**
 * A wave in the dashboard's queue, which moves whether or not this run waits. A pause therefore disables the
 * dashboard's slot actions, and a stop or a smaller batch cancels the slots that have not started.
 */
class QueuedWave {
  private hasDisabledActions = false;

  constructor(
    private readonly context: DashboardContext,
    /** Excludes slots that were cancelled. */
    public slots: readonly SlotMove[],
  ) {}

  /** Returns the metadata once the wave has left the queue. */
  async run(known: Topology, onPoll: (topology: Topology) => Promise<void>): Promise<Topology> {
    const { context } = this;
    await enqueue(context, this.slots);
    let pace = JSON.stringify(context.pacing);
    try {
      return await waitForSlots(context, known, idsOf(this.slots), async (seen) => {
        await onPoll(seen);
        if (context.meter.isHeld) {
          await this.disableActions();
          await context.meter.checkpoint(context.signal);
        }
        if (pace !== JSON.stringify(context.pacing)) {
          pace = JSON.stringify(context.pacing);
          const waiting = this.slots.filter((move) => !hasArrived(seen, move));
          const kept = nextWave(waiting, context.pacing);
          await this.dequeue(waiting.filter((move) => !kept.includes(move)));
        }
        await this.enableActions();
      });
    } catch (error) {
      // A paused wave must not continue unpaced once its run has ended.
      if (this.hasDisabledActions || context.wasToldToStop())
        await this.dequeue(this.slots).finally(() => this.enableActions());
      throw error;
    }
  }

  /** With the actions off, since the dashboard would start slots as fast as they can be cancelled. */
  private async dequeue(slots: readonly SlotMove[]): Promise<void> {
    if (slots.length === 0) return;
    this.hasDisabledActions = true;
    await setSlotActions(this.context.api, 'off');
    await cancelPending(this.context, slots);
    const now = await readTopology(this.context);
    this.slots = this.slots.filter((move) => !slots.includes(move) || isQueued(now, move) || hasArrived(now, move));
  }

  private disableActions(): Promise<void> {
    this.hasDisabledActions = true;
    return pauseDashboard(this.context);
  }

  private async enableActions(): Promise<void> {
    if (this.hasDisabledActions) await setSlotActions(this.context.api, 'on');
    this.hasDisabledActions = false;
  }
}
