/**
 * A key's expiry travels as a moment, not as a time to live: a server adds a time to live to its own clock, which makes
 * the copy late by the time in transit, and overflows near 2^63. Moments are big integers, since doubles lose digits.
 */
import { asText } from '../../clients/redis.js';
import type { Argument, Reply } from '../../clients/redis.js';
import { millisecondsOf } from './server-traits.js';
import type { Clock, ServerTraits } from './server-traits.js';

/** In milliseconds since 1970, by the source's clock. */
export type Deadline = bigint | 'never';

/** A moment after this, some 35,000 years off, is a marker that an application chose. No clock changes it. */
const LAST_REAL_MOMENT = 2n ** 50n;
const LAST_MOMENT = 2n ** 63n - 1n;
const MOST_READINGS = 3;

/** Undefined if the key does not exist. The connection must give exact integers. */
export async function readDeadline(
  call: (command: readonly Argument[]) => Promise<Reply>,
  { hasExpireTime }: ServerTraits,
  key: Buffer,
): Promise<Deadline | undefined> {
  if (hasExpireTime) return deadlineOf(await call(['PEXPIRETIME', key]), 0);
  for (let reading = 1; ; reading++) {
    const [before, ttl, after] = await Promise.all([call(['TIME']), call(['PTTL', key]), call(['TIME'])]);
    const deadline = deadlineOf(ttl, millisecondsOf(after));
    const mayBeLate = typeof deadline === 'bigint' && millisecondsOf(before) !== millisecondsOf(after);
    if (!mayBeLate || deadline <= LAST_REAL_MOMENT || reading === MOST_READINGS) return deadline;
  }
}

/** What to add to a moment so that the key has as long to live on the destination. Clocks that may agree do agree. */
export function clockShiftMs(source: Clock, destination: Clock): number {
  const shift = destination.aheadMs - source.aheadMs;
  return Math.abs(shift) <= source.errorMs + destination.errorMs ? 0 : Math.round(shift);
}

/** The argument of PEXPIREAT. */
export function shiftedDeadline(deadline: bigint, shiftMs: number): string {
  if (deadline <= LAST_REAL_MOMENT) return String(deadline + BigInt(shiftMs));
  return String(deadline < LAST_MOMENT ? deadline : LAST_MOMENT);
}

function deadlineOf(reply: Reply, countedFrom: number): Deadline | undefined {
  const milliseconds = BigInt(asText(reply));
  if (milliseconds === -1n) return 'never';
  return milliseconds < 0n ? undefined : milliseconds + BigInt(countedFrom);
}
