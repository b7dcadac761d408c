/**
 * The switch of a cutover or its undo: it waits for a request, and then takes all the slots at once. Storing the result
 * is the point of no return. Before it, any push reopens the source, which has lost nothing; after it, no push can.
 */
import { CodisError, failed, hasCode } from '../model/errors.js';
import { describeKey } from '../model/keys.js';
import { formatDuration } from '../model/quantities.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded, pause } from '../model/stop.js';
import type { Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { Router } from '../routing/router.js';
import type { Run } from '../run/run.js';
import { refuseProblems } from '../sync/findings.js';
import { isTransient } from '../sync/retry-budget.js';
import type { TargetSink } from '../sync/sink.js';
import type { SwitchParts, SyncSwitch } from '../sync/sync.js';
import type { CopyStatus, FailedWave, Wave } from '../transfer/interfaces.js';
import type { Writer } from '../zk-store/store.js';
import { takeProductLock, withProductLock, withRouter } from './routes.js';
import type { PendingSwitch, SwitchOptions, SwitchRequests } from './switch-requests.js';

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

export abstract class AllSlotsSwitch<P extends SwitchPlan = SwitchPlan> implements SyncSwitch {
  /** From the first lock to the last new route. */
  heldMs = 0;
  /** From when the commit is sent, until it is known not to be stored. */
  maySwitch = false;
  private lock: HeldLock | undefined;
  private comparedAt: number | undefined;
  /** What has ended the last try before its commit. */
  private failure: Error | undefined;

  /** Says who serves after a try that has failed. */
  protected abstract readonly unchanged: string;

  constructor(protected readonly plan: P) {}

  abstract confirm(): Promise<void>;
  abstract reportLateWrites(keys: readonly Buffer[]): Promise<void>;
  /** With the product's lock, before any client is held. */
  protected abstract check(writer: Writer, request: SwitchOptions): Promise<void>;
  /** With the slots locked, after the last key. */
  protected abstract checkLocked(topology: Topology): Promise<void>;
  /** The metadata that the commit stores. */
  protected abstract switched(writer: Writer, request: SwitchOptions): Topology;
  /** Runs while the product's lock is still held. It must not fail. */
  protected beforeRelease?(writer: Writer): Promise<void>;
  /** Says whether the commit is stored, and if so does all that comes after it. */
  protected abstract finishIfStored(writer: Writer, router: Router, hasPushed: boolean): Promise<boolean>;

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
    const { router, writer } = this.lock as HeldLock;
    try {
      const objection = router.whyNotCommit(ALL_SLOTS);
      await allEnded<unknown>([objection, this.checkLocked(writer.topology)]);
      refuseProblems(this.plan.strays.problems);
      return await objection;
    } catch (error) {
      if (error instanceof CodisError) return error.message;
      throw error;
    }
  }

  commit(): Promise<void> {
    const { writer, router, request } = this.lock as HeldLock;
    const topology = this.switched(writer, request);
    this.maySwitch = true;
    return router.store(() => topology);
  }

  async releaseLock(): Promise<void> {
    const { lock } = this;
    if (lock === undefined) return;
    this.lock = undefined;
    await this.beforeRelease?.(lock.writer);
    await lock.writer.release();
  }

  /** Runs the last step under the product's lock, and releases that. */
  protected async lastWithLock(step: (writer: Writer) => Promise<void>): Promise<void> {
    await (this.lock === undefined ? withProductLock(this.plan.cluster, step) : step(this.lock.writer));
    await this.releaseLock();
  }

  private get activeRequest(): PendingSwitch | undefined {
    const { run, requests } = this.plan;
    return run.steering.heldFor === undefined ? requests.current : undefined;
  }

  /** Does all that can be done before the slots are locked. */
  private async checkBeforeLock(request: PendingSwitch, signal: AbortSignal): Promise<void> {
    const { cluster, run, sink } = this.plan;
    run.meter.enter('move');
    await sink.targetWatch.confirmStillMaster();
    // Before any client is held, so that under the lock only the last keys are waited for.
    await sink.waitForReplicas(signal);
    if (this.lock === undefined) {
      const writer = await takeProductLock(cluster);
      this.lock = { writer, router: new Router(cluster, writer), request };
    }
    const { writer } = this.lock;
    await this.plan.confirmNoStrays();
    await this.check(writer, request);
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
      const message = `no switch in ${MAX_TRIES} tries of ${formatDuration(maxHoldMs)}: ${obstacle}; ${this.unchanged}`;
      throw failed('switch-too-slow', message, {
        hint: 'switch at a quieter time, or let clients wait longer, as with --max-hold 2s',
      });
    }
    this.plan.cluster.report.note(`not switched yet: ${obstacle}; ${this.unchanged}`);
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
    let [hasPushed, isStored] = [failure === undefined, false];
    const finish = async (router: Router): Promise<void> => {
      const isCurrent = hasPushed;
      hasPushed = false;
      isStored = this.maySwitch && (await this.finishIfStored(writer, router, isCurrent));
      if (!isStored && isLost) await router.push(ALL_SLOTS);
    };
    await withRouter(cluster, writer, finish, isLost ? failure : undefined);
    if (isStored) return;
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
