/**
 * `cutover run`. In order:
 * 1. Check both sides: check/index.ts.
 * 2. Copy, compare and follow, starting again after a transient failure: transfer.ts, through sync/.
 * 3. On request, lock every slot, copy the last keys and store the switch: switch.ts and switch-to-target.ts.
 * 4. Push the new routes, and finish the metadata: routes.ts.
 * 5. Remove the ledger from the target: sync/remove-ledger.ts.
 */
import { refuseIfCutOver } from '../model/cutover.js';
import type { SwitchResult } from '../model/cutover.js';
import { hasCode, refused } from '../model/errors.js';
import type { Reporter } from '../model/progress.js';
import { withoutUnsetLimits } from '../model/run.js';
import type { CutoverOptions, PostedRequest, RunDetail } from '../model/run.js';
import { cutoverOf } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { withHistory } from '../product/history.js';
import { NO_COUNTS } from '../run/progress.js';
import { Run } from '../run/run.js';
import { describeFinding, refuseProblems } from '../sync/findings.js';
import { removeLedger } from '../sync/remove-ledger.js';
import { asRunFailure } from '../sync/sync.js';
import { rememberTarget } from '../target/known-targets.js';
import { formatTargetUrl } from '../target/url.js';
import { checkCutover } from './check/index.js';
import type { CheckResult } from './check/index.js';
import { checkForward, checkProxies } from './check/switch.js';
import { finishEarlierSwitch } from './control.js';
import type { SwitchRequest } from './control.js';
import { loadProduct, readCutoverRuns, recordsOf, refuseOtherRuns, removeEndedRuns } from './records.js';
import { LOSS_CODES, lossError, unlockProxies } from './routes.js';
import type { Loss } from './routes.js';
import { SwitchRequests } from './switch-requests.js';
import type { SwitchOptions } from './switch-requests.js';
import { CutoverTransfer } from './transfer.js';
import type { TransferOptions } from './transfer.js';

/** A dry run gives what the checks found. */
export async function runCutover(
  cluster: Cluster,
  request: CutoverRequest,
  dryRun: boolean,
): Promise<SwitchResult | CheckResult> {
  const { access, database, forward, allowEmptied } = request;
  const name = formatTargetUrl(access.url);
  const [topology, runs] = await Promise.all([loadProduct(cluster), readCutoverRuns(recordsOf(cluster))]);
  refuseOtherRuns(runs);
  if (cutoverOf(topology)?.target === name)
    return finishEarlierSwitch(cluster, topology, { forward, dryRun, acceptLoss: request.pacing.acceptLoss }, access);
  refuseIfCutOver(topology, `copy to ${name}`);
  // Before the checks, since clients may be waiting on a lock that a killed run left.
  if (!dryRun) await unlockProxies(cluster, topology);

  const earlier = runs.find(({ detail }) => detail.target === name);
  const pacing = { ...earlier?.pace, ...withoutUnsetLimits(request.pacing) };
  const [purpose, allowEviction] = [request.switches ? 'switch' : 'copy', pacing.allowEviction === true] as const;
  const checked = await checkCutover(cluster, topology, {
    access,
    strays: request.strays,
    database,
    forward,
    allowEviction,
    allowEmptied,
    purpose,
  });
  refuseProblems(checked.findings);
  for (const finding of checked.findings) cluster.report.warn(describeFinding(finding));
  if (dryRun) return checked;
  return withHistory(cluster, [`cut over to ${name}`], () =>
    new Runner(cluster, { ...request, pacing }, checked, earlier?.progress.percent).runToSwitch(),
  );
}

export interface CutoverRequest extends TransferOptions, SwitchOptions {
  readonly switches: boolean;
  /** For this start only, so it is not recorded. */
  readonly allowEmptied: boolean;
  /** The paths of the TLS files and the server's name, for `move resume`. */
  readonly tlsFiles: Readonly<Record<string, string | undefined>>;
}

/** Keeps the run's record, takes requests from other commands, and removes the ledger after the switch. */
class Runner {
  private readonly run: Run;
  private readonly transfer: CutoverTransfer;
  /** It stays in the record, so that each later command reports it too. */
  private loss: Loss | undefined;
  private readonly requests = new SwitchRequests((id) => this.run.isWanted(id));

  constructor(
    private readonly cluster: Cluster,
    private readonly request: CutoverRequest,
    private readonly checked: CheckResult,
    earlierPercent = 0,
  ) {
    const { report, signal, caller } = cluster;
    const withLag: Reporter = {
      note: (...words) => report.note(...words),
      warn: (message) => report.warn(message),
      detail: (message) => report.detail(message),
      progress: (progress) => report.progress({ ...progress, behind: this.transfer?.sync.behind }),
    };
    this.run = Run.start(
      { report: withLag, signal },
      {
        kind: 'cutover',
        moves: [],
        caller,
        pacing: request.pacing,
        earlier: { ...NO_COUNTS, percent: earlierPercent },
        records: recordsOf(cluster),
        pings: () => this.transfer.sync.pings(),
        detail: () => this.detail(),
        onRequest: (posted) => this.handleRequest(posted),
      },
    );
    this.transfer = new CutoverTransfer(cluster, this.run, this.requests, request, checked);
    this.run.meter.expectPhases(['copy', 'verify', 'follow', 'move']);
    this.run.meter.enter('copy');
    // If this request fails, the run fails with the same error.
    if (request.switches) this.requests.add(request).catch(() => undefined);
  }

  async runToSwitch(): Promise<SwitchResult> {
    const { cluster, run, transfer, requests } = this;
    let workRemains = true;
    try {
      // Stored before the first look for other runs, so that of two that start together one sees the other.
      await run.save();
      await removeEndedRuns(recordsOf(cluster), await readCutoverRuns(recordsOf(cluster)));
      const { isShared } = this.checked;
      const mayEvict = this.request.pacing.allowEviction === true;
      await rememberTarget(cluster, {
        target: formatTargetUrl(this.request.access.url),
        options: this.options,
        isShared,
        mayEvict,
      });
      const result = await transfer.untilSwitched();
      workRemains = !(await removeLedger(cluster, this.request.access, transfer.sync.knownNodes));
      run.meter.enter('done');
      requests.resolveAll(result);
      return result;
    } catch (error) {
      const { maySwitch } = transfer.sync;
      if (maySwitch && hasCode(error, ...LOSS_CODES)) this.loss = { code: error.code, message: error.message };
      const hint = maySwitch
        ? 'run the command again to finish'
        : 'Codis serves as before; to go on, run the command again';
      // A choice that the operator has yet to make stays a refusal.
      const isChoice = hasCode(error, 'strays', 'strays-clash');
      const failure = this.loss !== undefined ? lossError(this.loss) : isChoice ? error : asRunFailure(error, hint);
      requests.rejectAll(failure);
      throw failure;
    } finally {
      await run.end(workRemains);
    }
  }

  private async handleRequest({ id, request }: PostedRequest): Promise<SwitchResult | undefined> {
    if (request.action !== 'other') return undefined;
    const { cluster, run } = this;
    if (run.steering.heldFor !== undefined)
      throw refused('paused', 'the cutover is paused', { hint: 'codis-admin move resume' });
    const asked = request.args as Partial<SwitchRequest>;
    const options = {
      forward: asked.forward ?? this.request.forward,
      maxHoldMs: asked.maxHoldMs ?? this.request.maxHoldMs,
    };
    // Checked now, so that the refusal does not come after hours of comparing. The switch checks again.
    const topology = await loadProduct(cluster);
    const { sync } = this.transfer;
    const { attempt } = sync;
    if (attempt !== undefined && options.forward !== undefined)
      refuseProblems(await checkForward(cluster, topology, attempt.sides, options.forward));
    if (!asked.dryRun) return this.requests.add(options, id);

    try {
      if (attempt !== undefined) {
        await sync.confirmSources(attempt.sides);
        refuseProblems(await checkProxies(cluster, topology, attempt.sides.sources));
        await sync.confirmNoStrays(attempt);
      }
    } catch (error) {
      // The run starts again with the new layout, and a switch would wait for that.
      if (!hasCode(error, 'sources-changed')) throw error;
    }
    const target = formatTargetUrl(this.request.access.url);
    return { changed: false, target, forward: options.forward ?? null, switchedAt: null, heldMs: null, verified: null };
  }

  /** They hold no password. */
  private get options(): CutoverOptions {
    const { access, database, strays, forward, maxHoldMs, switches, tlsFiles } = this.request;
    return { user: access.url.user, database, strays, forward, maxHoldMs, switch: switches, ...tlsFiles };
  }

  private detail(): RunDetail {
    const { options, loss } = this;
    return { target: formatTargetUrl(this.request.access.url), ...this.transfer.sync.detail, options, loss };
  }
}
