/**
 * A copy from one deployment to another, as a use of the engine: every master is a source, and the target is the sink.
 * A cutover, its undo, an import and an export differ in their ends and in their switch.
 */
import { setTimeout } from 'node:timers/promises';
import type { Context } from '../clients/context.js';
import type { ServerInfo } from '../clients/server-info.js';
import type { Comparison, StrayChoice } from '../model/cutover.js';
import { CodisError, failed, hasCode, messageOf } from '../model/errors.js';
import { sum } from '../model/quantities.js';
import type { RunRecord } from '../model/run.js';
import { ALL_SLOTS, SLOT_COUNT } from '../model/slots.js';
import { pause } from '../model/stop.js';
import { confirmSameSources, refuseEmptiedSources } from '../product/sources.js';
import type { SourceGroup } from '../product/sources.js';
import { Run } from '../run/run.js';
import { pingsOf } from '../run/steering.js';
import type { Ping } from '../run/steering.js';
import { TargetClient } from '../target/client.js';
import type { TargetAccess } from '../target/node.js';
import { FailoverDetector } from '../target/watch.js';
import { systemClock } from '../transfer/clock.js';
import { runTransfer } from '../transfer/engine.js';
import type { CopyStatus, Sink, Switch } from '../transfer/interfaces.js';
import { ServerSource } from '../transfer/redis/server-source.js';
import { describeFinding, refuseProblems } from './findings.js';
import { RetryBudget } from './retry-budget.js';
import { Sides } from './sides.js';
import type { Endpoints } from './sides.js';
import { Strays } from './strays.js';

/** What each use of a copy chooses. */
export interface SyncPlan<K extends SyncSink, W extends SyncSwitch> {
  readonly target: TargetAccess;
  /** As they were checked. */
  readonly sources: readonly SourceGroup[];
  /** No earlier run has left copies on the target. */
  readonly isFirstCopy: boolean;
  readonly strays: StrayChoice | undefined;
  readonly parallel: number | undefined;
  /** Undefined while slots move, since their owners may not have all of their keys. */
  readSources(): Promise<readonly SourceGroup[] | undefined>;
  /** Runs before each attempt's first write. */
  prepare(sources: readonly SourceGroup[], target: TargetClient): Promise<Endpoints>;
  makeSink(parts: SinkParts): K;
  makeSwitch(parts: SwitchParts<K>): W;
  /** As in `Transfer`. */
  readonly onRepair?: (key: Buffer) => void;
  onVerified?(comparison: Comparison): void;
  /** For a copy with no switch: the checks after the last write. A transient failure starts the engine again. */
  confirm?(attempt: Attempt<K, W>): Promise<void>;
}

export interface SyncSink extends Sink<ServerSource> {
  /** What the last comparison has left different, on purpose. */
  readonly comparison: Omit<Comparison, 'compared'>;
  confirmIntact(): Promise<void>;
}

export interface SyncSwitch extends Switch {
  /** From when the commit is sent, until it is known not to be stored. */
  readonly maySwitch: boolean;
  /** The product's lock. */
  readonly holdsLock: boolean;
  releaseLock(): Promise<void>;
}

export interface SinkParts {
  readonly context: Context;
  readonly sides: Sides;
  readonly strays: Strays;
  readonly failoverDetector: FailoverDetector;
  readonly isFirstCopy: boolean;
}

export interface SwitchParts<K> {
  readonly sides: Sides;
  readonly sink: K;
  readonly strays: Strays;
  /** As in `Sync`. */
  confirmNoStrays(): Promise<void>;
  /** Call it when every key has been compared. */
  onVerified(status: CopyStatus): void;
}

/** One run of the engine. */
export interface Attempt<K, W> {
  readonly sides: Sides;
  readonly sink: K;
  readonly strays: Strays;
  readonly switcher: W;
  status?: CopyStatus;
  verified?: Comparison;
}

const CHECK_INTERVAL_MS = 2000;
const RETRY_MS = 500;
/** With no more pending keys than one batch takes, the copy counts as caught up. */
const CAUGHT_UP_KEYS = 1000;

export class Sync<K extends SyncSink, W extends SyncSwitch> {
  /** The target's nodes as last seen, in case the one in the URL is down. */
  knownNodes: readonly string[] = [];
  /** Some run of the engine has compared every key. */
  hasVerified = false;
  private current: Attempt<K, W> | undefined;
  private readonly budget: RetryBudget;
  private readonly failoverDetector: FailoverDetector;
  /** As last read, with their counts of keys. */
  private sources: readonly SourceGroup[];
  private isFirstCopy: boolean;
  private caughtUpAt = performance.now();
  private hasEnded = true;

  constructor(
    /** Its `remotes` reach the sources. */
    private readonly context: Omit<Context, 'signal'>,
    private readonly run: Run,
    private readonly plan: SyncPlan<K, W>,
  ) {
    this.failoverDetector = new FailoverDetector(plan.target);
    this.budget = new RetryBudget(context.settings.timeoutMs);
    ({ sources: this.sources, isFirstCopy: this.isFirstCopy } = plan);
  }

  /** Undefined between two runs of the engine. */
  get attempt(): Attempt<K, W> | undefined {
    return this.hasEnded ? undefined : this.current;
  }

  get isVerified(): boolean {
    return this.attempt?.verified !== undefined;
  }

  /** Whether the commit has been sent, and is not known to have failed. */
  get maySwitch(): boolean {
    return this.current?.switcher.maySwitch === true;
  }

  /** Keys that wait to be copied again, and for how long the copy has been more than one batch behind. */
  get behind(): { keys: number; ms: number } | undefined {
    if (this.attempt === undefined) return undefined;
    const pending = this.attempt.status?.dirtyCount() ?? 0;
    if (this.isVerified && pending <= CAUGHT_UP_KEYS) this.caughtUpAt = performance.now();
    return { keys: Number.isFinite(pending) ? pending : 1, ms: Math.round(performance.now() - this.caughtUpAt) };
  }

  /** For the run's record. */
  get detail(): RunRecord['detail'] {
    const { keys = null, ms = null } = this.behind ?? {};
    return { pendingKeys: keys, lagMs: ms, verified: this.isVerified };
  }

  /** For `--max-latency`: the masters of both sides. */
  async pings(): Promise<Map<string, Ping>> {
    const sides = this.attempt?.sides;
    const pings = pingsOf(this.context.remotes, sides?.sources.map(({ master }) => master) ?? []);
    for (const node of (await sides?.target.masters().catch(() => [])) ?? [])
      pings.set(node.address, () => node.ping());
    return pings;
  }

  /** After a transient failure the engine starts again. It then compares first, and sends only what differs. */
  async untilDone(): Promise<Attempt<K, W>> {
    const { run, budget, context } = this;
    for (; ; await pause(RETRY_MS, run.signal)) {
      await run.meter.checkpoint(run.signal);
      this.current = undefined;
      try {
        const sources = await this.readSources();
        if (sources !== undefined) return await this.transfer(sources);
        budget.endOutage();
        context.report.note('slots are moving on the source; the copy goes on when that has ended');
      } catch (error) {
        if (this.maySwitch || run.signal.aborted) throw error;
        const hasBegun = (this.current as Attempt<K, W> | undefined) !== undefined;
        if (hasBegun) budget.spendRestart(error);
        else budget.spendWait(error);
        if (hasBegun) context.report.note(`${messageOf(error)}; trying again, with a new comparison`, 'always');
        else context.report.warn(`${messageOf(error)}; trying again`);
      }
    }
  }

  /** Fails unless the masters that are followed are still the ones that serve. */
  async confirmSources(sides: Sides): Promise<void> {
    const sources = await this.readSources();
    if (sources === undefined) throw failed('sources-changed', 'slots have begun to move on the source');
    confirmSameSources(sides.sources, sources);
  }

  /** Goes by the keys and the layout as they are now: under the old layout, the keys that a move brings are strays. */
  async confirmNoStrays({ sides, strays }: Attempt<K, W>): Promise<void> {
    if (strays.problems.length === 0) return;
    await strays.refresh();
    // Taken first, so that the layout is known to have held until then.
    const { problems } = strays;
    await this.confirmSources(sides);
    refuseProblems(problems);
  }

  private async transfer(sources: readonly SourceGroup[]): Promise<Attempt<K, W>> {
    const target = await TargetClient.open({ ...this.plan.target, takesOver: true }, this.knownNodes);
    try {
      const [info] = await target.confirmUnchanged();
      if (target.kind === 'server') await this.failoverDetector.confirmWithSentinels(info as ServerInfo);
      this.knownNodes = target.addresses;
      const endpoints = { ...(await this.plan.prepare(sources, target)), isRerun: !this.isFirstCopy };
      return await Sides.use({ ...this.context, signal: this.run.signal }, endpoints, (sides) => this.runEngine(sides));
    } finally {
      this.hasEnded = true;
      target.close();
    }
  }

  private async runEngine(sides: Sides): Promise<Attempt<K, W>> {
    const { run, plan, failoverDetector, isFirstCopy } = this;
    const ended = new AbortController();
    const signal = AbortSignal.any([run.signal, ended.signal]);
    const strays = new Strays(sides, plan.strays);
    const sink = plan.makeSink({ context: { ...this.context, signal }, sides, strays, failoverDetector, isFirstCopy });
    const switcher = plan.makeSwitch({
      sides,
      sink,
      strays,
      confirmNoStrays: () => this.confirmNoStrays(current),
      onVerified: (status) => this.noteVerified(current, status),
    });
    const current: Attempt<K, W> = { sides, sink, strays, switcher };
    [this.current, this.isFirstCopy, this.hasEnded] = [current, false, false];
    this.budget.endOutage();

    run.meter.enter('copy');
    run.meter.expect(slotCountOf(sides), sides.databases.countKeys(sides.sources.map(({ info }) => info)));
    let change: Error | undefined;
    const watching = this.watch(current, signal).catch((error: unknown) => {
      change = error as Error;
      ended.abort('a change');
    });
    try {
      await runTransfer({
        sources: sides.sources.map((source) => sides.server(source)),
        sourceOf: (database, key) => sides.server(strays.sourceOf(database, key)),
        ...{ sink, switch: switcher, clock: systemClock, throttle: run.meter, signal },
        stale: isFirstCopy ? undefined : ALL_SLOTS,
        parallel: plan.parallel,
        onRepair: plan.onRepair,
      });
      await plan.confirm?.(current);
    } catch (error) {
      throw hasCode(error, 'interrupted') && !run.signal.aborted ? (change ?? error) : error;
    } finally {
      ended.abort('the end of the transfer');
      await Promise.all([watching, switcher.releaseLock()]);
    }
    return current;
  }

  /** The feeds show neither a change of the metadata nor a loss on the target. It throws when it finds one. */
  private async watch({ sides, sink, switcher }: Attempt<K, W>, signal: AbortSignal): Promise<void> {
    const { run, budget } = this;
    for (;;) {
      await setTimeout(CHECK_INTERVAL_MS, undefined, { signal }).catch(() => undefined);
      if (signal.aborted) return;
      run.meter.publish();
      // A pause can come between the checks of a switch and its lock.
      if (run.steering.heldFor !== undefined && run.steering.isAtSafePoint) await switcher.releaseLock();
      // A switch makes these checks itself.
      const isSwitching = (): boolean => switcher.holdsLock || switcher.maySwitch;
      if (isSwitching()) continue;
      try {
        await sink.confirmIntact();
        this.knownNodes = sides.target.addresses;
        await this.confirmSources(sides);
        budget.endOutage();
      } catch (error) {
        if (isSwitching()) continue;
        // The copy needs no coordinator until the switch.
        if (!hasCode(error, 'coordinator-lost')) throw error;
        budget.spendWait(error);
        this.context.report.warn(`${error.message}; trying again`);
      }
    }
  }

  private async readSources(): Promise<readonly SourceGroup[] | undefined> {
    const sources = await this.plan.readSources();
    if (sources === undefined) return undefined;
    refuseEmptiedSources(this.sources, sources);
    return (this.sources = sources);
  }

  private noteVerified(current: Attempt<K, W>, status: CopyStatus): void {
    const { sides, sink, strays } = current;
    if (current.verified === undefined) this.run.meter.addSlots(slotCountOf(sides));
    const compared = Math.max(0, status.compared() - (this.plan.strays === 'copy' ? 0 : strays.count));
    [current.status, current.verified] = [status, { compared, ...sink.comparison }];
    this.hasVerified = true;
    this.budget.noteVerified();
    for (const finding of strays.findings) this.context.report.warn(describeFinding(finding));
    this.plan.onVerified?.(current.verified);
  }
}

function slotCountOf({ sources }: Sides): number {
  return Math.min(SLOT_COUNT, sum(sources.map(({ slots }) => slots.length)));
}

/** The target has been written to, so a refusal is a failure. */
export function asRunFailure(error: unknown, hint: string): unknown {
  if (!(error instanceof CodisError)) return error;
  const kind = error.kind === 'refused' ? 'failed' : error.kind;
  return new CodisError(kind, error.code, error.message, { hint: error.hint ?? hint, cause: error });
}
