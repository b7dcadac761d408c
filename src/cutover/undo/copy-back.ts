/** The undo as a copy: the engine with its ends swapped. Codis is compared first, so only what differs is sent. */
import { refuseIfReopened, withFormerOwners } from '../../model/cutover.js';
import { failed } from '../../model/errors.js';
import { describeKeys } from '../../model/keys.js';
import type { RunRecord } from '../../model/run.js';
import type { Pacing } from '../../model/settings.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { allEnded, pause } from '../../model/stop.js';
import { cutoverOf, withJournal } from '../../model/topology.js';
import type { Cutover, CutoverReceipt, Topology } from '../../model/topology.js';
import type { Cluster } from '../../product/cluster.js';
import { refuseLiveRun } from '../../product/job.js';
import { confirmSameSources } from '../../product/sources.js';
import type { SourceGroup } from '../../product/sources.js';
import { readResponsiveTables } from '../../routing/proxy-tables.js';
import type { Router } from '../../routing/router.js';
import type { Run } from '../../run/run.js';
import { refuseProblems } from '../../sync/findings.js';
import { TargetSink } from '../../sync/sink.js';
import type { SinkOptions } from '../../sync/sink.js';
import { Sync } from '../../sync/sync.js';
import type { SinkParts } from '../../sync/sync.js';
import { LedgerEviction } from '../../target/ledger.js';
import type { Difference, Page, Wave } from '../../transfer/interfaces.js';
import type { ServerSource } from '../../transfer/redis/server-source.js';
import type { Writer } from '../../zk-store/store.js';
import { checkRegistration } from '../check/switch.js';
import { confirmReceipts } from '../receipts.js';
import { loadProduct, recordsOf } from '../records.js';
import { withRouter } from '../routes.js';
import { AllSlotsSwitch } from '../switch.js';
import type { SwitchPlan } from '../switch.js';
import { SwitchRequests } from '../switch-requests.js';
import { refuseOtherDatabases } from './check.js';
import type { UndoChecks } from './check.js';
import { endpointsOf, oldServersAccess, takesWholeTarget } from './ends.js';
import { closeSlots, finishReopening, storeCodisConfirmed } from './reopen.js';
import { targetWritten, WriteWatch } from './write-watch.js';

export interface CopyBackPlan extends Pick<UndoChecks, 'scope' | 'receipt' | 'strays'> {
  readonly sources: readonly SourceGroup[];
  readonly pacing: Pacing;
  readonly maxHoldMs: number;
  /** Work after the switch back, through which the watch for late writes goes on. */
  readonly whileWatched: () => Promise<void>;
}

/** A client that was overlooked may write only now and then. */
const LATE_WRITE_WATCH_MS = 1000;

export function copyBack(cluster: Cluster, run: Run, plan: CopyBackPlan): Sync<TargetSink, SwitchBack> {
  const { scope, receipt, sources, strays, pacing, maxHoldMs, whileWatched } = plan;
  const requests = new SwitchRequests(() => true);
  void requests.add({ forward: undefined, maxHoldMs });
  const options = { mayEvict: pacing.allowEviction === true, ledgerEviction: new LedgerEviction(false) };
  const readSources = async (): Promise<readonly SourceGroup[] | undefined> => {
    // Before any write: this process may have been frozen while another reopened Codis.
    const [topology, runs] = await Promise.all([loadProduct(cluster), recordsOf(cluster).readRuns()]);
    confirmClosed(topology, scope.cutover);
    refuseOtherUndo(runs, run.id);
    return scope.target.read();
  };
  return new Sync<TargetSink, SwitchBack>(scope.target.contextIn(cluster), run, {
    ...{ target: oldServersAccess(cluster), sources, isFirstCopy: false, strays, parallel: pacing.parallel },
    readSources,
    prepare: (current, codis) => endpointsOf(cluster, scope, current, codis),
    makeSink: (parts) => new CodisSink(parts, options, receipt),
    makeSwitch: (parts) => new SwitchBack({ ...parts, cluster, run, requests, scope, receipt, whileWatched }),
  });
}

/** Two would write to Codis in no order. A run that sees another stops, so both may stop. */
export function refuseOtherUndo(runs: readonly RunRecord[], own?: string): void {
  refuseLiveRun(
    runs,
    ({ kind, id }) => kind === 'undo' && id !== own,
    'cutover-running',
    () => 'an undo',
  );
}

function confirmClosed(topology: Topology, { switched_at }: Cutover): void {
  if (cutoverOf(topology)?.switched_at === switched_at) return;
  throw failed('metadata-changed', 'Codis was reopened meanwhile', { hint: 'codis-admin history' });
}

/** It deletes a key only while the target's receipts show that a client has. Without receipts it deletes none. */
class CodisSink extends TargetSink {
  constructor(
    private readonly parts: SinkParts,
    options: Pick<SinkOptions, 'mayEvict' | 'ledgerEviction'>,
    private readonly receipt: CutoverReceipt | undefined,
  ) {
    super(parts.context, parts.sides, parts.strays, { ...parts, ...options });
  }

  override copiesAmong(page: Page): Promise<readonly Buffer[]> {
    return Promise.resolve(this.receipt === undefined ? [] : page.keys);
  }

  override async compare(source: ServerSource, page: Page): Promise<Difference[]> {
    const found = await super.compare(source, page);
    return this.receipt === undefined ? found.filter(({ kind }) => kind !== 'extra') : found;
  }

  override async remove(page: Page, source: ServerSource): Promise<void> {
    if (this.receipt === undefined) return;
    const { sides } = this.parts;
    await confirmReceipts(sides, sides.groupOf(source), this.receipt);
    await super.remove(page, source);
  }
}

export class SwitchBack extends AllSlotsSwitch<SwitchPlan & Pick<CopyBackPlan, 'scope' | 'receipt' | 'whileWatched'>> {
  protected readonly unchanged = 'the target serves as before';
  private readonly watch = new WriteWatch(this.plan.sides, takesWholeTarget(this.plan.scope));
  /** Ends once the watch covers all that follows. */
  private watching: Promise<void> | undefined;

  /** Each start of the engine may read from other masters, whose older values must not replace Codis's. */
  override async nextSlots(remaining: readonly number[]): Promise<readonly number[]> {
    await Promise.all([this.confirmReceipts(), (this.watching ??= this.watch.begin())]);
    return remaining;
  }

  /** From the lock on, no write to the target is a proxy's. One from before that is among the last keys. */
  override whileLocked(wave: Wave, work: (budgetMs: number) => Promise<void>): Promise<void> {
    return super.whileLocked(wave, (budgetMs) => {
      this.watching = this.watch.forgetEarlier();
      this.watching.catch(() => undefined);
      return work(budgetMs);
    });
  }

  async confirm(): Promise<void> {
    await this.lastWithLock((writer) => withRouter(this.plan.cluster, writer, () => storeCodisConfirmed(writer)));
    await this.watching;
    await allEnded([pause(LATE_WRITE_WATCH_MS, this.plan.run.signal), this.plan.whileWatched()]);
    // The engine reports the other writes, but takes a key that is gone for one that has expired.
    const { deleted } = await this.watch.read();
    if (deleted.length > 0) await this.reportLateWrites(deleted);
  }

  reportLateWrites(keys: readonly Buffer[]): Promise<void> {
    throw failed('late-write', `the target took writes to ${describeKeys(keys)} that Codis lacks, past the proxies`);
  }

  /** The slots' records go first, since to write them would keep clients waiting. The journal still decides the routes. */
  protected async check(writer: Writer): Promise<void> {
    const { cluster, scope } = this.plan;
    confirmClosed(writer.topology, scope.cutover);
    refuseIfReopened(writer.topology, await readResponsiveTables(cluster.remotes, writer.topology));
    refuseProblems(await checkRegistration(cluster, writer.topology));
    await this.checkLocked();
    await this.refuseWritesSoFar();
    await this.watch.begin();
    await writer.update((topology) => withFormerOwners(topology, scope.cutover));
  }

  /** A dashboard may be waiting for the lock, and the copy may go on. If this fails, `check` says so. */
  protected override async beforeRelease(writer: Writer): Promise<void> {
    if (!this.maySwitch) await closeSlots(this.plan.cluster, writer).catch(() => undefined);
  }

  protected async checkLocked(): Promise<void> {
    const { scope, sides } = this.plan;
    const [sources] = await Promise.all([scope.target.read(), this.confirmReceipts()]);
    if (sources === undefined) throw failed('sources-changed', 'slots have begun to move on the target');
    confirmSameSources(sides.sources, sources);
    refuseOtherDatabases(sides, scope, sources);
  }

  protected switched({ topology }: Writer): Topology {
    const { scope, sink } = this.plan;
    const copied = { match: scope.filter.patterns, complete: true, unconfirmed: sink.targetWatch.state };
    return withJournal(topology, { cutover: { ...(cutoverOf(topology) as Cutover), copy_back: copied, undone: true } });
  }

  protected async finishIfStored(writer: Writer, router: Router, hasPushed: boolean): Promise<boolean> {
    if (cutoverOf(writer.topology) !== undefined) return false;
    if (!hasPushed) await router.push(ALL_SLOTS);
    await finishReopening(this.plan.cluster, writer, router);
    return true;
  }

  /** Unless the proxies forward, whoever has written during the copy would go on after the switch back. */
  private async refuseWritesSoFar(): Promise<void> {
    const { scope } = this.plan;
    if (scope.cutover.forward !== undefined || !takesWholeTarget(scope)) return;
    const { written, deleted, areCounted } = await this.watch.read();
    // A feed can also name a stream that nobody has written.
    const changed = areCounted && written.length > 0 ? written : deleted;
    if (changed.length > 0) throw targetWritten(describeKeys(changed));
  }

  private async confirmReceipts(): Promise<void> {
    const { sides, receipt } = this.plan;
    if (receipt !== undefined) await allEnded(sides.sources.map((source) => confirmReceipts(sides, source, receipt)));
  }
}
