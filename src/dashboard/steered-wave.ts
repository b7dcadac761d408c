/**
 * A wave in the dashboard's queue, which moves whether or not this run waits. So to pause it, the dashboard's slot
 * actions are turned off; and to stop it, or to make it smaller, the slots that have not started are taken back.
 */
import type { SlotMove } from '../model/moves.js';
import type { Topology } from '../model/topology.js';
import { hasArrived, idsOf, isQueued, nextWave } from '../plan/dashboard-waves.js';
import { readTopology } from './context.js';
import type { DashboardContext } from './context.js';
import { cancelPending, enqueue } from './enqueue.js';
import { holdDashboard, setSlotActions, waitForSlots } from './queue.js';

export class SteeredWave {
  private isHolding = false;

  constructor(
    private readonly context: DashboardContext,
    /** Without those that were taken back. */
    public slots: readonly SlotMove[],
  ) {}

  /** Gives the metadata once the wave has left the queue. */
  async run(known: Topology, onLook: (topology: Topology) => Promise<void>): Promise<Topology> {
    const { context } = this;
    await enqueue(context, this.slots);
    let pace = JSON.stringify(context.pacing);
    try {
      return await waitForSlots(context, known, idsOf(this.slots), async (seen) => {
        await onLook(seen);
        if (context.meter.isHeld) {
          await this.hold();
          await context.meter.checkpoint(context.signal);
        }
        if (pace !== JSON.stringify(context.pacing)) {
          pace = JSON.stringify(context.pacing);
          const waiting = this.slots.filter((move) => !hasArrived(seen, move));
          const kept = nextWave(waiting, context.pacing);
          await this.takeBack(waiting.filter((move) => !kept.includes(move)));
        }
        await this.letGo();
      });
    } catch (error) {
      // What was paused must not rush on once its run has gone.
      if (this.isHolding || context.wasToldToStop()) await this.takeBack(this.slots).finally(() => this.letGo());
      throw error;
    }
  }

  /** With the actions off, since the dashboard would start slots as fast as they can be cancelled. */
  private async takeBack(slots: readonly SlotMove[]): Promise<void> {
    if (slots.length === 0) return;
    this.isHolding = true;
    await setSlotActions(this.context.api, 'off');
    await cancelPending(this.context, slots);
    const now = await readTopology(this.context);
    this.slots = this.slots.filter((move) => !slots.includes(move) || isQueued(now, move) || hasArrived(now, move));
  }

  private hold(): Promise<void> {
    this.isHolding = true;
    return holdDashboard(this.context);
  }

  private async letGo(): Promise<void> {
    if (this.isHolding) await setSlotActions(this.context.api, 'on');
    this.isHolding = false;
  }
}
