/** A dashboard goes on through a full target, a failover or a loss of keys. This looks for those, and stops it. */
import { readInfo } from '../clients/server-info.js';
import { MemoryGuard } from '../migrate/memory-guard.js';
import { CodisError, hasCode } from '../model/errors.js';
import { groupByPair } from '../model/moves.js';
import type { SlotMove } from '../model/moves.js';
import { allEnded, pause } from '../model/stop.js';
import { masterOf, requireMaster, UNASSIGNED } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { idsOf, isQueued } from '../plan/dashboard-waves.js';
import { readTopology } from './context.js';
import type { DashboardContext } from './context.js';
import { cancelPending } from './enqueue.js';
import { PairWatch } from './pair-watch.js';
import { holdDashboard, setSlotActions, slotActionsCommand } from './queue.js';

const FAILOVER_SIGNS = ['failover-in-progress', 'failover-unrecorded', 'not-a-master', 'replica-lost'];
const POLL_MS = 200;

export class MoveGuard {
  private readonly memory = new Map<string, MemoryGuard>();

  private constructor(
    private readonly context: DashboardContext,
    private readonly targets: readonly string[],
    private readonly pairs: readonly PairWatch[],
  ) {}

  static async open(context: DashboardContext, topology: Topology, slots: readonly SlotMove[]): Promise<MoveGuard> {
    const moves = groupByPair(slots).filter(({ source }) => source !== UNASSIGNED);
    const targets = [...new Set(slots.map(({ target }) => requireMaster(topology, target)))];
    const guard = new MoveGuard(
      context,
      targets,
      await allEnded(moves.map((move) => PairWatch.open(context, topology, move))),
    );
    await allEnded(targets.map((address) => guard.memoryOf(address)));
    return guard;
  }

  async beforeWave(wave: readonly SlotMove[]): Promise<void> {
    for (const pair of this.pairs) await pair.prepare(idsOf(wave));
  }

  /** While the wave moves. A server that does not answer may only be busy; if it is down, the dashboard will say so. */
  async look(seen: Topology, wave: readonly SlotMove[]): Promise<void> {
    await this.check(seen).catch((error: unknown) =>
      hasCode(error, 'server-unreachable') ? undefined : this.stop(wave, error),
    );
  }

  async afterWave(seen: Topology, wave: readonly SlotMove[]): Promise<void> {
    await allEnded(this.pairs.map((pair) => pair.awaitReplicas()))
      .then(() => allEnded(this.pairs.map((pair) => pair.look(seen))))
      .catch((error: unknown) => this.stop(wave, error));
  }

  private async check(seen: Topology): Promise<void> {
    const admit = async (address: string): Promise<void> => {
      try {
        await (await this.memoryOf(address)).admit(0, 'now');
      } catch (error) {
        // Its connection is gone.
        if (hasCode(error, 'server-unreachable')) this.memory.delete(address);
        throw error;
      }
    };
    const looks = await Promise.allSettled([...this.targets.map(admit), ...this.pairs.map((pair) => pair.look(seen))]);
    const errors = looks.flatMap((each): unknown[] => (each.status === 'rejected' ? [each.reason] : []));
    if (errors.length > 0) throw errors.find((error) => !hasCode(error, 'server-unreachable')) ?? errors[0];
  }

  private async memoryOf(address: string): Promise<MemoryGuard> {
    const known = this.memory.get(address);
    if (known !== undefined) return known;
    const server = await this.context.remotes.server(address);
    const guard = new MemoryGuard(server, await readInfo(server), this.context);
    this.memory.set(address, guard);
    return guard;
  }

  /** Takes back what has not started, with the actions off: the dashboard starts slots as fast as they are cancelled. */
  private async stop(wave: readonly SlotMove[], error: unknown): Promise<never> {
    const { context } = this;
    const isFailover = hasCode(error, ...FAILOVER_SIGNS);
    await (isFailover ? holdDashboard(context) : setSlotActions(context.api, 'off'));
    // Before the slow cancelling, since Sentinel soon empties the old master.
    const rescues = isFailover ? this.pairs.map((pair) => pair.rescue()) : [];
    const outcomes = await Promise.allSettled(rescues);
    await cancelPending(context, wave);
    const successors = outcomes.map((each) => (each.status === 'fulfilled' ? each.value : undefined));
    const loss = outcomes.flatMap((each): unknown[] => (each.status === 'rejected' ? [each.reason] : []));
    const cause = loss.find((each) => hasCode(each, 'keys-lost')) ?? error;
    if (await this.mayGoOn(wave, successors)) {
      await setSlotActions(context.api, 'on');
      throw cause;
    }
    if (!(cause instanceof CodisError)) throw cause;
    const release = slotActionsCommand(context.api.peer.address, 'on');
    throw cause.withHint(`${cause.hint}; the dashboard is held, so once it has the right master: ${release}`);
  }

  /** A slot that has started must not go on to the old master. A dashboard learns of the new one from Sentinel. */
  private async mayGoOn(wave: readonly SlotMove[], successors: readonly (string | undefined)[]): Promise<boolean> {
    const { context } = this;
    for (const deadline = performance.now() + context.settings.timeoutMs; performance.now() < deadline;) {
      const now = await readTopology(context);
      const isBehind = ({ move }: PairWatch, index: number): boolean =>
        successors[index] !== undefined &&
        masterOf(now, move.target) !== successors[index] &&
        wave.some((each) => each.target === move.target && isQueued(now, each));
      if (!this.pairs.some(isBehind)) return true;
      await pause(POLL_MS, context.signal);
    }
    return false;
  }
}
