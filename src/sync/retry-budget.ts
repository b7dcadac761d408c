/** Which failures a run survives by starting its transfer again, and how often. */
import { isReplyError } from '../clients/redis.js';
import type { ErrorCode } from '../model/error-codes.js';
import { hasCode } from '../model/errors.js';

const TRANSIENT_CODES: readonly ErrorCode[] = [
  'server-unreachable',
  'feed-broken',
  'server-flushed',
  'not-a-master',
  'failover-in-progress',
  'sources-changed',
  'target-changed',
  'coordinator-lost',
  'switch-not-stored',
];
/**
 * These are retried once, since a lasting cause shows again at once. Their transient causes are a script in a slot that
 * has just begun to move, and a DNS name that now leads to the target's new master.
 */
const RETRY_ONCE_CODES: readonly ErrorCode[] = ['unknown-write', 'target-replaced'];
/** Two minutes by default, which is several times what Sentinel or a cluster takes to replace a master. */
const OUTAGE_TIMEOUTS = 24;
const MIN_OUTAGE_MS = 30_000;
/** A copy that is cut short this often is never going to end. */
const MAX_RESTARTS = 10;
/** A copy that has followed the writes for this long is sound, and earlier failures no longer count. */
const STABLE_MS = 60_000;

export function isTransient(error: unknown): boolean {
  return (
    hasCode(error, ...TRANSIENT_CODES, ...RETRY_ONCE_CODES) ||
    isReplyError(error, /^(LOADING|BUSY|MASTERDOWN|CLUSTERDOWN|READONLY|UNBLOCKED|MOVED|ASK|TRYAGAIN)\b|non local key/)
  );
}

export class RetryBudget {
  private restarts = 0;
  private outageSince: number | undefined;
  private verifiedAt: number | undefined;
  private readonly seenOnce = new Set<string>();
  private readonly longestOutageMs: number;

  constructor(
    timeoutMs: number,
    private readonly now = (): number => performance.now(),
  ) {
    this.longestOutageMs = Math.max(MIN_OUTAGE_MS, timeoutMs * OUTAGE_TIMEOUTS);
  }

  /** For a failure that has ended a transfer. Throws it unless it is worth another. */
  spendRestart(error: unknown): void {
    if (this.now() - (this.verifiedAt ?? Infinity) > STABLE_MS) {
      this.restarts = 0;
      this.seenOnce.clear();
    }
    this.verifiedAt = undefined;
    if (++this.restarts > MAX_RESTARTS) throw error;
    this.spendWait(error);
  }

  /** For a failure that has cost no copy, as while a server is down. Throws it unless it is worth waiting out. */
  spendWait(error: unknown): void {
    if (!isTransient(error)) throw error;
    if (hasCode(error, ...RETRY_ONCE_CODES)) {
      if (this.seenOnce.has(error.code)) throw error;
      this.seenOnce.add(error.code);
    }
    if (this.now() - (this.outageSince ??= this.now()) > this.longestOutageMs) throw error;
  }

  /** Both sides and the coordinator have answered. */
  endOutage(): void {
    this.outageSince = undefined;
  }

  noteVerified(): void {
    this.verifiedAt ??= this.now();
  }
}
