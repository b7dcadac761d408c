/** A switch that is killed once it is stored. A dashboard knows nothing of the journal, and goes by the slots' records. */
import { expect, it, vi } from 'vitest';
import { Records } from '../../src/zk-store/records.js';
import { type Fault, runScripted } from '../crash/faults.js';
import { addReplica } from '../replication/support.js';
import { type Cluster, hasRealCodis, httpCall, startDashboard, startRedis, succeeded } from '../support/index.js';
import { keyInSlot, waitFor } from '../support/index.js';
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
  expect(checked.stdout).toContain('cutover undo --discard-writes, then');
  expect(await client.get('since')).toBe('kept');

  const undo = ['cutover', 'undo', '--discard-writes', '--yes'];
  const killed = await runScripted(cluster, undo, { fault: (name) => name.startsWith('push route') && 'crash' });
  expect(killed.effects.slice(0, 2)).toEqual(['store journal', expect.stringMatching(/^push lock/)]);
  expect(failure(await cluster.cli('cutover', 'switch', '--json'))).toEqual([3, 'cut-over']);
  succeeded(await cluster.cli(...undo));
  succeeded(await cluster.cli(...run));
  expect(await target.client().get('since')).toBe('kept');
});

it('a master that dies in a reopened product is replaced after the undo, and not by force before it', async () => {
  const { cluster, runUntil } = await start('filesystem');
  const replica = await addReplica(cluster, 'redis', 1);
  await runUntil(/^push route/);
  await pushFromDashboard(cluster);
  const [client, key] = [cluster.proxies[0].client(), keyInSlot(0)];
  await client.set(key, 'kept');
  await waitFor(() => replica.client().exists(key));
  await cluster.servers[0].kill();

  const promote = ['server', 'promote', replica.address, '--force'];
  for (const line of [promote, ['proxy', 'resync', '--force'], ['server', 'remove', replica.address, '--force']])
    expect(failure(await cluster.cli(...line, '--yes', '--json')), String(line)).toEqual([3, 'cutover-reopened']);
  const { groups } = succeeded(await cluster.cli('cutover', 'undo', '--discard-writes', '--yes', '--json')).json;
  expect(groups[0]).toMatchObject({ group: 1, keys: null });
  succeeded(await cluster.cli(...promote));
  expect(await client.get(key)).toBe('kept');
});

it('a switch that is killed before it has retired the servers stays unfinished, though the proxies are freed', async () => {
  const { cluster, runUntil } = await start('zookeeper');
  vi.spyOn(Records.prototype, 'writeRetirement').mockRejectedValueOnce(new Error('the process is dead'));
  await runUntil(/^push route/).finally(() => vi.restoreAllMocks());
  succeeded(await cluster.cli('proxy', 'resync'));
  expect(await cluster.cli('check')).toMatchObject({ code: 5, stdout: expect.stringContaining('cutover switch') });
  const remove = ['product', 'remove', cluster.product, '--force', '--yes', '--json'];
  expect(failure(await cluster.cli(...remove))).toEqual([3, 'cut-over']);
  succeeded(await cluster.cli('cutover', 'switch'));
  succeeded(await cluster.cli('check'));
});

it('forwards by a group that no sentinel can still know from a removed one', async () => {
  const { cluster, run } = await start('filesystem');
  succeeded(await cluster.cli(...run));
  expect((await cluster.proxies[0].routes())[0].backend_addr_group_id).toBe(9999);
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
