/** `cutover switch` and `cutover abort`, which act on a run from outside, or on what a dead one left. */
import { restoreLeftSettings } from '../edit/leftover-settings.js';
import { refuseIfCutOver, refuseIfReopened, unfinishedCutover } from '../model/cutover.js';
import type { SwitchResult } from '../model/cutover.js';
import { CodisError, failed, hasCode, refused } from '../model/errors.js';
import { isLive } from '../model/run.js';
import type { RunRecord } from '../model/run.js';
import type { Pacing } from '../model/settings.js';
import { cutoverOf } from '../model/topology.js';
import type { Cutover, TargetState, Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { withHistory } from '../product/history.js';
import { readResponsiveTables } from '../routing/proxy-tables.js';
import { askRun } from '../run/requests.js';
import { refuseProblems } from '../sync/findings.js';
import { removeLedger } from '../sync/remove-ledger.js';
import { TargetClient } from '../target/client.js';
import type { TargetAccess } from '../target/node.js';
import { confirmTargetState } from '../target/watch.js';
import { checkDashboard } from './check/switch.js';
import { loadProduct, readCutoverRuns, recordsOf, removeEndedRuns } from './records.js';
import {
  finishSwitch,
  LOSS_CODES,
  lossError,
  storeConfirmed,
  unlockProxies,
  withProductLock,
  withRouter,
} from './routes.js';

export interface SwitchRequest {
  /** These two default to what the run was given. */
  readonly forward: string | undefined;
  readonly maxHoldMs: number | undefined;
  readonly dryRun: boolean;
}

/** A run stops within seconds, unless it is switching. */
const STOP_TIMEOUTS = 24;

/** `accessOf` is used only to finish for a run that died while switching. */
export async function requestSwitch(
  cluster: Cluster,
  request: SwitchRequest,
  accessOf: (run: RunRecord) => Promise<TargetAccess>,
): Promise<SwitchResult> {
  const records = recordsOf(cluster);
  const [topology, runs] = await Promise.all([loadProduct(cluster), readCutoverRuns(records)]);
  const live = runs.find((run) => isLive(run) && run.kind === 'cutover');
  // The TLS files may be on another host, and the clients are freed without them.
  const access = async (): Promise<TargetAccess | undefined> => runs[0] && accessOf(runs[0]).catch(() => undefined);
  if (cutoverOf(topology) !== undefined) return finishEarlierSwitch(cluster, topology, request, await access());
  refuseIfCutOver(topology, 'switch');
  refuseProblems(await checkDashboard(cluster, topology.product));
  if (live === undefined) {
    const hasFreed = !request.dryRun && (await unlockProxies(cluster, topology));
    throw (hasFreed ? failed : refused)('no-cutover', `no cutover of product ${topology.product} is running`, {
      hint: runs.length > 0 ? 'codis-admin move resume, then switch again' : 'codis-admin cutover run URL --switch',
    });
  }
  const asker = { records, caller: cluster.caller, signal: cluster.signal };
  try {
    if (!request.dryRun)
      cluster.report.note(
        `the run on ${live.host} compares every key, then switches; to watch: codis-admin move status --watch`,
      );
    return (await askRun(
      asker,
      live,
      { action: 'other', name: 'switch', args: { ...request } },
      Infinity,
    )) as SwitchResult;
  } catch (error) {
    if (!hasCode(error, 'run-gone')) throw error;
    // Clients may be waiting, on either side of the point of no return.
    const after = await loadProduct(cluster);
    if (cutoverOf(after) !== undefined)
      return { ...(await finishEarlierSwitch(cluster, after, request, await access())), changed: true };
    await unlockProxies(cluster, after);
    throw error.withHint('Codis serves as before; codis-admin move resume, then switch again');
  }
}

/** For a product that is cut over: does whatever a kill left undone. */
export async function finishEarlierSwitch(
  cluster: Cluster,
  topology: Topology,
  { forward, dryRun, acceptLoss }: Pick<SwitchRequest, 'forward' | 'dryRun'> & Pick<Pacing, 'acceptLoss'>,
  access: TargetAccess | undefined,
): Promise<SwitchResult> {
  const cutover = cutoverOf(topology) as Cutover;
  if (forward !== undefined && forward !== cutover.forward?.address) refuseIfCutOver(topology, `forward to ${forward}`);
  refuseIfReopened(topology, await readResponsiveTables(cluster.remotes, topology));
  const changed = unfinishedCutover(topology) !== undefined;
  if (dryRun) return describeSwitch(cutover, false);
  const finish = (): Promise<void> =>
    withProductLock(cluster, async (writer) => {
      // The clients are freed first, whatever has become of the target.
      await withRouter(cluster, writer, (router) => finishSwitch(cluster, writer, router, false));
      const stored = cutoverOf(writer.topology) as Cutover;
      if (stored.unconfirmed !== undefined && acceptLoss !== true) await confirmTarget(access, stored.unconfirmed);
      await storeConfirmed(cluster, writer, stored);
    });
  await (changed ? withHistory(cluster, [`finish the switch to ${cutover.target}`], finish) : finish());
  const records = recordsOf(cluster);
  const runs = await readCutoverRuns(records);
  const loss = runs.map(({ detail }) => detail.loss).find((each) => each !== undefined);
  if (loss !== undefined && acceptLoss !== true) throw lossError(loss);
  if (access !== undefined && (await removeLedger(cluster, access))) await removeEndedRuns(records, runs);
  return describeSwitch(cutover, changed);
}

/** The check after the commit, for a run that did not get to it. */
async function confirmTarget(access: TargetAccess | undefined, state: TargetState): Promise<void> {
  const unchecked = (reason: string, cause?: unknown): Error =>
    failed('switch-unfinished', `the cutover has switched, but the target is unchecked since: ${reason}`, {
      hint: 'when it can be reached: codis-admin cutover run URL; to finish without the check, add --accept-loss',
      cause,
    });
  if (access === undefined) throw unchecked("the run's record or its TLS files are missing");
  try {
    const target = await TargetClient.open(access, [
      access.url.address,
      ...state.masters.map(({ address }) => address),
    ]);
    await confirmTargetState(target, state).finally(() => target.close());
  } catch (error) {
    if (hasCode(error, ...LOSS_CODES)) throw lossError(error);
    throw error instanceof CodisError ? unchecked(error.message, error) : error;
  }
}

export function describeSwitch({ target, forward, switched_at }: Cutover, changed: boolean): SwitchResult {
  return { changed, target, forward: forward?.address ?? null, switchedAt: switched_at, heldMs: null, verified: null };
}

/** Gives the run that it ended, if there was one. The copies stay on the target, where a later run takes them up. */
export async function abortCutover(cluster: Cluster, dryRun: boolean): Promise<{ run?: RunRecord; changed: boolean }> {
  const { caller, signal, settings } = cluster;
  const records = recordsOf(cluster);
  const [topology, runs] = await Promise.all([loadProduct(cluster), readCutoverRuns(records)]);
  refuseIfCutOver(topology, 'abort the cutover');
  const [run] = runs;
  if (dryRun) return { run, changed: false };
  await restoreLeftSettings(cluster, topology);
  if (run === undefined) return { changed: await unlockProxies(cluster, topology) };
  await withHistory(cluster, ['abort the cutover'], async () => {
    for (const live of runs.filter(isLive)) {
      await askRun({ records, caller, signal }, live, { action: 'stop' }, settings.timeoutMs * STOP_TIMEOUTS).catch(
        (error: unknown) => {
          if (!hasCode(error, 'run-gone')) throw error;
        },
      );
    }
    const after = await loadProduct(cluster);
    refuseIfCutOver(after, 'abort the cutover');
    await unlockProxies(cluster, after);
    await removeEndedRuns(records, await readCutoverRuns(records));
  });
  return { run, changed: true };
}
