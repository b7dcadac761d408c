/** Who has asked for the switch, and waits for its result. */
import type { SwitchResult } from '../model/cutover.js';

export interface SwitchOptions {
  readonly forward: string | undefined;
  readonly maxHoldMs: number;
}

export interface PendingSwitch extends SwitchOptions {
  /** Undefined for `--switch`. */
  readonly id: string | undefined;
  /** A comparison that ended before this moment does not count: the target may have been changed since. */
  readonly madeAt: number;
  failedTries: number;
  /** The last written value that was seen to need one long step. */
  slowestKey?: Buffer;
  resolve(result: SwitchResult): void;
  reject(error: unknown): void;
}

/** The requests to switch: `--switch`, and each `cutover switch` that waits for its answer. */
export class SwitchRequests {
  private all: PendingSwitch[] = [];

  /** `isWanted` says whether a request's author still waits. */
  constructor(private readonly isWanted: (id: string) => boolean) {}

  /** The newest request whose author still waits. */
  get current(): PendingSwitch | undefined {
    this.all = this.all.filter(({ id }) => id === undefined || this.isWanted(id));
    return this.all.at(-1);
  }

  add({ forward, maxHoldMs }: SwitchOptions, id?: string): Promise<SwitchResult> {
    return new Promise((resolve, reject) => {
      this.all.push({ forward, maxHoldMs, id, madeAt: performance.now(), failedTries: 0, resolve, reject });
    });
  }

  reject(request: PendingSwitch, error: unknown): void {
    this.all = this.all.filter((each) => each !== request);
    request.reject(error);
  }

  resolveAll(result: SwitchResult): void {
    for (const request of this.all.splice(0)) request.resolve(result);
  }

  rejectAll(error: unknown): void {
    for (const request of this.all.splice(0)) request.reject(error);
  }
}
