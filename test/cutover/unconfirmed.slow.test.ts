/** A switch that is stored, but whose check of the target never ran. Whoever finishes it must make that check. */
import { afterEach, expect, it } from 'vitest';
import { runScripted } from '../crash/faults.js';
import { startRedis, startRelay, stopAll, succeeded } from '../support/index.js';
import { destinations, failure, keysOn, PATIENT, startProduct } from './support.js';

afterEach(stopAll);

async function start() {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
  await cluster.proxies[0]!.client().set('key', 'value');
  const relay = await startRelay(target.address);
  return { cluster, target, relay, run: ['cutover', 'run', relay.address, '--switch', '--json', ...PATIENT] };
}

it('is not done while the target is down, and is once that is back with its keys', async () => {
  const { cluster, target, relay, run } = await start();
  let stopped: Promise<void> | undefined;
  const first = await runScripted(cluster, run, {
    beforePush: async ([route]) => (route?.locked ? undefined : (stopped ??= relay.stop())),
  });
  expect(failure(first)).toEqual([1, 'server-unreachable']);

  expect(failure(await cluster.cli(...run))).toEqual([1, 'switch-unfinished']);
  expect(await cluster.cli('check')).toMatchObject({ code: 5, stdout: expect.stringContaining('cutover switch') });
  await relay.restart();
  succeeded(await cluster.cli('cutover', 'switch'));
  expect(await keysOn(target.client())).toEqual(['key']);
  succeeded(await cluster.cli('check'));
});

it.for(['flushed', 'promoted'])(
  'reports a target that was %s after a kill, until the loss is accepted',
  async (event) => {
    const { cluster, target, run } = await start();
    const killed = await runScripted(cluster, run, { fault: (name) => name.startsWith('push route') && 'crash' });
    expect(killed.effects.at(-1)).toMatch(/^push route/);
    if (event === 'flushed') await target.client().flushall();
    else {
      // It keeps its marks, as a replica that lacks only the last writes would.
      await target.client().replicaof('127.0.0.1', (await startRedis({ args: ['--requirepass', 'other'] })).port);
      await target.client().replicaof('NO', 'ONE');
    }

    for (const line of [run, ['cutover', 'switch', '--json']])
      expect(failure(await cluster.cli(...line)), String(line)).toEqual([1, 'target-changed']);
    expect(await destinations(cluster)).toEqual(['offline']);
    succeeded(await cluster.cli(...run, '--accept-loss'));
    succeeded(await cluster.cli('cutover', 'switch'));
  },
);
