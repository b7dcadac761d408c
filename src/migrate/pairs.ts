import { hasCode } from '../model/errors.js';
import type { Move } from '../model/topology.js';

/**
 * Runs moves in order, and side by side where they share no group. After a failure the others stop at their next
 * safe point, and this throws only when all have.
 */
export async function runDisjoint<Job extends Move>(
  moves: readonly Job[],
  limits: { readonly parallel: number; readonly signal: AbortSignal },
  run: (move: Job, signal: AbortSignal) => Promise<void>,
): Promise<void> {
  const failure = new AbortController();
  const signal = AbortSignal.any([limits.signal, failure.signal]);
  const waiting = new Set(moves);
  const running = new Map<Move, Promise<void>>();
  const errors: unknown[] = [];
  const isFree = (group: number): boolean =>
    ![...running.keys()].some(({ source, target }) => group === source || group === target);
  do {
    for (const move of waiting) {
      if (errors.length > 0 || running.size >= limits.parallel) break;
      if (!isFree(move.source) || !isFree(move.target)) continue;
      waiting.delete(move);
      const ended = run(move, signal).catch((error: unknown) => {
        errors.push(error);
        failure.abort();
      });
      running.set(
        move,
        ended.then(() => void running.delete(move)),
      );
    }
    if (running.size > 0) await Promise.race(running.values());
  } while (running.size > 0 || (waiting.size > 0 && errors.length === 0));
  // A lost coordinator comes first: that pair may have left slots locked, which only a recovery unlocks.
  if (errors.length > 0) throw errors.find((error) => hasCode(error, 'coordinator-lost')) ?? errors[0];
}
