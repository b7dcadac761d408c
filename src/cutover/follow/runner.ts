/** The life of one run: it keeps the run's record, takes requests, and tidies up after the switch. */
import type { Cluster } from '../../edit/cluster.js';
import type { SwitchResult } from '../../model/cutover-report.js';
import { CodisError, hasCode, refused } from '../../model/errors.js';
import type { Reporter } from '../../model/progress.js';
import type { PostedRequest } from '../../model/run.js';
import { Run } from '../../run/run.js';
import { NO_COUNTS } from '../../run/tally.js';
import { refuseProblems } from '../check/findings.js';
import type { CheckResult } from '../check/index.js';
import { checkForward, checkProxies } from '../check/switch.js';
import { tidyTarget } from '../control.js';
import type { SwitchRequest } from '../control.js';
import { loadProduct, readCutoverRuns, recordsOf, removeEndedRuns } from '../records.js';
import { lossError } from '../switch/routes.js';
import type { Loss } from '../switch/routes.js';
import { formatTargetUrl } from '../target/url.js';
import { SwitchRequests } from './switch-requests.js';
import type { SwitchOptions } from './switch-requests.js';
import { CutoverTransfer } from './transfer.js';
import type { TransferOptions } from './transfer.js';

export interface RunRequest extends TransferOptions, SwitchOptions {
  readonly switches: boolean;
  /** For this start only, so it is not recorded. */
  readonly allowEmptied: boolean;
  /** The paths of the TLS files, for `move resume`. */
  readonly tlsFiles: Readonly<Record<string, string | undefined>>;
}

/** What the engine's last look at both sides can find, behind the commit. */
const LOSSES = ['late-write', 'target-changed', 'target-replaced', 'target-evicts'];

export class Runner {
  private readonly run: Run;
  private readonly transfer: CutoverTransfer;
  /** It stays in the record, so that each later command reports it too. */
  private loss: Loss | undefined;
  private readonly requests = new SwitchRequests((id) => this.run.isWanted(id));

  constructor(
    private readonly cluster: Cluster,
    private readonly request: RunRequest,
    checked: CheckResult,
    earlierPercent = 0,
  ) {
    const { report, signal, caller } = cluster;
    const withLag: Reporter = {
      note: (...words) => report.note(...words),
      warn: (message) => report.warn(message),
      detail: (message) => report.detail(message),
      progress: (progress) => report.progress({ ...progress, behind: this.behind }),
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
        pings: () => this.transfer.pings(),
        detail: () => this.detail(),
        onRequest: (posted) => this.take(posted),
      },
    );
    this.transfer = new CutoverTransfer(cluster, this.run, this.requests, request, checked);
    this.run.meter.expectPhases(['copy', 'verify', 'follow', 'move']);
    this.run.meter.enter('copy');
    // Its failure is the run's own.
    if (request.switches) this.requests.add(request).catch(() => undefined);
  }

  async toTheEnd(): Promise<SwitchResult> {
    const { cluster, run, transfer, requests } = this;
    let workRemains = true;
    try {
      // Stored before the first look for other runs, so that of two that start together one sees the other.
      await run.save();
      await removeEndedRuns(recordsOf(cluster), await readCutoverRuns(recordsOf(cluster)));
      const result = await transfer.untilSwitched();
      workRemains = !(await tidyTarget(cluster, this.request.access, transfer.knownNodes));
      run.meter.enter('done');
      requests.resolveAll(result);
      return result;
    } catch (error) {
      if (transfer.maySwitch && hasCode(error, ...LOSSES)) this.loss = { code: error.code, message: error.message };
      const failure = this.loss === undefined ? asEndOfRun(error, transfer.maySwitch) : lossError(this.loss);
      requests.rejectAll(failure);
      throw failure;
    } finally {
      await run.end(workRemains);
    }
  }

  private get behind(): CutoverTransfer['behind'] | undefined {
    return this.transfer.sides && this.transfer.behind;
  }

  private async take({ id, request }: PostedRequest): Promise<SwitchResult | undefined> {
    if (request.action !== 'other') return undefined;
    const { cluster, run } = this;
    if (run.steering.heldFor !== undefined)
      throw refused('paused', 'the cutover is paused', { hint: 'codis-admin move resume' });
    const asked = request.args as Partial<SwitchRequest>;
    const options = {
      forward: asked.forward ?? this.request.forward,
      maxHoldMs: asked.maxHoldMs ?? this.request.maxHoldMs,
    };
    // Said now, and not after hours of comparing. The switch checks again.
    const topology = await loadProduct(cluster);
    const { sides, strays } = this.transfer;
    if (sides !== undefined && options.forward !== undefined)
      refuseProblems(await checkForward(cluster, topology, sides, options.forward));
    if (!asked.dryRun) return this.requests.add(options, id);

    if (sides !== undefined)
      refuseProblems([...(await checkProxies(cluster, topology, sides.sources)), ...(strays?.problems ?? [])]);
    const target = formatTargetUrl(this.request.access.url);
    return { changed: false, target, forward: options.forward ?? null, switchedAt: null, heldMs: null, verified: null };
  }

  /** It holds no password. */
  private detail(): Record<string, unknown> {
    const { access, database, strays, forward, maxHoldMs, switches, tlsFiles } = this.request;
    const options = { user: access.url.user, database, strays, forward, maxHoldMs, switch: switches, ...tlsFiles };
    const { keys = null, ms = null } = this.behind ?? {};
    const verified = this.transfer.isVerified;
    return { target: formatTargetUrl(access.url), pendingKeys: keys, lagMs: ms, verified, options, loss: this.loss };
  }
}

/** The target has been written to, so a refusal is a failure, unless it is a choice that the operator has yet to make. */
function asEndOfRun(error: unknown, maySwitch: boolean): unknown {
  if (!(error instanceof CodisError)) return error;
  const state = maySwitch
    ? 'run the command again to finish'
    : 'Codis serves as before; to go on, run the command again';
  const kind = error.kind === 'refused' && !error.code.startsWith('strays') ? 'failed' : error.kind;
  return new CodisError(kind, error.code, error.message, { hint: error.hint ?? state, cause: error });
}
