/** Waiting and cancellation. The signal is the one that SIGINT and SIGTERM abort. */
import { setTimeout } from 'node:timers/promises';
import { CodisError } from './errors.js';

/** Call only where stopping is safe: never while a slot is locked. */
export function throwIfStopped(signal: AbortSignal): void {
  if (signal.aborted) throw new CodisError('interrupted', 'interrupted', `stopped by ${String(signal.reason)}`);
}

/** Waits, but stops at once on a signal. */
export async function pause(milliseconds: number, signal: AbortSignal): Promise<void> {
  await setTimeout(milliseconds, undefined, { signal }).catch(() => undefined);
  throwIfStopped(signal);
}

/** Like `Promise.all`, but lets every task end first, so that none is still acting when the caller cleans up. */
export async function allEnded<T>(tasks: readonly Promise<T>[]): Promise<T[]> {
  await Promise.allSettled(tasks);
  return Promise.all(tasks);
}

/** Whether the task settles in that time. It keeps running either way. */
export async function endsWithin(task: Promise<unknown>, milliseconds: number): Promise<boolean> {
  const ended = Promise.allSettled([task]).then(() => true);
  return Promise.race([ended, setTimeout(milliseconds, false, { ref: false })]);
}

/** For work that leaves nothing to clean up, such as a read: a signal need not wait for it. */
export async function untilStopped<T>(work: Promise<T>, signal: AbortSignal): Promise<T> {
  throwIfStopped(signal);
  await new Promise<void>((resolve) => {
    const end = (): void => {
      signal.removeEventListener('abort', end);
      resolve();
    };
    signal.addEventListener('abort', end);
    work.then(end, end);
  });
  throwIfStopped(signal);
  return work;
}
