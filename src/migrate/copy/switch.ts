/** Switches a move's slots in waves, so that none is locked for longer than it must be. */
import { describeSlots } from '../../model/change.js';
import { failed } from '../../model/errors.js';
import { describeKey, describeKeys } from '../../model/keys.js';
import { counted, formatDuration } from '../../model/quantities.js';
import { slotOfKey, sortedSlots } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import type { WriteContext } from '../../routing/write-context.js';
import { cannotCatchUp } from '../../transfer/engine.js';
import type { CopyStatus, FailedWave, PurgeScope, Switch, Wave } from '../../transfer/interfaces.js';
import type { ServerSource } from '../../transfer/redis/server-source.js';
import type { MoveConnections } from '../connections.js';
import { bringProxiesOnline, multiKeyCommandsSeen, waveSlots } from '../waves.js';
import type { CrossSlotWrites, StrayCopies } from './cross-slot.js';
import { disputedSlots, withDisputed, withSwitched } from './journal.js';
import { purgeSource } from './purge.js';
import type { GroupSink, TargetMaster } from './sink.js';
import type { WaveCache } from './wave-cache.js';

/** For copying under the lock, beyond the round trips. Past it the wave is unlocked, and a smaller one tried. */
const LOCK_BUDGET_MS = 100;
/** The barrier, a read and a write, and one to spare. */
const ROUND_TRIPS_TO_COPY = 4;
const ROUND_TRIPS_TO_CHECK = 4;
/** A check can wait for a frozen sentinel, and a busy host should not turn every wave back. */
const GRACE_MS = 1000;

/** What one pass of a move switches. */
export interface SwitchPlan {
  readonly connections: readonly MoveConnections[];
  readonly source: ServerSource;
  readonly sink: GroupSink;
  /** The source can list a slot, so each wave is copied and purged before the next, and the source shrinks meanwhile. */
  readonly listsSlots: boolean;
  /** All the slots of the source go to one target. */
  readonly isWholeGroup: boolean;
  /** The proxies have seen scripts, or other commands with several keys. */
  readonly hasMultiKeyClients: boolean;
  readonly crossSlot: CrossSlotWrites;
  readonly strays: StrayCopies | undefined;
  readonly cache: WaveCache;
  /** Receives the exact number of keys, where the plan had only an estimate. */
  readonly onCounted: (keys: number) => void;
}

export class WaveSwitch implements Switch {
  private hasMultiKeyClients: boolean;
  private hasFailedAtOnce = false;
  private pausePending: boolean;
  private maxSlots = Infinity;
  private budgetMs = LOCK_BUDGET_MS;
  private remaining: readonly number[] = [];
  private copying: readonly number[] = [];
  /** The slots that earlier passes found disputed, in keys that this one does not know. */
  private readonly disputedBefore: readonly number[];
  private readonly disputed = new Set<number>();

  constructor(
    private readonly context: WriteContext,
    private readonly plan: SwitchPlan,
  ) {
    this.hasMultiKeyClients = plan.hasMultiKeyClients;
    this.pausePending = context.meter.totals.slots > 0 && plan.listsSlots;
    this.disputedBefore = plan.connections.flatMap(({ move }) => disputedSlots(context.writer.topology, move));
  }

  async nextSlots(remaining: readonly number[]): Promise<readonly number[]> {
    const { context, plan } = this;
    this.remaining = remaining;
    await this.pauseIfDue(context.signal);
    this.refuseCrossSlot();
    // The slots of strays have no route to switch, so they go with the last wave.
    const isLast = plan.strays !== undefined && this.routed(remaining).length <= this.waveSlots;
    const isAll = !plan.listsSlots || this.isAtOnce || isLast;
    return (this.copying = isAll ? remaining : this.ofOneTarget(remaining).slice(0, this.waveSlots));
  }

  async nextWave(status: CopyStatus, signal: AbortSignal, last?: FailedWave): Promise<Wave | undefined> {
    const { context, plan } = this;
    if (status.ready().length === 0) {
      const outrun = this.copying.filter((slot) => this.remaining.includes(slot));
      if (outrun.length === 0) return undefined;
      const left = `${counted(outrun.length, 'slot')} could not be followed beside the rest`;
      return void context.report.note(`${left}, and will be compared again: ${status.describeRates()}`);
    }
    if (!plan.listsSlots && status.ready().length === this.remaining.length) plan.onCounted(status.compared());
    if (last !== undefined) this.backOff(status, last);
    await this.pauseIfDue(signal);
    const replicaLagMs = await this.checkBeforeLock(status.ready());
    this.refuseCrossSlot();

    const ready = status.ready();
    const isAllReady = ready.length === this.remaining.length;
    // Slots that writes have overrun are compared again first.
    if (ready.length === 0 || (this.mustBeAtOnce && !isAllReady)) return undefined;
    // The slots of strays never make a wave by themselves, and are never left as the only ones remaining.
    const routedReady = this.routed(ready).length;
    if (!isAllReady && (routedReady === 0 || routedReady === this.routed(this.remaining).length)) return undefined;
    const slots = this.isAtOnce && isAllReady ? ready : this.pickWave(status, ready);
    const { key, wholeMs = 0 } = status.slowestKey(slots) ?? {};
    if (key !== undefined && last === undefined) {
      const wait = `${describeSlots(this.routed(slots))} may be locked for ${formatDuration(Math.ceil(wholeMs))}`;
      context.report.note(`key ${describeKey(key)} cannot be followed in parts and travels whole, so ${wait}`);
    }
    const { roundTripMs } = plan.source;
    context.report.detail(
      `wave: ${describeSlots(this.routed(slots))} to group ${this.targetOf(slots).connections.move.target}`,
    );
    return {
      slots,
      budgetMs: this.budgetMs + ROUND_TRIPS_TO_COPY * roundTripMs + 2 * (wholeMs + replicaLagMs),
      graceMs: GRACE_MS + ROUND_TRIPS_TO_CHECK * roundTripMs,
    };
  }

  async whileLocked({ slots, budgetMs }: Wave, work: (budgetMs: number) => Promise<void>): Promise<void> {
    const target = this.targetOf(slots);
    target.skipMemoryCheck = true;
    await this.context.router
      .whileLocked(this.routed(slots), () => work(budgetMs))
      .finally(() => (target.skipMemoryCheck = false));
  }

  async prepare(slots: readonly number[]): Promise<string | undefined> {
    const routed = this.routed(slots);
    const checks = [this.context.router.whyNotCommit(routed), this.targetOf(slots).markReceived(routed)] as const;
    await allEnded<unknown>(checks);
    this.refuseCrossSlot();
    if (this.mustBeAtOnce && slots.length < this.remaining.length) return 'clients have begun to write across slots';
    return checks[0];
  }

  commit(slots: readonly number[]): Promise<void> {
    const group = this.targetOf(slots).connections.move.target;
    return this.context.router.store((topology) => withSwitched(topology, this.routed(slots), group));
  }

  async confirm(slots: readonly number[]): Promise<void> {
    const routed = this.routed(slots);
    this.context.meter.addSlots(routed.length);
    this.remaining = this.remaining.filter((slot) => !slots.includes(slot));
    [this.pausePending, this.budgetMs, this.maxSlots] = [true, LOCK_BUDGET_MS, 2 * Math.min(this.maxSlots, 1024)];
    await this.targetOf(slots).receipt.markSwitched(routed);
  }

  async reportLateWrites(keys: readonly Buffer[]): Promise<void> {
    const { context, plan } = this;
    const slots = sortedSlots(keys.map(slotOfKey));
    const message = `${plan.source.name} took writes to ${describeKeys(keys)} after the switch of ${describeSlots(slots)}`;
    const strays = `codis-admin key strays --group ${(plan.connections[0] as MoveConnections).move.source}`;
    // Only this pass knows the keys, so no later one may take these slots' leftovers for stale.
    const [inJournal] = await Promise.allSettled([context.writer.update((topology) => withDisputed(topology, slots))]);
    if (context.pacing.allowCrossSlot && inJournal.status === 'fulfilled') {
      for (const slot of slots) if (!this.disputedBefore.includes(slot)) this.disputed.add(slot);
      return context.report.warn(`${message}; those keys stay there: ${strays}`);
    }
    // Either record will do: the coordinator may be down, or the target full.
    await Promise.allSettled(
      plan.sink
        .targetsOf(slots)
        .map(({ receipt, slots: own }) => receipt.markDisputed(slots.filter((slot) => own.includes(slot)))),
    );
    throw failed(
      'late-write',
      `${message}, by a script, past the proxies or through a broken lock; both copies are kept`,
      {
        hint: `${strays} shows them; put the right value through a proxy, then delete the source's with --drop`,
      },
    );
  }

  release(slots: readonly number[], purge: (connections: PurgeScope) => Promise<void>): Promise<void> {
    const switched = new Set(slots);
    const connections = this.plan.connections
      .map((each) => ({ ...each, move: { ...each.move, slots: each.move.slots.filter((slot) => switched.has(slot)) } }))
      .filter(({ move }) => move.slots.length > 0);
    const { cache } = this.plan;
    return purgeSource(this.context, connections, false, {
      disputed: [...this.disputed],
      purge: ({ leftovers, keepers }, permit) =>
        purge({ leftovers: cache.cachedLeftovers(leftovers, permit), keepers }),
    });
  }

  /** Any smaller wave would put the keys of one command on two groups. */
  private get mustBeAtOnce(): boolean {
    const { crossSlot, isWholeGroup, strays } = this.plan;
    const isLikely = this.hasMultiKeyClients && !this.isPacedByWaves;
    return isWholeGroup && (crossSlot.areSeen || isLikely || (strays?.count ?? 0) > 0);
  }

  /** Multi-key clients may come at any time, so a whole group switches at once wherever that costs only one write. */
  private get isAtOnce(): boolean {
    const isFree = this.context.writer.hasTransactions && !this.isPacedByWaves && !this.hasFailedAtOnce;
    return this.mustBeAtOnce || (this.plan.isWholeGroup && isFree);
  }

  private get waveSlots(): number {
    const { pacing, writer } = this.context;
    return waveSlots(pacing, this.plan.source.roundTripMs, writer.slotsPerSwitch);
  }

  private get isPacedByWaves(): boolean {
    const { batch, pauseMs } = this.context.pacing;
    return batch !== undefined || Boolean(pauseMs);
  }

  private refuseCrossSlot(): void {
    const { crossSlot, isWholeGroup, strays, source } = this.plan;
    if (!isWholeGroup && crossSlot.areSeen && this.context.pacing.allowCrossSlot !== true) throw crossSlot.error();
    if (!isWholeGroup || !crossSlot.hasWrittenStrays || strays !== undefined) return;
    throw failed(
      'strays-found',
      `clients write keys on ${source.name} in slots that it does not own, which must go along`,
    );
  }

  /** After a wave that was given up: a smaller one, or more time for one that cannot be split. */
  private backOff(status: CopyStatus, { slots, reason, budgetMs }: FailedWave): void {
    const { report, settings } = this.context;
    report.detail(
      `${describeSlots(this.routed(slots))} did not switch in ${formatDuration(Math.round(budgetMs))}: ${reason}`,
    );
    this.hasFailedAtOnce = true;
    this.maxSlots = Math.ceil(this.routed(slots).length / 4);
    if (slots.length > 1 && !this.mustBeAtOnce) return;
    this.budgetMs *= 2;
    if (this.budgetMs <= Math.max(settings.timeoutMs, LOCK_BUDGET_MS)) return;
    const slowest = status.slowestKey(slots);
    const cause = slowest === undefined ? reason : `key ${describeKey(slowest.key)} travels whole, and ${reason}`;
    throw cannotCatchUp(this.routed(slots), `${cause}; ${status.describeRates()}`);
  }

  /** A slot whose large value is being written comes last and alone, so that no other waits for that value. */
  private pickWave(status: CopyStatus, ready: readonly number[]): number[] {
    const routed = this.routed(ready);
    const light = routed.filter((slot) => status.slowestKey([slot]) === undefined);
    const most = light.length === 0 ? 1 : Math.min(this.maxSlots, this.waveSlots);
    const slots = this.ofOneTarget(light.length === 0 ? routed : light).slice(0, most);
    // The slots of strays have no route to switch, and end with the last wave.
    return slots.length === this.routed(this.remaining).length ? [...ready] : slots;
  }

  /** Does all that can be done before the lock. Gives how long the replicas take to catch up. */
  private async checkBeforeLock(slots: readonly number[]): Promise<number> {
    const { context, plan } = this;
    const targets = plan.sink.targetsOf(slots);
    const [lags, proxies] = [
      allEnded(targets.map((target) => this.measureReplicaLag(target))),
      bringProxiesOnline(context),
    ];
    await allEnded<unknown>([
      plan.source.confirmIntact(),
      ...targets.flatMap((target) => [target.confirmIntact(), target.memory.admit(0)]),
      ...[lags, proxies],
    ]);
    this.hasMultiKeyClients ||= multiKeyCommandsSeen(await proxies).length > 0;
    return Math.max(0, ...(await lags));
  }

  private async measureReplicaLag({ replicas, connection }: TargetMaster): Promise<number> {
    const measure = async (): Promise<number> => {
      const since = performance.now();
      if (await replicas.caughtUp(this.context.settings.timeoutMs)) return performance.now() - since;
      throw failed('move-stalled', `the replicas of ${connection.address} cannot catch up with it`, {
        hint: 'codis-admin check; if they are only slow, run the command again with a longer --timeout',
      });
    };
    const first = await measure();
    await replicas.requireRoom();
    // The first wait may have been for keys that were still on their way.
    return first > LOCK_BUDGET_MS ? measure() : first;
  }

  private async pauseIfDue(signal: AbortSignal): Promise<void> {
    const { meter } = this.context;
    await (this.pausePending ? meter.betweenWaves(signal) : meter.checkpoint(signal));
    this.pausePending = false;
  }

  private routed(slots: readonly number[]): readonly number[] {
    const { strays } = this.plan;
    return strays === undefined ? slots : slots.filter((slot) => !strays.has(slot));
  }

  private ofOneTarget(slots: readonly number[]): number[] {
    const own = new Set(this.targetOf(slots).slots);
    const routed = slots.filter((slot) => own.has(slot));
    return routed.length === 0 ? [...slots] : routed;
  }

  private targetOf(slots: readonly number[]): TargetMaster {
    return this.plan.sink.targetsOf(slots)[0] as TargetMaster;
  }
}
