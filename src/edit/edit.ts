/** The one path of every edit: lock, plan, check everything, confirm, carry out. */
import { describeChange, movesSlots } from '../model/change.js';
import type { Change } from '../model/change.js';
import { refuseIfReopened, refuseReopening, unfinishedCutover } from '../model/cutover.js';
import { CodisError, refused } from '../model/errors.js';
import type { Forecast } from '../model/forecast.js';
import type { MoveTotals } from '../model/progress.js';
import { project } from '../model/project.js';
import type { Pacing } from '../model/settings.js';
import { throwIfStopped } from '../model/stop.js';
import { emptyTopology } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import type { Backend, Editor, Plan } from '../product/backend.js';
import { existing } from '../product/cluster.js';
import type { Cluster } from '../product/cluster.js';
import { withHistory } from '../product/history.js';
import { readPromptTables } from '../routing/proxy-tables.js';
import type { Run } from '../run/run.js';
import { carryOutAll } from './carry-out.js';
import type { CheckContext } from './checks/context.js';
import { checkChange } from './checks/index.js';
import { planRun, startRun } from './edit-run.js';
import type { RunPlan } from './edit-run.js';
import { restoreLeftSettings } from './left-settings.js';
import { findOtherRun } from './other-run.js';

export { afterChanges } from './carry-out.js';

export interface Edit {
  /** Gives no change where the result already holds. */
  plan(topology: Topology, exists: boolean): readonly Change[] | Promise<readonly Change[]>;
  /** Runs after the checks, when there is something to do. It throws to decline. */
  confirm?(plan: Plan): Promise<void>;
  readonly dryRun: boolean;
  /** Given by a command that may move slots. A move that is resumed keeps the rest of its pace; without this, all of it. */
  readonly pacing?: Pacing;
  /** For the lock and the history, in place of `--reason`. */
  readonly reason?: string;
  /** Borrow the lock from a running move, and do not wait for its end. Not for changes to slots. */
  readonly urgent?: boolean;
  /** Plan on an empty topology, where the product does not exist. */
  readonly allowMissing?: boolean;
  /** Go on although some nodes are unreadable. */
  readonly allowCorrupt?: boolean;
}

export interface Outcome extends Plan {
  /** Only in a dry run that would move slots. */
  readonly estimate?: Forecast;
  readonly moved?: MoveTotals;
  /** Only in a dry run: who is changing the product meanwhile. */
  readonly otherRun?: string;
}

export async function editCluster(cluster: Cluster, edit: Edit): Promise<Outcome> {
  const backend = await cluster.backend();
  if (edit.dryRun) {
    const [found, otherRun] = await Promise.all([backend.read(), findOtherRun(cluster, backend)]);
    if (otherRun !== undefined && !edit.urgent) {
      cluster.report.warn(`another run is under way: ${otherRun}; this plan starts from its work, and may undo it`);
    }
    const { plan, runPlan } = await checkedPlan(cluster, backend, edit, found);
    const { estimateChanges } = await import('../plan/live/estimate.js');
    const estimate = await estimateChanges(cluster, plan, { via: backend.via, pacing: runPlan?.pacing ?? {} });
    return { ...plan, otherRun, estimate };
  }
  const caller = { ...cluster.caller, reason: edit.reason ?? cluster.caller.reason };
  const editor = await backend.edit({ caller, urgent: edit.urgent });
  let run: Run | undefined;
  let isDone = false;
  try {
    if (edit.pacing !== undefined && !editor.isBorrowing) await editor.freeLockedSlots?.();
    const found = await editor.read();
    if (!edit.urgent) await restoreLeftSettings(cluster, found);
    const { plan, runPlan } = await checkedPlan(cluster, backend, edit, found, editor);
    if (plan.changes.length === 0) return plan;
    await edit.confirm?.(plan);
    run = runPlan && startRun(cluster, editor, runPlan, caller);
    const work = (): Promise<MoveTotals | undefined> => carryOutAll({ cluster, backend, editor, run }, plan.changes);
    const moved = await withHistory(cluster, plan.changes.flatMap(describeChange), work, caller);
    isDone = true;
    if (plan.changes.some(({ kind }) => kind === 'remove-product')) await (await backend.records())?.forgetRuns();
    return { ...plan, moved };
  } finally {
    await (run === undefined ? editor.release() : run.end(!isDone, () => editor.release()));
  }
}

async function checkedPlan(
  cluster: Cluster,
  backend: Backend,
  edit: Edit,
  found: Topology | undefined,
  editor?: Editor,
): Promise<{ plan: Plan; runPlan: RunPlan | undefined }> {
  const before = edit.allowMissing ? (found ?? emptyTopology(backend.product)) : existing(found, backend.product);
  const [corrupt] = before.corrupt;
  // Routes derived from half the metadata would take slots offline, or leave a proxy out.
  if (corrupt !== undefined && !edit.allowCorrupt) {
    throw refused('corrupt-node', `${corrupt.path} is corrupt: ${corrupt.reason}`, { hint: 'codis-admin check' });
  }
  const changes = await edit.plan(before, found !== undefined);
  if (found === undefined && changes.length > 0) refuseHiddenName(cluster, backend.product);
  if (editor?.isBorrowing) refuseSlotChanges(backend.product, changes);
  const runPlan = await planRun(cluster, backend, { changes, topology: before, given: edit.pacing });
  const pacing = runPlan?.pacing ?? edit.pacing ?? {};
  let after = before;
  for (const change of changes) {
    throwIfStopped(cluster.signal);
    await checkPlanned(cluster, backend, { pacing, actual: before, topology: after }, change);
    after = project(after, change);
  }
  return { plan: { changes, before, after }, runPlan };
}

/** The v2 API of etcd leaves a key that starts with `_` out of every listing. */
function refuseHiddenName({ settings }: Cluster, product: string): void {
  if (settings.coordinator?.kind !== 'etcd' || !product.startsWith('_')) return;
  throw refused('bad-product', `etcd hides a name that starts with "_", so no list would show product ${product}`, {
    hint: 'choose a name that starts with a letter or a digit',
  });
}

/** The slots belong to the move that has lent the lock. */
function refuseSlotChanges(product: string, changes: readonly Change[]): void {
  if (!changes.some((change) => movesSlots(change) || change.kind === 'assign-slots')) return;
  throw new CodisError('locked', 'locked', `another run is moving slots of product ${product}`, {
    hint: 'run the command again later; to see the move: codis-admin move status',
  });
}

/** Throws if the change is unsafe, or if the backend cannot make it. */
export async function checkPlanned(
  cluster: Cluster,
  backend: Backend,
  state: Omit<CheckContext, 'cluster' | 'via'>,
  change: Change,
): Promise<void> {
  refuseReopening(state.topology, change);
  // Any push would wipe out the routes that show it. The undo needs a dead proxy out of its way.
  if (unfinishedCutover(state.actual) === 'cutover switch' && change.kind !== 'remove-proxy')
    refuseIfReopened(state.actual, await readPromptTables(cluster.remotes, state.actual));
  await checkChange({ cluster, via: backend.via, ...state }, change);
  await backend.check?.(change, state.topology, state.pacing);
}
