/** Runs the edits of `serve` one at a time. Each takes and releases the product's lock, as a command does. */
import pLimit from 'p-limit';
import { editCluster } from '../edit/edit.js';
import { describeChange } from '../model/change.js';
import type { Change } from '../model/change.js';
import { refused } from '../model/errors.js';
import { throwIfStopped } from '../model/stop.js';
import type { Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import type { Log } from './status-cache.js';

export interface ServeEdit {
  /** The reason that the lock and the history record. */
  readonly reason: string;
  /** Runs under the lock. */
  plan(cluster: Cluster, topology: Topology): Promise<readonly Change[]>;
}

export class EditQueue {
  private readonly queue = pLimit(1);

  constructor(
    private readonly observed: Cluster,
    private readonly log: Log,
  ) {}

  /** Returns the changes that were made, once they are verified. It can borrow the lock from a running move. */
  run(edit: ServeEdit): Promise<readonly Change[]> {
    return this.queue(() => this.execute(edit));
  }

  /** Waits for the queued edits. None is cancelled midway, since it may have slots locked. */
  drain(): Promise<void> {
    return this.queue(() => undefined);
  }

  private async execute(edit: ServeEdit): Promise<readonly Change[]> {
    const { signal, caller } = this.observed;
    throwIfStopped(signal);
    // Connections of its own, so that an edit leaves nothing behind in a process that lives for months.
    const cluster = this.observed.reopen({ ...caller, reason: edit.reason });
    try {
      await refuseIfDashboardRuns(cluster);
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

async function refuseIfDashboardRuns(cluster: Cluster): Promise<void> {
  if ((await cluster.backend()).via === 'coordinator') return;
  throw refused('dashboard-running', 'a dashboard is in charge of this product, so codis-admin serve only reads', {
    hint: 'ask the dashboard; for its address: codis-admin lock show',
  });
}
