/** Each contender moves half the slots of one freshly loaded server to an empty one, and is then checked. */
import { execFile } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import { sum } from '../src/model/quantities.js';
import type { ForwardMethod } from '../src/model/settings.js';
import { SLOT_COUNT, slotOfKey } from '../src/model/slots.js';
import {
  type CliArgs,
  type CliProcess,
  type Cluster,
  codisCommand,
  type Dashboard,
  httpCall,
  reservePort,
  type Server,
  spawnCli,
  startCluster,
  startDashboard,
  startRedis,
  startServer,
  succeeded,
  waitFor,
} from '../test/support/index.js';
import { copyCompareAndPurge } from './bare-loop.js';
import { type BigKey, loadBigKey, withBigKeyWriter } from './big-key.js';
import { type Waits, withClients, withWriter } from './clients.js';
import { coordinator } from './coordinator.js';
import { cpuSecondsOfChildren, cpuSecondsOfServers } from './cpu.js';
import { countMoving, type Data, keyOf, load, MOVING_SLOTS, verify } from './data.js';

export interface Measurement extends Partial<Waits> {
  readonly seconds: number;
  /** Of the contender's process, if it ends with the run, and of the servers that lose and gain keys. */
  readonly cpuSeconds?: number;
  readonly sourceCpuSeconds?: number;
  readonly targetCpuSeconds?: number;
  /** The keys that moved, and the bytes of their values. */
  readonly keys?: number;
  readonly bytes?: number;
  readonly peakMegabytes?: number;
  readonly scanCalls?: number;
  /** Of a cutover: until every key was copied once, and how long the switch held clients. */
  readonly copySeconds?: number;
  readonly heldMs?: number;
}

export interface Workload extends Data {
  readonly servers: 'codis' | 'redis';
  readonly method?: ForwardMethod;
  /** Run client traffic through the proxy meanwhile. */
  readonly clients?: boolean;
  /** Those clients write with EVAL. */
  readonly scripts?: boolean;
  readonly writesPerSecond?: number;
  readonly bigKey?: BigKey;
  /** The target's kind, if it is not the source's. */
  readonly targetKind?: 'codis' | 'redis';
  /** The target refuses RESTORE, so values go by commands between the same servers as they otherwise go by dumps. */
  readonly refusesDumps?: boolean;
  /** How far the tool alone is from everything, each way. */
  readonly distanceMs?: number;
}

const LAST_SLOT = MOVING_SLOTS - 1;
const LONGEST_MS = 3_600_000;
const POLL_MS = 25;
const run = promisify(execFile);

export async function timed(
  work: () => Promise<unknown>,
  sources: readonly Server[] = [],
  targets: readonly Server[] = [],
): Promise<Measurement> {
  const readCpu = (): Promise<[number, number, number]> =>
    Promise.all([cpuSecondsOfChildren(), cpuSecondsOfServers(sources), cpuSecondsOfServers(targets)]);
  const before = await readCpu();
  const since = performance.now();
  await work();
  const seconds = (performance.now() - since) / 1000;
  const [cpuSeconds, sourceCpuSeconds, targetCpuSeconds] = (await readCpu()).map((after, at) => after - before[at]!);
  return { seconds, cpuSeconds, sourceCpuSeconds, targetCpuSeconds };
}

export function amountOf(keys: number, { valueBytes }: Data): Pick<Measurement, 'keys' | 'bytes'> {
  return { keys, bytes: keys * valueBytes };
}

export function runOriginal(dashboard: Dashboard, ...args: string[]): Promise<unknown> {
  return run(codisCommand('codis-admin')[0]!, [`--dashboard=${dashboard.address}`, ...args]);
}

/** `prepare` is not timed; the function that it gives is. */
async function measureMove(
  workload: Workload,
  prepare: (cluster: Cluster, moving: number) => Promise<() => Promise<unknown>>,
): Promise<Measurement> {
  const { servers, targetKind, clients, writesPerSecond, bigKey } = workload;
  const cluster = await startCluster({ coordinator, servers, groups: targetKind ? 1 : 2 });
  if (targetKind) {
    cluster.servers.push(await startServer(targetKind));
    succeeded(await cluster.cli('group', 'add', 2));
    succeeded(await cluster.cli('server', 'add', cluster.servers[1]!.address, '--group', 2));
  }
  const [source, target] = cluster.servers as [Server, Server];
  if (workload.refusesDumps) await target.client().acl('SETUSER', 'default', '-restore');
  await load(source, workload);
  if (bigKey) await loadBigKey(source, bigKey);
  const moving = countMoving(workload);
  const move = await prepare(cluster, moving);
  let measurement: Measurement = { seconds: 0 };
  const measure = async (): Promise<unknown> => (measurement = await timed(move, [source], [target]));
  const proxy = cluster.proxies[0]!;
  let waits: Partial<Waits> = {};
  const beside = async (): Promise<unknown> =>
    clients ? (waits = await withClients(proxy, workload, measure)) : measure();
  if (bigKey) {
    const writerMs = await withBigKeyWriter(proxy, bigKey, beside);
    waits = { ...waits, longestMs: Math.max(writerMs, waits.longestMs ?? 0) };
  } else await (writesPerSecond ? withWriter(proxy, workload, writesPerSecond, beside) : beside());
  await verify(source, target, workload, moving);
  return { ...measurement, ...waits };
}

export async function thisTool(workload: Workload): Promise<Measurement> {
  let peakMegabytes = 0;
  const measurement = await measureMove(workload, async (cluster) => async () => {
    const method = workload.method === undefined ? [] : ['--method', workload.method];
    const args = ['slot-migrate', '--from', 0, '--to', LAST_SLOT, '--target', 2, '--yes', ...method];
    peakMegabytes = await runTool(cluster, args, workload.distanceMs);
  });
  return { ...measurement, peakMegabytes, ...(workload.bigKey ? {} : amountOf(countMoving(workload), workload)) };
}

/** Half of the groups have all the keys, and each gives half of its slots to one of the others. */
export async function doubleGroups(groups: number, workload: Workload): Promise<Measurement> {
  const share = (2 * SLOT_COUNT) / groups;
  const ranges = Array.from({ length: groups / 2 }, (_, at) => [at + 1, `${at * share}-${(at + 1) * share - 1}`]);
  const cluster = await startCluster({
    coordinator,
    servers: workload.servers,
    groups,
    assign: Object.fromEntries(ranges),
  });
  const [sources, targets] = [cluster.servers.slice(0, groups / 2), cluster.servers.slice(groups / 2)];
  const owners = Uint8Array.from({ length: workload.keys }, (_, index) => slotOfKey(Buffer.from(keyOf(index))) / share);
  for (const [at, source] of sources.entries()) await load(source, workload, (_, index) => owners[index] === at);
  let peakMegabytes = 0;
  const rebalance = async (): Promise<number> => (peakMegabytes = await runTool(cluster, ['rebalance', '--yes']));
  const measurement = await timed(rebalance, sources, targets);
  const countOn = async (servers: Server[]): Promise<number> =>
    sum(await Promise.all(servers.map((server) => server.client().dbsize())));
  const [stayed, moved] = [await countOn(sources), await countOn(targets)];
  if (stayed + moved !== workload.keys || Math.abs(moved / workload.keys - 0.5) > 0.05) {
    throw new Error(`of ${workload.keys} keys, ${stayed} stayed and ${moved} moved`);
  }
  return { ...measurement, peakMegabytes, ...amountOf(moved, workload) };
}

/** Drains one stock server into several, and counts the SCAN calls on all of them. */
export async function drainInto(targets: number, data: Data): Promise<Measurement> {
  const cluster = await startCluster({ coordinator, servers: 'redis', groups: 1 + targets });
  await load(cluster.servers[0]!, data);
  let [peakMegabytes, scanCalls, moved] = [0, 0, 0];
  const { seconds } = await timed(async () => (peakMegabytes = await runTool(cluster, ['group', 'drain', 1, '--yes'])));
  for (const server of cluster.servers) {
    scanCalls += Number(/cmdstat_scan:calls=(\d+)/.exec(await server.client().info('commandstats'))?.[1] ?? 0);
    if (server !== cluster.servers[0]) moved += await server.client().dbsize();
  }
  if (moved !== data.keys) throw new Error(`${moved} of ${data.keys} keys arrived`);
  return { seconds, peakMegabytes, scanCalls };
}

export function spawnTool(cluster: Cluster, args: CliArgs, distanceMs?: number): CliProcess {
  const preload = `--import=${new URL('distance.js', import.meta.url)}`;
  const far = distanceMs ? { NODE_OPTIONS: preload, BENCH_DISTANCE_MS: `${distanceMs}` } : {};
  return spawnCli(args, { env: { ...cluster.env, ...far } });
}

/** Gives its peak memory in megabytes. */
async function runTool(cluster: Cluster, args: CliArgs, distanceMs?: number): Promise<number> {
  const child = spawnTool(cluster, args, distanceMs);
  let peakMegabytes = 0;
  const watcher = setInterval(() => (peakMegabytes = Math.max(peakMegabytes, readPeakMegabytes(child.pid))), 100);
  succeeded(await child.done.finally(() => clearInterval(watcher)));
  return peakMegabytes;
}

export function codisDashboard(workload: Workload): Promise<Measurement> {
  return measureMove(workload, async (cluster, moving) => {
    const dashboard = await startDashboard({ ...cluster, method: workload.method });
    const target = cluster.servers[1]!;
    return async () => {
      await runOriginal(dashboard, '--slot-action', '--create-range', '--beg=0', `--end=${LAST_SLOT}`, '--gid=2');
      // The cheap question first, so that polling does not slow the dashboard down.
      while ((await target.client().dbsize()) < moving) await sleep(POLL_MS);
      await waitFor(async () => {
        const { slots } = (await httpCall('GET', dashboard.address, '/topom/stats')).json;
        return slots.every(({ action }: { action: { state?: string } }) => action.state === undefined);
      }, LONGEST_MS);
    };
  });
}

export function bareLoop(workload: Workload): Promise<Measurement> {
  return measureMove(
    workload,
    async ({ servers: [source, target] }) =>
      () =>
        copyCompareAndPurge(source!.client(), target!.client(), workload.servers === 'codis'),
  );
}

/** Codis's move command alone, with no metadata, proxies or checks. It compares nothing. */
export function bareSlotsmgrt(workload: Workload): Promise<Measurement> {
  return measureMove(workload, async ({ servers: [source, target] }) => async () => {
    for (let slot = 0; slot <= LAST_SLOT; slot++) {
      const batch = ['127.0.0.1', target!.port, 30_000, 200, 32 << 20, slot, 500];
      while (((await source!.client().call('SLOTSMGRTTAGSLOT-ASYNC', ...batch)) as number[])[1] !== 0);
    }
  });
}

export async function redisCliReshard(workload: Workload): Promise<Measurement> {
  const startNode = async (): Promise<{ server: Server; busPort: number }> => {
    const busPort = await reservePort();
    return {
      server: await startRedis({ args: ['--cluster-enabled', 'yes', '--cluster-port', `${busPort}`] }),
      busPort,
    };
  };
  const [{ server: source }, { server: target, busPort }] = [await startNode(), await startNode()];
  await source.client().call('CLUSTER', 'ADDSLOTSRANGE', 0, 16383);
  await source.client().call('CLUSTER', 'MEET', '127.0.0.1', target.port, busPort);
  for (const node of [source, target]) {
    await waitFor(async () => /cluster_state:ok.*cluster_known_nodes:2/s.test(await node.client().cluster('INFO')));
  }
  await load(source, workload);
  const [from, to] = [await source.client().cluster('MYID'), await target.client().cluster('MYID')];
  const options = ['--cluster-from', from, '--cluster-to', to, '--cluster-slots', '8192', '--cluster-yes'];
  const measurement = await timed(
    () => run('redis-cli', ['--cluster', 'reshard', source.address, ...options], { maxBuffer: Infinity }),
    [source],
    [target],
  );
  // Redis Cluster hashes keys its own way, so only about half move.
  const moved = await target.client().dbsize();
  if (Math.abs(moved / workload.keys - 0.5) > 0.05) throw new Error(`redis-cli moved ${moved} keys`);
  await verify(source, target, workload, moved);
  return measurement;
}

/** 0 once the process has ended, and where there is no /proc. */
export function readPeakMegabytes(pid: number): number {
  try {
    return Number(/VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${pid}/status`, 'utf8'))?.[1] ?? 0) / 1024;
  } catch {
    return 0;
  }
}
