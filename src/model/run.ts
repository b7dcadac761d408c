/** A command that moves keys, as other commands see it and steer it. */
import type { FailureKind } from './errors.js';
import type { MoveProgress } from './progress.js';
import { formatDuration } from './quantities.js';
import type { Pacing } from './settings.js';
import type { Move } from './topology.js';

/** Who runs a command, and why. It holds no password. */
export interface Caller {
  readonly user: string;
  readonly host: string;
  readonly command: string;
  readonly reason: string | null;
}

/** `stopped` is on purpose, and nothing resumes it by itself. `interrupted` is a failure, or a process that died. */
export type RunState = 'running' | 'paused' | 'stopped' | 'interrupted';

/** The `reason` in `heldBy` of a run that SIGINT stopped. */
export const CTRL_C = 'Ctrl-C';

export interface RunRecord extends Caller {
  readonly id: string;
  /** Only a `move` holds the product's lock. */
  readonly kind: 'move' | 'dashboard-move' | 'cutover';
  readonly state: RunState;
  readonly pid: number;
  readonly startedAt: string;
  /** By the runner's clock. It writes about once a second. */
  readonly updatedAt: string;
  readonly pace: Pacing;
  readonly progress: MoveProgress;
  readonly moves: readonly Move[];
  /** It has given the product's lock up for urgent work, and will take it back. */
  readonly lending: boolean;
  /** Who paused or stopped it. */
  readonly heldBy: Caller | null;
  /** Whatever else this kind of run has to tell. */
  readonly detail: Readonly<Record<string, unknown>>;
}

/** Null lifts a limit, and an absent field leaves it as it is. */
export type PaceChange = { readonly [Limit in 'rate' | 'batch' | 'pauseMs' | 'maxLatencyMs']?: number | null };

export type RunRequest = Readonly<
  | { action: 'pause' | 'resume' | 'stop' | 'lend' }
  | { action: 'pace'; pace: PaceChange }
  | { action: 'other'; name: string; args: Readonly<Record<string, unknown>> }
>;

export interface PostedRequest {
  readonly id: string;
  readonly run: string;
  readonly by: Caller;
  readonly request: RunRequest;
}

export interface RunAnswer {
  readonly result?: unknown;
  readonly error?: Readonly<{ kind: FailureKind; code: string; message: string; hint?: string }>;
}

export function isLive({ state }: Pick<RunRecord, 'state'>): boolean {
  return state === 'running' || state === 'paused';
}

export function withPaceChange(pace: Pacing, change: PaceChange): Pacing {
  return withoutBlanks({ ...pace, ...Object.fromEntries(Object.entries(change).filter(([, to]) => to !== undefined)) });
}

export function withoutBlanks(pace: Pacing | PaceChange): Pacing {
  return Object.fromEntries(Object.entries(pace).filter(([, value]) => value !== undefined && value !== null));
}

/** As the flags that give it. Empty for a move with no limit. */
export function describePace(pace: Pacing): string {
  const duration = (milliseconds?: number): string | undefined =>
    milliseconds ? formatDuration(milliseconds) : undefined;
  const values = {
    rate: pace.rate,
    batch: pace.batch,
    pause: duration(pace.pauseMs),
    'max-latency': duration(pace.maxLatencyMs),
    parallel: pace.parallel,
    method: pace.method,
  };
  const flags = Object.entries(values).flatMap(([name, value]) => (value === undefined ? [] : `--${name} ${value}`));
  return [
    ...flags,
    ...(pace.allowEviction ? ['--allow-eviction'] : []),
    ...(pace.allowCrossSlot ? ['--allow-cross-slot'] : []),
  ].join(' ');
}

export function describeCaller({ user, host, reason }: Caller): string {
  return `${user}@${host}${reason === null ? '' : ` (${reason})`}`;
}
