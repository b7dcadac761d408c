/** The path of every edit: lock, plan, check everything, confirm, execute. */
import { describeCaller } from '../model/audit.js';
import { afterChange, describeChange, isForBackend, movesSlots } from '../model/change.js';
import type { Change } from '../model/change.js';
import { refuseIfReopened, refuseReopening, unfinishedCutover } from '../model/cutover.js';
import { CodisError, refused } from '../model/errors.js';
import { groupByPair, slotsOfMoves, unfinishedSlots } from '../model/moves.js';
import { addTotals } from '../model/progress.js';
import type { MoveTotals } from '../model/progress.js';
import { counted } from '../model/quantities.js';
import type { Forecast } from '../model/reports.js';
import { isLive, isSlotMove } from '../model/run.js';
import type { Pacing } from '../model/settings.js';
import { throwIfStopped } from '../model/stop.js';
import { emptyTopology } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import type { Backend, ChangeControl, Editor, Plan } from '../product/backend.js';
import { existing } from '../product/cluster.js';
import type { Cluster } from '../product/cluster.js';
import { withHistory } from '../product/history.js';
import { describeOwner } from '../product/lock.js';
import { readResponsiveTables } from '../routing/proxy-tables.js';
import { Meter } from '../run/meter.js';
import type { Run } from '../run/run.js';
import type { CheckContext, Checks, ServerStepContext, ServerSteps } from './context.js';
import { groupChecks } from './group.js';
import { restoreLeftSettings } from './leftover-settings.js';
import { planRun, startRun } from './move-run.js';
import type { RunPlan } from './move-run.js';
import { productChecks, restoreChecks } from './product.js';
import { promotionChecks } from './promotion-checks.js';
import { proxyChecks } from './proxy.js';
import { sentinelChecks } from './sentinel.js';
import { refuseRetiredServers } from './server-admission.js';
import { serverChecks } from './server.js';
import { slotChecks } from './slot.js';

/** A kind of change that has no check here is always safe. */
const CHECKS: Partial<Checks<Change['kind']>> = {
  ...productChecks,
  ...restoreChecks,
  ...groupChecks,
  ...serverChecks,
  ...promotionChecks,
  ...sentinelChecks,
  ...slotChecks,
  ...proxyChecks,
};

export interface Edit {
  /** Returns no changes if the result already holds. */
  plan(topology: Topology, exists: boolean): readonly Change[] | Promise<readonly Change[]>;
  /** Runs after the checks, when there is something to do. It throws to decline. */
  confirm?(plan: Plan): Promise<void>;
  readonly dryRun: boolean;
  /** Set by a command that may move slots. A resumed move keeps its stored pace, except for the limits given here. */
  readonly pacing?: Pacing;
  /** For the lock and the history, in place of `--reason`. */
  readonly reason?: string;
  /** Borrow the lock from a running move, and do not wait for its end. Not for changes to slots. */
  readonly urgent?: boolean;
  /** Exclude moves and other such edits beside a dashboard too, where an edit otherwise takes no lock. */
  readonly exclusive?: boolean;
  /** Set by a command that plans changes which no backend carries out. */
  readonly onServers?: ServerSteps;
  /** Plan on an empty topology, where the product does not exist. */
  readonly allowMissing?: boolean;
  /** Go on although some nodes are unreadable. */
  readonly allowCorrupt?: boolean;
}

export interface Outcome extends Plan {
  /** Only in a dry run that would move slots. */
  readonly estimate?: Forecast;
  /** After a move: the counts of this run. */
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
    if (edit.exclusive) await editor.confirmLock();
    if (edit.pacing !== undefined && !editor.isBorrowing) await editor.freeLockedSlots?.();
    const found = await editor.read();
    if (!edit.urgent) await restoreLeftSettings(cluster, found);
    const { plan, runPlan } = await checkedPlan(cluster, backend, edit, found, editor);
    if (plan.changes.length === 0) return plan;
    await edit.confirm?.(plan);
    run = runPlan && startRun(cluster, editor, runPlan, caller);
    const work = (): Promise<MoveTotals | undefined> =>
      executeChanges({ cluster, backend, editor, run, onServers: edit.onServers }, plan.changes);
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
    if (!edit.onServers?.isCheckedLater?.(change))
      await checkPlanned(cluster, backend, { pacing, actual: before, topology: after }, change);
    after = afterChange(after, change);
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
  // Any push would erase the proxies' routes that show a half-done switch. Removing a proxy stays possible, since the
  // undo needs a dead one out of its way.
  if (unfinishedCutover(state.actual) === 'cutover switch' && change.kind !== 'remove-proxy')
    refuseIfReopened(state.actual, await readResponsiveTables(cluster.remotes, state.actual));
  await checkChange({ cluster, via: backend.via, ...state }, change);
  await backend.check?.(change, state.topology, state.pacing);
}

async function checkChange<Kind extends Change['kind']>(
  context: CheckContext,
  change: Extract<Change, { kind: Kind }> & { kind: Kind },
): Promise<void> {
  await refuseRetiredServers(context, change);
  await CHECKS[change.kind]?.(context, change);
}

interface Execution {
  readonly cluster: Cluster;
  readonly backend: Backend;
  readonly editor: Editor;
  /** Undefined unless the plan moves slots. */
  readonly run: Run | undefined;
  readonly onServers: ServerSteps | undefined;
}

async function executeChanges(execution: Execution, changes: readonly Change[]): Promise<MoveTotals | undefined> {
  const { cluster, editor, run } = execution;
  const { meter, signal } = run ?? { meter: new Meter(cluster.report), signal: cluster.signal };
  const pacing = run?.steering.pacing ?? {};
  const writesBefore = editor.writes;
  let moved: MoveTotals | undefined;
  for (const [done, change] of changes.entries()) {
    let hasBegun = false;
    try {
      await meter.checkpoint(signal);
      // A server may come back different, and some checks of a move need the earlier changes to have been applied.
      if (execution.onServers !== undefined) await checkAfresh(execution, change);
      else if (editor.hasLent || (done > 0 && change.kind === 'move-slots')) await checkNow(execution, change);
      if (moved !== undefined && movesSlots(change)) meter.restarted();
      hasBegun = true;
      const checkAgain = (): Promise<void> => checkRest(execution, change);
      const totals = await meter.beforeOtherMoves(changes.slice(done + 1).filter(movesSlots).length, () =>
        executeChange(execution, change, { meter, pacing, signal, checkAgain }),
      );
      if (totals) moved = addTotals(moved, totals);
    } catch (error) {
      if (done > 0) {
        throw afterChanges(error, `${done} of ${counted(changes.length, 'change')} ${done === 1 ? 'is' : 'are'} done`);
      }
      // A move may transfer keys before it writes any metadata.
      throw editor.writes > writesBefore || (hasBegun && movesSlots(change)) ? afterChanges(error) : error;
    }
  }
  return moved;
}

function executeChange(execution: Execution, change: Change, control: ChangeControl): Promise<MoveTotals | void> {
  const { backend, editor, onServers } = execution;
  if (isForBackend(change)) return editor.execute(change, control);
  if (onServers === undefined) throw new TypeError(`the edit has no step for ${change.kind}`);
  const context: ServerStepContext = {
    async read() {
      await editor.confirmLock();
      return existing(await editor.read(), backend.product);
    },
    async execute(part) {
      await checkAfresh(execution, part);
      await editor.execute(part, control);
    },
  };
  return onServers.execute(context, change);
}

/** Exits 2, 3 and 4 promise that nothing has changed. So once something has, a refusal is a failure. */
export function afterChanges(error: unknown, whatIsDone?: string): unknown {
  if (!(error instanceof CodisError)) return error;
  const kind = error.kind === 'interrupted' ? error.kind : 'failed';
  const message = whatIsDone === undefined ? error.message : `${error.message}; ${whatIsDone}`;
  return new CodisError(kind, error.code, message, { hint: error.hint ?? 'run the command again', cause: error });
}

async function checkNow({ cluster, backend, editor, run }: Execution, change: Change): Promise<void> {
  const topology = existing(await editor.read(), backend.product);
  const pacing = run?.steering.pacing ?? {};
  await checkChange({ cluster, via: backend.via, pacing, actual: topology, topology }, change);
}

/** Every check of the plan, the backend's included. */
async function checkAfresh({ cluster, backend, editor }: Execution, change: Change): Promise<void> {
  const topology = existing(await editor.read(), backend.product);
  await checkPlanned(cluster, backend, { pacing: {}, actual: topology, topology }, change);
}

/** Checks what is left of a change that has begun, as a resume would. */
async function checkRest(execution: Execution, change: Change): Promise<void> {
  if (!movesSlots(change)) return checkNow(execution, change);
  const slots = new Set(slotsOfMoves(change.moves));
  const topology = existing(await execution.editor.read(), execution.backend.product);
  const moves = groupByPair(unfinishedSlots(topology).filter(({ slot }) => slots.has(slot)));
  if (moves.length > 0) await checkNow(execution, { ...change, moves });
}

/** Describes any other run that is changing the product now. A dry run takes no lock, so it would not notice. */
async function findOtherRun({ store }: Cluster, backend: Backend): Promise<string | undefined> {
  const [owner, runs] = await Promise.all([
    backend.via === 'coordinator' ? store?.readLock(backend.product) : undefined,
    backend.records().then((records) => records?.readRuns().catch(() => undefined)),
  ]);
  const run = runs?.find((each) => isLive(each) && isSlotMove(each));
  if (run !== undefined) return `"${run.command}", by ${describeCaller(run)}`;
  return owner?.kind === 'codis-admin' && owner.alive !== false ? describeOwner(owner) : undefined;
}
