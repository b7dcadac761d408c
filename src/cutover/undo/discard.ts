/** `cutover undo --discard-writes`: reopens Codis on the data that it has. It touches no key of the applications. */
import { withoutCutover } from '../../model/cutover.js';
import type { Retirement, UndoPlan } from '../../model/cutover.js';
import type { Topology } from '../../model/topology.js';
import type { Cluster } from '../../product/cluster.js';
import { withHistory } from '../../product/history.js';
import { recordsOf } from '../records.js';
import { withProductLock, withRouter } from '../routes.js';
import { refuseOtherUndo } from './copy-back.js';
import { closeCopyBack } from './ends.js';
import { planUndo } from './plan.js';
import { asUnfinished, reopen } from './reopen.js';

export interface UndoOptions {
  readonly dryRun: boolean;
  /** It throws to decline. */
  readonly confirm: (plan: UndoPlan) => Promise<void>;
}

export async function discardWrites(
  cluster: Cluster,
  topology: Topology,
  { dryRun, confirm }: UndoOptions,
): Promise<UndoPlan | undefined> {
  const planOf = (current: Topology): Promise<UndoPlan> =>
    planUndo(cluster, current, current.journal.cutover?.copy_back === undefined ? 'discard' : 'discard-rest');
  if (dryRun) return planOf(topology);
  return withProductLock(cluster, async (writer) => {
    if (writer.topology.journal.cutover === undefined) return undefined;
    // Again under the lock, which an undo that has just started takes before its first write.
    refuseOtherUndo(await recordsOf(cluster).readRuns());
    const plan = await planOf(writer.topology);
    await confirm(plan);
    await withHistory(cluster, [`undo the cutover to ${plan.target}, and discard its writes`], async () => {
      // An undo that is only frozen must not write to Codis once that serves again.
      if (plan.writes === 'discard-rest') await closeCopyBack(cluster);
      await withRouter(cluster, writer, async (router) => {
        await reopen(cluster, writer, router);
        await writer.update(withoutCutover);
      }).catch((error: unknown) => Promise.reject(asUnfinished(error) as Error));
    });
    return plan;
  });
}

/** For a product whose metadata is lost: lets a restore or a rebuild serve its old servers. */
export async function forgetRetirement(
  cluster: Cluster,
  { target, switchedAt }: Retirement,
  { dryRun, confirm }: UndoOptions,
): Promise<UndoPlan> {
  const plan: UndoPlan = { target, switchedAt, groups: [], writes: 'discard' };
  if (dryRun) return plan;
  await confirm(plan);
  await withHistory(cluster, [`forget the cutover to ${target}`], () => recordsOf(cluster).writeRetirement(undefined));
  return plan;
}
