/**
 * Copies and compares expiry. It is copied as an absolute time, not as a TTL: a server adds a TTL to its own clock,
 * which makes the copy late by the time in transit, and overflows near 2^63. The times are bigints, since doubles lose
 * digits.
 */
import { asText } from '../../clients/resp.js';
import type { Argument, Reply } from '../../clients/resp.js';
import { millisecondsOf } from './server-traits.js';
import type { ClockOffset, ServerTraits } from './server-traits.js';

/** In milliseconds since 1970, by the source's clock. */
export type ExpireTime = bigint | 'never';

/** A time after this, some 35,000 years off, stands for "never". It is not shifted between clocks. */
const MAX_REAL_EXPIRE_TIME = 2n ** 50n;
const MAX_EXPIRE_TIME = 2n ** 63n - 1n;
const MAX_ATTEMPTS = 3;

/** Undefined if the key does not exist. The connection must give exact integers. */
export async function readExpireTime(
  call: (command: readonly Argument[]) => Promise<Reply>,
  { hasExpireTime }: ServerTraits,
  key: Buffer,
): Promise<ExpireTime | undefined> {
  if (hasExpireTime) return expireTimeOf(await call(['PEXPIRETIME', key]), 0);
  for (let attempt = 1; ; attempt++) {
    const [before, ttl, after] = await Promise.all([call(['TIME']), call(['PTTL', key]), call(['TIME'])]);
    const expireTime = expireTimeOf(ttl, millisecondsOf(after));
    const mayBeLate = typeof expireTime === 'bigint' && millisecondsOf(before) !== millisecondsOf(after);
    if (!mayBeLate || expireTime <= MAX_REAL_EXPIRE_TIME || attempt === MAX_ATTEMPTS) return expireTime;
  }
}

/**
 * What to add to an expire time so that the key has the same TTL on the destination. 0 if the clocks agree within their
 * error.
 */
export function clockShiftMs(source: ClockOffset, destination: ClockOffset): number {
  const shift = destination.aheadMs - source.aheadMs;
  return Math.abs(shift) <= source.errorMs + destination.errorMs ? 0 : Math.round(shift);
}

/** The argument of PEXPIREAT. */
export function shiftedExpireTime(expireTime: bigint, shiftMs: number): string {
  if (expireTime <= MAX_REAL_EXPIRE_TIME) return String(expireTime + BigInt(shiftMs));
  return String(expireTime < MAX_EXPIRE_TIME ? expireTime : MAX_EXPIRE_TIME);
}

function expireTimeOf(reply: Reply, countedFrom: number): ExpireTime | undefined {
  const milliseconds = BigInt(asText(reply));
  if (milliseconds === -1n) return 'never';
  return milliseconds < 0n ? undefined : milliseconds + BigInt(countedFrom);
}

/** Allows for the error in measuring both clocks when a key was copied, and for their drift since. */
const SLACK_MS = 1000;
/** A longer TTL stands for "never": it is copied unshifted, and a double holds it only roughly. */
const LONGEST_REAL_TTL_MS = 2 ** 49;
const FAR_FUTURE_SLACK_MS = 86_400_000;

/** How far apart two readings of PTTL may be, if both were taken after this moment of `performance.now()`. */
export function toleranceSince(start: number): number {
  return performance.now() - start + SLACK_MS;
}

/** TTLs are compared, and not expire times, since two servers' clocks may differ. */
export function sameTtl(first: number, second: number, toleranceMs: number): boolean {
  if (first < 0 || second < 0) return first === second;
  return Math.abs(first - second) <= (first > LONGEST_REAL_TTL_MS ? FAR_FUTURE_SLACK_MS : toleranceMs);
}

/** Whether the key is gone, or so close to expiry that a correct copy of it may be gone. */
export function isAboutToExpire(ttl: number, toleranceMs: number): boolean {
  return ttl !== -1 && ttl <= toleranceMs;
}
