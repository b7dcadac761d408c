/** Takes a throwaway product to a Redis Cluster while a client writes, and back, with the real commands. */
import { setTimeout as sleep } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import { startTargetCluster, targetSnapshot } from '../test/cutover/targets.js';
import { type Cluster, loadMixedKeys, snapshot, startCluster, TRAFFIC_PREFIX } from '../test/support/index.js';
import { explain, runDemo, showAndRun } from './narration.js';

const KEY_COUNT = 20_000;
const COUNTER = `${TRAFFIC_PREFIX}counter`;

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
  await showAndRun(cluster.env, `cutover check ${url}`);

  explain('Copy, follow the writes, compare, and switch.');
  await showAndRun(cluster.env, `cutover run ${url} --switch`);
  await showAndRun(cluster.env, `cutover verify ${url}`);

  explain('Read every key back from the cluster.');
  const [acknowledged, stored] = [await counting, Number(await target.client().get(COUNTER))];
  if (!isDeepStrictEqual(await targetSnapshot(target), before))
    throw new Error("the cluster's keys differ from Codis's");
  if (stored !== acknowledged) throw new Error(`the client counted to ${acknowledged}, and the cluster has ${stored}`);
  console.log(
    `All ${before.size} keys are unchanged. The client counted to ${acknowledged}, and the cluster has ${stored}.`,
  );

  explain('On the cluster, count on, add a key, delete one and give one a TTL. Then go back to Codis.');
  const client = target.client();
  const [count] = await Promise.all([
    client.incrby(COUNTER, 1000),
    client.rpush('added', 'on the cluster'),
    client.del('key:6'),
    client.expire('key:9', 3600),
  ]);
  // An undo refuses while a client that has written is connected.
  client.disconnect();
  const changed = await targetSnapshot(target);
  await showAndRun(cluster.env, 'cutover undo --yes');

  explain('Read every key back from Codis.');
  const back = Number(await cluster.proxies[0]!.client().get(COUNTER));
  if (back !== count || !isDeepStrictEqual(await snapshot(cluster), changed))
    throw new Error("Codis's keys differ from the cluster's");
  console.log(`Codis has all ${changed.size} keys as the cluster left them, and the count of ${back}.`);
}

await runDemo(demo);
