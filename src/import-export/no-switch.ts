/** The end of a copy that moves no client: once it is compared, or under `--follow` once it is told to stop. */
import { SLOT_COUNT } from '../model/slots.js';
import { pause } from '../model/stop.js';
import { TargetSink } from '../sync/sink.js';
import type { SwitchParts, SyncSwitch } from '../sync/sync.js';
import type { CopyStatus } from '../transfer/interfaces.js';

const STOP_POLL_MS = 50;

export class NoSwitch implements SyncSwitch {
  readonly maySwitch = false;
  readonly holdsLock = false;
  private comparedAt: number | undefined;

  constructor(
    private readonly parts: SwitchParts<TargetSink>,
    /** When the end was asked for, if it has been. A comparison that ended before then does not count. */
    private readonly endAskedAt: () => number | undefined,
  ) {}

  nextSlots(remaining: readonly number[]): Promise<readonly number[]> {
    return Promise.resolve(remaining);
  }

  async nextWave(status: CopyStatus, signal: AbortSignal): Promise<'compare-again' | 'end' | undefined> {
    // Slots that writes have overrun are compared again first.
    for (; status.ready().length === SLOT_COUNT; await pause(STOP_POLL_MS, signal)) {
      if (this.comparedAt === undefined) this.parts.onVerified(status);
      this.comparedAt ??= performance.now();
      const askedAt = this.endAskedAt();
      if (askedAt === undefined) continue;
      if (this.comparedAt >= askedAt) return 'end';
      this.parts.sink.forgetComparison();
      this.comparedAt = undefined;
      return 'compare-again';
    }
    return undefined;
  }

  releaseLock(): Promise<void> {
    return Promise.resolve();
  }

  // The engine calls these only for a wave.
  readonly whileLocked = noWave;
  readonly prepare = noWave;
  readonly commit = noWave;
  readonly confirm = noWave;
  readonly reportLateWrites = noWave;
}

function noWave(): never {
  throw new TypeError('this copy has no switch');
}
