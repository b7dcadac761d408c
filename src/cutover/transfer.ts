/** A cutover as a use of the engine: every group is a source, the target is the sink, and the switch is on request. */
import { setTimeout } from 'node:timers/promises';
import type { Context } from '../clients/context.js';
import type { ServerInfo } from '../clients/server-info.js';
import { refuseIfCutOver } from '../model/cutover.js';
import type { Comparison, StrayChoice, SwitchResult } from '../model/cutover.js';
import { failed, hasCode, messageOf } from '../model/errors.js';
import { describeKey } from '../model/keys.js';
import { counted, sum } from '../model/quantities.js';
import type { Pacing } from '../model/settings.js';
import { ALL_SLOTS } from '../model/slots.js';
import { pause } from '../model/stop.js';
import type { Cutover } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import type { Run } from '../run/run.js';
import { pingsOf } from '../run/steering.js';
import type { Ping } from '../run/steering.js';
import { describeFinding, KeyCount } from '../sync/findings.js';
import { RetryBudget } from '../sync/retry-budget.js';
import { Databases, Sides } from '../sync/sides.js';
import { TargetSink } from '../sync/sink.js';
import { confirmSameSources, readSources, refuseEmptiedSources, unfinishedMoveError } from '../sync/sources.js';
import type { SourceGroup } from '../sync/sources.js';
import { Strays } from '../sync/strays.js';
import { TargetClient } from '../target/client.js';
import { LedgerEviction, markFollowed } from '../target/ledger.js';
import type { TargetAccess } from '../target/node.js';
import { FailoverDetector } from '../target/watch.js';
import { systemClock } from '../transfer/clock.js';
import { runTransfer } from '../transfer/engine.js';
import type { CopyStatus } from '../transfer/interfaces.js';
import type { CheckResult } from './check/index.js';
import { describeSwitch } from './control.js';
import { loadProduct, readCutoverRuns, recordsOf, refuseOtherRuns } from './records.js';
import { CutoverSwitch } from './switch.js';
import type { SwitchRequests } from './switch.js';

export interface TransferOptions {
  readonly access: TargetAccess;
  readonly database: number | undefined;
  readonly strays: StrayChoice | undefined;
  readonly pacing: Pacing;
}

/** One run of the engine. */
interface Attempt {
  readonly sides: Sides;
  readonly sink: TargetSink;
  readonly strays: Strays;
  readonly cutoverSwitch: CutoverSwitch;
  status?: CopyStatus;
  verified?: Comparison;
}

const CHECK_INTERVAL_MS = 2000;
const RETRY_MS = 500;
/** With no more pending keys than one batch takes, the copy counts as caught up. */
const CAUGHT_UP_KEYS = 1000;

export class CutoverTransfer {
  /** The target's nodes as last seen, in case the one in the URL is down. */
  knownNodes: readonly string[] = [];
  private current: Attempt | undefined;
  private readonly context: Context;
  private readonly budget: RetryBudget;
  private readonly ledgerEviction: LedgerEviction;
  private readonly failoverDetector: FailoverDetector;
  /** As last read, with their counts of keys. */
  private sources: readonly SourceGroup[];
  private isFirstCopy: boolean;
  private readonly repaired = new KeyCount();
  private caughtUpAt = performance.now();
  private hasEnded = true;

  constructor(
    private readonly cluster: Cluster,
    private readonly run: Run,
    private readonly requests: SwitchRequests,
    private readonly options: TransferOptions,
    checked: CheckResult,
  ) {
    const { settings, remotes, report } = cluster;
    this.context = { settings, remotes, report, signal: run.signal };
    this.failoverDetector = new FailoverDetector(options.access);
    this.budget = new RetryBudget(settings.timeoutMs);
    this.ledgerEviction = new LedgerEviction(options.pacing.allowEviction === true);
    ({ sources: this.sources, isFirstCopy: this.isFirstCopy } = checked);
  }

  /** Undefined between two runs of the engine. */
  get sides(): Sides | undefined {
    return this.hasEnded ? undefined : this.current?.sides;
  }

  get strays(): Strays | undefined {
    return this.hasEnded ? undefined : this.current?.strays;
  }

  get isVerified(): boolean {
    return !this.hasEnded && this.current?.verified !== undefined;
  }

  /** Whether the commit has been sent, and is not known to have failed. */
  get maySwitch(): boolean {
    return this.current?.cutoverSwitch.maySwitch === true;
  }

  /** Keys that wait to be copied again, and for how long the copy has been more than one batch behind. */
  get behind(): { keys: number; ms: number } {
    const pending = this.current?.status?.dirtyCount() ?? 0;
    if (this.isVerified && pending <= CAUGHT_UP_KEYS) this.caughtUpAt = performance.now();
    return { keys: Number.isFinite(pending) ? pending : 1, ms: Math.round(performance.now() - this.caughtUpAt) };
  }

  /** For `--max-latency`: the masters of both sides. */
  async pings(): Promise<Map<string, Ping>> {
    const pings = pingsOf(this.context.remotes, this.sides?.sources.map(({ master }) => master) ?? []);
    for (const node of (await this.sides?.target.masters().catch(() => [])) ?? [])
      pings.set(node.address, () => node.ping());
    return pings;
  }

  /** After a transient failure the engine starts again. It then compares first, and sends only what differs. */
  async untilSwitched(): Promise<SwitchResult> {
    const { run, budget, context } = this;
    for (; ; await pause(RETRY_MS, run.signal)) {
      await run.meter.checkpoint(run.signal);
      this.current = undefined;
      try {
        const sources = await this.readSettledSources();
        if (sources !== undefined) return await this.transfer(sources);
        budget.endOutage();
        context.report.note('slots are moving on Codis; the cutover goes on when that has ended');
      } catch (error) {
        if (this.maySwitch || run.signal.aborted) throw error;
        const hasBegun = (this.current as Attempt | undefined) !== undefined;
        if (hasBegun) budget.spendRestart(error);
        else budget.spendWait(error);
        if (hasBegun) context.report.note(`${messageOf(error)}; trying again, with a new comparison`, 'always');
        else context.report.warn(`${messageOf(error)}; trying again`);
      }
    }
  }

  private async transfer(sources: readonly SourceGroup[]): Promise<SwitchResult> {
    const { access, database } = this.options;
    const target = await TargetClient.open({ ...access, takesOver: true }, this.knownNodes);
    try {
      const [info] = await target.confirmUnchanged();
      if (!target.isCluster) await this.failoverDetector.confirmWithSentinels(info as ServerInfo);
      this.knownNodes = target.addresses;
      const endpoints = { sources, target, databases: new Databases(database, target.isCluster) };
      await markFollowed(endpoints);
      return await Sides.use(this.context, endpoints, (sides) => this.runEngine(sides));
    } finally {
      this.hasEnded = true;
      target.close();
    }
  }

  private async runEngine(sides: Sides): Promise<SwitchResult> {
    const { cluster, run, requests, options, ledgerEviction, failoverDetector, isFirstCopy } = this;
    const ended = new AbortController();
    const signal = AbortSignal.any([run.signal, ended.signal]);
    const strays = new Strays(sides, options.strays);
    const mayEvict = options.pacing.allowEviction === true;
    const sink = new TargetSink({ ...this.context, signal }, sides, strays, {
      mayEvict,
      ledgerEviction,
      failoverDetector,
      isFirstCopy,
    });
    const onVerified = (status: CopyStatus): void => this.noteVerified(current, status);
    const cutoverSwitch = new CutoverSwitch({ cluster, run, requests, sides, sink, strays, onVerified });
    const current: Attempt = { sides, sink, strays, cutoverSwitch };
    [this.current, this.isFirstCopy, this.hasEnded] = [current, false, false];
    this.budget.endOutage();

    const slots = sum(sides.sources.map((source) => source.slots.length));
    run.meter.enter('copy');
    run.meter.expect(slots, sides.databases.countKeys(sides.sources.map(({ info }) => info)));
    let change: Error | undefined;
    const watching = this.watch(current, signal).catch((error: unknown) => {
      change = error as Error;
      ended.abort('a change');
    });
    try {
      await runTransfer({
        sources: sides.sources.map((source) => sides.server(source)),
        sourceOf: (database, key) => sides.server(strays.sourceOf(database, key)),
        ...{ sink, switch: cutoverSwitch, clock: systemClock, throttle: run.meter, signal },
        stale: isFirstCopy ? undefined : ALL_SLOTS,
        parallel: options.pacing.parallel,
        onRepair: (key) => this.noteRepair(key),
      });
    } catch (error) {
      throw hasCode(error, 'interrupted') && !run.signal.aborted ? (change ?? error) : error;
    } finally {
      ended.abort('the end of the transfer');
      await Promise.all([watching, cutoverSwitch.releaseLock()]);
    }
    return this.resultOf(current);
  }

  /** The feeds show neither a change of the metadata nor a loss on the target. It throws when it finds one. */
  private async watch({ sides, sink, cutoverSwitch }: Attempt, signal: AbortSignal): Promise<void> {
    const { run, budget } = this;
    for (;;) {
      await setTimeout(CHECK_INTERVAL_MS, undefined, { signal }).catch(() => undefined);
      if (signal.aborted) return;
      run.meter.publish();
      // A pause can come between the checks of a switch and its lock.
      if (run.steering.heldFor !== undefined && run.steering.isAtSafePoint) await cutoverSwitch.releaseLock();
      // A switch makes these checks itself.
      const isSwitching = (): boolean => cutoverSwitch.holdsLock || cutoverSwitch.maySwitch;
      if (isSwitching()) continue;
      try {
        await sink.confirmIntact();
        this.knownNodes = sides.target.addresses;
        const sources = await this.readSettledSources();
        if (sources === undefined) throw failed('sources-changed', 'slots have begun to move on Codis');
        confirmSameSources(sides.sources, sources);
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

  /** Undefined while slots move, since their owners may not have all of their keys. */
  private async readSettledSources(): Promise<readonly SourceGroup[] | undefined> {
    const { cluster } = this;
    const [topology, runs] = await Promise.all([loadProduct(cluster), readCutoverRuns(recordsOf(cluster))]);
    // Before any write: this process may have been frozen while another took over.
    refuseIfCutOver(topology, 'go on copying');
    refuseOtherRuns(runs, this.run.id);
    if (unfinishedMoveError(topology) !== undefined) return undefined;
    const sources = await readSources(cluster.remotes, topology);
    refuseEmptiedSources(this.sources, sources);
    return (this.sources = sources);
  }

  private noteVerified(current: Attempt, status: CopyStatus): void {
    const { sides, sink, strays } = current;
    const { report } = this.context;
    if (current.verified === undefined) this.run.meter.addSlots(sum(sides.sources.map(({ slots }) => slots.length)));
    const compared = Math.max(0, status.compared() - (this.options.strays === 'copy' ? 0 : strays.count));
    [current.status, current.verified] = [status, { compared, ...sink.comparison }];
    this.budget.noteVerified();
    for (const finding of strays.findings) report.warn(describeFinding(finding));
    if (this.requests.current !== undefined) return;
    report.note(
      `copied and compared ${counted(compared, 'key')}, and following writes; next: codis-admin cutover switch`,
    );
  }

  /** An application may have moved to the target too early. */
  private noteRepair(key: Buffer): void {
    const named = this.repaired.examples.length;
    this.repaired.add([key]);
    if (this.repaired.examples.length === named) return;
    this.context.report.warn(`someone has changed key ${describeKey(key)} on the target; it gets Codis's value again`);
  }

  private resultOf({ sink, strays, cutoverSwitch, verified }: Attempt): SwitchResult {
    const { report } = this.context;
    const { count, examples } = this.repaired;
    const { evictedKeys } = sink.targetWatch;
    if (evictedKeys > 0) report.warn(`the target evicted ${counted(evictedKeys, 'key')} meanwhile`);
    if (count > 0)
      report.warn(`someone changed ${counted(count, 'key')} on the target before the switch, and that was undone`);
    return {
      ...describeSwitch(cutoverSwitch.cutover as Cutover, true),
      ...{ heldMs: cutoverSwitch.heldMs, verified: verified ?? null, evicted: evictedKeys },
      ...{ repaired: { count, examples }, strays: strays.count },
    };
  }
}
