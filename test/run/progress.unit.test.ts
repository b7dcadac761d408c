import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { LatencyGovernor } from '../../src/run/steering.js';
import { Meter } from '../../src/run/meter.js';
import { Steering } from '../../src/run/steering.js';
import { describeActivity, type MoveProgress } from '../../src/model/progress.js';
import type { Pacing } from '../../src/model/settings.js';

const { signal } = new AbortController();
const silent = { note() {}, warn() {}, detail() {}, progress() {} };

beforeEach(() => void vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout', 'performance'] }));
afterEach(() => void vi.useRealTimers());

/** A move on a fake clock, where a thousand keys take 10 ms in any phase. */
function simulated(pacing: Pacing, earlier?: MoveProgress) {
  const events: MoveProgress[] = [];
  const steering = new Steering(pacing);
  const meter = new Meter({ progress: (each) => events.push(each) }, steering).restarted(earlier);
  meter.expectPhases(['copy', 'verify', 'move', 'clean']);
  const work = (ms: number) => new Promise((resolve) => setTimeout(resolve, ms));
  const methods = { copy: 'pace', verify: 'paceCompared', clean: 'pacePurged' } as const;
  async function keys(phase: keyof typeof methods, count: number) {
    meter.enter(phase);
    for (let done = 0; done < count; done += 1000) {
      const since = performance.now();
      await work(10);
      await meter[methods[phase]](1000, since, signal);
    }
  }
  async function wave(slots: number) {
    meter.enter('move');
    await work(slots / 2);
    meter.addSlots(slots);
  }
  async function run(move: () => Promise<unknown>) {
    await Promise.all([move(), vi.runAllTimersAsync()]);
    return events;
  }
  return { meter, steering, keys, wave, run };
}

function expectRisingTo100(events: MoveProgress[]) {
  const percents = events.map(({ percent }) => percent);
  expect(percents).toEqual(percents.toSorted((a, b) => a - b));
  expect(percents.indexOf(100)).toBe(events.length - 1);
}

test.each([
  ['at once', {}],
  ['at once', { batch: 10, pauseMs: 30_000 }],
  ['at once', { batch: 10, rate: 2000 }],
  ['by waves', { batch: 10 }],
  ['by waves', { batch: 10, pauseMs: 5000, rate: 2000 }],
])('copied %s with %j, percent and the time left follow the clock', async (how, pacing: Pacing) => {
  const { meter, keys, wave, run } = simulated(pacing);
  const events = await run(async () => {
    meter.expect(100, 100_000);
    if (how === 'at once') for (const phase of ['copy', 'verify'] as const) await keys(phase, 100_000);
    for (let n = 0; n < 10; n++) {
      if (n > 0) await meter.betweenWaves(signal);
      if (how === 'by waves') for (const phase of ['copy', 'verify'] as const) await keys(phase, 10_000);
      await wave(10);
      if (how === 'by waves') await keys('clean', 10_000);
    }
    if (how === 'at once') await keys('clean', 100_000);
    meter.enter('done');
  });
  expectRisingTo100(events);
  const wholeMs = events.at(-1)!.elapsedMs;
  const timed = events.filter(({ remainingMs }) => remainingMs !== null);
  expect(timed.length).toBeGreaterThan(300);
  for (const { percent, elapsedMs, remainingMs } of timed) {
    expect(Math.abs(elapsedMs + remainingMs! - wholeMs) / wholeMs).toBeLessThan(0.03);
    expect(Math.abs(percent - (100 * elapsedMs) / wholeMs)).toBeLessThan(12);
  }
});

test('percent goes on rising through a copy that starts again, and through a resume', async () => {
  const first = simulated({ batch: 10, pauseMs: 100 });
  const before = await first.run(async () => {
    first.meter.expect(100, 100_000);
    await first.keys('copy', 60_000);
    const { percent } = first.meter.progress;
    first.meter.takeBackKeys(60_000);
    await first.keys('copy', 20_000);
    expect(first.meter.progress.percent).toBeGreaterThan(percent);
    await first.keys('copy', 80_000);
    await first.keys('verify', 100_000);
    await first.wave(50);
  });
  const second = simulated({ batch: 10, pauseMs: 100 }, before.at(-1));
  const after = await second.run(async () => {
    second.meter.expect(100, 50_000);
    second.meter.addSlots(50);
    expect(second.meter.progress).toMatchObject({ slotsDone: 50, percent: before.at(-1)!.percent });
    for (const phase of ['copy', 'verify'] as const) await second.keys(phase, 50_000);
    await second.wave(50);
    await second.keys('clean', 100_000);
    second.meter.enter('done');
  });
  expectRisingTo100([...before, ...after]);
});

test('two moves of one command share one percent', async () => {
  const { meter, wave, run } = simulated({});
  const move = async () => {
    meter.restarted().expect(10, 0);
    await wave(10);
    meter.enter('done');
  };
  expectRisingTo100(await run(() => meter.beforeOtherMoves(1, move).then(move)));
});

test.each(['paceCompared', 'pacePurged', 'paceMembers'] as const)('%s allows ten times the rate', async (method) => {
  const { meter, run } = simulated({ rate: 100 });
  await run(() => meter[method](5000, performance.now(), signal));
  expect(meter.totals).toMatchObject({ keys: 0, elapsedMs: 5000 });
});

test('the first slow answer halves the speed of a purge, however fast the copy was', async () => {
  const { meter, steering, keys, run } = simulated({ maxLatencyMs: 10 });
  await run(async () => {
    await keys('copy', 100_000);
    await keys('clean', 20_000);
    new LatencyGovernor(silent, steering).adjust(new Map([['server', 11]]), meter.load);
    const since = performance.now();
    await keys('clean', 100_000);
    expect(performance.now() - since).toBe(2000);
  });
});

test('a wait is named in place of its phase, and shows no rate', async () => {
  const { meter, keys, wave, run } = simulated({ pauseMs: 1000 });
  const events = await run(async () => {
    meter.expect(20, 1000);
    await keys('copy', 1000);
    await wave(10);
    await meter.betweenWaves(signal);
  });
  expect(events.slice(-2).map(describeActivity)).toEqual(['switching', 'waiting between waves']);
  expect(events.at(-1)!.keysPerSecond).toBe(0);
});
