/** A backup or a restore works on masters and slots that stay as they are. After a change, it starts again. */
import { CodisError, failed, hasCode, messageOf } from '../model/errors.js';
import { isLive, isSlotMove } from '../model/run.js';
import { pause } from '../model/stop.js';
import type { Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { confirmSameSources, readSettledSources, readSources, unfinishedMoveError } from '../product/sources.js';
import type { SourceGroup } from '../product/sources.js';
import type { Run } from '../run/run.js';
import { RetryBudget } from '../sync/retry-budget.js';
import { refuseIfCutOver } from '../model/cutover.js';
import { takeProductLock } from './product-lock.js';
import type { ProductLock } from './product-lock.js';

const RETRY_MS = 500;

/** The masters at the start. Undefined while a move runs, which will be waited for. */
export async function readFirstSources(cluster: Cluster): Promise<SourceGroup[] | undefined> {
  const sources = await readSettledSources(cluster);
  if (sources === undefined) await refuseAbandonedMove(cluster);
  return sources;
}

/** Runs `attempt` until it succeeds, or fails in a way that another would not mend. */
export async function untilDone<T>(
  cluster: Cluster,
  run: Run,
  attempt: (sources: readonly SourceGroup[]) => Promise<T>,
  canRestart: () => boolean = () => true,
): Promise<T> {
  const budget = new RetryBudget(cluster.settings.timeoutMs);
  for (; ; await pause(RETRY_MS, run.signal)) {
    await run.meter.checkpoint(run.signal);
    let hasBegun = false;
    try {
      const sources = await readFirstSources(cluster);
      budget.endOutage();
      hasBegun = sources !== undefined;
      if (sources !== undefined) return await attempt(sources);
      cluster.report.note('slots are moving; waiting until that has ended');
    } catch (error) {
      if (run.signal.aborted || !canRestart()) throw error;
      if (hasBegun) budget.spendRestart(error);
      else budget.spendWait(error);
      cluster.report.note(`${messageOf(error)}; trying again`, hasBegun ? 'always' : undefined);
    }
  }
}

/** Fails unless the same masters still serve the same slots, and none is moving. Gives them as they are now. */
export async function confirmSources(
  cluster: Cluster,
  before: readonly SourceGroup[],
  known?: Topology,
): Promise<SourceGroup[]> {
  const topology = known ?? (await cluster.read());
  refuseIfCutOver(topology, 'copy keys');
  if (unfinishedMoveError(topology) !== undefined) {
    throw failed('sources-changed', 'slots have begun to move', { hint: 'run the command again when that has ended' });
  }
  const now = await readSources(cluster.remotes, topology);
  confirmSameSources(before, now);
  return now;
}

/** The product's lock, if the masters and their slots are still these. */
export async function lockSources(cluster: Cluster, sources: readonly SourceGroup[]): Promise<ProductLock> {
  const lock = await takeProductLock(cluster).catch(async (error: unknown) => {
    // A move holds it, which is waited for however long it takes.
    if (hasCode(error, 'locked')) await confirmSources(cluster, sources);
    throw error;
  });
  try {
    await confirmSources(cluster, sources, lock.topology);
    return lock;
  } catch (error) {
    await lock.release();
    throw error;
  }
}

/** The work has begun, so a refusal no longer says that nothing has changed. */
export function asFailure(error: unknown): unknown {
  if (!(error instanceof CodisError) || (error.kind !== 'refused' && error.kind !== 'usage')) return error;
  return failed(error.code, error.message, { hint: error.hint, cause: error });
}

async function refuseAbandonedMove(cluster: Cluster): Promise<void> {
  const runs = (await (await cluster.records())?.readRuns()) ?? [];
  if (runs.some((run) => isSlotMove(run) && isLive(run))) return;
  // Read after the runs, since a move may have ended just now.
  const [topology, { via }] = await Promise.all([cluster.read(), cluster.backend()]);
  const error = unfinishedMoveError(topology);
  const isDashboardMoving = via === 'dashboard' && topology.journal.copies.length === 0;
  if (error !== undefined && !isDashboardMoving) throw error;
}
