import { hasCode } from '../model/errors.js';
import type { Move } from '../model/topology.js';

/** Moves that are run as one. */
interface Bundle {
  readonly moves: readonly Move[];
}

/**
 * Runs bundles in order, and side by side where they share no group. After a failure the others stop at their next
 * safe point, and this throws only when all have.
 */
export async function runDisjoint<Job extends Bundle>(
  bundles: readonly Job[],
  limits: { readonly parallel: number; readonly signal: AbortSignal },
  run: (bundle: Job, signal: AbortSignal) => Promise<void>,
): Promise<void> {
  const failure = new AbortController();
  const signal = AbortSignal.any([limits.signal, failure.signal]);
  const waiting = new Set(bundles);
  const running = new Map<Job, Promise<void>>();
  const errors: unknown[] = [];
  const groupsOf = ({ moves }: Job): number[] => moves.flatMap(({ source, target }) => [source, target]);
  const isBusy = (group: number): boolean => [...running.keys()].flatMap(groupsOf).includes(group);
  do {
    for (const bundle of waiting) {
      if (errors.length > 0 || running.size >= limits.parallel) break;
      if (groupsOf(bundle).some(isBusy)) continue;
      waiting.delete(bundle);
      const ended = run(bundle, signal).catch((error: unknown) => {
        errors.push(error);
        failure.abort();
      });
      running.set(
        bundle,
        ended.then(() => void running.delete(bundle)),
      );
    }
    if (running.size > 0) await Promise.race(running.values());
  } while (running.size > 0 || (waiting.size > 0 && errors.length === 0));
  // A lost coordinator comes first: that pair may have left slots locked, which only a recovery unlocks.
  if (errors.length > 0) throw errors.find((error) => hasCode(error, 'coordinator-lost')) ?? errors[0];
}
