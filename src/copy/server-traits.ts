/** What a copy must know about a server before it reads from it or writes to it. */
import { asFields, asList, asNumber, isReplyError } from '../remote/redis.js';
import type { Argument, RedisConnection, Reply } from '../remote/redis.js';

/** The settings that limit the size of one value in a command. The query buffer also holds what surrounds the value. */
const SIZE_LIMITS = [
  { setting: 'proto-max-bulk-len', usual: 512 * 1024 * 1024, margin: 0 },
  { setting: 'client-query-buffer-limit', usual: 1024 * 1024 * 1024, margin: 32 * 1024 },
];
const CLOCK_SAMPLES = 2;
/** Only read, so that a command is tried on a key that does not exist. */
const ABSENT_KEY = 'codis-admin:probe:absent';

export interface Clock {
  /** How far the server's clock is ahead of ours. */
  readonly aheadMs: number;
  /** By how much `aheadMs` can be wrong. */
  readonly errorMs: number;
}

export interface ServerTraits {
  readonly address: string;
  readonly roundTripMs: number;
  readonly clock: Clock;
  /** The setting that limits a value most. */
  readonly sizeLimit: { readonly setting: string; readonly bytes: number; readonly largestValue: number };
  readonly hasScripts: boolean;
  readonly hasMemoryUsage: boolean;
  readonly hasExpireTime: boolean;
}

/** Takes two round trips, and changes nothing. */
export async function readTraits(connection: RedisConnection): Promise<ServerTraits> {
  const attempt = (...command: Argument[]): Promise<Reply | undefined> =>
    connection.call(command).catch((error: unknown) => {
      // A cluster's node that redirects a command has it.
      if (isReplyError(error, /^(MOVED|ASK)/)) return null;
      if (isReplyError(error)) return undefined;
      throw error;
    });
  const [timing, script, memoryUsage, expireTime, ...settings] = await Promise.all([
    measureClock(connection),
    attempt('EVAL', 'return 1', 0),
    attempt('MEMORY', 'USAGE', ABSENT_KEY),
    attempt('PEXPIRETIME', ABSENT_KEY),
    ...SIZE_LIMITS.map(({ setting }) => attempt('CONFIG', 'GET', setting)),
  ]);
  const limits = SIZE_LIMITS.map(({ setting, usual, margin }, index) => {
    const bytes = asNumber(asFields(settings[index]).get(setting)) || usual;
    return { setting, bytes, largestValue: bytes - margin };
  });
  return {
    address: connection.address,
    ...timing,
    sizeLimit: limits.reduce((lowest, limit) => (limit.largestValue < lowest.largestValue ? limit : lowest)),
    hasScripts: script !== undefined,
    hasMemoryUsage: memoryUsage !== undefined,
    hasExpireTime: expireTime !== undefined,
  };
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
