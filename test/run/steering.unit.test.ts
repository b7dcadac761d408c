import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { LatencyGovernor } from '../../src/run/steering.js';
import { Meter } from '../../src/run/meter.js';
import { Steering } from '../../src/run/steering.js';
import { Terminal } from '../../src/terminal/terminal.js';

const report = { note() {}, warn() {}, detail() {}, progress() {} };
const { signal } = new AbortController();

beforeEach(() => void vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout', 'performance'] }));
afterEach(() => void vi.useRealTimers());

function watched(promise: Promise<unknown>) {
  const state = { isDone: false };
  void promise.then(() => (state.isDone = true));
  return state;
}

test('a batch waits out the rate, and a new rate applies to a wait that has begun', async () => {
  const steering = new Steering({ rate: 10 });
  const batch = watched(new Meter(report, steering).pace(100, performance.now(), signal));
  await vi.advanceTimersByTimeAsync(5000);
  expect(batch.isDone).toBe(false);
  steering.setPacing({});
  await vi.advanceTimersByTimeAsync(0);
  expect(batch.isDone).toBe(true);
});

test('a run is at rest only when every lane is, and shows no rate then', async () => {
  const steering = new Steering({});
  const meter = new Meter(report, steering);
  meter.addKeys(100);
  steering.hold('paused');
  const lanes = [0, 1000].map((workMs) =>
    meter.inLane(async (lane) => {
      await new Promise((resolve) => setTimeout(resolve, workMs));
      await lane.checkpoint(signal);
    }),
  );
  await vi.advanceTimersByTimeAsync(500);
  expect([steering.isAtSafePoint, meter.progress.keysPerSecond]).toEqual([false, 200]);
  await vi.advanceTimersByTimeAsync(500);
  expect([steering.isAtSafePoint, meter.progress.keysPerSecond]).toEqual([true, 0]);
  steering.release('paused');
  await Promise.all(lanes);
});

test('a resumed move shows the whole move, and its totals count this run alone', () => {
  const meter = new Meter(report).restarted({ slotsDone: 0, slotsTotal: 100, keysDone: 300, keysTotal: 1000 });
  meter.expect(60, 700);
  meter.addSlots(60);
  meter.addKeys(700);
  expect(meter.progress).toMatchObject({ slotsDone: 100, slotsTotal: 100, keysDone: 1000, keysTotal: 1000 });
  expect(meter.totals).toMatchObject({ slots: 60, keys: 700 });
});

test('slow servers lower the rate, never to nothing, and quick ones give back the rate that was asked for', () => {
  const steering = new Steering({ maxLatencyMs: 10, rate: 8000 });
  const governor = new LatencyGovernor(report, steering);
  const answerIn = (milliseconds: number, times: number) => {
    for (let n = 0; n < times; n++) governor.adjust(new Map([['server', milliseconds]]), steering.rate!);
    return steering.rate;
  };
  expect([answerIn(9, 5), answerIn(11, 1), answerIn(11, 50), answerIn(9, 50)]).toEqual([8000, 4000, 50, 8000]);
});

test('a line is said once while it keeps coming up, and again after a quiet spell', async () => {
  const lines: string[] = [];
  const terminal = new Terminal({ env: {}, stderr: { write: (line: string) => lines.push(line) } } as any, {});
  for (const minutes of [0, 4, 4, 6]) {
    await vi.advanceTimersByTimeAsync(minutes * 60_000);
    terminal.note('a proxy is offline');
  }
  expect(lines).toHaveLength(2);
});
