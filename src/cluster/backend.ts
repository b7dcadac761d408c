import type { Change } from '../model/change.js';
import type { MoveTotals } from '../model/progress.js';
import type { Pacing } from '../model/settings.js';
import type { Topology } from '../model/topology.js';
import type { Records } from '../zk-store/records.js';

/** Where a product's metadata is read and changed: in the coordinator, or through a running dashboard. */
export interface Backend {
  readonly via: 'coordinator' | 'dashboard';
  readonly product: string;
  /** Undefined when the product does not exist. */
  read(): Promise<Topology | undefined>;
  records(): Promise<Records | undefined>;
  /** Throws for a change, or a pace, that this backend cannot carry out. `topology` is as the plan leaves it so far. */
  check?(change: Change, topology: Topology, pacing: Pacing): Promise<void>;
  /** Becomes the one writer, as far as this backend can. */
  edit(pacing: Pacing): Promise<Editor>;
}

export interface Editor {
  /** The metadata now; undefined while the product does not exist. */
  read(): Promise<Topology | undefined>;
  /** Returns once the change is done and verified. A change that moves slots gives its totals. */
  carryOut(change: Change): Promise<MoveTotals | void>;
  /** Never throws. */
  release(): Promise<void>;
}
