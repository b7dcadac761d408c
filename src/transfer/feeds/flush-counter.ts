/** Notices flushes by a server's counts of commands, which take in scripts and renamed commands. */
import type { RedisConnection } from '../../clients/redis.js';
import { readInfo } from '../../clients/server-info.js';
import { sum } from '../../model/quantities.js';

export const FLUSHES = ['flushall', 'flushdb', 'swapdb', 'slotsdel'];

/** How often the server has run a command, by its name in small letters. */
export type Calls = (command: string) => number;

/**
 * Gives a function that says whether a flush has run since it was last called. It misses one that CONFIG RESETSTAT
 * follows before the next call.
 */
export async function startFlushCounter(connection: RedisConnection): Promise<() => Promise<boolean>> {
  let last = await readCalls(connection);
  return async () => {
    const now = await readCalls(connection);
    const before = last;
    last = now;
    return hasFlushed(before, now);
  };
}

export function hasFlushed(before: Calls, now: Calls): boolean {
  return FLUSHES.some((name) => now(name) > 0 && (wereReset(before, now) || now(name) !== before(name)));
}

/** Each reading is itself a call of INFO, so that count stops growing only through a reset. */
export function wereReset(before: Calls, now: Calls): boolean {
  return now('info') <= before('info');
}

/** Since the server started, or its counts were reset. */
export async function countFlushes(connection: RedisConnection): Promise<number> {
  return sum(FLUSHES.map(await readCalls(connection)));
}

export async function readCalls(connection: RedisConnection): Promise<Calls> {
  const { fields } = await readInfo(connection, 'commandstats');
  return (command) => Number(/^calls=(\d+)/.exec(fields.get(`cmdstat_${command}`) ?? '')?.[1] ?? 0);
}
