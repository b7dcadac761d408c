/**
 * Tells a lock holder that works from one that is frozen, or dead on another host. The coordinator takes many seconds
 * to notice, and a lock in a folder never lapses, while clients of the slots that it has locked wait.
 */
import { setTimeout } from 'node:timers/promises';
import type { LockOwner } from '../../model/lock-owner.js';
import { isLive } from '../../model/run.js';
import type { RunRecord } from '../../model/run.js';

/** What a holder that works keeps changing. */
export interface SignsOfLife {
  readonly lock: LockOwner | undefined;
  readonly runs: readonly RunRecord[];
  /** For each proxy that holds any, its locked slots as ranges. */
  readonly lockedSlots: readonly string[];
}

/** A run writes its record every second, and holds a slot locked for milliseconds. */
const STALL_MS = 3000;
const POLL_MS = 100;

export class HolderWatch {
  private last: { readonly signature: string; readonly since: number } | undefined;

  /** Waits only when there is cause for doubt, and remembers it, so that a repeated look does not wait again. */
  async isStalled(signs: SignsOfLife, readAgain: () => Promise<SignsOfLife>): Promise<boolean> {
    if (!isInDoubt(signs)) {
      this.last = undefined;
      return false;
    }
    const signature = signatureOf(signs);
    if (this.last?.signature !== signature) this.last = { signature, since: performance.now() };
    for (const { since } = this.last; performance.now() - since < STALL_MS;) {
      await setTimeout(POLL_MS);
      if (signatureOf(await readAgain()) !== signature) return false;
    }
    return true;
  }
}

/** The run of the lock's holder. A record that has been silent for long reads as ended, so its time counts too. */
export function runOfHolder({ lock, runs }: Omit<SignsOfLife, 'lockedSlots'>): RunRecord | undefined {
  const lockedAt = lock?.startedAt?.getTime() ?? Infinity;
  return runs.find((run) => run.pid === lock?.pid && (isLive(run) || Date.parse(run.updatedAt) >= lockedAt));
}

/** The record's age is by two clocks, so it is only a cause to watch. */
function isInDoubt(signs: SignsOfLife): boolean {
  if (signs.lock?.kind !== 'codis-admin' || signs.lock.alive === false) return false;
  const run = runOfHolder(signs);
  return signs.lockedSlots.length > 0 || (run !== undefined && Date.now() - Date.parse(run.updatedAt) > STALL_MS);
}

function signatureOf(signs: SignsOfLife): string {
  return JSON.stringify([signs.lock?.token, runOfHolder(signs)?.updatedAt, signs.lockedSlots]);
}
