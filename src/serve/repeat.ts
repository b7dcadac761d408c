import { setTimeout } from 'node:timers/promises';

/** Runs `task`, which must not throw, after each pause until `signal` ends it. Two runs never overlap. */
export async function repeat(pauseMs: number, signal: AbortSignal, task: () => Promise<void> | void): Promise<void> {
  while (await setTimeout(pauseMs, true, { signal }).catch(() => false)) await task();
}
