/** What the coordinator knows of a product's cutover. It is read there, and never through a dashboard, which must stop. */
import { isLive, RUN_NAMES } from '../model/run.js';
import type { RunRecord } from '../model/run.js';
import type { Topology } from '../model/topology.js';
import { existing } from '../product/cluster.js';
import type { Cluster } from '../product/cluster.js';
import { refuseLiveRun } from '../product/job.js';
import type { Records } from '../zk-store/records.js';

export async function loadProduct(cluster: Cluster): Promise<Topology> {
  const product = cluster.requireProduct();
  return existing(await cluster.requireStore().load(product), product);
}

export function recordsOf(cluster: Cluster): Records {
  return cluster.requireStore().records(cluster.requireProduct());
}

/** Newest first. A cleanup counts while it runs, since it deletes what a cutover would take up. */
export async function readCutoverRuns(records: Records): Promise<RunRecord[]> {
  return (await records.readRuns()).filter((run) => run.kind === 'cutover' || (run.kind === 'cleanup' && isLive(run)));
}

/** Two runs would write to the target in no order. A run that sees another stops, so both may stop. */
export function refuseOtherRuns(runs: readonly RunRecord[], own?: string): void {
  const toEnd = 'codis-admin cutover switch, or codis-admin cutover abort';
  refuseLiveRun(
    runs,
    ({ id }) => id !== own,
    'cutover-running',
    ({ kind }) => `a ${RUN_NAMES[kind]}`,
    toEnd,
  );
}

export async function removeEndedRuns(records: Records, runs: readonly RunRecord[]): Promise<void> {
  for (const { id } of runs.filter((run) => !isLive(run))) await records.forgetRun(id);
}
