/**
 * Detects a lock holder that is frozen, or dead on another host. The coordinator takes many seconds to notice, and a
 * filesystem lock never expires, while clients of the slots that the holder has locked wait.
 */
import { setTimeout } from 'node:timers/promises';
import type { Remotes } from '../clients/remotes.js';
import type { Observation } from '../model/observation.js';
import type { Route } from '../model/routes.js';
import { isLive } from '../model/run.js';
import type { RunRecord } from '../model/run.js';
import { lockedSlotsOf } from './route-drift.js';

type LockActivity = Pick<Observation, 'lock' | 'runs' | 'proxies'>;

/** A run writes its record every second, and holds a slot locked for milliseconds. */
const STALL_MS = 3000;
const POLL_MS = 100;

export class StallDetector {
  private last: { readonly token: string; readonly fingerprint: string; readonly since: number } | undefined;

  constructor(private readonly remotes: Remotes) {}

  /**
   * Watches the holder only if it looks stalled, and remembers since when, so that the next observation does not wait
   * again.
   */
  async check(
    seen: LockActivity,
    readRuns: () => Promise<RunRecord[]>,
  ): Promise<Pick<Observation, 'holderStalled' | 'runs'>> {
    const run = runOfHolder(seen);
    const holderStalled = await this.isStalled(seen, run, readRuns);
    return { holderStalled, runs: seen.runs.map((each) => (holderStalled && each === run ? asEnded(each) : each)) };
  }

  private async isStalled(
    { lock, proxies }: LockActivity,
    run: RunRecord | undefined,
    readRuns: () => Promise<RunRecord[]>,
  ): Promise<boolean> {
    const locking = proxies.flatMap((each) =>
      each.state === 'up' && each.routes.some(({ locked }) => locked) ? each : [],
    );
    // The record's age compares two hosts' clocks, so it is only a reason to watch, and no proof.
    const isOld = run !== undefined && Date.now() - Date.parse(run.updatedAt) > STALL_MS;
    if (lock?.kind !== 'codis-admin' || lock.alive === false || (locking.length === 0 && !isOld)) {
      this.last = undefined;
      return false;
    }
    const { token } = lock;
    const fingerprint = activityFingerprint(
      run,
      locking.map(({ routes }) => routes),
    );
    if (this.last?.token !== token || this.last.fingerprint !== fingerprint)
      this.last = { token, fingerprint, since: performance.now() };
    for (const { since } = this.last; performance.now() - since < STALL_MS;) {
      await setTimeout(POLL_MS);
      const pendingTables = locking.map(({ proxy, routes }) =>
        this.remotes
          .proxy(proxy)
          .routes()
          .catch(() => routes),
      );
      const [runs, tables] = await Promise.all([readRuns(), Promise.all(pendingTables)]);
      if (
        activityFingerprint(
          runs.find(({ id }) => id === run?.id),
          tables,
        ) !== fingerprint
      )
        return false;
    }
    return true;
  }
}

/** A record that has not been updated for long reads as ended, so one updated since the lock was taken counts too. */
function runOfHolder({ lock, runs }: LockActivity): RunRecord | undefined {
  const lockedAt = lock?.startedAt?.getTime() ?? Infinity;
  return runs.find((run) => run.pid === lock?.pid && (isLive(run) || Date.parse(run.updatedAt) >= lockedAt));
}

/** What a holder that works keeps changing. */
function activityFingerprint(run: RunRecord | undefined, tables: readonly (readonly Route[])[]): string {
  return JSON.stringify([run?.updatedAt, tables.map(lockedSlotsOf)]);
}

function asEnded(run: RunRecord): RunRecord {
  return isLive(run) ? { ...run, state: run.state === 'paused' ? 'stopped' : 'interrupted' } : run;
}
