/** Backs up two freshly loaded codis-servers, or restores them from that file, and checks the result. */
import { join } from 'node:path';
import { sum } from '../src/model/quantities.js';
import { type CliArgs, type Cluster, startCluster, succeeded, tempDir } from '../test/support/index.js';
import { type Waits, withClients } from './clients.js';
import { amountOf, type Measurement, readPeakMegabytes, timed, type Workload } from './contenders.js';
import { coordinator } from './coordinator.js';
import { isMoving, keyOf, load, valueOf } from './data.js';

async function loaded(workload: Workload): Promise<{ cluster: Cluster; file: string }> {
  const cluster = await startCluster({ coordinator, assign: { 1: '0-511', 2: '512-1023' } });
  await load(cluster.servers[0]!, workload, isMoving);
  await load(cluster.servers[1]!, workload, (key) => !isMoving(key));
  return { cluster, file: join(tempDir(), 'backup.gz') };
}

async function measure(cluster: Cluster, workload: Workload, ...args: CliArgs): Promise<Measurement> {
  let [peakMegabytes, heldMs] = [0, undefined as number | undefined];
  let waits: Waits | undefined;
  const run = async (): Promise<void> => {
    const child = cluster.spawn('backup', ...args, '--json');
    const watcher = setInterval(() => (peakMegabytes = Math.max(peakMegabytes, readPeakMegabytes(child.pid))), 100);
    heldMs = succeeded(await child.done.finally(() => clearInterval(watcher))).json.heldMs;
  };
  const underClients = async (): Promise<Waits> => (waits = await withClients(cluster.proxies[0]!, workload, run));
  const measurement = await timed(workload.clients ? underClients : run, cluster.servers);
  return { ...measurement, ...amountOf(workload.keys, workload), ...waits, peakMegabytes, heldMs };
}

export async function backUp(workload: Workload): Promise<Measurement> {
  const { cluster, file } = await loaded(workload);
  const measurement = await measure(cluster, workload, 'create', file);
  const { keys } = succeeded(await cluster.spawn('backup', 'verify', file, '--json').done).json;
  if (keys !== workload.keys) throw new Error(`the backup has ${keys} of ${workload.keys} keys`);
  return measurement;
}

/** With the verification of the file, and the comparison. */
export async function restore(workload: Workload): Promise<Measurement> {
  const { cluster, file } = await loaded(workload);
  succeeded(await cluster.spawn('backup', 'create', file, '--max-hold', '5s').done);
  await Promise.all(cluster.servers.map((server) => server.client().flushall()));
  const measurement = await measure(cluster, workload, 'restore', file);
  const found = sum(await Promise.all(cluster.servers.map((server) => server.client().dbsize())));
  if (found !== workload.keys) throw new Error(`${found} of ${workload.keys} keys came back`);
  for (let index = 0; index < workload.keys; index += Math.ceil(workload.keys / 200)) {
    const value = await cluster.proxies[0]!.client().get(keyOf(index));
    if (value !== valueOf(index, workload)) throw new Error(`${keyOf(index)} lost its value`);
  }
  return measurement;
}
