/** What a check and a step are given. */
import { afterChange } from '../model/change.js';
import type { BackendKind, Change, ChangeOf, Handlers } from '../model/change.js';
import type { MoveTotals } from '../model/progress.js';
import type { Pacing } from '../model/settings.js';
import type { Topology } from '../model/topology.js';
import type { Backend } from '../product/backend.js';
import type { Cluster } from '../product/cluster.js';
import type { WriteContext } from '../routing/write-context.js';
import type { Writer } from '../zk-store/store.js';

/** A check looks at the real servers and proxies, writes nothing, and throws to refuse. */
export interface CheckContext {
  readonly cluster: Cluster;
  readonly via: Backend['via'];
  readonly pacing: Pacing;
  /** The metadata as the plan's earlier changes will leave it. */
  readonly topology: Topology;
  /** The metadata now, which is what the servers and proxies can be compared with. */
  readonly actual: Topology;
}

export type Checks<Kind extends Change['kind']> = Handlers<CheckContext, Kind>;

export interface StepContext extends WriteContext {
  readonly writer: Writer;
}

/**
 * A step applies one checked change under the product's lock. It must finish from any state that an earlier attempt
 * left, since it is rerun from its start after the coordinator was lost.
 */
export type Steps<Kind extends Change['kind']> = Handlers<StepContext, Kind, Promise<MoveTotals | void>>;

/** Carries out the changes that act on servers alone. They need what no `Change` may hold, such as a password. */
export interface ServerSteps {
  execute(context: ServerStepContext, change: Change): Promise<void>;
  /** Whether a change of the plan can be checked only once the earlier ones are made. */
  isCheckedLater?(change: Change): boolean;
}

export interface ServerStepContext {
  /** The metadata now, once the lock is confirmed. */
  read(): Promise<Topology>;
  /** Checks a change, and has the backend carry it out. */
  execute(change: ChangeOf<BackendKind>): Promise<void>;
}

/** The whole step, for a change that only edits metadata. */
export function storeChange({ writer }: WriteContext, change: Change): Promise<void> {
  return writer.update((topology) => afterChange(topology, change));
}
