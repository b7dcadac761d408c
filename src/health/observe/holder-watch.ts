/**
 * Tells a lock holder that works from one that is frozen, or dead on another host. The coordinator takes many seconds
 * to notice, and a lock in a folder never lapses, while clients of the slots that it has locked wait.
 */
import { setTimeout } from 'node:timers/promises';
import type { Remotes } from '../../clients/remotes.js';
import type { Observation } from '../../model/observation.js';
import type { Route } from '../../model/routes.js';
import { isLive } from '../../model/run.js';
import type { RunRecord } from '../../model/run.js';
import { lockedSlotsOf } from '../diagnose/routes.js';

type Seen = Pick<Observation, 'lock' | 'runs' | 'proxies'>;

/** A run writes its record every second, and holds a slot locked for milliseconds. */
const STALL_MS = 3000;
const POLL_MS = 100;

export class HolderWatch {
  private last: { readonly token: string; readonly signs: string; readonly since: number } | undefined;

  constructor(private readonly remotes: Remotes) {}

  /** Waits only when there is cause for doubt, and remembers it, so that a repeated look does not wait again. */
  async judge(seen: Seen, readRuns: () => Promise<RunRecord[]>): Promise<Pick<Observation, 'holderStalled' | 'runs'>> {
    const run = runOfHolder(seen);
    const holderStalled = await this.isStalled(seen, run, readRuns);
    return { holderStalled, runs: seen.runs.map((each) => (holderStalled && each === run ? asEnded(each) : each)) };
  }

  private async isStalled(
    { lock, proxies }: Seen,
    run: RunRecord | undefined,
    readRuns: () => Promise<RunRecord[]>,
  ): Promise<boolean> {
    const locking = proxies.flatMap((each) =>
      each.state === 'up' && each.routes.some(({ locked }) => locked) ? each : [],
    );
    // The record's age is by two clocks, so it is only a cause to watch.
    const isOld = run !== undefined && Date.now() - Date.parse(run.updatedAt) > STALL_MS;
    if (lock?.kind !== 'codis-admin' || lock.alive === false || (locking.length === 0 && !isOld)) {
      this.last = undefined;
      return false;
    }
    const { token } = lock;
    const signs = signsOfLife(
      run,
      locking.map(({ routes }) => routes),
    );
    if (this.last?.token !== token || this.last.signs !== signs) this.last = { token, signs, since: performance.now() };
    for (const { since } = this.last; performance.now() - since < STALL_MS;) {
      await setTimeout(POLL_MS);
      const reading = locking.map(({ proxy, routes }) =>
        this.remotes
          .proxy(proxy)
          .routes()
          .catch(() => routes),
      );
      const [runs, tables] = await Promise.all([readRuns(), Promise.all(reading)]);
      if (
        signsOfLife(
          runs.find(({ id }) => id === run?.id),
          tables,
        ) !== signs
      )
        return false;
    }
    return true;
  }
}

/** A record that has been silent for long reads as ended, so its time counts too. */
function runOfHolder({ lock, runs }: Seen): RunRecord | undefined {
  const lockedAt = lock?.startedAt?.getTime() ?? Infinity;
  return runs.find((run) => run.pid === lock?.pid && (isLive(run) || Date.parse(run.updatedAt) >= lockedAt));
}

/** What a holder that works keeps changing. */
function signsOfLife(run: RunRecord | undefined, tables: readonly (readonly Route[])[]): string {
  return JSON.stringify([run?.updatedAt, tables.map(lockedSlotsOf)]);
}

function asEnded(run: RunRecord): RunRecord {
  return isLive(run) ? { ...run, state: run.state === 'paused' ? 'stopped' : 'interrupted' } : run;
}
