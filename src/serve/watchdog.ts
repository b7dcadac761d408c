/** Decides when to mend. What it mends is decided again under the lock, from a new observation. */
import type { Cluster } from '../edit/cluster.js';
import { observeOnce } from '../health/observe/observer.js';
import type { Change } from '../model/change.js';
import { messageOf, refused } from '../model/errors.js';
import type { Topology } from '../model/topology.js';
import { keepAllowedFixes } from '../repair/fixes.js';
import type { Edits } from './edits.js';
import type { Log } from './log.js';
import type { Lookout } from './lookout.js';
import type { Reading } from './reading.js';
import { concernsOf, reasonFor, repairsFor } from './repairs.js';
import type { Trouble } from './repairs.js';

export const PATROL_PAUSE_MS = 200;

/** How long a component gets to answer just after a run has ended, while clients wait on its locks. */
const GLANCE_TIMEOUT_MS = 1000;
/** A repair that keeps failing must not keep taking the lock, nor fill the history. */
const FIRST_RETRY_MS = 500;
const LONGEST_RETRY_MS = 120_000;

export interface WatchdogParts {
  readonly cluster: Cluster;
  readonly lookout: Lookout;
  readonly edits: Edits;
  readonly log: Log;
  /** Bounds each call of an observation. */
  readonly timeoutMs: number;
}

export class Watchdog {
  /** Whether a live run held the lock at the last patrol. */
  private wasRunning = false;
  /** A reading that began before this may show what has been mended since. */
  private mendedAtMs = 0;
  private handled: Reading | undefined;
  private retry = { situation: '', waitMs: 0, notBeforeMs: 0 };

  constructor(private readonly parts: WatchdogParts) {}

  /** Never throws. */
  async patrol(): Promise<void> {
    const reading = this.parts.lookout.current;
    if (reading === undefined) return;
    // The lookout reports a coordinator that cannot be read.
    if (await this.hasRunLeftLocks(reading).catch(() => false)) await this.mend(['proxy-locked'], GLANCE_TIMEOUT_MS);
    else if (reading !== this.handled && reading.begunAtMs > this.mendedAtMs) await this.review(reading);
  }

  /** The next observation would show it too, but a frozen server can hold that up for seconds. */
  private async hasRunLeftLocks({ seen: { recorded } }: Reading): Promise<boolean> {
    const { store, remotes } = this.parts.cluster;
    const owner = await store?.readLock(recorded.product);
    const isHeld = owner !== undefined && (owner.kind !== 'codis-admin' || owner.alive !== false);
    const hasEnded = this.wasRunning && !isHeld;
    this.wasRunning = isHeld && owner.kind === 'codis-admin';
    if (!hasEnded) return false;
    const tables = recorded.proxies.map((proxy) => remotes.proxy(proxy).routes());
    return anyWithin(
      tables.map(async (table) => (await table).some(({ locked }) => locked)),
      GLANCE_TIMEOUT_MS,
    );
  }

  private async review(reading: Reading): Promise<void> {
    this.handled = reading;
    const { seen, status } = reading;
    const concerns = concernsOf(seen, status.findings);
    // With every finding in it, so that the wait starts over once whatever stood in the way has changed.
    const situation = concerns.length > 0 ? status.findings.map(({ code, address }) => [code, address]).join() : '';
    if (situation !== this.retry.situation) this.retry = { situation, waitMs: FIRST_RETRY_MS, notBeforeMs: 0 };
    if (concerns.length === 0 || performance.now() < this.retry.notBeforeMs) return;
    const troubles = concerns.map(({ code }) => code);
    const isMended = await this.mend(troubles, this.parts.timeoutMs);
    const waitMs = isMended ? FIRST_RETRY_MS : Math.min(LONGEST_RETRY_MS, this.retry.waitMs * 2);
    this.retry = { situation, waitMs, notBeforeMs: performance.now() + this.retry.waitMs };
  }

  private async mend(troubles: readonly Trouble[], timeoutMs: number): Promise<boolean> {
    const reason = reasonFor(troubles);
    const { edits, lookout, log, cluster } = this.parts;
    try {
      const changes = await edits.make({
        reason,
        plan: (editing, topology) => planRepairs(editing, topology, timeoutMs),
      });
      return changes.length > 0;
    } catch (error) {
      if (!cluster.signal.aborted) log.warn(`${reason}, and it cannot be mended yet: ${messageOf(error)}`);
      return false;
    } finally {
      this.mendedAtMs = performance.now();
      void lookout.refresh();
    }
  }
}

async function planRepairs(cluster: Cluster, topology: Topology, timeoutMs: number): Promise<readonly Change[]> {
  const seen = await observeOnce(cluster, { keys: 'suspects', locked: topology }, timeoutMs);
  const { changes, skipped } = await keepAllowedFixes(cluster, topology, repairsFor(seen));
  const [first] = skipped;
  if (changes.length === 0 && first !== undefined) throw refused('repair-refused', first.reason);
  return changes;
}

/** True as soon as one answer is. One that fails or is late counts as false. */
function anyWithin(answers: readonly Promise<boolean>[], timeoutMs: number): Promise<boolean> {
  return new Promise((resolve) => {
    setTimeout(() => resolve(false), timeoutMs).unref();
    const heard = answers.map(async (answer) => (await answer) && resolve(true));
    void Promise.allSettled(heard).then(() => resolve(false));
  });
}
