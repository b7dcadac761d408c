/** The changes that `serve` makes. Each takes the product's lock like a command, and gives it back. */
import pLimit from 'p-limit';
import { Cluster } from '../edit/cluster.js';
import { editCluster } from '../edit/edit.js';
import { describeChange } from '../model/change.js';
import type { Change } from '../model/change.js';
import { refused } from '../model/errors.js';
import { throwIfStopped } from '../model/stop.js';
import type { Topology } from '../model/topology.js';
import type { Log } from './log.js';

export interface ServeEdit {
  /** For the lock and the history. */
  readonly reason: string;
  /** Runs under the lock. */
  plan(cluster: Cluster, topology: Topology): Promise<readonly Change[]>;
}

export class Edits {
  private readonly inTurn = pLimit(1);

  constructor(
    private readonly observed: Cluster,
    private readonly log: Log,
  ) {}

  /** Gives the changes that were made, once they are verified. A running move lends its lock. */
  make(edit: ServeEdit): Promise<readonly Change[]> {
    return this.inTurn(() => this.carryOut(edit));
  }

  /** An edit is never cut short, since it may have slots locked. */
  ended(): Promise<void> {
    return this.inTurn(() => undefined);
  }

  private async carryOut(edit: ServeEdit): Promise<readonly Change[]> {
    const { settings, report, signal, caller } = this.observed;
    throwIfStopped(signal);
    // Connections of its own, so that an edit leaves nothing behind in a process that lives for months.
    const cluster = new Cluster(settings, report, signal, { ...caller, reason: edit.reason });
    try {
      await refuseBesideDashboard(cluster);
      const { changes } = await editCluster(cluster, {
        dryRun: false,
        urgent: true,
        plan: (topology) => edit.plan(cluster, topology),
      });
      for (const line of changes.flatMap(describeChange)) this.log.note(`done: ${line} (${edit.reason})`);
      return changes;
    } finally {
      await cluster.close();
    }
  }
}

async function refuseBesideDashboard(cluster: Cluster): Promise<void> {
  if ((await cluster.backend()).via === 'coordinator') return;
  throw refused('dashboard-running', 'a dashboard is in charge of this product, so codis-admin serve only reads', {
    hint: 'ask the dashboard; for its address: codis-admin lock show',
  });
}
