import { setTimeout as sleep } from 'node:timers/promises';

/** Polls until `probe` gives a truthy value, and returns it. A probe that throws is tried again. */
export async function waitFor<T>(probe: () => T | Promise<T>, timeoutMs = 60_000): Promise<NonNullable<T>> {
  const deadline = Date.now() + timeoutMs;
  for (let pauseMs = 5; ; pauseMs = Math.min(pauseMs * 2, 100)) {
    let cause: unknown;
    try {
      const value = await probe();
      if (value) return value;
    } catch (error) {
      cause = error;
    }
    if (Date.now() > deadline) throw new Error(`gave up waiting for ${probe}`, { cause });
    await sleep(pauseMs);
  }
}
