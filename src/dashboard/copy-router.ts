/** Locks and unlocks a copy's slots on the proxies, without undoing a push of the dashboard's. */
import pLimit from 'p-limit';
import { hasCode } from '../model/errors.js';
import { hasSwitched } from '../model/moves.js';
import { allEnded, endsWithin } from '../model/stop.js';
import { slotOf } from '../model/topology.js';
import type { Proxy } from '../model/topology.js';
import { Router } from '../routing/router.js';
import type { DashboardContext } from './context.js';
import type { DashboardWriter } from './copy-writer.js';

type Send = (slots: readonly number[]) => Promise<void>;

/** How long clients of locked slots wait for the coordinator. */
const READ_PATIENCE_MS = 1000;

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
    return this.pushAsStored(slots, this.metadata.read(slots), (some) => super.push(some));
  }

  /** While the coordinator is silent a dashboard stores nothing, so what was read before the lock still holds. */
  protected override unlock(slots: readonly number[]): Promise<void> {
    return this.pushAsStored(slots, endsWithin(this.metadata.read(slots), READ_PATIENCE_MS), (some) =>
      super.unlock(some),
    );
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

  /** Every push goes through here. A slot that the dashboard has begun to move, or may yet switch, gets none. */
  private pushAsStored(slots: readonly number[], reading: Promise<unknown>, send: Send): Promise<void> {
    const pushing = reading.then(async () => {
      await allEnded([send(this.inState(slots, undefined)), this.pushQueued(this.inState(slots, 'pending'), send)]);
    });
    this.lastPush = Promise.allSettled([this.lastPush, pushing]).then(() => undefined);
    return pushing;
  }

  /** The dashboard may begin these at any moment, so only its own push is sure to be in order. */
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
