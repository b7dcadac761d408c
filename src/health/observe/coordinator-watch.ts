/** Asks the coordinator's members beside a look at the product, and also when that look fails for want of them. */
import type { Cluster } from '../../edit/cluster.js';
import { COORDINATOR_NAMES, CoordinatorLostError, hasLostQuorum } from '../../model/coordinator.js';
import type { CoordinatorStatus } from '../../model/coordinator.js';
import { hasCode } from '../../model/errors.js';
import type { CoordinatorSettings } from '../../model/settings.js';
import { endsWithin } from '../../model/stop.js';
import { coordinatorLost } from '../../zk-store/client.js';
import { askMembers } from '../../zk-store/members.js';

/** The members are asked first, so that their latency is not this process's own work on the metadata. */
const HEAD_START_MS = 100;

export class CoordinatorWatch {
  private settings: CoordinatorSettings | undefined;

  constructor(
    private readonly cluster: Cluster,
    private readonly timeoutMs: number,
  ) {
    this.settings = cluster.settings.coordinator;
  }

  /** Fails with a `CoordinatorLostError` if `look` loses an ensemble. */
  async beside<Seen>(look: () => Promise<Seen>): Promise<Seen & { coordinator: CoordinatorStatus | undefined }> {
    const asking = this.ask();
    await endsWithin(asking, HEAD_START_MS);
    const looking = look();
    await this.failOnLostQuorum(looking);
    const seen = await looking.catch(async (error: unknown) => {
      if (!hasCode(error, 'coordinator-lost')) throw error;
      const first = await asking;
      // The quorum may have gone since.
      const coordinator = first?.quorum ? await this.ask() : first;
      throw coordinator === undefined ? error : new CoordinatorLostError(error, coordinator);
    });
    const first = await asking;
    if (first === undefined || first.quorum) return { ...seen, coordinator: first };
    // The look worked. If no member answers, they cannot be asked from here; else an election may have ended since.
    const isOutOfReach = first.members.every(({ state }) => state === 'unreachable');
    return { ...seen, coordinator: isOutOfReach ? undefined : await this.ask() };
  }

  /** A client tries each frozen member in turn, so the look itself can take half a minute to fail. */
  private async failOnLostQuorum(looking: Promise<unknown>): Promise<void> {
    while (!(await endsWithin(looking, this.timeoutMs))) {
      const coordinator = await Promise.race([this.ask(), Promise.allSettled([looking]).then(() => undefined)]);
      if (coordinator === undefined || !hasLostQuorum(coordinator)) continue;
      const cause = coordinatorLost(COORDINATOR_NAMES[coordinator.kind], 'it has no quorum');
      throw new CoordinatorLostError(cause, coordinator);
    }
  }

  /** Never throws. */
  private async ask(): Promise<CoordinatorStatus | undefined> {
    const { timeoutMs } = this;
    const { dashboard: address } = this.cluster.settings;
    try {
      if (this.settings === undefined && address !== undefined) {
        const { coordinatorOf } = await import('../../dashboard/coordinator.js');
        this.settings = await coordinatorOf({ role: 'dashboard', address, timeoutMs });
      }
      return this.settings && (await askMembers(this.settings, timeoutMs));
    } catch {
      // The look reports a dashboard that does not answer.
      return undefined;
    }
  }
}
