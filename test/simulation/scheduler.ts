/** Virtual time and seeded chance. Nothing else in a simulation may be a source of either. */

export class Random {
  private state: number;

  constructor(seed: number) {
    this.state = Math.imul(seed, 0x9e3779b1);
  }

  /** Mulberry32. */
  next(): number {
    let bits = (this.state = (this.state + 0x6d2b79f5) | 0);
    bits = Math.imul(bits ^ (bits >>> 15), bits | 1);
    bits ^= bits + Math.imul(bits ^ (bits >>> 7), bits | 61);
    return ((bits ^ (bits >>> 14)) >>> 0) / 2 ** 32;
  }

  chance(share: number): boolean {
    return this.next() < share;
  }

  between(least: number, most: number): number {
    return least + this.next() * (most - least);
  }

  below(count: number): number {
    return Math.floor(this.next() * count);
  }

  pick<T>(choices: readonly T[]): T {
    return choices[this.below(choices.length)] as T;
  }
}

export class Scheduler {
  now = 0;
  steps = 0;
  /** The first broken rule, which ends the simulation. */
  violation: string | undefined;
  readonly trace: string[] = [];
  /** Absent unless a trace is wanted, so that `log?.()` builds no text. */
  readonly log: ((line: string) => void) | undefined;
  /** The next to run is the last. */
  private readonly events: { at: number; run: () => void }[] = [];

  constructor(isTraced: boolean) {
    if (isTraced) this.log = (line) => void this.trace.push(`${this.now.toFixed(2).padStart(9)} ${line}`);
  }

  /** Events of the same moment run in the order in which they were added. */
  at(at: number, run: () => void): void {
    let index = this.events.length;
    while (index > 0 && this.events[index - 1].at <= at) index--;
    this.events.splice(index, 0, { at, run });
  }

  after(milliseconds: number, run: () => void): void {
    this.at(this.now + milliseconds, run);
  }

  fail(violation: string): void {
    this.log?.(`VIOLATION ${violation}`);
    this.violation ??= violation;
  }

  /** Runs events until `isDone`, or until there are none. Each promise that can settle does so between two events. */
  runUntil(isDone: () => boolean): Promise<void> {
    return new Promise((resolve, reject) => {
      // A tick that is asked for from a microtask comes once there are no microtasks left.
      const tick = (): void => process.nextTick(step);
      const step = (): void => {
        const event = this.violation !== undefined || isDone() ? undefined : this.events.pop();
        if (event === undefined) return resolve();
        this.now = event.at;
        this.steps++;
        try {
          event.run();
          void SETTLED.then(tick);
        } catch (error) {
          reject(error as Error);
        }
      };
      void SETTLED.then(tick);
    });
  }
}

const SETTLED = Promise.resolve();
