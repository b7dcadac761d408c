/** From codis-server to a managed Redis Cluster of three masters with replicas. Each test leaves Codis serving. */
import { afterEach, beforeAll, describe, expect, it } from 'vitest';
import {
  type Cluster,
  keyInSlot,
  runInProcess,
  type Snapshot,
  snapshot,
  succeeded,
  waitFor,
} from '../support/index.js';
import {
  destinations,
  failure,
  follow,
  loadFirstDatabase,
  moveStatus,
  PATIENT,
  snapshotOfUsers,
  startCounters,
  startProduct,
} from './support.js';
import {
  copiedKeys,
  isMaster,
  nodeId,
  startTargetCluster,
  TARGET_PASSWORD,
  type TargetCluster,
  targetSnapshot,
} from './targets.js';

let cluster: Cluster;
let target: TargetCluster;

beforeAll(async () => {
  [cluster, target] = await Promise.all([startProduct({ proxies: 2, auth: 'secret' }), startTargetCluster()]);
  await loadFirstDatabase(cluster, 3000);
});

afterEach(async () => {
  succeeded(await cluster.cli('cutover', 'undo', '--discard-writes', '--yes'));
  succeeded(await cluster.cli('cutover', 'abort'));
  await target.flush();
});

const codis = () => cluster.proxies[0]!.client();
const switchNow = (...flags: string[]) =>
  cluster.cli('cutover', 'run', target.url, '--switch', ...PATIENT, '--json', ...flags);

async function expectSwitched(expected?: Snapshot): Promise<void> {
  expect(await destinations(cluster)).toEqual(['offline']);
  expect(await targetSnapshot(target)).toEqual(expected ?? (await snapshot(cluster)));
}

describe('cutover run', () => {
  it('switches under traffic with every acknowledged write, and leaves Codis its keys', async () => {
    const before = await snapshot(cluster);
    const counters = startCounters(cluster);
    await counters.progress();
    const { json, stdout, stderr } = succeeded(await switchNow());
    expect(json).toMatchObject({ changed: true, forward: null, verified: { missing: 0, different: 0, extra: 0 } });
    expect(json.verified.compared).toBeGreaterThanOrEqual(3000);
    await counters.expectIn(target.client());
    await expectSwitched(before);
    expect(await snapshot(cluster)).toEqual(before);
    expect((await moveStatus(cluster)).state).toBe('none');
    expect(succeeded(await switchNow()).json.changed).toBe(false);
    const history = (await cluster.cli('history', '--json')).stdout;
    for (const password of [TARGET_PASSWORD, encodeURIComponent(TARGET_PASSWORD)])
      expect(stdout + stderr + history).not.toContain(password);
  });

  it('follows writes, obeys the move commands, and switches when told to', async () => {
    const run = await follow(cluster, target.url);
    await expect
      .poll(() => moveStatus(cluster))
      .toMatchObject({ state: 'running', kind: 'cutover', phase: 'follow', detail: { pendingKeys: 0 } });
    await codis().set('followed', 'one');
    await expect.poll(() => target.client().get('followed')).toBe('one');
    expect(failure(await switchNow())).toEqual([4, 'cutover-running']);
    succeeded(await cluster.cli('cutover', 'check', target.url));

    succeeded(await cluster.cli('move', 'pause'));
    await codis().set('followed', 'two');
    expect(failure(await cluster.cli('cutover', 'switch', '--json'))).toEqual([3, 'paused']);
    expect(await target.client().get('followed')).toBe('one');
    succeeded(await cluster.cli('move', 'pace', '--rate', 100_000));
    expect(succeeded(await cluster.cli('move', 'resume', '--json')).json).toMatchObject({
      state: 'running',
      pace: { rate: 100_000 },
    });
    await expect.poll(() => target.client().get('followed')).toBe('two');

    // The comparison before the switch mends what someone did to the copy.
    await target.client().set('key:6', 'tampered');
    await target.client().del('key:8');
    expect(succeeded(await cluster.cli('cutover', 'switch', '--dry-run', '--json')).json.changed).toBe(false);
    expect(succeeded(await cluster.cli('cutover', 'switch', '--json')).json).toMatchObject({
      changed: true,
      repaired: { count: 2, examples: expect.arrayContaining(['key:6', 'key:8']) },
    });
    expect(succeeded(await run.done).stderr).not.toContain('trying again');
    await expectSwitched();
  });

  it("drops the keys deleted while it was dead, and leaves the target's own", async () => {
    await target.client().set('theirs', 'kept');
    await codis().mset('gone:1', 1, 'gone:2', 2, 'changed', 'old');
    const run = await follow(cluster, target.url);
    run.kill('SIGKILL');
    await run.done;
    expect((await moveStatus(cluster)).state).toBe('interrupted');
    await codis().del('gone:1', 'gone:2');
    await codis().set('changed', 'new', 'EX', 5000);
    await target.client().set('theirs:later', 'kept');
    expect(succeeded(await switchNow()).json.verified).toMatchObject({ extra: 2 });
    await expectSwitched(
      new Map([...(await snapshot(cluster)), ['0/theirs', 'string ["kept"]'], ['0/theirs:later', 'string ["kept"]']]),
    );
  });

  it('overwrites no key that it did not put there, at the start or later', async () => {
    await target.client().set('key:6', 'theirs');
    expect(failure(await switchNow())).toEqual([3, 'key-conflict']);
    expect([...(await targetSnapshot(target)).keys()]).toEqual(['0/key:6']);
    await target.flush();

    const run = await follow(cluster, target.url);
    await target.client().mset('{both}:deleted', 'theirs', '{both}:written', 'theirs');
    await codis().eval("redis.call('SET', KEYS[1], 1) redis.call('DEL', KEYS[1])", 1, '{both}:deleted');
    await codis().set('{both}:written', 'ours');
    expect(failure(await run.done)).toEqual([1, 'key-conflict']);
    expect(await target.client().mget('{both}:deleted', '{both}:written')).toEqual(['theirs', 'theirs']);
    await codis().del('{both}:written');
  });

  it('stays stopped until it is resumed, and leaves Codis as it was on an abort', async () => {
    const [before, routes] = [await cluster.topology(), await destinations(cluster)];
    const run = await follow(cluster, target.url, '--rate', 50_000);
    succeeded(await cluster.cli('move', 'stop'));
    expect((await run.done).code).toBe(130);
    expect((await moveStatus(cluster)).state).toBe('stopped');
    expect(failure(await cluster.cli('cutover', 'switch', '--json'))).toEqual([3, 'no-cutover']);

    const resumed = runInProcess(['move', 'resume'], { env: { ...cluster.env, CODIS_CUTOVER_AUTH: TARGET_PASSWORD } });
    await expect
      .poll(() => moveStatus(cluster))
      .toMatchObject({ state: 'running', phase: 'follow', pace: { rate: 50_000 } });
    expect(succeeded(await cluster.cli('cutover', 'abort', '--json')).json.changed).toBe(true);
    expect((await resumed).code).toBe(130);
    expect((await moveStatus(cluster)).state).toBe('none');
    expect([await cluster.topology(), await destinations(cluster)]).toEqual([before, routes]);
  });

  it('notices a slot that changes owner, and takes no stray copy of it', async () => {
    const [key, stray] = [keyInSlot(7, 'moved'), keyInSlot(7, 'stray')];
    await codis().set(key, 'before');
    const run = await follow(cluster, target.url, '--strays', 'leave');
    succeeded(await cluster.cli('slot-migrate', '--slots', '0-15', '--target', 2));
    await codis().set(key, 'after');
    await cluster.servers[0]!.client().set(stray, 'stray');
    succeeded(await cluster.cli('cutover', 'switch'));
    expect(succeeded(await run.done).stderr).toMatch(/slots.*trying again/);
    await cluster.servers[0]!.client().del(stray);
    await expectSwitched();
    expect(await target.client().get(key)).toBe('after');
  });

  it('copies everything again when the target is flushed', async () => {
    const run = await follow(cluster, target.url);
    await target.flush();
    await run.waitForStderr(/was flushed/);
    await expect.poll(() => copiedKeys(target)).toEqual(await snapshotOfUsers(cluster));
    succeeded(await cluster.cli('cutover', 'switch'));
    await expectSwitched();
  });

  it('follows a reshard of the target, and switches with a slot half moved', async () => {
    const [from, to] = await target.masters();
    const [source, destination] = [from!.client(), to!.client()];
    const tag = await waitFor(async () => {
      const each = `{${Math.random()}}`;
      return (
        (await source.get(each).then(
          () => true,
          () => false,
        )) && each
      );
    });
    const slot = Number(await source.call('CLUSTER', 'KEYSLOT', tag));
    for (const name of ['a', 'b', 'c', 'd']) await codis().set(tag + name, 1);
    const counters = startCounters(cluster);
    const run = await follow(cluster, target.url);
    const migrate = (...keys: (string | Buffer)[]) =>
      source.call('MIGRATE', '127.0.0.1', to!.port, '', 0, 30_000, 'KEYS', ...keys);
    const begin = async (each: number) => {
      await destination.call('CLUSTER', 'SETSLOT', each, 'IMPORTING', await nodeId(from!));
      await source.call('CLUSTER', 'SETSLOT', each, 'MIGRATING', await nodeId(to!));
    };
    const finish = async (each: number) => {
      for (let keys; (keys = (await source.callBuffer('CLUSTER', 'GETKEYSINSLOT', each, 100)) as Buffer[]).length > 0;)
        await migrate(...keys);
      for (const node of [destination, source]) await node.call('CLUSTER', 'SETSLOT', each, 'NODE', await nodeId(to!));
    };
    const busy = await Promise.all(
      (await source.keys('traffic:*')).slice(0, 10).map((key) => source.call('CLUSTER', 'KEYSLOT', key)),
    );
    expect(busy.length).toBeGreaterThan(0);
    for (const each of new Set(busy.map(Number).filter((other) => other !== slot)))
      await begin(each).then(() => finish(each));
    await begin(slot);
    await migrate(`${tag}a`, `${tag}b`);
    await codis().del(`${tag}a`, `${tag}c`);
    await codis().mset(`${tag}b`, 2, `${tag}d`, 2, `${tag}e`, 2);
    await counters.progress();

    succeeded(await cluster.cli('cutover', 'switch'));
    succeeded(await run.done);
    await finish(slot);
    await counters.expectIn(target.client());
    await expectSwitched();
  });

  it('holds no client while a replica of the target is frozen', async () => {
    const replica = target.nodes[4]!;
    const run = cluster.spawn('cutover', 'run', target.url, ...PATIENT);
    await run.waitForStderr(/following writes; next/);
    replica.freeze();
    const switching = cluster.cli('cutover', 'switch');
    await run.waitForStderr(/waiting for the replicas/).finally(async () => {
      const routes = await destinations(cluster);
      replica.thaw();
      expect(routes).toEqual(cluster.servers.map(({ address }) => address).sort());
    });
    succeeded(await switching);
    await expectSwitched();
  });

  it('survives the loss of a master of the target, with writes that its replica never got', async () => {
    const [master, replica] = [target.nodes[0]!, target.nodes[3]!];
    const counters = startCounters(cluster);
    const run = await follow(cluster, target.url);
    await replica.client().call('CLUSTER', 'FAILOVER', 'TAKEOVER');
    await waitFor(() => isMaster(replica));
    await waitFor(async () => !(await isMaster(master)));
    await master.kill();
    for (const node of target.nodes.filter((each) => each.running))
      await node.client().config('SET', 'cluster-node-timeout', 1500);
    await counters.progress();
    succeeded(await cluster.cli('cutover', 'switch'));
    expect(succeeded(await run.done).stderr).toContain('trying again');
    await counters.expectIn(target.client());
    await expectSwitched();
  });
});
