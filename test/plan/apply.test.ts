import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, test } from 'vitest';
import {
  type Cluster,
  coordinatorEnv,
  expectKeysInPlace,
  loadMixedKeys,
  loadTopology,
  runInProcess,
  snapshot,
  startCluster,
  startProxy,
  startRedis,
  startSentinel,
  succeeded,
  tempDir,
  uniqueName,
} from '../support/index.js';
import { fileOf, groupsOf, HALVES, slotCounts } from './files.js';

const kindsOf = ({ json }: { json: any }) => json.changes.map(({ kind }: any) => kind);

test.each(['file', 'saved plan'])('a %s builds a product from nothing, and a rerun changes nothing', async (from) => {
  const product = uniqueName();
  const coordinator = { kind: 'filesystem', address: tempDir() } as const;
  const cli = (...args: string[]) => runInProcess([...args, '--json'], { env: coordinatorEnv(coordinator) });
  const [a, b, replica, sentinel, proxy] = await Promise.all([
    startRedis(),
    startRedis(),
    startRedis(),
    startSentinel(),
    startProxy({ product }),
  ]);
  const file = fileOf({
    product,
    // The proxy registers under its IP.
    proxies: [proxy.adminAddress.replace('127.0.0.1', 'localhost')],
    sentinels: [sentinel.address],
    group: [
      { id: 1, servers: [a.address, replica.address], weight: 3 },
      { id: 2, servers: [b.address] },
    ],
  });
  const out = join(tempDir(), 'plan.json');
  expect(await cli('plan', file, '--out', out)).toMatchObject({ code: 5, json: { ok: true, differs: true } });
  await expect(loadTopology(coordinator, product)).rejects.toThrow('does not exist');

  const input = from === 'file' ? file : out;
  expect((await cli('apply', input)).json.error.code).toBe('confirmation-needed');
  const { groups } = succeeded(await cli('apply', input, '--yes')).json;
  expect(groups.map(({ after }: any) => after.slots)).toEqual(['0-767', '768-1023']);
  expect(await proxy.client().set('greeting', 'hello')).toBe('OK');
  expect(await replica.client().info('replication')).toContain('master_link_status:up');
  expect(await sentinel.client().call('SENTINEL', 'MASTERS')).toHaveLength(2);

  expect(succeeded(await cli('apply', input)).json.changed).toBe(false);
  expect(succeeded(await cli('plan', file, '--prune')).json.changes).toEqual([]);
  await Promise.all([a, b, replica, sentinel, proxy].map((daemon) => daemon.kill()));
});

describe('on a running cluster', () => {
  let cluster: Cluster;
  const weighted = (...weights: number[]) =>
    fileOf({ group: groupsOf(cluster.servers.slice(0, 2)).map((each, i) => ({ ...each, weight: weights[i] })) });

  beforeAll(async () => {
    cluster = await startCluster({ servers: 'redis', assign: HALVES, coordinator: 'filesystem' });
    await loadMixedKeys(cluster.proxies[0]!, 600);
  });

  test('export followed by plan shows no difference, from a file with a BOM and CRLF or from stdin', async () => {
    const { stdout } = succeeded(await cluster.cli('export'));
    expect(stdout).toContain(cluster.proxies[0]!.adminAddress);
    const saved = fileOf(`\ufeff${stdout.replaceAll('\n', '\r\n')}`);
    expect(succeeded(await cluster.cli('plan', saved, '--prune')).stdout).toContain('No difference');
    expect((await runInProcess(['plan', '-'], { env: cluster.env, stdin: stdout })).code).toBe(0);
  });

  test('a mistake exits 2 and changes nothing', async () => {
    const before = await cluster.topology();
    for (const file of [fileOf('[[group]]\nid = 3\nserver = []'), fileOf({ product: 'other' }), 'missing.toml']) {
      expect(await cluster.cli('apply', file, '--yes')).toMatchObject({
        code: 2,
        stderr: expect.stringContaining(file),
      });
    }
    const file = weighted(1, 3);
    expect((await cluster.cli('plan', file, '--out', file)).code).toBe(2);
    expect(readFileSync(file, 'utf8')).toContain('[[group]]');
    expect(await cluster.topology()).toEqual(before);
  });

  test('a saved plan is refused once the cluster has changed, and finished after a kill', async () => {
    const before = await snapshot(cluster);
    const out = join(tempDir(), 'plan.json');
    const planned = await cluster.cli('plan', weighted(1, 3), '--out', out);
    expect(planned).toMatchObject({ code: 5, stdout: expect.stringContaining('would move 256 slots (256-511)') });

    succeeded(await cluster.cli('group', 'add', 9));
    expect(await cluster.cli('apply', out, '--yes', '--json')).toMatchObject({
      code: 3,
      json: { error: { code: 'plan-stale' } },
    });
    succeeded(await cluster.cli('group', 'remove', 9, '--yes'));

    const killed = cluster.spawn('apply', out, '--yes', '--batch', 50, '--pause', '1h', '--progress', 'json');
    await killed.waitForStderr(/"slotsDone":[1-9]/);
    expect((await cluster.cli('plan', out)).code).toBe(5);
    killed.kill('SIGKILL');
    await killed.done;
    succeeded(await cluster.cli('apply', out, '--yes'));
    expect(await slotCounts(cluster)).toEqual([256, 768]);
    expect(succeeded(await cluster.cli('apply', out)).stdout).toContain('Nothing to do');
    await expectKeysInPlace(cluster, before);
  });

  test('a restarted proxy is a difference, and apply brings it back', async () => {
    const file = fileOf(succeeded(await cluster.cli('export')).stdout);
    await cluster.proxies[0]!.restart();
    expect((await cluster.cli('plan', file)).code).toBe(5);
    succeeded(await cluster.cli('apply', file, '--yes'));
    expect((await cluster.proxies[0]!.stats()).online).toBe(true);
    expect((await cluster.cli('plan', file)).code).toBe(0);
  });

  test('a master is replaced by adding, promoting and pruning, and the order in the file does not undo it', async () => {
    const before = await snapshot(cluster);
    const heir = await startRedis();
    cluster.servers.push(heir);
    const { group } = succeeded(await cluster.cli('export', '--json')).json;
    const withServers = (...servers: string[]) => fileOf({ group: [{ ...group[0], servers }, group[1]] });
    const old = cluster.servers[0]!.address;

    expect((await cluster.cli('apply', withServers(heir.address), '--prune', '--yes')).code).toBe(3);
    succeeded(await cluster.cli('apply', withServers(heir.address), '--yes'));
    succeeded(await cluster.cli('server', 'promote', heir.address, '--yes'));
    expect((await cluster.cli('plan', withServers(old, heir.address), '--prune')).code).toBe(0);
    const pruned = succeeded(await cluster.cli('apply', withServers(heir.address), '--prune', '--yes', '--json'));
    expect(kindsOf(pruned)).toEqual(['remove-server']);
    await expectKeysInPlace(cluster, before);
  });

  test('a proxy that the file omits is shut down only with --prune', async () => {
    const { group } = succeeded(await cluster.cli('export', '--json')).json;
    const file = fileOf({ proxies: [], group });
    expect(succeeded(await cluster.cli('apply', file)).stderr).toContain('kept without --prune: proxy');
    expect(kindsOf(succeeded(await cluster.cli('apply', file, '--prune', '--yes', '--json')))).toEqual([
      'remove-proxy',
    ]);
    expect((await cluster.topology()).proxies).toEqual([]);
  });
});
