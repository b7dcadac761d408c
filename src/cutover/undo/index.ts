/**
 * `cutover undo`. In order:
 * 1. Check that the target is whole, and that only the proxies write to it: check.ts.
 * 2. Copy its changes to Codis, compare, lock every slot and store the switch back: copy-back.ts.
 * 3. Push the new routes. Watch the target for late writes, and claim its keys as copies, for another cutover.
 * 4. Remove the receipts and the cutover's record.
 */
import { refuseIfReopened, withoutCutover } from '../../model/cutover.js';
import type { StrayChoice, UndoPlan, UndoResult } from '../../model/cutover.js';
import { CodisError, failed, hasCode, refused, usage } from '../../model/errors.js';
import { KeyFilter } from '../../model/glob.js';
import type { Pacing } from '../../model/settings.js';
import { throwIfStopped } from '../../model/stop.js';
import { cutoverOf } from '../../model/topology.js';
import type { Cutover, CutoverReceipt, TargetState, Topology } from '../../model/topology.js';
import { existing } from '../../product/cluster.js';
import type { Cluster } from '../../product/cluster.js';
import { withHistory } from '../../product/history.js';
import { runJob } from '../../product/job.js';
import type { JobOptions } from '../../product/job.js';
import { readSources } from '../../product/sources.js';
import { readResponsiveTables } from '../../routing/proxy-tables.js';
import { markFollowed } from '../../sync/existing-keys.js';
import { refuseProblems } from '../../sync/findings.js';
import { Sides } from '../../sync/sides.js';
import { SourceDeployment } from '../../sync/source-deployment.js';
import { asRunFailure } from '../../sync/sync.js';
import { TargetClient } from '../../target/client.js';
import { Databases } from '../../target/databases.js';
import { Ledger } from '../../target/ledger.js';
import type { TargetAccess } from '../../target/node.js';
import { confirmTargetState } from '../../target/watch.js';
import { checkDashboard } from '../check/switch.js';
import { countProducts, eraseReceipts, lostData } from '../receipts.js';
import { loadProduct, readCutoverRuns, recordsOf } from '../records.js';
import { LOSS_CODES, unlockProxies, withLockAndRouter } from '../routes.js';
import type { Loss } from '../routes.js';
import { checkUndo } from './check.js';
import { copyBack, refuseOtherUndo } from './copy-back.js';
import type { CopyBackPlan } from './copy-back.js';
import { discardWrites, forgetRetirement } from './discard.js';
import type { UndoOptions } from './discard.js';
import { closeCopyBack, oldServersAccess } from './ends.js';
import { planUndo } from './plan.js';
import { asUnfinished, closeSlots, reopen, storeCodisConfirmed, updateCutover } from './reopen.js';

export interface UndoRequest extends UndoOptions {
  readonly discardsWrites: boolean;
  readonly match: readonly string[];
  /** For a cutover whose record does not name it. */
  readonly database: number | undefined;
  readonly strays: StrayChoice | undefined;
  readonly pacing: Pacing;
  readonly maxHoldMs: number;
  accessTo(cutover: Cutover): Promise<TargetAccess>;
}

/** Undefined if the product is not cut over. */
export async function undoCutover(cluster: Cluster, request: UndoRequest): Promise<UndoResult | undefined> {
  const records = recordsOf(cluster);
  const topology = await cluster.requireStore().load(records.product);
  const cutover = topology?.journal.cutover;
  const copiedNothing = (plan: UndoPlan | undefined): UndoResult | undefined =>
    plan && { ...plan, heldMs: null, verified: null };
  if (topology === undefined || cutover === undefined) {
    const retirement = await records.readRetirement();
    if (retirement === undefined) return void existing(topology, records.product);
    if (request.discardsWrites) return copiedNothing(await forgetRetirement(cluster, retirement, request));
    throw refused('no-cutover', `the record of the cutover to ${retirement.target} went with the product's metadata`, {
      hint: 'restore a dump from after the switch, and undo that; or give up the writes since, with --discard-writes',
    });
  }
  refuseProblems(await checkDashboard(cluster, topology.product));
  refuseOtherUndo(await records.readRuns());
  if (cutover.undone) return copiedNothing(await finishEarlierUndo(cluster, topology, cutover, request));
  if (request.discardsWrites) return copiedNothing(await discardWrites(cluster, topology, request));
  return undoWithData(cluster, topology, cutover, request);
}

async function undoWithData(
  cluster: Cluster,
  topology: Topology,
  cutover: Cutover,
  request: UndoRequest,
): Promise<UndoResult> {
  const { dryRun, strays, pacing, maxHoldMs } = request;
  const database = databaseOf(cutover, request.database);
  refuseIfReopened(topology, await readResponsiveTables(cluster.remotes, topology));
  // Before the checks, since clients may be waiting on a lock that a killed undo left.
  if (!dryRun) await unlockProxies(cluster, topology);
  const receipt = pacing.acceptLoss === true ? undefined : await requireReceipt(cluster, cutover);
  const plan = await planUndo(cluster, topology, receipt === undefined ? 'merge' : 'copy');
  const access = await request.accessTo(cutover);
  const target = await SourceDeployment.open(access).catch(refuseUndo);
  try {
    const databases = target.databasesFor(database);
    const filter = new KeyFilter(request.match);
    const scope = { cutover, target, databases, filter, leavesOtherDatabases: request.database !== undefined };
    const checks = { scope, receipt, strays, allowEviction: pacing.allowEviction === true };
    const sources = await checkUndo(cluster, topology, { ...checks, maxHoldMs: dryRun ? undefined : maxHoldMs }).catch(
      refuseUndo,
    );
    if (dryRun) return { ...plan, heldMs: null, verified: null };
    await request.confirm(plan);
    return await withHistory(cluster, [`undo the cutover to ${cutover.target}`], async () => {
      let claimed: TargetAccess | undefined;
      const whileWatched = async (): Promise<void> => {
        claimed = await orWarn(cluster, () => claimCopies(cluster, access, database, filter));
      };
      const done = await copyAndReopen(cluster, { scope, receipt, sources, strays, pacing, maxHoldMs, whileWatched });
      await endUndo(cluster, cutover, claimed);
      return { ...plan, ...done };
    });
  } finally {
    target.close();
  }
}

/** Any other than the cutover's would leave out the writes to that one, or put them in the wrong database. */
function databaseOf({ database, receipt }: Cutover, given: number | undefined): number | undefined {
  const isRecorded = database !== undefined || receipt !== undefined;
  if (!isRecorded || given === undefined || given === database) return database ?? given;
  const flag = database === undefined ? 'no --database' : `--database ${database}`;
  throw usage('usage', `the cutover had ${flag}, and its undo must take the same databases`, {
    hint: 'leave out --database',
  });
}

/** Where the switch was not confirmed, Codis may have writes that the target lacks. */
async function requireReceipt(cluster: Cluster, { receipt, unconfirmed }: Cutover): Promise<CutoverReceipt> {
  const runs = await readCutoverRuns(recordsOf(cluster));
  const loss = runs.map(({ detail }) => detail.loss).find((each) => each !== undefined);
  if (loss !== undefined) throw lostData(loss.message);
  if (unconfirmed !== undefined) {
    throw refused('switch-unfinished', 'the switch was cut short, and the target is unchecked since', {
      hint: 'finish it first: codis-admin cutover switch; or give up the writes since, with --discard-writes',
    });
  }
  if (receipt !== undefined) return receipt;
  throw lostData('the switch left no receipts, since the target had evicted keys or a version before 2.0 made it');
}

/** Nothing has changed yet, so whatever has failed is a refusal. */
function refuseUndo(error: unknown): never {
  if (!(error instanceof CodisError) || error.kind !== 'failed' || error.code === 'proxy-unconfirmed') throw error;
  throw refused(error.code, `the target's writes cannot be copied back: ${error.message}`, {
    hint: `${error.hint ?? 'mend that'}; to reopen Codis without them: codis-admin cutover undo --discard-writes`,
    cause: error,
  });
}

async function copyAndReopen(cluster: Cluster, plan: CopyBackPlan): Promise<Pick<UndoResult, 'heldMs' | 'verified'>> {
  const { patterns: match } = plan.scope.filter;
  let sync: ReturnType<typeof copyBack> | undefined;
  const job: JobOptions = {
    kind: 'undo',
    pacing: plan.pacing,
    pings: async () => (await sync?.pings()) ?? new Map(),
    detail: () => ({ target: plan.scope.cutover.target, ...sync?.detail }),
  };
  return runJob(cluster, job, async (run) => {
    sync = copyBack(cluster, run, plan);
    run.meter.expectPhases(['copy', 'verify', 'follow', 'move']);
    // Stored before the first look for other runs, so that of two that start together one sees the other.
    await run.save();
    await withLockAndRouter(cluster, async (writer) => {
      // An undo that was killed at its switch has left them open.
      await closeSlots(cluster, writer);
      if (cutoverOf(writer.topology) !== undefined) await updateCutover(writer, { copy_back: {} });
    });
    try {
      const { switcher, verified = null } = await sync.untilDone();
      run.meter.enter('done');
      return { heldMs: switcher.heldMs, verified };
    } catch (error) {
      if (!sync.maySwitch) {
        // The switch could not, if it had lost the coordinator.
        await withLockAndRouter(cluster, (writer) => closeSlots(cluster, writer)).catch(() => undefined);
        const failure = hasCode(error, 'source-emptied') ? lostData(error.message) : error;
        throw asRunFailure(failure, 'the target serves as before; to go on, run the command again');
      }
      if (!hasCode(error, ...LOSS_CODES)) throw asUnfinished(error);
      const loss = { code: error.code, message: error.message };
      await withLockAndRouter(cluster, (writer) =>
        updateCutover(writer, { copy_back: { match, complete: true, loss } }),
      ).catch(() => undefined);
      throw lossAfterUndo(loss);
    }
  });
}

function lossAfterUndo({ code, message }: Loss): Error {
  return failed(code, `Codis serves again, but ${message}`, {
    hint: 'the target still has its keys; once Codis is put right: codis-admin cutover undo --accept-loss',
  });
}

/** Codis serves again, or is about to, so nothing more may be copied. */
async function finishEarlierUndo(
  cluster: Cluster,
  topology: Topology,
  cutover: Cutover,
  request: UndoRequest,
): Promise<UndoPlan> {
  const { complete, match = [], loss, unconfirmed } = cutover.copy_back ?? {};
  const plan = await planUndo(cluster, topology, complete ? 'copy' : 'discard');
  if (request.dryRun) return plan;
  await withHistory(cluster, [`finish the undo of the cutover to ${cutover.target}`], async () => {
    await withLockAndRouter(cluster, (writer, router) => reopen(cluster, writer, router)).catch((error: unknown) =>
      Promise.reject(asUnfinished(error) as Error),
    );
    if (request.pacing.acceptLoss !== true) {
      if (loss !== undefined) throw lossAfterUndo(loss as Loss);
      if (unconfirmed !== undefined) await confirmCodis(cluster, unconfirmed);
    }
    const claim = async (): Promise<TargetAccess> =>
      claimCopies(cluster, await confirmedAccess(cutover, request), cutover.database, new KeyFilter(match));
    await endUndo(cluster, cutover, complete ? await orWarn(cluster, claim) : undefined);
  });
  return plan;
}

/** The undo may have ended long ago, and the URL may lead elsewhere now. Others' keys must not count as copies. */
async function confirmedAccess(cutover: Cutover, request: UndoRequest): Promise<TargetAccess> {
  const { receipt, copy_back: { match = [] } = {} } = cutover;
  const unknown = failed('target-changed', 'nothing shows that the keys on the target are still only copies');
  if (receipt === undefined) throw unknown;
  const access = await request.accessTo(cutover);
  const target = await TargetClient.open(access);
  const products = await countProducts(target, receipt).finally(() => target.close());
  if (products === 0 || (products > 1 && match.length === 0)) throw unknown;
  return access;
}

/** The check after the commit, for an undo that did not get to it. */
async function confirmCodis(cluster: Cluster, state: TargetState): Promise<void> {
  try {
    const codis = await TargetClient.open(oldServersAccess(cluster));
    await confirmTargetState(codis, state).finally(() => codis.close());
    await withLockAndRouter(cluster, (writer) => storeCodisConfirmed(writer));
  } catch (error) {
    throw hasCode(error, ...LOSS_CODES) ? lossAfterUndo(error) : asUnfinished(error);
  }
}

/** For a step that only another cutover needs. */
async function orWarn<T>({ report }: Cluster, step: () => Promise<T>): Promise<T | undefined> {
  try {
    return await step();
  } catch (error) {
    if (!(error instanceof CodisError) || error.kind === 'interrupted') throw error;
    report.warn(`${error.message}; another cutover needs that target emptied first`);
    return undefined;
  }
}

/** `claimed` is the target, if its keys are claimed. The receipts and the record go last, since a rerun goes by them. */
async function endUndo(cluster: Cluster, cutover: Cutover, claimed: TargetAccess | undefined): Promise<void> {
  const { receipt } = cutover;
  await closeCopyBack(cluster);
  if (claimed !== undefined && receipt !== undefined) {
    await orWarn(cluster, async () => {
      const target = await TargetClient.open(claimed);
      await eraseReceipts(target, receipt).finally(() => target.close());
    });
  }
  // Another command may have ended this undo meanwhile, and another cutover may have switched since.
  const forget = (topology: Topology): Topology =>
    topology.journal.cutover?.switched_at === cutover.switched_at ? withoutCutover(topology) : topology;
  await withLockAndRouter(cluster, (writer) => writer.update(forget)).catch((error: unknown) =>
    Promise.reject(asUnfinished(error) as Error),
  );
}

/** The target's keys are stale copies now, as after `cutover abort`: another cutover may overwrite and delete them. */
async function claimCopies(
  cluster: Cluster,
  access: TargetAccess,
  chosen: number | undefined,
  filter: KeyFilter,
): Promise<TargetAccess> {
  const sources = await readSources(cluster.remotes, withoutCutover(await loadProduct(cluster)));
  const target = await TargetClient.open(access);
  try {
    const endpoints = { sources, target, databases: Databases.choose(chosen, target), filter };
    await Sides.use(cluster, endpoints, async (sides) => {
      for await (const { database, keys } of sides.scanTarget()) {
        throwIfStopped(cluster.signal);
        await new Ledger(target, sides.databases.onTarget(database)).claim(keys);
      }
    });
    await markFollowed(endpoints);
    return access;
  } finally {
    target.close();
  }
}
