/** A move and a cutover, when the coordinator or the run itself stalls while slots are locked. */
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, describe, expect, it } from 'vitest';
import { connectorFor } from '../../src/zk-store/index.js';
import { lockPath } from '../../src/zk-store/paths.js';
import {
  type Cluster,
  keyInSlot,
  sharedZooKeeper,
  spawnCli,
  startCluster,
  startEtcd,
  startRedis,
  startRelay,
  stopAll,
  succeeded,
  tempDir,
  waitFor,
} from '../support/index.js';
import { runScripted } from './faults.js';

afterEach(stopAll);

const KEY = keyInSlot(1);
const isLocked = async (cluster: Cluster) => (await cluster.proxies[0]!.routes())[1]!.locked === true;

/** As when it lapses. */
async function removeLock(cluster: Cluster): Promise<void> {
  const client = await connectorFor(cluster.coordinator, 60_000)();
  await client.removeTree(lockPath(cluster.product));
  await client.close();
}

describe.each(['cutover', 'move'])('a %s', (kind) => {
  async function commandFor(): Promise<string[]> {
    if (kind === 'move') return ['slot-migrate', '--slots', '1', '--target', '2', '--timeout', '60s'];
    const { address } = await startRedis();
    return ['cutover', 'run', address, '--switch', '--forward', address, '--timeout', '60s', '--max-hold', '10s'];
  }

  /** Frees the slots as the next holder of the lock, and writes. The stalled commit must not hide that write. */
  async function takeOver(cluster: Cluster, resume: () => Promise<unknown>): Promise<void> {
    expect(await isLocked(cluster)).toBe(true);
    await removeLock(cluster);
    succeeded(await cluster.cli('proxy', 'resync'));
    await cluster.proxies[0]!.client().set(KEY, 'after');
    await resume();
    succeeded(await cluster.cli('proxy', 'resync'));
    expect(await cluster.proxies[0]!.client().get(KEY)).toBe('after');
  }

  it('cannot commit on etcd once the next holder of the lock has freed its slots', async () => {
    const etcd = await startEtcd();
    const cluster = await startCluster({ servers: 'redis', coordinator: { kind: 'etcd', address: etcd.address } });
    await cluster.proxies[0]!.client().set(KEY, 'before');
    let held: number | undefined;
    let answer = '';
    const relay = await startRelay(etcd.address, ({ from, text, connection }) => {
      if (from === 'server' && connection === held) answer += text;
      if (from === 'server' || held !== undefined || !/switched_at|%22finished%22/.test(text)) return 'pass';
      held = connection;
      return 'hold';
    });
    const run = cluster.spawn(...(await commandFor()), '--etcd', relay.address);
    await waitFor(() => held !== undefined);
    run.kill('SIGSTOP');

    await takeOver(cluster, async () => {
      relay.release();
      await waitFor(() => answer !== '');
      expect(answer).toContain('412 Precondition Failed');
      run.kill('SIGCONT');
      await run.done;
    });
  });

  it('cannot commit on the filesystem once the next holder of the lock has freed its slots', async () => {
    const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem' });
    await cluster.proxies[0]!.client().set(KEY, 'before');
    const preload = join(tempDir(), 'stall.cjs');
    writeFileSync(
      preload,
      `const fs = require('fs'), { renameSync } = fs;
      let hasStalled = false;
      fs.renameSync = (from, to) => {
        if (!hasStalled && /switched_at|"state": "finished"/.test(fs.readFileSync(from))) {
          hasStalled = true;
          fs.writeSync(2, 'stalled');
          process.kill(process.pid, 'SIGSTOP');
        }
        renameSync(from, to);
      };`,
    );
    const run = spawnCli(await commandFor(), { env: { ...cluster.env, NODE_OPTIONS: `--require ${preload}` } });
    await run.waitForStderr(/stalled/);

    await takeOver(cluster, async () => {
      run.kill('SIGCONT');
      expect((await run.done).stderr).toContain('has lapsed or was removed');
    });
  });

  it('lets its clients go while ZooKeeper is frozen before the commit', async () => {
    const relay = await startRelay(await sharedZooKeeper());
    const cluster = await startCluster({
      servers: 'redis',
      coordinator: { kind: 'zookeeper', address: relay.address },
    });
    let isFrozen = false;
    const running = runScripted(cluster, await commandFor(), {
      async afterPush(_, [route]) {
        if (isFrozen || !route?.locked) return;
        isFrozen = true;
        relay.intercept(() => 'hold');
      },
    });
    await waitFor(() => isFrozen);

    await cluster.proxies[0]!.client().set(KEY, 'served');
    expect(await cluster.servers[0]!.client().get(KEY)).toBe('served');
    relay.intercept();
    relay.release();

    succeeded(await running);
    expect(await cluster.proxies[0]!.client().get(KEY)).toBe('served');
  });
});
