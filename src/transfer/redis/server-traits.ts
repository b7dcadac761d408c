/** What a copy must know about a server before it reads from it or writes to it. */
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { asFields, asList, asNumber } from '../../clients/resp.js';
import type { Argument, Reply } from '../../clients/resp.js';

export const USUAL_LARGEST_VALUE = 512 * 1024 * 1024;
/** The settings that limit the size of one value in a command. The query buffer also holds what surrounds the value. */
const SIZE_LIMITS = [
  { setting: 'proto-max-bulk-len', defaultBytes: USUAL_LARGEST_VALUE, margin: 0 },
  { setting: 'client-query-buffer-limit', defaultBytes: 1024 * 1024 * 1024, margin: 32 * 1024 },
];
const CLOCK_SAMPLES = 3;
/** A key that does not exist, on which to try commands. It is never written. */
const ABSENT_KEY = 'codis-admin:probe:absent';

export interface ClockOffset {
  /** How far the server's clock is ahead of ours. */
  readonly aheadMs: number;
  /** By how much `aheadMs` can be wrong. */
  readonly errorMs: number;
}

export interface ServerTraits {
  readonly address: string;
  readonly roundTripMs: number;
  readonly clock: ClockOffset;
  /** The setting that limits a value most. */
  readonly sizeLimit: {
    readonly setting: string;
    readonly bytes: number;
    readonly largestValue: number;
    /** False where the server does not tell, and the usual limits are assumed. */
    readonly isKnown?: boolean;
  };
  readonly hasScripts: boolean;
  readonly hasMemoryUsage: boolean;
  readonly hasExpireTime: boolean;
}

/** Takes three round trips, and changes nothing. */
export async function readTraits(connection: RedisConnection): Promise<ServerTraits> {
  const [timing, script, memoryUsage, expireTime, sizeLimit] = await Promise.all([
    measureClock(connection),
    attempt(connection, ['EVAL', 'return 1', 0]),
    attempt(connection, ['MEMORY', 'USAGE', ABSENT_KEY]),
    attempt(connection, ['PEXPIRETIME', ABSENT_KEY]),
    readSizeLimit(connection),
  ]);
  return {
    address: connection.address,
    ...timing,
    sizeLimit,
    hasScripts: script !== undefined,
    hasMemoryUsage: memoryUsage !== undefined,
    hasExpireTime: expireTime !== undefined,
  };
}

export async function readSizeLimit(connection: RedisConnection): Promise<ServerTraits['sizeLimit']> {
  const limits = await Promise.all(
    SIZE_LIMITS.map(async ({ setting, defaultBytes, margin }) => {
      const reply = await attempt(connection, ['CONFIG', 'GET', setting]);
      const bytes = asNumber(asFields(reply).get(setting)) || defaultBytes;
      return { setting, bytes, largestValue: bytes - margin, isKnown: reply !== undefined };
    }),
  );
  return limits.reduce((lowest, limit) => (limit.largestValue < lowest.largestValue ? limit : lowest));
}

/** Undefined if the server refuses the command. */
function attempt(connection: RedisConnection, command: readonly Argument[]): Promise<Reply | undefined> {
  return connection.call(command).catch((error: unknown) => {
    // A cluster's node that redirects a command has it.
    if (isReplyError(error, /^(MOVED|ASK)/)) return null;
    if (isReplyError(error)) return undefined;
    throw error;
  });
}

/** Reads the reply of TIME. */
export function millisecondsOf(time: Reply | undefined): number {
  const [seconds, microseconds] = asList(time);
  return asNumber(seconds) * 1000 + Math.floor(asNumber(microseconds) / 1000);
}

async function measureClock(connection: RedisConnection): Promise<Pick<ServerTraits, 'clock' | 'roundTripMs'>> {
  let best = { roundTripMs: Infinity, clock: { aheadMs: 0, errorMs: Infinity } };
  for (let sample = 0; sample < CLOCK_SAMPLES; sample++) {
    const sentAt = performance.now();
    const serverTime = millisecondsOf(await connection.call(['TIME']));
    const roundTripMs = performance.now() - sentAt;
    // Both clocks are read in whole milliseconds.
    const clock = { aheadMs: serverTime - (Date.now() - roundTripMs / 2), errorMs: roundTripMs / 2 + 1 };
    if (roundTripMs < best.roundTripMs) best = { roundTripMs, clock };
  }
  return best;
}
