/** A cutover as a copy: every group is a source, the target is the sink, and the switch is on request. */
import { refuseIfCutOver } from '../model/cutover.js';
import type { Comparison, StrayChoice, SwitchResult } from '../model/cutover.js';
import { describeKey } from '../model/keys.js';
import { counted } from '../model/quantities.js';
import type { Pacing } from '../model/settings.js';
import type { Cutover } from '../model/topology.js';
import { Cluster } from '../product/cluster.js';
import { readSources, unfinishedMoveError } from '../product/sources.js';
import type { SourceGroup } from '../product/sources.js';
import { Run } from '../run/run.js';
import { markFollowed } from '../sync/existing-keys.js';
import { KeyCount } from '../sync/findings.js';
import { SeenScripts } from '../sync/scripts.js';
import { TargetSink } from '../sync/sink.js';
import { Sync } from '../sync/sync.js';
import { SyncThreads } from '../sync/threads.js';
import { Databases } from '../target/databases.js';
import { LedgerEviction } from '../target/ledger.js';
import type { TargetAccess } from '../target/node.js';
import type { CheckResult } from './check/index.js';
import { describeSwitch } from './control.js';
import { loadProduct, readCutoverRuns, recordsOf, refuseOtherRuns } from './records.js';
import type { SwitchRequests } from './switch-requests.js';
import { CutoverSwitch } from './switch-to-target.js';

export interface TransferOptions {
  readonly access: TargetAccess;
  readonly database: number | undefined;
  readonly strays: StrayChoice | undefined;
  readonly pacing: Pacing;
}

export class CutoverTransfer {
  readonly sync: Sync<TargetSink, CutoverSwitch>;
  private readonly repaired = new KeyCount();

  constructor(
    private readonly cluster: Cluster,
    private readonly run: Run,
    private readonly requests: SwitchRequests,
    { access, database, strays, pacing }: TransferOptions,
    { sources, isFirstCopy }: CheckResult,
  ) {
    const mayEvict = pacing.allowEviction === true;
    const ledgerEviction = new LedgerEviction(mayEvict);
    const scripts = new SeenScripts();
    this.sync = new Sync(cluster, run, {
      ...{ target: access, sources, isFirstCopy, strays, parallel: pacing.parallel },
      readSources: () => this.readSources(),
      async prepare(sources, target) {
        const endpoints = { sources, target, databases: Databases.choose(database, target), scripts };
        await markFollowed(endpoints);
        return endpoints;
      },
      makeSink(parts) {
        const threads = SyncThreads.ifWorthwhile(parts.context, parts.sides, mayEvict);
        return new TargetSink(parts.context, parts.sides, parts.strays, {
          ...parts,
          mayEvict,
          ledgerEviction,
          threads,
        });
      },
      makeSwitch: (parts) => new CutoverSwitch({ ...parts, cluster, run, requests }),
      onRepair: (key) => this.noteRepair(key),
      onVerified: (comparison) => this.noteVerified(comparison),
    });
  }

  async untilSwitched(): Promise<SwitchResult> {
    const { sink, strays, switcher, verified } = await this.sync.untilDone();
    const { report } = this.cluster;
    const { count, examples } = this.repaired;
    const { evictedKeys } = sink.targetWatch;
    if (evictedKeys > 0) report.warn(`the target evicted ${counted(evictedKeys, 'key')} meanwhile`);
    if (count > 0)
      report.warn(`someone changed ${counted(count, 'key')} on the target before the switch, and that was undone`);
    return {
      ...describeSwitch(switcher.cutover as Cutover, true),
      ...{ heldMs: switcher.heldMs, verified: verified ?? null, evicted: evictedKeys },
      ...{ repaired: { count, examples }, strays: strays.count },
    };
  }

  private async readSources(): Promise<readonly SourceGroup[] | undefined> {
    const { cluster } = this;
    const [topology, runs] = await Promise.all([loadProduct(cluster), readCutoverRuns(recordsOf(cluster))]);
    // Before any write: this process may have been frozen while another took over.
    refuseIfCutOver(topology, 'go on copying');
    refuseOtherRuns(runs, this.run.id);
    return unfinishedMoveError(topology) === undefined ? readSources(cluster.remotes, topology) : undefined;
  }

  private noteVerified({ compared }: Comparison): void {
    if (this.requests.current !== undefined) return;
    this.cluster.report.note(
      `copied and compared ${counted(compared, 'key')}, and following writes; next: codis-admin cutover switch`,
    );
  }

  /** An application may have moved to the target too early. */
  private noteRepair(key: Buffer): void {
    const named = this.repaired.examples.length;
    this.repaired.add([key]);
    if (this.repaired.examples.length === named) return;
    this.cluster.report.warn(`someone has changed key ${describeKey(key)} on the target; it gets Codis's value again`);
  }
}
