/** The real engine under faults, seed by seed. SIM_SEED is the first seed, and SIM_SEEDS how many. */
import { setImmediate } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { runTransfer } from '../../src/transfer/engine.js';
import { purge } from '../../src/transfer/purge.js';
import { FAULTS, USES } from './plan.js';
import { simulate } from './simulate.js';

const engine = { runTransfer, purge };
const USUAL_SEEDS = 1000;
const first = Number(process.env.SIM_SEED ?? 1);
const count = Number(process.env.SIM_SEEDS ?? (process.env.SIM_SEED === undefined ? USUAL_SEEDS : 1));
/** A trace of an endless loop is long. */
const MOST_TRACE_LINES = 3000;
/** Without these, a green run would say little. */
const PATHS = [
  'turns',
  'big key',
  'wave given up',
  'overflow',
  'repair',
  'carried over',
  'late write named',
  'last-copy',
];

it('keeps the five rules under every mix of faults', { timeout: 300_000 + 200 * count }, async () => {
  expect([first, count].every(Number.isSafeInteger) && count > 0, 'SIM_SEED and SIM_SEEDS are numbers').toBe(true);
  const seen = new Set<string>();
  for (let seed = first; seed < first + count; seed++) {
    const options = { plan: { hasTurns: seed % 3 === 0 } };
    const result = await simulate(engine, seed, options);
    if (result.violation !== undefined) {
      const [plan, ...steps] = (await simulate(engine, seed, { ...options, isTraced: true })).trace;
      const trace = [plan, ...steps.slice(-MOST_TRACE_LINES)].join('\n');
      expect.fail(`SIM_SEED=${seed} breaks ${result.violation}\n${trace}`);
    }
    for (const each of result.seen) seen.add(each);
    // A simulation never yields to I/O, which the test runner needs.
    await setImmediate();
  }
  if (count >= USUAL_SEEDS) expect([...USES, ...FAULTS, ...PATHS].filter((each) => !seen.has(each))).toEqual([]);
});

it('ends a scan of the sink although writes keep the dirty keys over the high-water mark', async () => {
  const { violation, world } = await simulate(engine, 93_740);
  // A change to the draws would leave this seed with another case.
  expect(world.plan).toMatchObject({ use: 'undo', dirtyBytes: 300, load: 0.5, mostFaults: 0 });
  expect(violation).toBeUndefined();
});

it('replays a seed exactly', async () => {
  const traces = new Set<string>();
  for (let seed = 1; seed <= 20; seed++) {
    const [once, again] = [
      await simulate(engine, seed, { isTraced: true }),
      await simulate(engine, seed, { isTraced: true }),
    ];
    const untraced = await simulate(engine, seed);
    expect(again.trace).toEqual(once.trace);
    expect([untraced.outcomes, untraced.world.scheduler.now]).toEqual([once.outcomes, once.world.scheduler.now]);
    traces.add(once.trace.join());
  }
  expect(traces.size).toBe(20);
});
