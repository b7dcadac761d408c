import { setImmediate as tick } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { runDisjoint } from '../../src/migrate/move.js';
import { failed } from '../../src/model/errors.js';

const pair = (source: number, target: number) => ({ source, target, moves: [{ source, target, slots: [] }] });
const signal = new AbortController().signal;

async function overlaps(moves: ReturnType<typeof pair>[], parallel: number) {
  const running = new Set<string>();
  const seen: string[] = [];
  await runDisjoint(moves, { parallel, signal }, async ({ source, target }) => {
    seen.push([...running.add(`${source}>${target}`)].join(' '));
    await tick();
    running.delete(`${source}>${target}`);
  });
  return seen;
}

it('runs pairs side by side only where they share no group, up to --parallel', async () => {
  const moves = [pair(1, 3), pair(1, 4), pair(2, 4)];
  expect((await overlaps(moves, 4)).slice(0, 2)).toEqual(['1>3', '1>3 2>4']);
  expect((await overlaps(moves, 4))[2]).toBe('1>4');
  expect(await overlaps(moves, 1)).toEqual(['1>3', '1>4', '2>4']);
});

it('after a failure stops the others, waits for them, and reports a lost coordinator first', async () => {
  const started: number[] = [];
  const run = runDisjoint([pair(1, 2), pair(3, 4), pair(1, 3)], { parallel: 4, signal }, async (move, stop) => {
    started.push(move.target);
    if (move.target === 2) throw failed('server-unreachable', 'dead');
    while (!stop.aborted) await tick();
    throw failed('coordinator-lost', 'lost');
  });
  await expect(run).rejects.toMatchObject({ code: 'coordinator-lost' });
  expect(started).toEqual([2, 4]);
});
