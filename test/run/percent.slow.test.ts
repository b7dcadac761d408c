import { expect, test } from 'vitest';
import { loadMixedKeys, startCluster, startRedis, succeeded } from '../support/index.js';
import { betweenWaves, order, startMove, statusWhen } from './support.js';

function progressOf(...runs: { stderr: string }[]): any[] {
  const lines = runs.flatMap(({ stderr }) => stderr.split('\n')).filter((line) => line.startsWith('{'));
  return lines.map((line) => JSON.parse(line)).filter(({ event }) => event === 'progress');
}

function expectRisingTo100(events: any[]): void {
  const percents = events.map(({ percent }) => percent);
  expect(percents).toEqual(percents.toSorted((a, b) => a - b));
  expect(percents.indexOf(100)).toBe(events.length - 1);
}

test.each(['redis', 'codis'] as const)('on %s, percent and the time left count the pauses to come', async (servers) => {
  const cluster = await startCluster({ servers, coordinator: 'filesystem' });
  await loadMixedKeys(cluster.proxies[0]!, 3000);
  const first = startMove(cluster, '800-899', 2, '--batch', 10, '--pause', '1h', '--progress', 'json');
  const waiting = await statusWhen(cluster, betweenWaves);
  expect(waiting).toMatchObject({ slotsDone: 10, activity: 'waiting between waves' });
  expect(Math.abs(waiting.percent - 10)).toBeLessThanOrEqual(1);
  expect(waiting.remainingMs / 3_600_000).toBeCloseTo(9, 1);
  expect((await cluster.cli('move', 'status')).stdout).toContain(`${waiting.percent}%, waiting between waves, 10/100`);

  expect(await order(cluster, 'stop')).toMatchObject({ state: 'stopped', percent: waiting.percent });
  const second = succeeded(await cluster.cli('slot-migrate', '--resume', '--progress', 'json'));
  expectRisingTo100(progressOf(await first.done, second));
  await cluster.stop();
});

test('a cutover does not start from 0 when it compares', async () => {
  const [cluster, target] = await Promise.all([
    startCluster({ servers: 'redis', coordinator: 'filesystem' }),
    startRedis(),
  ]);
  await loadMixedKeys(cluster.proxies[0]!, 3000);
  const url = `redis://${target.address}`;
  const events = progressOf(
    succeeded(await cluster.cli('cutover', 'run', url, '--switch', '--yes', '--progress', 'json')),
  );
  expect(events.find(({ phase }) => phase === 'verify').percent).toBeGreaterThan(0);
  expectRisingTo100(events);
});
