/** What a cutover checks and stores at its switch. */
import type { Context } from '../clients/context.js';
import { refuseIfCutOver, withSlotsCutOver } from '../model/cutover.js';
import { failed, refused } from '../model/errors.js';
import { describeKeys } from '../model/keys.js';
import { allEnded } from '../model/stop.js';
import { cutoverOf, findGroup, MAX_GROUP_ID, withJournal } from '../model/topology.js';
import type { Cutover, CutoverReceipt, Topology } from '../model/topology.js';
import { confirmSameSources, readSources, unfinishedMoveError } from '../product/sources.js';
import type { SourceGroup } from '../product/sources.js';
import type { Router } from '../routing/router.js';
import { refuseProblems } from '../sync/findings.js';
import type { Endpoints } from '../sync/sides.js';
import type { Writer } from '../zk-store/store.js';
import { checkForward, checkProxies } from './check/switch.js';
import { copyFunctionsToTarget } from './functions.js';
import { writeReceipts } from './receipts.js';
import { finishSwitch, storeConfirmed } from './routes.js';
import { AllSlotsSwitch } from './switch.js';
import type { SwitchOptions } from './switch-requests.js';

export class CutoverSwitch extends AllSlotsSwitch {
  /** Set once the switch is stored. */
  cutover: Cutover | undefined;
  protected readonly unchanged = 'Codis serves as before';
  /** As read before the lock. */
  private sources: readonly SourceGroup[] = [];
  private receipt: CutoverReceipt | undefined;

  confirm(): Promise<void> {
    return this.lastWithLock((writer) => storeConfirmed(this.plan.cluster, writer, this.cutover as Cutover));
  }

  reportLateWrites(keys: readonly Buffer[]): Promise<void> {
    const message = `Codis took writes to ${describeKeys(keys)} that the target lacks`;
    throw failed('late-write', `${message}, past the proxies or through a broken lock`);
  }

  protected async check({ topology }: Writer, { forward }: SwitchOptions): Promise<void> {
    const { cluster, sides } = this.plan;
    refuseIfCutOver(topology, 'switch');
    const move = unfinishedMoveError(topology);
    if (move !== undefined) throw failed('sources-changed', move.message);
    this.sources = await confirmSources(cluster, topology, sides);
    refuseProblems(await checkProxies(cluster, topology, sides.sources));
    if (forward !== undefined) refuseProblems(await checkForward(cluster, topology, sides, forward));
    await copyFunctionsToTarget(cluster, sides);
  }

  /** The receipts follow the last keys, so a snapshot or a replica that has them has every key. */
  protected async checkLocked(topology: Topology): Promise<void> {
    const { cluster, sides, sink } = this.plan;
    const leaveReceipts = async (): Promise<void> => {
      const inUse = sides.databases.inUse(this.sources.map(({ info }) => info));
      const databases = inUse.map((database) => sides.databases.onTarget(database));
      const isWhole = sink.targetWatch.evictedKeys === 0;
      this.receipt = isWhole ? await writeReceipts(sides.target, databases, sink.comparison.extra > 0) : undefined;
    };
    await allEnded<unknown>([confirmSources(cluster, topology, sides), leaveReceipts()]);
  }

  /**
   * A dashboard reads only the slots' records, so they change with the journal where one transaction can hold both.
   * Elsewhere 1024 writes would keep the clients waiting for seconds, and `finishSwitch` makes them after the unlock.
   */
  protected switched({ topology, hasTransactions }: Writer, { forward }: SwitchOptions): Topology {
    const { sides, sink, strays } = this.plan;
    // Far from the ids that people use: a sentinel may still watch a removed group, and a proxy would follow it there.
    let group = MAX_GROUP_ID;
    while (findGroup(topology, group) !== undefined) group--;
    const cutover: Cutover = {
      target: sides.target.name,
      switched_at: new Date().toISOString(),
      ...(forward !== undefined && { forward: { group, address: forward } }),
      owners: sides.sources.map(({ group: id, slots }) => ({ group: id, slots })),
      unfinished: true,
      unconfirmed: sink.targetWatch.state,
      user: sides.target.access.url.user,
      database: sides.databases.chosen,
      copied_strays: strays.areCopied,
      receipt: this.receipt,
    };
    const stored = withJournal(topology, { cutover });
    return hasTransactions ? withSlotsCutOver(stored, cutover) : stored;
  }

  protected async finishIfStored(writer: Writer, router: Router, hasPushed: boolean): Promise<boolean> {
    this.cutover = cutoverOf(writer.topology);
    if (this.cutover !== undefined) await finishSwitch(this.plan.cluster, writer, router, hasPushed);
    return this.cutover !== undefined;
  }
}

/** Throws unless the masters that are followed are the ones that serve, and hold nothing that is left out unasked. */
async function confirmSources({ remotes }: Context, topology: Topology, endpoints: Endpoints): Promise<SourceGroup[]> {
  const sources = await readSources(remotes, topology);
  confirmSameSources(endpoints.sources, sources);
  const [database] = endpoints.databases.leftBehind(sources.map(({ info }) => info)).keys();
  if (database === undefined || endpoints.databases.chosen !== undefined) return sources;
  throw refused('other-databases', `database ${database} has keys now, and Redis Cluster has only database 0`, {
    hint: 'move them to database 0; or run the cutover again with --database 0, which leaves them on Codis',
  });
}
