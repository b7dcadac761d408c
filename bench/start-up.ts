/** The short commands, whose time is mostly start-up. */
import { spawnSync } from 'node:child_process';
import { slotsOwnedBy } from '../src/model/topology.js';
import { CLI_PATH, type Cluster, startCluster, startDashboard, succeeded } from '../test/support/index.js';
import { type Measurement, runOriginal, timed } from './contenders.js';
import { coordinator } from './coordinator.js';

const STARTS = 20;

/** The median of many starts. */
function timeStart(args: string[]): Promise<Measurement> {
  const times = Array.from({ length: STARTS }, () => {
    const since = performance.now();
    if (spawnSync(process.execPath, args).status !== 0) throw new Error(`node ${args.join(' ')} failed`);
    return (performance.now() - since) / 1000;
  });
  return Promise.resolve({ seconds: times.sort((a, b) => a - b)[STARTS / 2]! });
}

export const help = (): Promise<Measurement> => timeStart([CLI_PATH, '--help']);
export const bareNode = (): Promise<Measurement> => timeStart(['-e', '0']);

async function measureAssignment(measure: (cluster: Cluster) => Promise<Measurement>): Promise<Measurement> {
  const cluster = await startCluster({ coordinator, groups: 1, assign: {} });
  const measurement = await measure(cluster);
  const routed = (await cluster.proxies[0]!.routes()).filter((route) => route.backend_addr !== undefined);
  if (routed.length !== 1024 || slotsOwnedBy(await cluster.topology(), 1).length !== 1024) {
    throw new Error('not every slot was assigned');
  }
  return measurement;
}

export function slotInit(): Promise<Measurement> {
  return measureAssignment((cluster) => timed(() => cluster.spawn('slot-init', '--group', 1).done.then(succeeded)));
}

export function originalSlotsAssign(): Promise<Measurement> {
  return measureAssignment(async (cluster) => {
    const dashboard = await startDashboard(cluster);
    return timed(() => runOriginal(dashboard, '--slots-assign', '--beg=0', '--end=1023', '--gid=1', '--confirm'));
  });
}
