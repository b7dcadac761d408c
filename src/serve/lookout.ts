/** Keeps the last observation. Every request is answered from it, so that viewers cost the cluster nothing. */
import pLimit from 'p-limit';
import type { Cluster } from '../edit/cluster.js';
import { Observer } from '../health/observe/observer.js';
import { withoutPasswords } from '../model/caller.js';
import { CoordinatorLostError } from '../model/coordinator.js';
import type { CoordinatorStatus } from '../model/coordinator.js';
import { CodisError, failed, messageOf } from '../model/errors.js';
import type { Log } from './log.js';
import { takeReading } from './reading.js';
import type { Reading } from './reading.js';

export interface Outlook {
  /** From the last observation that worked. */
  readonly reading: Reading | undefined;
  /** Why the last observation did not. */
  readonly failure: CodisError | undefined;
}

export class Lookout {
  /** Replaced whole, so that what is derived from one can be kept for as long as it is the current one. */
  outlook: Outlook = { reading: undefined, failure: undefined };
  private readonly inTurn = pLimit(1);
  private next: Promise<void> | undefined;
  private observer: Observer;
  private observedAtMs = performance.now();

  constructor(
    private readonly cluster: Cluster,
    private readonly timeoutMs: number,
    private readonly log: Log,
  ) {
    this.observer = new Observer(cluster, timeoutMs);
  }

  /** Undefined while the cluster cannot be observed: an old reading must not pass for the present. */
  get current(): Reading | undefined {
    return this.outlook.failure ? undefined : this.outlook.reading;
  }

  get ageMs(): number {
    return Math.round(performance.now() - this.observedAtMs);
  }

  /** Resolves after an observation that began after the call. Callers that wait together share one. Never throws. */
  refresh(): Promise<void> {
    return (this.next ??= this.inTurn(() => {
      this.next = undefined;
      return this.observe();
    }));
  }

  close(): void {
    this.observer.close();
  }

  private async observe(): Promise<void> {
    const before = this.outlook;
    try {
      const reading = await takeReading(this.observer);
      this.outlook = { reading, failure: undefined };
      this.observedAtMs = performance.now();
      if (before.failure) this.log.note('the cluster can be observed again');
      if (before.reading && hasLostMembers(before.reading, reading)) this.dropConnections();
    } catch (error) {
      if (this.cluster.signal.aborted) return;
      const failure = this.presentable(error);
      this.outlook = { reading: before.reading, failure };
      if (before.reading && failure.code !== before.failure?.code) {
        this.log.warn(`the cluster cannot be observed: ${failure.message}`);
      }
    }
  }

  /** An observer keeps its connections, also those to servers that have left the product. */
  private dropConnections(): void {
    this.observer.close();
    this.observer = new Observer(this.cluster, this.timeoutMs);
  }

  private presentable(error: unknown): CodisError {
    const message = withoutPasswords(messageOf(error), this.cluster.settings);
    if (!(error instanceof CodisError)) return failed('internal', message, { hint: 'codis-admin status --verbose' });
    const failure = new CodisError(error.kind, error.code, message, { hint: error.hint });
    return error instanceof CoordinatorLostError ? new CoordinatorLostError(failure, error.coordinator) : failure;
  }
}

/** The coordinator's members are known even if nothing else is. */
export function coordinatorOf({ reading, failure }: Partial<Outlook>): CoordinatorStatus | null {
  if (failure === undefined) return reading?.status.coordinator ?? null;
  return failure instanceof CoordinatorLostError ? failure.coordinator : null;
}

/** Makes a document once for each outlook, however many ask for it. */
export function oncePerOutlook<T>(lookout: Lookout, make: (outlook: Outlook) => T): () => T {
  let last: { readonly outlook: Outlook; readonly made: T } | undefined;
  return () => {
    const { outlook } = lookout;
    if (last?.outlook !== outlook) last = { outlook, made: make(outlook) };
    return last.made;
  };
}

function hasLostMembers(before: Reading, after: Reading): boolean {
  const membersOf = ({ seen }: Reading): string[] => [
    ...seen.servers.keys(),
    ...(seen.recorded.sentinels.servers ?? []),
  ];
  const members = new Set(membersOf(after));
  return membersOf(before).some((address) => !members.has(address));
}
