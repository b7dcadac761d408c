/** The one path of every edit: lock, plan, check everything, confirm, carry out. */
import type { Change } from '../model/change.js';
import { CodisError, refused } from '../model/errors.js';
import type { MoveEstimate, MoveTotals } from '../model/progress.js';
import { project } from '../model/project.js';
import { counted } from '../model/quantities.js';
import type { Pacing } from '../model/settings.js';
import { throwIfStopped } from '../model/stop.js';
import { emptyTopology } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import type { Backend, Editor } from './backend.js';
import type { CheckContext } from './checks/context.js';
import { checkChange } from './checks/index.js';
import { existing } from './cluster.js';
import type { Cluster } from './cluster.js';
import { estimateChanges } from './planners/estimate.js';

export interface Plan {
  readonly changes: readonly Change[];
  readonly before: Topology;
  /** As the changes would leave it. */
  readonly after: Topology;
}

export interface Edit {
  /** Gives no change where the result already holds. */
  plan(topology: Topology, exists: boolean): readonly Change[] | Promise<readonly Change[]>;
  /** Runs after the checks, when there is something to do. It throws to decline. */
  confirm?(plan: Plan): Promise<void>;
  readonly dryRun: boolean;
  readonly pacing?: Pacing;
  /** Borrow the lock from a running move, and do not wait for its end. Not for changes to slots. */
  readonly urgent?: boolean;
  /** Plan on an empty topology, where the product does not exist. */
  readonly allowMissing?: boolean;
  /** Go on although some nodes are unreadable. */
  readonly allowCorrupt?: boolean;
}

export interface Outcome extends Plan {
  /** Only in a dry run that would move slots. */
  readonly estimate?: MoveEstimate;
  readonly moved?: MoveTotals;
}

export async function editCluster(cluster: Cluster, edit: Edit): Promise<Outcome> {
  const backend = await cluster.backend();
  if (edit.dryRun) {
    const plan = await checkedPlan(cluster, backend, edit, await backend.read());
    return { ...plan, estimate: await estimateChanges(cluster, plan) };
  }
  const editor = await backend.edit(edit.pacing ?? {});
  try {
    const plan = await checkedPlan(cluster, backend, edit, await editor.read());
    if (plan.changes.length > 0) await edit.confirm?.(plan);
    return { ...plan, moved: await carryOutAll(cluster, backend, editor, edit, plan) };
  } finally {
    await editor.release();
  }
}

async function checkedPlan(cluster: Cluster, backend: Backend, edit: Edit, found?: Topology): Promise<Plan> {
  const before = edit.allowMissing ? (found ?? emptyTopology(backend.product)) : existing(found, backend.product);
  const [corrupt] = before.corrupt;
  // Routes derived from half the metadata would take slots offline, or leave a proxy out.
  if (corrupt !== undefined && !edit.allowCorrupt) {
    throw refused('corrupt-node', `${corrupt.path} is corrupt: ${corrupt.reason}`, { hint: 'codis-admin check' });
  }
  const changes = await edit.plan(before, found !== undefined);
  let after = before;
  for (const change of changes) {
    throwIfStopped(cluster.signal);
    await checkPlanned(cluster, backend, { pacing: edit.pacing ?? {}, actual: before, topology: after }, change);
    after = project(after, change);
  }
  return { changes, before, after };
}

/** Throws if the change is unsafe, or if the backend cannot make it. */
export async function checkPlanned(
  cluster: Cluster,
  backend: Backend,
  state: Omit<CheckContext, 'cluster' | 'via'>,
  change: Change,
): Promise<void> {
  await checkChange({ cluster, via: backend.via, ...state }, change);
  await backend.check?.(change, state.topology, state.pacing);
}

async function carryOutAll(
  cluster: Cluster,
  backend: Backend,
  editor: Editor,
  edit: Edit,
  { changes }: Plan,
): Promise<MoveTotals | undefined> {
  let moved: MoveTotals | undefined;
  for (const [done, change] of changes.entries()) {
    try {
      throwIfStopped(cluster.signal);
      // Some checks of a move cannot be made until the changes before it are real.
      if (done > 0 && change.kind === 'move-slots') {
        const topology = existing(await editor.read(), backend.product);
        await checkChange({ cluster, via: backend.via, pacing: edit.pacing ?? {}, actual: topology, topology }, change);
      }
      const totals = await editor.carryOut(change);
      if (totals) moved = addTotals(moved, totals);
    } catch (error) {
      throw done > 0 && error instanceof CodisError ? partlyDone(error, done, changes.length) : error;
    }
  }
  return moved;
}

/** Once something has changed, a refusal is a failure: exit 3 promises that nothing has. */
function partlyDone(error: CodisError, done: number, total: number): CodisError {
  const kind = error.kind === 'interrupted' ? error.kind : 'failed';
  const message = `${error.message}; ${done} of ${counted(total, 'change')} ${done === 1 ? 'is' : 'are'} done`;
  return new CodisError(kind, error.code, message, { hint: error.hint ?? 'run the command again', cause: error });
}

function addTotals(a: MoveTotals | undefined, b: MoveTotals): MoveTotals {
  return a ? { slots: a.slots + b.slots, keys: a.keys + b.keys, elapsedMs: a.elapsedMs + b.elapsedMs } : b;
}
