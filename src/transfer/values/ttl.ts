/** Times to live are compared, and not deadlines, since two servers' clocks may differ. */

/** Allows for the error in measuring both clocks when a key was copied, and for their drift since. */
const SLACK_MS = 1000;
/** Past this a deadline is a marker, which is copied unshifted, and which a double holds only roughly. */
const LONGEST_REAL_TTL_MS = 2 ** 49;
const MARKER_SLACK_MS = 86_400_000;

/** How far apart two readings of PTTL may be, if both were taken after this moment of `performance.now()`. */
export function toleranceSince(start: number): number {
  return performance.now() - start + SLACK_MS;
}

export function sameTtl(first: number, second: number, toleranceMs: number): boolean {
  if (first < 0 || second < 0) return first === second;
  return Math.abs(first - second) <= (first > LONGEST_REAL_TTL_MS ? MARKER_SLACK_MS : toleranceMs);
}

/** Whether the key is gone, or so near its end that a true copy of it may be. */
export function isEnding(ttl: number, toleranceMs: number): boolean {
  return ttl !== -1 && ttl <= toleranceMs;
}
