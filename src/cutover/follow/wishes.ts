/** The wish to switch: `--switch`, or a `cutover switch` that waits for its answer. */
import type { SwitchResult } from '../../model/cutover-report.js';
import type { SwitchOptions } from '../switch/switch.js';

export interface Wish extends SwitchOptions {
  /** The request that waits; undefined for `--switch`. */
  readonly request: string | undefined;
  /** A comparison that ended before this moment does not count: the target may have been tampered with since. */
  readonly madeAt: number;
  resolve(result: SwitchResult): void;
  reject(error: unknown): void;
}

export class Wishes {
  private all: Wish[] = [];

  /** `isWanted` says whether a request's author still waits. */
  constructor(private readonly isWanted: (request: string) => boolean) {}

  /** The newest one that stands. */
  get current(): Wish | undefined {
    this.all = this.all.filter(({ request }) => request === undefined || this.isWanted(request));
    return this.all.at(-1);
  }

  add(options: SwitchOptions, request?: string): Promise<SwitchResult> {
    return new Promise((resolve, reject) => {
      this.all.push({ ...options, request, madeAt: performance.now(), resolve, reject });
    });
  }

  turnDown(wish: Wish, error: unknown): void {
    this.all = this.all.filter((each) => each !== wish);
    wish.reject(error);
  }

  grantAll(result: SwitchResult): void {
    for (const wish of this.all.splice(0)) wish.resolve(result);
  }

  turnDownAll(error: unknown): void {
    for (const wish of this.all.splice(0)) wish.reject(error);
  }
}
