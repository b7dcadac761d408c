/** After the switch, nothing but `cutover undo` reopens the old data. */
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, describe, expect, it } from 'vitest';
import { productPath } from '../../src/zk-store/paths.js';
import { connectorFor } from '../../src/zk-store/index.js';
import { snapshot, startDashboard, startRedis, startServe, stopAll, succeeded, tempDir } from '../support/index.js';
import { destinations, failure, loadFirstDatabase, PATIENT, startProduct } from './support.js';

afterAll(stopAll);

describe.each(['offline', 'forwarded'])('with the slots %s', async (mode) => {
  const [cluster, target] = await Promise.all([startProduct(), startRedis()]);
  await loadFirstDatabase(cluster, 200);
  const [proxy] = cluster.proxies;
  const [first, second] = cluster.servers.map(({ address }) => address);
  const [dump, file] = [join(tempDir(), 'dump.json'), join(tempDir(), 'cluster.toml')];
  writeFileSync(dump, succeeded(await cluster.cli('config', 'dump')).stdout);
  writeFileSync(file, succeeded(await cluster.cli('export')).stdout);
  const keys = await snapshot(cluster);
  const forward = mode === 'forwarded' ? ['--forward', target.address] : [];
  succeeded(await cluster.cli('cutover', 'run', target.address, '--switch', ...forward, ...PATIENT));

  const cli = (line: string) => cluster.cli(...line.split(' '), '--yes', '--json');
  async function expectClosed(after = ''): Promise<void> {
    expect(await destinations(cluster), after).toEqual([mode === 'offline' ? 'offline' : target.address]);
  }

  it('no command reopens or deletes the old data', async () => {
    const topology = await cluster.topology();
    const refused = [
      'slot-init --slots 0-9 --group 1 --force',
      `config restore ${dump} --force`,
      `config rebuild --server ${first} --server ${second} --force`,
      'key strays --drop',
      'key strays --return',
      'cutover abort',
      `cutover run ${first}`,
    ];
    for (const line of refused) expect(failure(await cli(line)), line).toEqual([3, 'cut-over']);
    const others = [
      'slot-migrate --slots 0-9 --target 1',
      'slot-migrate --resume',
      'slot-migrate --abort',
      'rebalance',
      `apply ${file}`,
      `apply ${file} --prune`,
      'group drain 3',
      'move resume',
      'check --fix',
      'check --deep --fix',
      'proxy resync',
    ];
    for (const line of others) await cli(line).then(() => expectClosed(line));
    expect((await cluster.topology()).slots).toEqual(topology.slots);
    expect([await snapshot(cluster), await snapshot([target])]).toEqual([keys, keys]);
  });

  it('a proxy that restarts comes back closed, by a command, by serve or by a dashboard', async () => {
    await proxy!.restart();
    succeeded(await cli(`proxy add ${proxy!.adminAddress}`));
    await expectClosed();

    const serve = await startServe(cluster);
    await proxy!.restart();
    await expect.poll(async () => (await proxy!.stats()).online).toBe(true);
    await expectClosed();
    serve.kill();
    await serve.done;

    const dashboard = await startDashboard(cluster);
    await proxy!.restart();
    succeeded(await cli(`proxy add ${proxy!.adminAddress}`));
    expect(failure(await cli('slot-init --slots 0-9 --group 1 --force'))).toEqual([3, 'cut-over']);
    await expectClosed();
    await dashboard.stop();
  });

  it('lost metadata is not restored or rebuilt onto the old data, until an undo', async () => {
    const client = await connectorFor(cluster.coordinator, 60_000)();
    await client.removeTree(productPath(cluster.product));
    await client.close();
    for (const line of [
      `config restore ${dump} --force`,
      `config rebuild --server ${first} --server ${second} --force`,
    ])
      expect(failure(await cli(line)), line).toEqual([3, 'cut-over']);
    await expectClosed();
    expect(failure(await cli('cutover undo'))).toEqual([3, 'no-cutover']);
    expect(succeeded(await cli('cutover undo --discard-writes')).json.changed).toBe(true);
    succeeded(await cli(`config restore ${dump} --force`));
  });
});
