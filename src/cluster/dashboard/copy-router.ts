/** Locks and unlocks a copy's slots on the proxies, without undoing a push of the dashboard's. */
import pLimit from 'p-limit';
import { Router } from '../../live/router.js';
import { hasCode } from '../../model/errors.js';
import { hasSwitched } from '../../model/moves.js';
import { allEnded } from '../../model/stop.js';
import { slotOf } from '../../model/topology.js';
import type { Proxy } from '../../model/topology.js';
import type { DashboardContext } from './context.js';
import type { DashboardWriter } from './copy-writer.js';

export class DashboardRouter extends Router {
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
    const pushing = this.pushAsStored(slots);
    this.lastPush = Promise.allSettled([this.lastPush, pushing]).then(() => undefined);
    return pushing;
  }

  /** The last look before the commit, so it finds a proxy that has joined, and a dashboard that has hung. */
  override async whoIsUnlocked(slots: readonly number[]): Promise<string | undefined> {
    const unlocked = this.metadata.confirmSlots(slots).then(() => super.whoIsUnlocked(slots));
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

  /** A slot that the dashboard has begun to move has its route from the dashboard. */
  private async pushAsStored(wanted: readonly number[]): Promise<void> {
    const { metadata } = this;
    const slots = wanted.filter((slot) => !metadata.slotsInDoubt.has(slot));
    if (slots.length === 0) return;
    await metadata.read(slots);
    await allEnded([super.push(this.inState(slots, undefined)), this.pushQueued(this.inState(slots, 'pending'))]);
  }

  /** The dashboard may begin these at any moment, so only its own push is sure to be in order. */
  private async pushQueued(slots: readonly number[]): Promise<void> {
    const groups = new Set(slots.map((slot) => slotOf(this.metadata.topology, slot).group_id));
    try {
      for (const group of groups) await this.dashboard.api.put('group/resync', [group]);
    } catch (error) {
      if (!hasCode(error, 'dashboard-unreachable')) throw error;
      await super.push(slots);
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
