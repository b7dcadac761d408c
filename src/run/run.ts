/** A running move or cutover: keeps its run record up to date, and handles the requests that other commands post. */
import { setTimeout } from 'node:timers/promises';
import pLimit from 'p-limit';
import type { Context } from '../clients/context.js';
import { describeCaller } from '../model/audit.js';
import type { Caller } from '../model/audit.js';
import { hasCode, messageOf, refused } from '../model/errors.js';
import { CTRL_C, describePace, withoutUnsetLimits, withPaceChange } from '../model/run.js';
import type { PostedRequest, RunRecord } from '../model/run.js';
import type { Pacing } from '../model/settings.js';
import { newRecordId } from '../zk-store/records.js';
import type { Records } from '../zk-store/records.js';
import { Meter } from './meter.js';
import type { ProgressCounts } from './progress.js';
import { RunInbox } from './requests.js';
import { LatencyGovernor, Steering, timeRoundTrips } from './steering.js';
import type { Ping } from './steering.js';

export interface RunOptions extends Pick<RunRecord, 'kind' | 'moves'> {
  readonly caller: Caller;
  readonly pacing: Pacing;
  /** Without records nobody can see or steer the run, but it still keeps its pace. */
  readonly records: Records | undefined;
  /** By address, the servers that `--max-latency` watches. */
  pings?(): ReadonlyMap<string, Ping> | Promise<ReadonlyMap<string, Ping>>;
  /** How far the move had come before this run. */
  readonly earlier?: ProgressCounts;
  /** The ids of ended runs whose records this one supersedes. */
  readonly replaces?: readonly string[];
  /** Read at each write of the record. */
  detail?(): RunRecord['detail'];
  /** Says whether the run will now end by itself. If not, `move stop` interrupts it. */
  onStop?(): boolean;
  /** Sees each request first. It throws to refuse; for `lend` and `other`, its result is the answer. */
  onRequest?(posted: PostedRequest): unknown;
}

const POLL_MS = 200;
const WRITE_MS = 1000;
const SAFE_POINT_POLL_MS = 20;

export class Run {
  readonly id = newRecordId();
  readonly steering: Steering;
  readonly meter: Meter;
  /** The context's signal, and `move stop`. */
  readonly signal: AbortSignal;
  private lending = false;
  private readonly startedAt = new Date().toISOString();
  private readonly stop = new AbortController();
  private readonly ending = new AbortController();
  private readonly inbox: RunInbox;
  private heldBy: Caller | null = null;
  private state: RunRecord['state'] = 'running';
  private readonly writes = pLimit(1);

  private constructor(
    private readonly context: Pick<Context, 'report' | 'signal'>,
    private readonly options: RunOptions,
  ) {
    this.steering = new Steering(options.pacing);
    this.meter = new Meter(context.report, this.steering).restarted(options.earlier);
    this.signal = AbortSignal.any([context.signal, this.stop.signal]);
    this.inbox = new RunInbox(options.records, { id: this.id, ending: this.ending.signal }, (each) =>
      this.handle(each),
    );
  }

  /** Everything here runs beside the work, and adds no round trip to it. The caller must `end` it. */
  static start(context: Pick<Context, 'report' | 'signal'>, options: RunOptions): Run {
    const run = new Run(context, options);
    const governor = new LatencyGovernor(context.report, run.steering);
    void run.every(WRITE_MS, () => run.save());
    void run.every(POLL_MS, () => run.inbox.takeNew());
    void run.every(POLL_MS, () => run.govern(governor));
    return run;
  }

  /** Whether `move stop` or Ctrl-C ended it. A SIGTERM may be a host that shuts down, so it does not count. */
  get stoppedOnPurpose(): boolean {
    return this.stop.signal.aborted || this.context.signal.reason === 'SIGINT' || this.state === 'paused';
  }

  /** Makes each `move stop` that waits for the run's end fail too. */
  failStops(error: unknown): void {
    this.inbox.failStops(error);
  }

  /** Whether the author of a request still waits, and this run still goes on. */
  isWanted(request: string): boolean {
    return this.inbox.has(request) && !this.ending.signal.aborted;
  }

  /** While the record says so, only urgent commands take the product's lock. */
  setLending(lending: boolean): Promise<void> {
    this.lending = lending;
    return this.save();
  }

  save(): Promise<void> {
    return this.inTurn(async (records) => {
      if (this.ending.signal.aborted) return;
      if (this.meter.progress.waiting !== null) this.meter.publish();
      await records.markAlive(this.id);
      await records.writeRun(this.record());
    });
  }

  /**
   * Keeps the record if work remains, with its pace, and otherwise removes it. `move stop` returns only after
   * `release`, so that the next command finds the lock free. Never throws.
   */
  async end(workRemains: boolean, release?: () => Promise<void>): Promise<void> {
    this.ending.abort();
    this.state = this.stoppedOnPurpose ? 'stopped' : 'interrupted';
    if (this.state === 'stopped') this.heldBy ??= { ...this.options.caller, reason: CTRL_C };
    this.lending = false;
    const recorded = this.inTurn((records) => this.recordEnd(records, workRemains)).catch((error: unknown) => {
      if (hasCode(error, 'coordinator-lost')) return;
      this.context.report.warn(`the end of this run was not recorded: ${messageOf(error)}`);
    });
    // Whoever gets the lock next must find the pace, and that the move was stopped.
    if (workRemains) await recorded;
    await Promise.all([recorded, release?.()]);
    await this.inbox.close();
  }

  private async recordEnd(records: Records, workRemains: boolean): Promise<void> {
    try {
      await (workRemains ? records.writeRun(this.record()) : records.removeRun(this.id));
      await Promise.all((this.options.replaces ?? []).map((id) => records.forgetRun(id)));
    } finally {
      await records.markEnded(this.id);
    }
  }

  private record(): RunRecord {
    const { id, state, startedAt, lending, heldBy, options } = this;
    const { kind, moves, caller } = options;
    const detail = { ...options.detail?.(), slowedToRate: this.steering.slowedToRate };
    const times = { startedAt, updatedAt: new Date().toISOString() };
    // A loss is accepted by one run, and not by those that resume it.
    const pace = withoutUnsetLimits({ ...this.steering.pacing, acceptLoss: undefined });
    const work = { moves, pace, progress: this.meter.progress, detail };
    return { id, kind, state, ...caller, pid: process.pid, ...times, ...work, lending, heldBy };
  }

  private async handle(posted: PostedRequest): Promise<unknown> {
    const { request, by } = posted;
    const { steering, context } = this;
    const result = await this.options.onRequest?.(posted);
    switch (request.action) {
      case 'lend':
      case 'other':
        return result;
      case 'stop':
        this.heldBy = by;
        if (this.options.onStop?.() === true) return this.resume();
        return this.stop.abort(describeCaller(by));
      case 'pause':
        await this.pause(by);
        break;
      case 'resume':
        if (this.state === 'paused') context.report.note(`resumed by ${describeCaller(by)}`, 'always');
        this.resume();
        break;
      case 'pace':
        steering.setPacing(withPaceChange(steering.pacing, request.pace));
        context.report.note(
          `${describeCaller(by)} set the pace to ${describePace(steering.pacing) || 'no limit'}`,
          'always',
        );
    }
    return this.save();
  }

  private resume(): void {
    [this.state, this.heldBy] = ['running', null];
    this.steering.release('paused');
  }

  private async pause(by: Caller): Promise<void> {
    const { steering } = this;
    steering.hold('paused');
    while (!steering.isAtSafePoint || steering.heldFor !== 'paused') {
      if (this.ending.signal.aborted || steering.heldFor !== 'paused') {
        const message = 'the move ended, or was resumed, before it could pause';
        throw refused('no-move', message, { hint: 'codis-admin move status' });
      }
      await setTimeout(SAFE_POINT_POLL_MS);
    }
    [this.state, this.heldBy] = ['paused', by];
    this.context.report.note(`paused by ${describeCaller(by)}; to go on: codis-admin move resume`, 'always');
  }

  private async govern(governor: LatencyGovernor): Promise<void> {
    const pings = this.steering.pacing.maxLatencyMs === undefined ? undefined : await this.options.pings?.();
    const roundTrips = await timeRoundTrips(pings ?? new Map());
    if (!this.ending.signal.aborted) governor.adjust(roundTrips, this.meter.load);
  }

  /** The move goes on if a task fails. A lost coordinator is not reported here, since the move itself reports it. */
  private async every(intervalMs: number, task: () => Promise<void>): Promise<void> {
    const { signal } = this.ending;
    while (!signal.aborted) {
      await task().catch((error: unknown) => {
        if (signal.aborted || hasCode(error, 'coordinator-lost')) return;
        this.context.report.warn(`other commands cannot see or steer this run: ${messageOf(error)}`);
      });
      await setTimeout(intervalMs, undefined, { signal }).catch(() => {});
    }
  }

  /** One write at a time, so that an older record never lands after a newer one. */
  private inTurn(write: (records: Records) => Promise<void>): Promise<void> {
    const { records } = this.options;
    return this.writes(() => records && write(records));
  }
}
