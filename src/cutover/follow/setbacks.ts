/** Which failures a run rides out by copying again, and for how long. */
import { hasCode } from '../../model/errors.js';
import { isReplyError } from '../../remote/redis.js';

const PASSING = (
  'server-unreachable feed-broken server-flushed not-a-master failover-in-progress sources-changed ' +
  'target-changed target-resharded coordinator-lost'
).split(' ');
/** Two minutes by default, which is several times what Sentinel or a cluster takes to replace a master. */
const PATIENCE_TIMEOUTS = 24;
const LEAST_PATIENCE_MS = 30_000;
/** A copy that is cut short this often is never going to end. */
const MOST_SPELLS = 10;

export function isPassing(error: unknown): boolean {
  return (
    hasCode(error, ...PASSING) || isReplyError(error, /^(LOADING|BUSY|MASTERDOWN|CLUSTERDOWN|READONLY|UNBLOCKED)\b/)
  );
}

export class Setbacks {
  /** A paused run copies nothing, so its log of written keys may overflow through no fault of the servers. */
  wasPaused = false;
  private spell = { since: -Infinity, lastAt: -Infinity };
  private spells = 0;
  private unknownWrite: unknown;
  private readonly patienceMs: number;

  constructor(timeoutMs: number) {
    this.patienceMs = Math.max(LEAST_PATIENCE_MS, timeoutMs * PATIENCE_TIMEOUTS);
  }

  /** Throws the error unless it is worth another try. */
  tolerate(error: unknown): void {
    if (hasCode(error, 'move-stalled') && this.wasPaused) return;
    // A script in a slot that has just begun to move causes this. Any other cause will show again.
    if (hasCode(error, 'unknown-write') && error === (this.unknownWrite ??= error)) return;
    if (!isPassing(error)) throw error;
    // Neither costs a copy, and either may last for hours.
    if (hasCode(error, 'target-resharded', 'sources-changed')) return;
    const now = performance.now();
    const isNew = now - this.spell.lastAt > this.patienceMs / 2;
    this.spell = { since: isNew ? now : this.spell.since, lastAt: now };
    if (isNew) this.spells++;
    if (now - this.spell.since > this.patienceMs || this.spells > MOST_SPELLS) throw error;
  }

  /** The copy has been verified. */
  clear(): void {
    [this.wasPaused, this.spells, this.unknownWrite] = [false, 0, undefined];
    this.spell = { since: -Infinity, lastAt: -Infinity };
  }
}
