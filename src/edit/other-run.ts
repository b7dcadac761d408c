import { describeCaller, isLive } from '../model/run.js';
import type { Backend } from '../product/backend.js';
import type { Cluster } from '../product/cluster.js';
import { describeOwner } from '../product/lock.js';

/** The run of this tool that is changing the product just now, in words. A dry run takes no lock, so it has to ask. */
export async function findOtherRun({ store }: Cluster, backend: Backend): Promise<string | undefined> {
  const [owner, runs] = await Promise.all([
    backend.via === 'coordinator' ? store?.readLock(backend.product) : undefined,
    backend.records().then((records) => records?.readRuns().catch(() => undefined)),
  ]);
  const run = runs?.find((each) => isLive(each) && each.kind !== 'cutover');
  if (run !== undefined) return `"${run.command}", by ${describeCaller(run)}`;
  return owner?.kind === 'codis-admin' && owner.alive !== false ? describeOwner(owner) : undefined;
}
