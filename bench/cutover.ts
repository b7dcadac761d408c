/** Each contender copies two freshly loaded codis-servers into a Redis Cluster of three masters, and is then checked. */
import { execFile, spawn } from 'node:child_process';
import { existsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import { stringify } from 'smol-toml';
import { sum } from '../src/model/quantities.js';
import { startTargetCluster, type TargetCluster } from '../test/cutover/targets.js';
import { signalGroup, supervise } from '../test/support/cleanup.js';
import { type Cluster, onCleanup, type Server, startCluster, succeeded, tempDir } from '../test/support/index.js';
import { amountOf, type Measurement, readPeakMegabytes, spawnTool, timed, type Workload } from './contenders.js';
import { coordinator } from './coordinator.js';
import { isMoving, isString, keyOf, load, valueOf } from './data.js';

const REDIS_SHAKE = join(process.env.CODIS_BIN ?? '', 'redis-shake');
const POLL_MS = 25;

async function countKeys({ nodes }: TargetCluster): Promise<number> {
  return sum(await Promise.all(nodes.map((node) => node.client().dbsize())));
}

async function measure(
  workload: Workload,
  copy: (cluster: Cluster, target: TargetCluster) => Promise<Partial<Measurement>>,
): Promise<Measurement> {
  const cluster = await startCluster({ coordinator, assign: { 1: '0-511', 2: '512-1023' } });
  const target = await startTargetCluster({ replicas: 0 });
  for (const node of workload.refusesDumps ? target.nodes : []) await node.client().acl('SETUSER', 'mover', '-restore');
  await load(cluster.servers[0]!, workload, isMoving);
  await load(cluster.servers[1]!, workload, (key) => !isMoving(key));
  let figures: Partial<Measurement> = {};
  const measurement = await timed(async () => (figures = await copy(cluster, target)), cluster.servers, target.nodes);
  const receipts = await Promise.all(target.nodes.map((node) => node.client().keys('codis-admin:*')));
  const found = (await countKeys(target)) - receipts.flat().length;
  if (found !== workload.keys) throw new Error(`${found} of ${workload.keys} keys arrived`);
  for (let index = 0; index < workload.keys; index += Math.ceil(workload.keys / 200) + 1) {
    if (!isString(index, workload)) continue;
    const value = await target.client().get(keyOf(index));
    if (value !== valueOf(index, workload)) throw new Error(`${keyOf(index)} lost its value`);
  }
  return { ...measurement, ...amountOf(workload.keys, workload), ...figures };
}

/** Rewrites a key a millisecond with the value that it has, until the switch. Gives the longest wait for a reply. */
async function writeUntil(done: Promise<unknown>, cluster: Cluster, workload: Workload): Promise<number> {
  const client = cluster.proxies[0]!.connect();
  const waits: Promise<number>[] = [];
  const timer = setInterval(() => {
    const [index, since] = [(waits.length * 104_729) % workload.keys, performance.now()];
    const waited = (): number => performance.now() - since;
    waits.push(client.set(keyOf(index), valueOf(index, workload)).then(waited, waited));
  }, 1);
  await done.finally(() => clearInterval(timer));
  return (await Promise.all(waits)).reduce((longest, wait) => Math.max(longest, wait), 0);
}

/** The whole run: checks, copy, comparison and switch. */
export function cutOver(workload: Workload): Promise<Measurement> {
  return measure(workload, async (cluster, target) => {
    const since = performance.now();
    const args = ['cutover', 'run', target.url, '--switch', '--json', '--progress', 'json'];
    const child = spawnTool(cluster, args, workload.distanceMs);
    let peakMegabytes = 0;
    const watcher = setInterval(() => (peakMegabytes = Math.max(peakMegabytes, readPeakMegabytes(child.pid))), 100);
    const [copySeconds, longestMs, result] = await Promise.all([
      child.waitForStderr(/"phase":"verify"/).then(() => (performance.now() - since) / 1000),
      workload.clients ? writeUntil(child.done, cluster, workload) : undefined,
      child.done,
    ]).finally(() => clearInterval(watcher));
    return { copySeconds, longestMs, peakMegabytes, heldMs: succeeded(result).json.heldMs };
  });
}

/** One process for each group. It never ends by itself, so the time is until the last key has arrived. */
function redisShake(workload: Workload): Promise<Measurement> {
  return measure(workload, async ({ servers }, target) => {
    const start = ({ address }: Server) => {
      const cwd = tempDir();
      const config = { sync_reader: { address }, redis_writer: { cluster: true, address: target.nodes[0]!.address } };
      writeFileSync(join(cwd, 'shake.toml'), stringify(config));
      const child = spawn(REDIS_SHAKE, ['shake.toml'], { cwd, detached: true, stdio: 'ignore' });
      supervise(child);
      onCleanup(() => signalGroup(child.pid ?? 0, 'SIGKILL'));
      return child;
    };
    const children = servers.map(start);
    while ((await countKeys(target)) < workload.keys) {
      if (children.some(({ exitCode }) => exitCode !== null)) throw new Error('RedisShake ended early');
      await sleep(POLL_MS);
    }
    return { peakMegabytes: sum(children.map(({ pid }) => readPeakMegabytes(pid ?? 0))) };
  });
}

/** One process for each group. It follows no writes. */
function redisCliImport(workload: Workload): Promise<Measurement> {
  return measure(workload, async ({ servers }, target) => {
    const copy = ({ address }: Server): Promise<unknown> => {
      const args = ['--cluster', 'import', target.nodes[0]!.address, '--cluster-from', address, '--cluster-copy'];
      return promisify(execFile)('redis-cli', args, { maxBuffer: Infinity });
    };
    await Promise.all(servers.map(copy));
    return {};
  });
}

export const cutoverPeer: Record<string, typeof cutOver> = existsSync(REDIS_SHAKE)
  ? { RedisShake: redisShake }
  : { 'redis-cli': redisCliImport };
