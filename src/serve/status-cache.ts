/** Caches the last poll of the cluster. Every request is answered from it, so viewers put no load on the cluster. */
import pLimit from 'p-limit';
import type { ProxyStats } from '../clients/proxy.js';
import type { Server } from '../clients/remotes.js';
import { Observer } from '../health/observer.js';
import { summarize } from '../health/status.js';
import { withoutPasswords } from '../model/audit.js';
import { CoordinatorLostError } from '../model/coordinator.js';
import type { CoordinatorStatus } from '../model/coordinator.js';
import { CodisError, failed, messageOf } from '../model/errors.js';
import type { Observation } from '../model/observation.js';
import type { Reporter } from '../model/progress.js';
import type { Status } from '../model/status.js';
import type { Cluster } from '../product/cluster.js';

export interface Snapshot {
  /** The last poll that succeeded. */
  readonly poll: PollResult | undefined;
  /** Set if the latest poll failed. */
  readonly failure: CodisError | undefined;
}

export class StatusCache {
  /** Replaced and never mutated, so that derived documents can be cached by its identity. */
  snapshot: Snapshot = { poll: undefined, failure: undefined };
  private readonly queue = pLimit(1);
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

  /** Undefined while the cluster cannot be observed, so that stale data is never served as current. */
  get current(): PollResult | undefined {
    return this.snapshot.failure ? undefined : this.snapshot.poll;
  }

  get ageMs(): number {
    return Math.round(performance.now() - this.observedAtMs);
  }

  /** Resolves after an observation that began after the call. Callers that wait together share one. Never throws. */
  refresh(): Promise<void> {
    return (this.next ??= this.queue(() => {
      this.next = undefined;
      return this.observe();
    }));
  }

  close(): void {
    this.observer.close();
  }

  private async observe(): Promise<void> {
    const before = this.snapshot;
    try {
      const poll = await pollCluster(this.observer);
      this.snapshot = { poll, failure: undefined };
      this.observedAtMs = performance.now();
      if (before.failure) this.log.note('the cluster can be observed again');
      if (before.poll && hasLostMembers(before.poll, poll)) this.dropConnections();
    } catch (error) {
      if (this.cluster.signal.aborted) return;
      const failure = this.toDisplayError(error);
      this.snapshot = { poll: before.poll, failure };
      if (before.poll && failure.code !== before.failure?.code) {
        this.log.warn(`the cluster cannot be observed: ${failure.message}`);
      }
    }
  }

  /** An observer keeps its connections, also those to servers that have left the product. */
  private dropConnections(): void {
    this.observer.close();
    this.observer = new Observer(this.cluster, this.timeoutMs);
  }

  private toDisplayError(error: unknown): CodisError {
    const message = withoutPasswords(messageOf(error), this.cluster.settings);
    if (!(error instanceof CodisError)) return failed('internal', message, { hint: 'codis-admin status --verbose' });
    const failure = new CodisError(error.kind, error.code, message, { hint: error.hint });
    return error instanceof CoordinatorLostError ? new CoordinatorLostError(failure, error.coordinator) : failure;
  }
}

/** The coordinator's members are known even if nothing else is. */
export function coordinatorOf({ poll, failure }: Partial<Snapshot>): CoordinatorStatus | null {
  if (failure === undefined) return poll?.status.coordinator ?? null;
  return failure instanceof CoordinatorLostError ? failure.coordinator : null;
}

/** Builds a document once for each snapshot, however many requests ask for it. */
export function oncePerSnapshot<T>(cache: StatusCache, make: (snapshot: Snapshot) => T): () => T {
  let last: { readonly snapshot: Snapshot; readonly value: T } | undefined;
  return () => {
    const { snapshot } = cache;
    if (last?.snapshot !== snapshot) last = { snapshot, value: make(snapshot) };
    return last.value;
  };
}

function hasLostMembers(before: PollResult, after: PollResult): boolean {
  const membersOf = ({ seen }: PollResult): string[] => [
    ...seen.servers.keys(),
    ...(seen.recorded.sentinels.servers ?? []),
  ];
  const members = new Set(membersOf(after));
  return membersOf(before).some((address) => !members.has(address));
}

/** One observation, with the raw replies that the metrics, the plots and the dashboard's API pass on. */
export interface PollResult {
  /** By `performance.now`. */
  readonly startedAtMs: number;
  readonly seen: Observation;
  readonly status: Status;
  /** By address; only those that answered. */
  readonly servers: ReadonlyMap<string, Server>;
  /** By token; only those that answered. */
  readonly proxies: ReadonlyMap<string, ProxyStats>;
}

/** Sends no more requests than `status` does: the replies come from the observer's cache. */
export async function pollCluster(observer: Observer): Promise<PollResult> {
  const startedAtMs = performance.now();
  const seen = await observer.observe({ keys: 'none', coordinator: true });
  const { remotes } = observer;
  const servers = [...seen.servers]
    .filter(([, { state }]) => state === 'up')
    .map(async ([address]) => [address, await remotes.inspect(address)] as const);
  const proxies = seen.proxies
    .filter(({ state }) => state === 'up')
    .map(async ({ proxy }) => [proxy.token, await remotes.proxy(proxy).stats()] as const);
  return {
    startedAtMs,
    seen,
    status: summarize(seen),
    servers: new Map(await Promise.all(servers)),
    proxies: new Map(await Promise.all(proxies)),
  };
}

/** Unlike a command's reporter, it does not drop a repeated message. */
export type Log = Pick<Reporter, 'note' | 'warn'>;
