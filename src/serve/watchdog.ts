/**
 * The watchdog of `serve`. Cached polls tell it when to repair; what to repair is decided again under the lock, from a
 * new observation.
 */
import { diagnose } from '../health/diagnose.js';
import { observeOnce } from '../health/observer.js';
import type { Change } from '../model/change.js';
import { messageOf, refused } from '../model/errors.js';
import type { Finding } from '../model/finding.js';
import { hasLiveWriter } from '../model/observation.js';
import type { Observation } from '../model/observation.js';
import type { Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { keepAllowedFixes } from '../repair/fixes.js';
import type { EditQueue } from './edit-queue.js';
import type { Log, PollResult, StatusCache } from './status-cache.js';

export const WATCHDOG_INTERVAL_MS = 200;

/** How long a component gets to answer just after a run has ended, while clients wait on its locks. */
const QUICK_TIMEOUT_MS = 1000;
/** A repair that keeps failing must not keep taking the lock, nor fill the history. */
const FIRST_RETRY_MS = 500;
const MAX_RETRY_MS = 120_000;

interface WatchdogOptions {
  readonly cluster: Cluster;
  readonly cache: StatusCache;
  readonly edits: EditQueue;
  readonly log: Log;
  /** Bounds each call of an observation. */
  readonly timeoutMs: number;
}

export class Watchdog {
  /** Whether a live run held the lock at the last tick. */
  private wasRunning = false;
  /** A poll that started before this may show what has been repaired since. */
  private repairedAtMs = 0;
  private lastReviewed: PollResult | undefined;
  private retry = { findingsKey: '', waitMs: 0, notBeforeMs: 0 };

  constructor(private readonly options: WatchdogOptions) {}

  /** Never throws. */
  async tick(): Promise<void> {
    const poll = this.options.cache.current;
    if (poll === undefined) return;
    // The status cache reports a coordinator that cannot be read.
    if (await this.hasRunLeftLocks(poll).catch(() => false)) await this.repair(['proxy-locked'], QUICK_TIMEOUT_MS);
    else if (poll !== this.lastReviewed && poll.startedAtMs > this.repairedAtMs) await this.review(poll);
  }

  /**
   * Whether a run has just ended with slots locked. The next poll would show it too, but a frozen server can delay that
   * by seconds.
   */
  private async hasRunLeftLocks({ seen: { recorded } }: PollResult): Promise<boolean> {
    const { store, remotes } = this.options.cluster;
    const owner = await store?.readLock(recorded.product);
    const isHeld = owner !== undefined && (owner.kind !== 'codis-admin' || owner.alive !== false);
    const hasEnded = this.wasRunning && !isHeld;
    this.wasRunning = isHeld && owner.kind === 'codis-admin';
    if (!hasEnded) return false;
    const tables = recorded.proxies.map((proxy) => remotes.proxy(proxy).routes());
    return anyWithin(
      tables.map(async (table) => (await table).some(({ locked }) => locked)),
      QUICK_TIMEOUT_MS,
    );
  }

  private async review(poll: PollResult): Promise<void> {
    this.lastReviewed = poll;
    const { seen, status } = poll;
    const repairable = repairableFindings(seen, status.findings);
    // The key covers every finding, so that the backoff restarts once whatever blocked the repair has changed.
    const findingsKey = repairable.length > 0 ? status.findings.map(({ code, address }) => [code, address]).join() : '';
    if (findingsKey !== this.retry.findingsKey) this.retry = { findingsKey, waitMs: FIRST_RETRY_MS, notBeforeMs: 0 };
    if (repairable.length === 0 || performance.now() < this.retry.notBeforeMs) return;
    const codes = repairable.map(({ code }) => code);
    const isRepaired = await this.repair(codes, this.options.timeoutMs);
    const waitMs = isRepaired ? FIRST_RETRY_MS : Math.min(MAX_RETRY_MS, this.retry.waitMs * 2);
    this.retry = { findingsKey, waitMs, notBeforeMs: performance.now() + this.retry.waitMs };
  }

  private async repair(codes: readonly RepairableCode[], timeoutMs: number): Promise<boolean> {
    const reason = reasonFor(codes);
    const { edits, cache, log, cluster } = this.options;
    try {
      const changes = await edits.run({
        reason,
        plan: (editing, topology) => planRepairs(editing, topology, timeoutMs),
      });
      return changes.length > 0;
    } catch (error) {
      if (!cluster.signal.aborted) log.warn(`${reason}, and it cannot be mended yet: ${messageOf(error)}`);
      return false;
    } finally {
      this.repairedAtMs = performance.now();
      void cache.refresh();
    }
  }
}

async function planRepairs(cluster: Cluster, topology: Topology, timeoutMs: number): Promise<readonly Change[]> {
  const seen = await observeOnce(cluster, { keys: 'misrouted', locked: topology }, timeoutMs);
  const { changes, skipped } = await keepAllowedFixes(cluster, topology, repairsFor(seen));
  const [first] = skipped;
  if (changes.length === 0 && first !== undefined) throw refused('repair-refused', first.reason);
  return changes;
}

/** True as soon as any answer is true. An answer that fails or is late counts as false. */
function anyWithin(answers: readonly Promise<boolean>[], timeoutMs: number): Promise<boolean> {
  return new Promise((resolve) => {
    setTimeout(() => resolve(false), timeoutMs).unref();
    const settled = answers.map(async (answer) => (await answer) && resolve(true));
    void Promise.allSettled(settled).then(() => resolve(false));
  });
}

/**
 * What the watchdog may repair, in order: clients wait on the first two. No repair moves or deletes a key, and every
 * route comes from the metadata.
 */
const REPAIR_REASONS = {
  'promotion-unfinished': 'a run ended in the middle of a promotion',
  'proxy-locked': 'a run ended with slots locked',
  'proxy-offline': 'a proxy is offline',
  'failover-unrecorded': 'Sentinel has replaced a master',
} as const satisfies Partial<Record<Finding['code'], string>>;

type RepairableCode = keyof typeof REPAIR_REASONS;

type RepairableFinding = Finding & { readonly code: RepairableCode };

function repairableFindings(seen: Observation, findings: readonly Finding[]): RepairableFinding[] {
  const { lock, holderStalled, recorded } = seen;
  // The lock of a dashboard, or of a frozen run, can be neither taken nor borrowed.
  if ((lock && lock.kind !== 'codis-admin') || holderStalled || recorded.corrupt.length > 0) return [];
  const clientsWait = !hasLiveWriter(seen) && findings.some(({ code }) => code === 'proxy-locked');
  const isDue = ({ code, running, fix, blocked }: Finding): boolean => {
    if (running || blocked !== undefined) return false;
    // Whether a resync is safe can depend on key counts, which are only read under the lock.
    if (code === 'proxy-offline') return true;
    if (code === 'proxy-locked') return clientsWait;
    // A promotion that stalls nobody is left for a person to finish or to turn back.
    return fix !== undefined && (code === 'failover-unrecorded' || clientsWait);
  };
  return Object.keys(REPAIR_REASONS)
    .flatMap((code) => findings.filter((finding): finding is RepairableFinding => finding.code === code))
    .filter(isDue);
}

function reasonFor(codes: readonly RepairableCode[]): string {
  return `watchdog: ${[...new Set(codes)].map((code) => REPAIR_REASONS[code]).join('; ')}`;
}

/** `seen` must have been observed under the lock, with `keys: 'misrouted'`. */
function repairsFor(seen: Observation): Change[] {
  return repairableFindings(seen, diagnose(withoutAsyncRoutes(seen))).flatMap(({ fix }) => fix ?? []);
}

/**
 * Where an async transfer may be in flight, `check --fix` resumes the move in place of a resync, and that moves keys.
 * A resync is safe too, as in `proxy resync`: an edit waits such transfers out before it pushes.
 */
function withoutAsyncRoutes(seen: Observation): Observation {
  const proxies = seen.proxies.map((proxy) =>
    proxy.state === 'up'
      ? { ...proxy, routes: proxy.routes.map((route) => ({ ...route, forward_method: undefined })) }
      : proxy,
  );
  return { ...seen, proxies };
}
