/**
 * The switch of a backup: one short lock of all slots, which makes the file one moment across the groups. No route
 * changes, so a broken lock costs only a try.
 */
import { failed, refused } from '../model/errors.js';
import { describeKey } from '../model/keys.js';
import { formatDuration } from '../model/quantities.js';
import { ALL_SLOTS } from '../model/slots.js';
import { pause } from '../model/stop.js';
import type { Cluster } from '../product/cluster.js';
import type { SourceGroup } from '../product/sources.js';
import type { Router } from '../routing/router.js';
import type { Strays } from '../sync/strays.js';
import type { CopyStatus, FailedWave, Switch, Wave } from '../transfer/interfaces.js';
import { confirmSources, lockSources } from './attempts.js';
import type { FileSink } from './file-sink.js';
import { inspectProxies } from './product-lock.js';
import type { ProductLock } from './product-lock.js';

export interface MomentPlan {
  readonly cluster: Cluster;
  readonly sources: readonly SourceGroup[];
  readonly sink: FileSink;
  readonly strays: Strays;
  readonly maxHoldMs: number;
}

const MAX_TRIES = 30;
const BETWEEN_TRIES_MS = 100;
/** Shares of the longest hold. The rest is for the pushes. */
const SHARE = { lock: 0.4, minForKeys: 0.2, maxForKeys: 0.7, checks: 0.2 };

export class Moment implements Switch {
  /** Set once the file has every key as it was then. */
  at: Date | undefined;
  /** Of the longest try, from the lock to the unlock. */
  heldMs = 0;
  /** How many keys the last scan went through. */
  keys = 0;
  private held: { readonly lock: ProductLock; readonly router: Router } | undefined;
  private failedTries = 0;

  constructor(private readonly plan: MomentPlan) {}

  get holdsLock(): boolean {
    return this.held !== undefined;
  }

  nextSlots(remaining: readonly number[]): Promise<readonly number[]> {
    return Promise.resolve(remaining);
  }

  async nextWave(status: CopyStatus, signal: AbortSignal, last?: FailedWave): Promise<Wave | undefined> {
    const { cluster, sources, strays, maxHoldMs } = this.plan;
    await this.releaseLock();
    if (status.ready().length < ALL_SLOTS.length) return undefined;
    if (last !== undefined) await this.afterFailure(status, last, signal);
    this.keys = status.compared();
    if (strays.problems.length > 0) await strays.refresh();
    refuseClashes(strays);
    const lock = await lockSources(cluster, sources);
    try {
      const { proxies } = await inspectProxies(cluster, lock.topology, sources);
      this.held = { lock, router: await lock.routerFor(proxies) };
    } catch (error) {
      await lock.release();
      throw error;
    }
    return { slots: ALL_SLOTS, budgetMs: maxHoldMs * SHARE.maxForKeys, graceMs: maxHoldMs * SHARE.checks };
  }

  async whileLocked({ budgetMs }: Wave, work: (budgetMs: number) => Promise<void>): Promise<void> {
    const { sink, maxHoldMs } = this.plan;
    const { held } = this;
    if (held === undefined) return;
    const since = performance.now();
    sink.isLocked = true;
    try {
      await held.router.ifLockedWithin(ALL_SLOTS, maxHoldMs * SHARE.lock, () => {
        // The unlock is likely to take as long as the lock did.
        const pushesMs = 2 * (performance.now() - since);
        return work(Math.max(maxHoldMs * SHARE.minForKeys, budgetMs - pushesMs));
      });
    } finally {
      sink.isLocked = false;
    }
    this.heldMs = Math.max(this.heldMs, Math.round(performance.now() - since));
  }

  /** The feeds show a write that gets past the lock, but cannot tell a deletion from an expiry. */
  async prepare(): Promise<string | undefined> {
    const unlocked = await this.held?.router.findUnlockedProxy(ALL_SLOTS);
    if (unlocked !== undefined) return `someone else has unlocked the slots on proxy ${unlocked}`;
    return this.plan.strays.problems.length > 0 ? 'two groups have a key of the same name' : undefined;
  }

  commit(): Promise<void> {
    this.at = new Date();
    return Promise.resolve();
  }

  /** A dashboard or Sentinel may have changed a route under the lock. */
  async confirm(): Promise<void> {
    await confirmSources(this.plan.cluster, this.plan.sources);
  }

  /** They came after the moment. */
  reportLateWrites(): Promise<void> {
    return Promise.resolve();
  }

  async releaseLock(): Promise<void> {
    const { held } = this;
    this.held = undefined;
    await held?.lock.release();
  }

  private async afterFailure(status: CopyStatus, { reason }: FailedWave, signal: AbortSignal): Promise<void> {
    const { cluster, maxHoldMs } = this.plan;
    const slowest = status.slowestKey(ALL_SLOTS)?.key;
    const name = slowest && describeKey(slowest);
    const obstacle =
      name === undefined || reason.includes(name) ? reason : `${reason}, and key ${name} is rewritten as a whole`;
    if (++this.failedTries >= MAX_TRIES) {
      throw failed('switch-too-slow', `no backup in ${MAX_TRIES} locks of ${formatDuration(maxHoldMs)}: ${obstacle}`, {
        hint: 'run it at a quieter time, or let clients wait longer, as with --max-hold 1s',
      });
    }
    cluster.report.note(`not finished yet: ${obstacle}`);
    await pause(BETWEEN_TRIES_MS * this.failedTries, signal);
  }
}

export function refuseClashes(strays: Strays): void {
  const [problem] = strays.problems;
  if (problem === undefined) return;
  const examples = problem.examples?.length ? ` (such as ${problem.examples.join(', ')})` : '';
  throw refused(problem.code, problem.message.replace('the target', 'a backup') + examples, {
    hint: "codis-admin key strays lists them; --strays leave takes only the keys on their slots' owners",
  });
}
