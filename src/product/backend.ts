/** The interface to where the metadata lives. edit/ implements it on the coordinator, and dashboard/ on a dashboard. */
import type { BackendKind, Change, ChangeOf } from '../model/change.js';
import type { MoveTotals } from '../model/progress.js';
import type { PostedRequest } from '../model/run.js';
import type { Pacing } from '../model/settings.js';
import type { Topology } from '../model/topology.js';
import type { Meter } from '../run/meter.js';
import type { Run } from '../run/run.js';
import type { Records } from '../zk-store/records.js';
import type { Store } from '../zk-store/store.js';
import type { LockRequest } from './lock.js';

/** Where a product's metadata is read and changed: in the coordinator, or through a running dashboard. */
export interface Backend {
  readonly via: 'coordinator' | 'dashboard';
  readonly product: string;
  /** Undefined when the product does not exist. */
  read(): Promise<Topology | undefined>;
  records(): Promise<Records | undefined>;
  /** Undefined when a dashboard's coordinator is out of reach. */
  findStore(): Promise<Store | undefined>;
  /** Throws for a change, or a pace, that this backend cannot carry out. `topology` is as the plan leaves it so far. */
  check?(change: Change, topology: Topology, pacing: Pacing): Promise<void>;
  /** Ends a pause that outlived its run. Only a dashboard has one: the run pauses it by disabling its slot actions. */
  endPause?(): Promise<void>;
  /** Opens an editor. The direct backend takes the product's lock; a dashboard is itself the only writer. */
  edit(request: LockRequest): Promise<Editor>;
}

/** Controls for the execution of one change. */
export interface ChangeControl {
  readonly meter: Meter;
  /** `move pace` mutates this object while the change runs. */
  readonly pacing: Pacing;
  /** Aborted by the command's signal or by `move stop`. */
  readonly signal: AbortSignal;
  /** Throws unless the rest of the change is still safe. */
  readonly checkAgain: () => Promise<void>;
}

export interface Editor {
  /** This editor borrowed the lock from a running move, which continues afterwards. */
  readonly isBorrowing: boolean;
  /** This editor has lent its lock to urgent work, so earlier checks may no longer hold. */
  readonly hasLent: boolean;
  /** Goes up with each write to the metadata. */
  readonly writes: number;
  /** The metadata now; undefined while the product does not exist. */
  read(): Promise<Topology | undefined>;
  /** Throws unless other runs are locked out. Beside a dashboard it takes the lock that moves take. */
  confirmLock(): Promise<void>;
  /** Unlocks slots that a killed move left locked on the proxies. Runs before the checks, since they may fail. */
  freeLockedSlots?(): Promise<void>;
  /** Returns once the change is done and verified. A change that moves slots returns its totals. */
  execute(change: ChangeOf<BackendKind>, control: ChangeControl): Promise<MoveTotals | void>;
  /** Does this backend's part of a request from another command, or throws to refuse it. */
  onRequest(posted: PostedRequest, run: Run): Promise<void>;
  /** Never throws. */
  release(): Promise<void>;
}

export interface Plan {
  readonly changes: readonly Change[];
  readonly before: Topology;
  /** The metadata as the changes would leave it. */
  readonly after: Topology;
}
