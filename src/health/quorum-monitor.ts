/** Asks the coordinator's members during an observation, so that a lost quorum is reported as such, and quickly. */
import { COORDINATOR_NAMES, CoordinatorLostError, hasLostQuorum } from '../model/coordinator.js';
import type { CoordinatorStatus } from '../model/coordinator.js';
import { hasCode } from '../model/errors.js';
import type { CoordinatorSettings } from '../model/settings.js';
import { endsWithin } from '../model/stop.js';
import type { Cluster } from '../product/cluster.js';
import { coordinatorLost } from '../zk-store/client.js';
import { askMembers } from '../zk-store/members.js';

/** The members are asked first, so that their latency is not this process's own work on the metadata. */
const HEAD_START_MS = 100;

export class QuorumMonitor {
  private settings: CoordinatorSettings | undefined;

  constructor(
    private readonly cluster: Cluster,
    private readonly timeoutMs: number,
  ) {
    this.settings = cluster.settings.coordinator;
  }

  /** Runs `observe`, and adds the members' status. Throws `CoordinatorLostError` if it loses the coordinator. */
  async alongside<Seen>(observe: () => Promise<Seen>): Promise<Seen & { coordinator: CoordinatorStatus | undefined }> {
    const asking = this.askEnsemble();
    await endsWithin(asking, HEAD_START_MS);
    const observing = observe();
    await this.failOnLostQuorum(observing);
    const seen = await observing.catch(async (error: unknown) => {
      if (!hasCode(error, 'coordinator-lost')) throw error;
      const first = await asking;
      // The quorum may have gone since.
      const coordinator = first?.quorum ? await this.askEnsemble() : first;
      throw coordinator === undefined ? error : new CoordinatorLostError(error, coordinator);
    });
    const first = await asking;
    if (first === undefined || first.quorum) return { ...seen, coordinator: first };
    // The observation worked. If no member answers, they are out of our reach; otherwise an election may have ended
    // since.
    const isOutOfReach = first.members.every(({ state }) => state === 'unreachable');
    return { ...seen, coordinator: isOutOfReach ? undefined : await this.askEnsemble() };
  }

  /** A client tries each frozen member in turn, so the observation itself can take half a minute to fail. */
  private async failOnLostQuorum(observing: Promise<unknown>): Promise<void> {
    while (!(await endsWithin(observing, this.timeoutMs))) {
      const coordinator = await Promise.race([
        this.askEnsemble(),
        Promise.allSettled([observing]).then(() => undefined),
      ]);
      if (coordinator === undefined || !hasLostQuorum(coordinator)) continue;
      const cause = coordinatorLost(COORDINATOR_NAMES[coordinator.kind], 'it has no quorum');
      throw new CoordinatorLostError(cause, coordinator);
    }
  }

  /** Never throws. */
  private async askEnsemble(): Promise<CoordinatorStatus | undefined> {
    const { timeoutMs } = this;
    const { dashboard: address } = this.cluster.settings;
    try {
      if (this.settings === undefined && address !== undefined) {
        const { coordinatorOf } = await import('../product/dashboard-coordinator.js');
        this.settings = await coordinatorOf({ role: 'dashboard', address, timeoutMs });
      }
      return this.settings && (await askMembers(this.settings, timeoutMs));
    } catch {
      // The observation reports a dashboard that does not answer.
      return undefined;
    }
  }
}
