/** The life of one run: it has the supervisor keep the copy, takes requests, and switches when that is wished. */
import { setTimeout } from 'node:timers/promises';
import type { Cluster } from '../../cluster/cluster.js';
import { Run } from '../../live/run.js';
import { NO_COUNTS } from '../../live/tally.js';
import type { SwitchResult } from '../../model/cutover-report.js';
import { CodisError, hasCode, refused } from '../../model/errors.js';
import type { Reporter } from '../../model/progress.js';
import { counted } from '../../model/quantities.js';
import type { PostedRequest } from '../../model/run.js';
import type { Pacing } from '../../model/settings.js';
import { throwIfStopped } from '../../model/stop.js';
import { refuseProblems } from '../check/findings.js';
import type { CheckResult } from '../check/index.js';
import { checkForward, checkProxies } from '../check/switch.js';
import { describeSwitch, tidyTarget } from '../control.js';
import type { SwitchRequest } from '../control.js';
import { loadProduct, readCutoverRuns, recordsOf, removeEndedRuns } from '../records.js';
import { switchOver } from '../switch/switch.js';
import type { SwitchOptions } from '../switch/switch.js';
import { LostClaims } from '../target/lost-claims.js';
import type { TargetAccess } from '../target/node.js';
import { formatTargetUrl } from '../target/url.js';
import type { Mirror } from './mirror.js';
import { isPassing } from './setbacks.js';
import type { CopyContext } from './source-copy.js';
import { Supervisor } from './supervisor.js';
import { Wishes } from './wishes.js';
import type { Wish } from './wishes.js';

export interface RunRequest extends SwitchOptions {
  readonly access: TargetAccess;
  readonly database: number | undefined;
  readonly pacing: Pacing;
  readonly switches: boolean;
  /** For this start only, so it is not recorded. */
  readonly allowEmptied: boolean;
  /** The paths of the TLS files, for `move resume`. */
  readonly tlsFiles: Readonly<Record<string, string | undefined>>;
}

const LOOK_INTERVAL_MS = 2000;
const RETRY_MS = 500;

export class Runner {
  private readonly run: Run;
  private readonly context: CopyContext;
  private readonly supervisor: Supervisor;
  private readonly wishes = new Wishes((request) => this.run.isWanted(request));
  private waking = new AbortController();

  constructor(
    private readonly cluster: Cluster,
    private readonly request: RunRequest,
    { isFirstCopy, sources }: CheckResult,
    earlierPercent = 0,
  ) {
    const { settings, remotes, report, signal, caller } = cluster;
    const withLag: Reporter = {
      note: (...words) => report.note(...words),
      warn: (message) => report.warn(message),
      detail: (message) => report.detail(message),
      progress: (progress) => report.progress({ ...progress, behind: this.supervisor.mirror?.behind }),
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
        pings: () => this.supervisor.mirror?.pings() ?? new Map(),
        detail: () => this.detail(),
        onRequest: (posted) => this.take(posted),
      },
    );
    this.run.meter.expectPhases(['copy', 'verify', 'follow', 'move']);
    this.context = { settings, remotes, report, signal: this.run.signal, meter: this.run.meter };
    this.supervisor = new Supervisor(cluster, this.context, this.run.id, sources, {
      ...request,
      isFirstCopy,
      lostClaims: new LostClaims(request.pacing.allowEviction === true),
      changed: () => this.waking.abort(),
    });
    this.run.meter.enter('copy');
    // Its failure is the run's own.
    if (request.switches) this.wishes.add(request).catch(() => undefined);
  }

  async toTheEnd(): Promise<SwitchResult> {
    const { cluster, run, supervisor, wishes } = this;
    let workRemains = true;
    try {
      // Stored before the first look for other runs, so that of two that start together one sees the other.
      await run.save();
      await removeEndedRuns(recordsOf(cluster), await readCutoverRuns(recordsOf(cluster)));
      const result = await this.untilSwitched().finally(() => supervisor.mirror?.close());
      workRemains = !(await tidyTarget(cluster, this.request.access, supervisor.knownNodes));
      run.meter.enter('done');
      wishes.grantAll(result);
      return result;
    } catch (error) {
      const failure = asEndOfRun(error, supervisor.mirror?.isSealed === true);
      wishes.turnDownAll(failure);
      throw failure;
    } finally {
      await run.end(workRemains);
    }
  }

  private async untilSwitched(): Promise<SwitchResult> {
    const { context, run, supervisor } = this;
    for (;;) {
      await run.meter.checkpoint(run.signal);
      this.waking = new AbortController();
      let wish: Wish | undefined;
      try {
        const mirror = await supervisor.look();
        const { verified } = supervisor;
        const { current } = this.wishes;
        if (mirror !== undefined && (verified === undefined || verified.endedAt < (current?.madeAt ?? 0))) {
          await supervisor.verify(mirror);
          const keys = counted(supervisor.verified?.comparison.compared ?? 0, 'key');
          if (!this.wishes.current)
            context.report.note(`copied and compared ${keys}, and following writes; next: codis-admin cutover switch`);
        } else if (mirror !== undefined && (wish = current) !== undefined) {
          const result = await this.switchFor(wish, mirror);
          if (result !== undefined) return result;
        } else await this.rest();
      } catch (error) {
        // What is stored is unknown then, and the proxies may be locked.
        if (supervisor.mirror?.isSealed || (wish && hasCode(error, 'coordinator-lost', 'metadata-changed')))
          throw error;
        throwIfStopped(run.signal);
        if (wish?.request !== undefined && !isPassing(error)) this.wishes.turnDown(wish, error);
        else supervisor.tolerate(error);
        await setTimeout(RETRY_MS);
      }
    }
  }

  private async switchFor(wish: Wish, mirror: Mirror): Promise<SwitchResult | undefined> {
    const { cluster, context, run, supervisor } = this;
    const isWanted = (): boolean => this.wishes.current === wish && run.steering.heldFor === undefined;
    const switched = await switchOver({ ...context, cluster, isWanted }, mirror, wish);
    if (switched === undefined) return undefined;
    const { evictedKeys } = mirror.watch;
    if (evictedKeys > 0) context.report.warn(`the target evicted ${counted(evictedKeys, 'key')} meanwhile`);
    const verified = supervisor.verified?.comparison ?? null;
    return { ...describeSwitch(switched.cutover, true), heldMs: switched.heldMs, verified, evicted: evictedKeys };
  }

  private async rest(): Promise<void> {
    const { run, waking } = this;
    const wake = (): void => waking.abort();
    run.meter.publish();
    run.signal.addEventListener('abort', wake);
    if (!run.signal.aborted)
      await setTimeout(LOOK_INTERVAL_MS, undefined, { signal: waking.signal }).catch(() => undefined);
    run.signal.removeEventListener('abort', wake);
  }

  private async take({ id, request }: PostedRequest): Promise<SwitchResult | undefined> {
    if (request.action === 'pause') this.supervisor.setbacks.wasPaused = true;
    this.waking.abort();
    if (request.action !== 'other') return undefined;
    const { cluster, supervisor, run } = this;
    if (run.steering.heldFor !== undefined)
      throw refused('paused', 'the cutover is paused', { hint: 'codis-admin move resume' });
    const asked = request.args as Partial<SwitchRequest>;
    const options = {
      forward: asked.forward ?? this.request.forward,
      maxHoldMs: asked.maxHoldMs ?? this.request.maxHoldMs,
    };
    // Said now, and not after hours of comparing. The switch checks again.
    const { mirror } = supervisor;
    const topology = await loadProduct(cluster);
    if (mirror !== undefined && options.forward !== undefined)
      refuseProblems(await checkForward(cluster, topology, mirror, options.forward));
    if (mirror !== undefined && asked.dryRun) refuseProblems(await checkProxies(cluster, topology, mirror.sources));
    const target = formatTargetUrl(this.request.access.url);
    if (asked.dryRun)
      return {
        changed: false,
        target,
        forward: options.forward ?? null,
        switchedAt: null,
        heldMs: null,
        verified: null,
      };
    const result = this.wishes.add(options, id);
    this.waking.abort();
    return result;
  }

  /** It holds no password. */
  private detail(): Record<string, unknown> {
    const { access, database, forward, maxHoldMs, switches, tlsFiles } = this.request;
    const { mirror, verified } = this.supervisor;
    const options = { user: access.url.user, database, forward, maxHoldMs, switch: switches, ...tlsFiles };
    const { keys = null, ms = null } = mirror?.behind ?? {};
    return {
      target: formatTargetUrl(access.url),
      pendingKeys: keys,
      lagMs: ms,
      verified: verified !== undefined,
      options,
    };
  }
}

/** The target has been written to, so a refusal is a failure. */
function asEndOfRun(error: unknown, maySwitch: boolean): unknown {
  if (!(error instanceof CodisError)) return error;
  const state = maySwitch
    ? 'run the command again to finish'
    : 'Codis serves as before; to go on, run the command again';
  const kind = error.kind === 'refused' ? 'failed' : error.kind;
  return new CodisError(kind, error.code, error.message, { hint: error.hint ?? state, cause: error });
}
