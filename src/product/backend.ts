import type { Change } from '../model/change.js';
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
  /** Becomes the one writer, as far as this backend can. */
  edit(request: LockRequest): Promise<Editor>;
}

/** How one change is to be carried out. */
export interface Work {
  readonly meter: Meter;
  /** `move pace` changes it in place. */
  readonly pacing: Pacing;
  /** The command's signal, and `move stop`. */
  readonly signal: AbortSignal;
  /** Throws unless the rest of the change is still safe. */
  readonly checkAgain: () => Promise<void>;
}

export interface Editor {
  /** A running move has stepped aside for this editor, and will go on after it. */
  readonly isBorrowing: boolean;
  /** It has stepped aside for urgent work, so what was checked before may no longer hold. */
  readonly hasLent: boolean;
  /** Goes up with each write to the metadata. */
  readonly writes: number;
  /** The metadata now; undefined while the product does not exist. */
  read(): Promise<Topology | undefined>;
  /** Ends the locks that a killed move has left on the proxies. Checks may fail, so it comes before them. */
  freeLockedSlots?(): Promise<void>;
  /** Returns once the change is done and verified. A change that moves slots gives its totals. */
  carryOut(change: Change, work: Work): Promise<MoveTotals | void>;
  /** Does this backend's part of a request from another command, or throws to refuse it. */
  onRequest(posted: PostedRequest, run: Run): Promise<void>;
  /** Never throws. */
  release(): Promise<void>;
}

export interface Plan {
  readonly changes: readonly Change[];
  readonly before: Topology;
  /** As the changes would leave it. */
  readonly after: Topology;
}
