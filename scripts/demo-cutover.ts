/** Cuts a throwaway product over to a Redis Cluster with the real commands, while a client writes. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import chalk from 'chalk';
import { startTargetCluster, targetSnapshot } from '../test/cutover/targets.js';
import {
  CLI_PATH,
  cleanEnv,
  type Cluster,
  loadMixedKeys,
  snapshot,
  startCluster,
  stopAll,
  TRAFFIC_PREFIX,
} from '../test/support/index.js';

const KEY_COUNT = 20_000;
const COUNTER = `${TRAFFIC_PREFIX}counter`;

function explain(text: string): void {
  console.log(chalk.dim(`\n# ${text}`));
}

async function codisAdmin(cluster: Cluster, line: string): Promise<void> {
  console.log(chalk.bold(`$ codis-admin ${line}`));
  const env = cleanEnv({ ...cluster.env, NO_COLOR: process.env.NO_COLOR });
  const [code] = await once(
    spawn(process.execPath, [CLI_PATH, ...line.split(' ')], { env, stdio: 'inherit' }),
    'close',
  );
  if (code !== 0) throw new Error(`"codis-admin ${line}" exited with ${code}`);
}

/** Gives the last count that was acknowledged before the proxy refused one. */
async function countUntilRefused(cluster: Cluster): Promise<number> {
  const client = cluster.proxies[0]!.connect();
  for (let count = 0; ; await sleep(1)) {
    const next = await client.incr(COUNTER).catch(() => undefined);
    if (next === undefined) return count;
    count = next;
  }
}

async function demo(): Promise<void> {
  explain(
    'Start a product of two groups and a proxy, and a Redis Cluster of three masters with replicas, on loopback.',
  );
  const coordinator = process.argv.includes('--zookeeper') ? 'zookeeper' : 'filesystem';
  const [cluster, target] = await Promise.all([
    startCluster({ servers: 'redis', coordinator, assign: { 1: '0-511', 2: '512-1023' } }),
    startTargetCluster(),
  ]);
  const url = `redis://${target.nodes[0]!.address}`;

  explain(`Load ${KEY_COUNT} keys of every type, and start a client that counts up through the proxy.`);
  await loadMixedKeys(cluster.proxies[0]!, KEY_COUNT, { databases: [0] });
  const before = await snapshot(cluster);
  const counting = countUntilRefused(cluster);

  explain('See what would stop the copy, and what would break in the applications.');
  await codisAdmin(cluster, `cutover check ${url}`);

  explain('Copy, follow the writes, compare, and switch.');
  await codisAdmin(cluster, `cutover run ${url} --switch`);
  await codisAdmin(cluster, `cutover verify ${url}`);

  explain('Read every key back from the cluster.');
  const [acknowledged, stored] = [await counting, Number(await target.client().get(COUNTER))];
  if (!isDeepStrictEqual(await targetSnapshot(target), before))
    throw new Error("the cluster's keys differ from Codis's");
  if (stored !== acknowledged) throw new Error(`the client counted to ${acknowledged}, and the cluster has ${stored}`);
  console.log(
    `All ${before.size} keys are unchanged. The client counted to ${acknowledged}, and the cluster has ${stored}.`,
  );
}

try {
  await demo();
} catch (error) {
  console.error(`The demo failed: ${(error as Error).message}`);
  process.exitCode = 1;
} finally {
  explain('Stop the servers and delete their files.');
  await stopAll();
}
