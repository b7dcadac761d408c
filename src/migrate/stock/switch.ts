/** Hands one wave of copied slots to the target. Each round trip under the lock is one that clients wait for. */
import type { NameComparison } from '../../transfer/comparison/comparison.js';
import type { Suspects } from '../../transfer/comparison/suspects.js';
import type { Follower } from '../../transfer/follower.js';
import type { WriteContext } from '../../live/context.js';
import { refuseFailovers } from '../../live/failovers.js';
import { describeSlots } from '../../model/change.js';
import { allEnded } from '../../model/stop.js';
import { confirmIsMaster } from './ends.js';
import { withSwitched } from './journal.js';
import type { Target } from './target.js';

/** What a pass has for one of its targets. */
export interface Copy {
  readonly follower: Follower;
  readonly comparison: NameComparison;
  readonly target: Target;
  readonly suspects: Suspects;
}

/** False if the wave ran out of time under the lock; the source then still owns it. */
export async function switchWave(
  context: WriteContext,
  copy: Copy,
  wave: readonly number[],
  budget: { readonly copyMs: number; readonly replicateMs: number },
): Promise<boolean> {
  const { router, report } = context;
  const { follower, target, suspects } = copy;
  const group = target.ends.move.target;
  report.detail(`wave: ${describeSlots(wave)} to group ${group}`);
  let marking: Promise<void> | undefined;
  const switchLocked = async (): Promise<boolean> => {
    if (!(await follower.drain(wave, performance.now() + budget.copyMs))) return false;
    // The target answers in this order, so the checks come last: whatever befell it before then has spoilt the copy.
    const [, isReplicated] = await allEnded<unknown>([
      target.markReceived(wave),
      target.replicas.caughtUp(budget.replicateMs),
      suspects.confirm(wave),
      target.memory.confirmNoEviction(),
      confirmMasters(context, copy),
      follower.barrier(),
    ]);
    if (!isReplicated) return false;
    await router.store((topology) => withSwitched(topology, wave, group));
    marking = target.receipt.markSwitched(wave);
    marking.catch(() => undefined);
    return true;
  };
  target.isInHurry = true;
  const hasSwitched = await router.whileLocked(wave, switchLocked).finally(() => (target.isInHurry = false));
  await marking;
  return hasSwitched;
}

/** A slot must never switch from or to a server that has stopped being its group's master, or is about to. */
export async function confirmMasters({ remotes, writer }: WriteContext, { target }: Copy): Promise<void> {
  const { move, source } = target.ends;
  await allEnded<unknown>([
    refuseFailovers(remotes, writer.topology, [move.source, move.target]),
    confirmIsMaster(source),
    confirmIsMaster(target.connection).then((info) => target.replicas.requireAttached(info)),
  ]);
}
