import type { Change, Handlers } from '../../model/change.js';
import type { Pacing } from '../../model/settings.js';
import type { Topology } from '../../model/topology.js';
import type { Backend } from '../../product/backend.js';
import type { Cluster } from '../../product/cluster.js';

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
