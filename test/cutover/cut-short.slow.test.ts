/** A switch that is killed once it is stored. A dashboard knows nothing of the journal, and goes by the slots' records. */
import { expect, it } from 'vitest';
import { type Fault, runScripted } from '../crash/faults.js';
import { type Cluster, hasRealCodis, httpCall, startDashboard, startRedis, succeeded } from '../support/index.js';
import { destinations, failure, PATIENT, startCounters, startProduct } from './support.js';

async function start(coordinator: 'zookeeper' | 'filesystem') {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis', coordinator }), startRedis()]);
  const run = ['cutover', 'run', target.address, '--switch', '--forward', target.address, ...PATIENT];
  async function runUntil(effect: RegExp, fault: Fault = 'crash') {
    let hasFired = false;
    const result = await runScripted(cluster, run, {
      fault: (name) => !hasFired && (hasFired = effect.test(name)) && fault,
    });
    expect(hasFired, result.stderr).toBe(true);
    return result;
  }
  return { cluster, target, run, runUntil };
}

async function pushFromDashboard(cluster: Cluster) {
  const dashboard = await startDashboard(cluster);
  const [{ token }] = (await cluster.topology()).proxies;
  const reply = await httpCall('PUT', dashboard.address, `/api/topom/proxy/reinit/${dashboard.xauth}/${token}`);
  expect(reply.status).toBe(200);
  await dashboard.stop();
}

// The stand-in dashboard has no ZooKeeper.
it.runIf(hasRealCodis)('on ZooKeeper, a dashboard cannot reopen the old data', async () => {
  const { cluster, target, runUntil } = await start('zookeeper');
  await runUntil(/^push route/);
  await pushFromDashboard(cluster);
  expect(await destinations(cluster)).toEqual([target.address]);
  succeeded(await cluster.cli('cutover', 'switch'));
});

it('elsewhere, nothing hides the writes that Codis took after a dashboard had reopened it', async () => {
  const { cluster, target, run, runUntil } = await start('filesystem');
  await runUntil(/^push route/);
  await pushFromDashboard(cluster);
  const client = cluster.proxies[0].client();
  await client.set('since', 'kept');

  for (const line of [run, ['cutover', 'switch'], ['proxy', 'resync']])
    expect(failure(await cluster.cli(...line, '--json')), String(line)).toEqual([3, 'cutover-reopened']);
  const checked = await cluster.cli('check', '--fix', '--yes', '--json');
  expect(checked.code).toBe(5);
  expect(checked.stdout).toContain('cutover undo, then');
  expect(await client.get('since')).toBe('kept');

  succeeded(await cluster.cli('cutover', 'undo', '--yes'));
  succeeded(await cluster.cli(...run));
  expect(await target.client().get('since')).toBe('kept');
});

it.for([
  [/^push route/, 'crash'],
  [/^store .*0=owned/, 'crash'],
  [/^store .*0=owned/, 'lost-reply'],
] as const)('with no transactions, a switch whose %s ends in a %s is finished', async ([effect, fault]) => {
  const { cluster, target, runUntil } = await start('filesystem');
  const counters = startCounters(cluster);
  expect((await runUntil(effect, fault)).code).toBe(fault === 'crash' ? 1 : 0);
  expect(succeeded(await cluster.cli('cutover', 'switch', '--json')).json.changed).toBe(fault === 'crash');
  expect(await destinations(cluster)).toEqual([target.address]);
  await counters.progress();
  await counters.expectIn(target.client());
  succeeded(await cluster.cli('check'));
});
