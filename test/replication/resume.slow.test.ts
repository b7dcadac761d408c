/** A promotion is stopped at each of its writes to ZooKeeper, before and after the write is applied. */
import { beforeAll, expect, test } from 'vitest';
import {
  type CliProcess,
  type Cluster,
  expectKeysInPlace,
  hasRealCodis,
  httpCall,
  loadMixedKeys,
  type Relay,
  type Server,
  snapshot,
  type Snapshot,
  startCluster,
  startDashboard,
  startRelay,
  startTraffic,
  succeeded,
  type Traffic,
} from '../support/index.js';
import { addReplica, addSentinels, expectReplicating, expectServing, groupOf, watchedMaster } from './support.js';

let cluster: Cluster;
let master: Server;
let replica: Server;
let sentinel: Server;
let zooKeeper: Relay;
let before: Snapshot;

beforeAll(async () => {
  cluster = await startCluster({ groups: 1, proxies: 2 });
  master = cluster.servers[0]!;
  await loadMixedKeys(cluster.proxies[0]!, 300);
  before = await snapshot(cluster);
  replica = await addReplica(cluster, 'codis');
  sentinel = (await addSentinels(cluster, 1))[0]!;
  zooKeeper = await startRelay(cluster.coordinator.address);
});

const promote = () => ['server', 'promote', replica.address];
const isWrite = (text: string) => text.includes('"out_of_sync"');

/** Signals the run at the first write that `matches`. False if the run ended before that. */
async function interrupt(matches: (text: string) => boolean, applied: boolean, signal: NodeJS.Signals = 'SIGKILL') {
  const run: CliProcess = cluster.spawn(...promote(), '--zookeeper', zooKeeper.address);
  let reached = false;
  zooKeeper.intercept(async ({ from, text }) => {
    if (reached || from !== 'client' || !isWrite(text) || !matches(text)) return 'pass';
    reached = true;
    run.kill(signal);
    return applied ? 'pass' : 'cut';
  });
  const result = await run.done;
  if (!reached) succeeded(result);
  return reached;
}

async function expectPromoted(traffic: Traffic): Promise<void> {
  [master, replica] = [replica, master];
  await expectServing(cluster, master);
  await expectReplicating(replica, master);
  expect((await groupOf(cluster)).servers[1]?.action.state).toBe('synced');
  expect(await watchedMaster(sentinel, cluster)).toBe(master.address);
  expect((await cluster.topology()).sentinels.out_of_sync).toBe(false);
  await traffic.progress(50);
  expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
  await expectKeysInPlace(cluster, before);
}

test.each([false, true])(
  'one that is killed at each write resumes (applied: %s)',
  { timeout: 300_000 },
  async (applied) => {
    const states = new Set<string | undefined>();
    for (let fatal = 1, killed = true; killed; fatal++) {
      const traffic = startTraffic(cluster.proxies, { pauseMs: 5 });
      let writes = 0;
      killed = await interrupt(() => ++writes === fatal, applied);
      states.add((await groupOf(cluster)).promoting.state);
      succeeded(await cluster.cli(...promote()));
      await expectPromoted(traffic);
    }
    expect(states).toEqual(new Set([undefined, 'preparing', 'prepared', 'finished']));
  },
);

test('a signal waits until no slot is locked', async () => {
  const traffic = startTraffic(cluster.proxies);
  expect(await interrupt((text) => text.includes('"prepared"'), true, 'SIGTERM')).toBe(true);
  await expectServing(cluster, replica);
  succeeded(await cluster.cli(...promote()));
  await expectPromoted(traffic);
});

test.each(['prepared', 'finished'])('one that loses ZooKeeper as it stores %s finishes', async (state) => {
  const traffic = startTraffic(cluster.proxies);
  let cuts = 0;
  zooKeeper.intercept(({ from, text }) =>
    from === 'client' && text.includes(`"${state}"`) && cuts++ === 0 ? 'pass-then-cut' : 'pass',
  );
  expect(succeeded(await cluster.cli(...promote(), '--zookeeper', zooKeeper.address)).stderr).toContain('reconnecting');
  await expectPromoted(traffic);
});

test('promoting the old master cancels one that has not switched', async () => {
  await interrupt((text) => text.includes('"finished"'), false);
  succeeded(await cluster.cli('server', 'promote', master.address));
  await expectServing(cluster, master);
  expect(await watchedMaster(sentinel, cluster)).toBe(master.address);
});

test('a resume whose replica has died unlocks the slots', async () => {
  await interrupt((text) => text.includes('"finished"'), false);
  await replica.kill();
  expect((await cluster.cli(...promote())).code).toBe(1);
  await expectServing(cluster, master);
  await replica.restart();
  succeeded(await cluster.cli('server', 'sync', replica.address));
});

test('a new master that dies before it serves gives way to the old one with --force', async () => {
  await interrupt((text) => text.includes('"finished"'), true);
  await expect.poll(async () => (await groupOf(cluster)).promoting.state).toBe('finished');
  await replica.kill();
  expect((await cluster.cli(...promote())).stderr).toContain(`server promote ${master.address} --force`);
  succeeded(await cluster.cli('server', 'promote', master.address, '--force'));
  await expectServing(cluster, master);
  await expectKeysInPlace(cluster, before);
  await replica.restart();
  succeeded(await cluster.cli('server', 'sync', replica.address));
});

test.skipIf(!hasRealCodis)('a dashboard finishes one that was killed, and a rerun does the rest', async () => {
  await interrupt((text) => text.includes('"finished"'), false);
  // It takes over the lock of the killed run, and frees it.
  succeeded(await cluster.cli('group', 'add', 1));
  const dashboard = await startDashboard({ coordinator: cluster.coordinator, product: cluster.product });
  const path = `/api/topom/group/promote/${dashboard.xauth}/1/${replica.address}`;
  expect((await httpCall('PUT', dashboard.address, path)).status).toBe(200);
  await dashboard.stop();
  // The dashboard did not wait for the replica, so the old master is emptied only by name.
  expect(succeeded(await cluster.cli(...promote())).stderr).toContain(`${master.address} follows no master`);
  succeeded(await cluster.cli('server', 'sync', master.address));
  await expectPromoted(startTraffic(cluster.proxies));
});
