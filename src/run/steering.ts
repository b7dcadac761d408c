/** The controls of a command that moves keys, and the safe points at which its work obeys them. */
import { withoutBlanks } from '../model/run.js';
import type { Pacing } from '../model/settings.js';
import { throwIfStopped } from '../model/stop.js';

/** Work that runs beside other work, such as one pair of groups. */
export interface Lane {
  /** How many of its tasks wait at a safe point. */
  resting: number;
  /** How many lanes it has started, and waits for. */
  branches: number;
}

export type Hold = 'paused' | 'lending';

/** Timers overflow on long waits. */
const LONGEST_SLEEP_MS = 60_000;

export class Steering {
  /** Always this one object, changed in place, so that every copy of a context sees a new pace. */
  readonly pacing: Pacing;
  readonly mainLane: Lane = { resting: 0, branches: 0 };
  private readonly lanes = new Set([this.mainLane]);
  private readonly holds = new Set<Hold>();
  private readonly sleepers = new Set<() => void>();
  private latencyRate: number | undefined;
  private clock = { workedMs: 0, since: performance.now(), isRunning: true };

  constructor(pacing: Pacing) {
    this.pacing = withoutBlanks(pacing);
  }

  /** Keys a second: the operator's limit, or less while the servers are slow. */
  get rate(): number | undefined {
    const rate = Math.min(this.pacing.rate ?? Infinity, this.latencyRate ?? Infinity);
    return rate === Infinity ? undefined : rate;
  }

  /** The limit that slow servers have brought about, if any. */
  get slowedToRate(): number | undefined {
    return this.latencyRate && Math.round(this.latencyRate);
  }

  get heldFor(): Hold | undefined {
    return this.holds.has('paused') ? 'paused' : [...this.holds][0];
  }

  /** Whether all the work waits at safe points, so that no slot is locked. Under a hold it stays so. */
  get isAtRest(): boolean {
    return [...this.lanes].every(({ resting, branches }) => resting > 0 || branches > 0);
  }

  /** A clock that stands still while all the work waits. */
  get workingMs(): number {
    const { workedMs, since, isRunning } = this.clock;
    return workedMs + (isRunning ? performance.now() - since : 0);
  }

  setPacing(pacing: Pacing): void {
    const next = withoutBlanks(pacing);
    for (const limit of Object.keys(this.pacing)) Reflect.deleteProperty(this.pacing, limit);
    Object.assign(this.pacing, next);
    this.wake();
  }

  slowTo(rate: number | undefined): void {
    this.latencyRate = rate;
    this.wake();
  }

  hold(reason: Hold): void {
    this.holds.add(reason);
  }

  letGo(reason: Hold): void {
    this.holds.delete(reason);
    this.wake();
  }

  async branch<T>(parent: Lane, work: (lane: Lane) => Promise<T>): Promise<T> {
    const lane: Lane = { resting: 0, branches: 0 };
    this.lanes.add(lane);
    parent.branches++;
    this.setClock();
    try {
      return await work(lane);
    } finally {
      this.lanes.delete(lane);
      parent.branches--;
      this.setClock();
    }
  }

  /** A safe point. It waits while a hold lasts, and until `remainingMs`, asked again at each change of pace, is 0. */
  async rest(lane: Lane, signal: AbortSignal, remainingMs: () => number = () => 0): Promise<void> {
    lane.resting++;
    this.setClock();
    try {
      for (;;) {
        throwIfStopped(signal);
        const waitMs = this.holds.size > 0 ? Infinity : remainingMs();
        if (waitMs < 1) return;
        await this.sleep(Math.min(waitMs, LONGEST_SLEEP_MS), signal);
      }
    } finally {
      lane.resting--;
      this.setClock();
    }
  }

  private setClock(): void {
    this.clock = { workedMs: this.workingMs, since: performance.now(), isRunning: !this.isAtRest };
  }

  private sleep(milliseconds: number, signal: AbortSignal): Promise<void> {
    return new Promise((resolve) => {
      const end = (): void => {
        clearTimeout(timer);
        signal.removeEventListener('abort', end);
        this.sleepers.delete(end);
        resolve();
      };
      const timer = setTimeout(end, milliseconds);
      signal.addEventListener('abort', end);
      this.sleepers.add(end);
    });
  }

  private wake(): void {
    for (const end of this.sleepers) end();
  }
}
