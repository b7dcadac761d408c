/**
 * The switch of a cutover: it waits for a request, and then takes all the slots at once. Storing the result is the
 * point of no return. Before it, any push reopens Codis, which has lost nothing; after it, no push can.
 */
import type { Context } from '../clients/context.js';
import { refuseIfCutOver, withSlotsCutOver } from '../model/cutover.js';
import type { SwitchResult } from '../model/cutover.js';
import { CodisError, failed, hasCode, refused } from '../model/errors.js';
import { describeKey, describeKeys } from '../model/keys.js';
import { formatDuration } from '../model/quantities.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded, pause } from '../model/stop.js';
import { cutoverOf, findGroup, MAX_GROUP_ID, withJournal } from '../model/topology.js';
import type { Cutover, Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { confirmSameSources, readSources, unfinishedMoveError } from '../product/sources.js';
import { Router } from '../routing/router.js';
import type { Run } from '../run/run.js';
import { refuseProblems } from '../sync/findings.js';
import { isTransient } from '../sync/retry-budget.js';
import type { Endpoints } from '../sync/sides.js';
import type { TargetSink } from '../sync/sink.js';
import type { SwitchParts, SyncSwitch } from '../sync/sync.js';
import type { CopyStatus, FailedWave, Wave } from '../transfer/interfaces.js';
import type { Writer } from '../zk-store/store.js';
import { checkForward, checkProxies } from './check/switch.js';
import { copyFunctionsToTarget } from './functions.js';
import { finishSwitch, storeConfirmed, takeProductLock, withProductLock, withRouter } from './routes.js';

export interface SwitchPlan extends SwitchParts<TargetSink> {
  readonly cluster: Cluster;
  readonly run: Run;
  readonly requests: SwitchRequests;
}

/** The product's lock, held from the first try at a request to the last. */
interface HeldLock {
  readonly writer: Writer;
  readonly router: Router;
  readonly request: PendingSwitch;
}

const REQUEST_POLL_MS = 50;
const MAX_TRIES = 10;
const BETWEEN_TRIES_MS = 300;
/** Shares of the longest hold. The rest is for the store and the pushes. */
const SHARE = { lock: 0.5, minForKeys: 0.2, maxForKeys: 0.5, checks: 0.25 };

export class CutoverSwitch implements SyncSwitch {
  /** Set once the switch is stored. */
  cutover: Cutover | undefined;
  /** From the first lock to the last new route. */
  heldMs = 0;
  /** From when the commit is sent, until it is known not to be stored. */
  maySwitch = false;
  private lock: HeldLock | undefined;
  private comparedAt: number | undefined;
  /** What has ended the last try before its commit. */
  private failure: Error | undefined;

  constructor(private readonly plan: SwitchPlan) {}

  get holdsLock(): boolean {
    return this.lock !== undefined;
  }

  nextSlots(remaining: readonly number[]): Promise<readonly number[]> {
    return Promise.resolve(remaining);
  }

  async nextWave(
    status: CopyStatus,
    signal: AbortSignal,
    last?: FailedWave,
  ): Promise<Wave | 'compare-again' | undefined> {
    const { plan } = this;
    const isReady = (): boolean => status.ready().length === ALL_SLOTS.length;
    if (last !== undefined) await this.forRequest(this.lock?.request, () => this.afterFailure(status, last, signal));
    // Slots that writes have overrun are compared again first.
    for (; isReady(); await pause(REQUEST_POLL_MS, signal)) {
      if (this.comparedAt === undefined) plan.onVerified(status);
      this.comparedAt ??= performance.now();
      const request = this.activeRequest;
      if (request !== this.lock?.request) await this.releaseLock();
      if (request === undefined) plan.run.meter.enter('follow');
      else if (this.comparedAt < request.madeAt) {
        plan.run.meter.enter('follow');
        plan.sink.forgetComparison();
        this.comparedAt = undefined;
        return 'compare-again';
      } else if (await this.forRequest(request, () => this.checkBeforeLock(request, signal))) {
        const { maxHoldMs } = request;
        return { slots: ALL_SLOTS, budgetMs: maxHoldMs * SHARE.maxForKeys, graceMs: maxHoldMs * SHARE.checks };
      }
    }
    await this.releaseLock();
    return undefined;
  }

  async whileLocked({ budgetMs }: Wave, work: (budgetMs: number) => Promise<void>): Promise<void> {
    const { lock } = this;
    if (lock === undefined || lock.request !== this.activeRequest) return this.releaseLock();
    const { maxHoldMs } = lock.request;
    const since = performance.now();
    let failure: Error | undefined;
    await lock.router
      .ifLockedWithin(ALL_SLOTS, maxHoldMs * SHARE.lock, () => {
        // The unlock is likely to take as long as the lock did.
        const pushesMs = 2 * (performance.now() - since);
        return work(Math.max(maxHoldMs * SHARE.minForKeys, budgetMs - pushesMs));
      })
      .catch((error: unknown) => (failure = error as Error));
    this.heldMs = Math.round(performance.now() - since);
    await this.finishTry(lock.writer, failure);
  }

  /** Whatever fails here is found again, and thrown, by the checks before the next try. */
  async prepare(): Promise<string | undefined> {
    const { cluster, sides, strays } = this.plan;
    const { router, writer } = this.lock as HeldLock;
    try {
      const objection = router.whyNotCommit(ALL_SLOTS);
      await allEnded<unknown>([objection, confirmSources(cluster, writer.topology, sides)]);
      refuseProblems(strays.problems);
      return await objection;
    } catch (error) {
      if (error instanceof CodisError) return error.message;
      throw error;
    }
  }

  /**
   * A dashboard reads only the slots' records, so they change with the journal where one transaction can hold both.
   * Elsewhere 1024 writes would keep the clients waiting for seconds, and `finishSwitch` makes them after the unlock.
   */
  commit(): Promise<void> {
    const { writer, router, request } = this.lock as HeldLock;
    const { target, sources } = this.plan.sides;
    // Far from the ids that people use: a sentinel may still watch a removed group, and a proxy would follow it there.
    let group = MAX_GROUP_ID;
    while (findGroup(writer.topology, group) !== undefined) group--;
    const cutover: Cutover = {
      target: target.name,
      switched_at: new Date().toISOString(),
      ...(request.forward !== undefined && { forward: { group, address: request.forward } }),
      owners: sources.map(({ group: id, slots }) => ({ group: id, slots })),
      unfinished: true,
      unconfirmed: this.plan.sink.targetWatch.state,
    };
    this.maySwitch = true;
    return router.store((topology) => {
      const stored = withJournal(topology, { cutover });
      return writer.hasTransactions ? withSlotsCutOver(stored, cutover) : stored;
    });
  }

  async confirm(): Promise<void> {
    const { cluster } = this.plan;
    const store = (writer: Writer): Promise<void> => storeConfirmed(cluster, writer, this.cutover as Cutover);
    await (this.lock === undefined ? withProductLock(cluster, store) : store(this.lock.writer));
    await this.releaseLock();
  }

  reportLateWrites(keys: readonly Buffer[]): Promise<void> {
    const message = `Codis took writes to ${describeKeys(keys)} that the target lacks`;
    throw failed('late-write', `${message}, past the proxies or through a broken lock`);
  }

  async releaseLock(): Promise<void> {
    const { lock } = this;
    this.lock = undefined;
    await lock?.writer.release();
  }

  private get activeRequest(): PendingSwitch | undefined {
    const { run, requests } = this.plan;
    return run.steering.heldFor === undefined ? requests.current : undefined;
  }

  /** Does all that can be done before the slots are locked. */
  private async checkBeforeLock(request: PendingSwitch, signal: AbortSignal): Promise<void> {
    const { cluster, run, sides, sink, strays } = this.plan;
    run.meter.enter('move');
    await sink.targetWatch.confirmStillMaster();
    // Before any client is held, so that under the lock only the last keys are waited for.
    await sink.waitForReplicas(signal);
    if (this.lock === undefined) {
      const writer = await takeProductLock(cluster);
      this.lock = { writer, router: new Router(cluster, writer), request };
    }
    const { writer } = this.lock;
    await checkSwitch(cluster, writer.topology, sides, request.forward);
    if (strays.problems.length > 0) await strays.refresh();
    refuseProblems(strays.problems);
    await copyFunctionsToTarget(cluster, sides);
    await writer.reserveJournal();
  }

  private async afterFailure(status: CopyStatus, { reason }: FailedWave, signal: AbortSignal): Promise<void> {
    const { failure, lock } = this;
    this.failure = undefined;
    const isLost = hasCode(failure, 'coordinator-lost');
    if (failure !== undefined && !isLost) throw failure;
    if (lock === undefined) return;
    const { request } = lock;
    const { maxHoldMs } = request;
    request.slowestKey = status.slowestKey(ALL_SLOTS)?.key ?? request.slowestKey;
    const name = request.slowestKey && describeKey(request.slowestKey);
    const cause = isLost ? 'the coordinator was lost' : reason;
    const obstacle = name === undefined || cause.includes(name) ? cause : `${cause}, and key ${name} travels whole`;
    if (++request.failedTries >= MAX_TRIES) {
      const message = `no switch in ${MAX_TRIES} tries of ${formatDuration(maxHoldMs)}: ${obstacle}; Codis serves as before`;
      throw failed('switch-too-slow', message, {
        hint: 'switch at a quieter time, or let clients wait longer, as with --max-hold 2s',
      });
    }
    this.plan.cluster.report.note(`not switched yet: ${obstacle}; Codis serves as before`);
    // Someone else may have had the product's lock meanwhile.
    if (isLost) await this.releaseLock();
    await pause(BETWEEN_TRIES_MS * request.failedTries, signal);
  }

  /** After a lost coordinator someone may have unlocked the proxies, so only what is stored counts. */
  private async finishTry(writer: Writer, error: Error | undefined): Promise<void> {
    const { cluster } = this.plan;
    // A commit that the next holder of the lock has fenced finds the metadata changed.
    const failure = hasCode(error, 'metadata-changed') ? failed('coordinator-lost', error.message) : error;
    const isLost = hasCode(failure, 'coordinator-lost');
    let hasPushed = failure === undefined;
    const finish = async (router: Router): Promise<void> => {
      const isCurrent = hasPushed;
      hasPushed = false;
      this.cutover = this.maySwitch ? cutoverOf(writer.topology) : undefined;
      if (this.cutover !== undefined) await finishSwitch(cluster, writer, router, isCurrent);
      else if (isLost) await router.push(ALL_SLOTS);
    };
    await withRouter(cluster, writer, finish, isLost ? failure : undefined);
    if (this.cutover !== undefined) return;
    this.failure = failure;
    if (!this.maySwitch) return;
    // The transfer has stopped following, since the commit might have been stored.
    this.maySwitch = false;
    throw isLost
      ? failed('switch-not-stored', 'the coordinator was lost before it stored the switch')
      : (failure as Error);
  }

  /**
   * Runs a step for a request, and says whether it succeeded. A failure rejects a `cutover switch`, and the run goes
   * on.
   */
  private async forRequest(request: PendingSwitch | undefined, step: () => Promise<void>): Promise<boolean> {
    try {
      await step();
      return true;
    } catch (error) {
      await this.releaseLock();
      const isOfRun = isTransient(error) || hasCode(error, 'interrupted', 'target-evicts', 'cut-over');
      if (request?.id === undefined || isOfRun) throw error;
      this.plan.requests.reject(request, error);
      return false;
    }
  }
}

async function checkSwitch(
  cluster: Cluster,
  topology: Topology,
  endpoints: Endpoints,
  forward: string | undefined,
): Promise<void> {
  refuseIfCutOver(topology, 'switch');
  const move = unfinishedMoveError(topology);
  if (move !== undefined) throw failed('sources-changed', move.message);
  await confirmSources(cluster, topology, endpoints);
  refuseProblems(await checkProxies(cluster, topology, endpoints.sources));
  if (forward !== undefined) refuseProblems(await checkForward(cluster, topology, endpoints, forward));
}

/** Throws unless the masters that are followed are the ones that serve, and hold nothing that is left out unasked. */
async function confirmSources({ remotes }: Context, topology: Topology, endpoints: Endpoints): Promise<void> {
  const sources = await readSources(remotes, topology);
  confirmSameSources(endpoints.sources, sources);
  const [database] = endpoints.databases.leftBehind(sources.map(({ info }) => info)).keys();
  if (database === undefined || endpoints.databases.chosen !== undefined) return;
  throw refused('other-databases', `database ${database} has keys now, and Redis Cluster has only database 0`, {
    hint: 'move them to database 0; or run the cutover again with --database 0, which leaves them on Codis',
  });
}

export interface SwitchOptions {
  readonly forward: string | undefined;
  readonly maxHoldMs: number;
}

export interface PendingSwitch extends SwitchOptions {
  /** Undefined for `--switch`. */
  readonly id: string | undefined;
  /** A comparison that ended before this moment does not count: the target may have been changed since. */
  readonly madeAt: number;
  failedTries: number;
  /** The last written value that was seen to need one long step. */
  slowestKey?: Buffer;
  resolve(result: SwitchResult): void;
  reject(error: unknown): void;
}

/** The requests to switch: `--switch`, and each `cutover switch` that waits for its answer. */
export class SwitchRequests {
  private all: PendingSwitch[] = [];

  /** `isWanted` says whether a request's author still waits. */
  constructor(private readonly isWanted: (id: string) => boolean) {}

  /** The newest request whose author still waits. */
  get current(): PendingSwitch | undefined {
    this.all = this.all.filter(({ id }) => id === undefined || this.isWanted(id));
    return this.all.at(-1);
  }

  add({ forward, maxHoldMs }: SwitchOptions, id?: string): Promise<SwitchResult> {
    return new Promise((resolve, reject) => {
      this.all.push({ forward, maxHoldMs, id, madeAt: performance.now(), failedTries: 0, resolve, reject });
    });
  }

  reject(request: PendingSwitch, error: unknown): void {
    this.all = this.all.filter((each) => each !== request);
    request.reject(error);
  }

  resolveAll(result: SwitchResult): void {
    for (const request of this.all.splice(0)) request.resolve(result);
  }

  rejectAll(error: unknown): void {
    for (const request of this.all.splice(0)) request.reject(error);
  }
}
