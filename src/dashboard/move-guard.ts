/** A dashboard keeps moving despite a full target, a failover or lost keys. This detects those, and stops it. */
import { readInfo } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
import { MemoryGuard } from '../migrate/memory-guard.js';
import { CountComparison } from '../migrate/slotsmgrt/count-comparison.js';
import { Expiries, warnOfAppendOnlyFile } from '../migrate/slotsmgrt/expiries.js';
import { absentFrom, copyKeys, findSuccessor, keysOnlyOn, replicatingMembers } from '../migrate/slotsmgrt/failover.js';
import { countSlotKeys, keysIn, within } from '../migrate/slotsmgrt/slot-keys.js';
import type { SlotKeyCounts } from '../migrate/slotsmgrt/slot-keys.js';
import type { ErrorCode } from '../model/error-codes.js';
import { CodisError, failed, hasCode, messageOf } from '../model/errors.js';
import { groupByPair } from '../model/moves.js';
import type { SlotMove } from '../model/moves.js';
import { counted } from '../model/quantities.js';
import { allEnded, pause } from '../model/stop.js';
import { masterOf, requireGroup, requireMaster, UNASSIGNED } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import { hasArrived, idsOf, isQueued, slotBySlot } from '../plan/dashboard-waves.js';
import { refuseFailovers } from '../routing/failovers.js';
import { GroupReplicas } from '../routing/replicas.js';
import { readTopology } from './context.js';
import type { DashboardContext } from './context.js';
import { cancelPending, pauseDashboard, setSlotActions, slotActionsCommand } from './queue.js';

const FAILOVER_ERRORS: readonly ErrorCode[] = [
  'failover-in-progress',
  'failover-unrecorded',
  'not-a-master',
  'replica-lost',
];
const POLL_MS = 200;

export class MoveGuard {
  private readonly memory = new Map<string, MemoryGuard>();

  private constructor(
    private readonly context: DashboardContext,
    private readonly targets: readonly string[],
    private readonly pairs: readonly PairMonitor[],
  ) {}

  static async open(context: DashboardContext, topology: Topology, slots: readonly SlotMove[]): Promise<MoveGuard> {
    const moves = groupByPair(slots).filter(({ source }) => source !== UNASSIGNED);
    const targets = [...new Set(slots.map(({ target }) => requireMaster(topology, target)))];
    const guard = new MoveGuard(
      context,
      targets,
      await allEnded(moves.map((move) => PairMonitor.open(context, topology, move))),
    );
    await allEnded(targets.map((address) => guard.memoryOf(address)));
    return guard;
  }

  async beforeWave(wave: readonly SlotMove[]): Promise<void> {
    for (const pair of this.pairs) await pair.prepare(idsOf(wave));
  }

  /** While the wave moves. A server that does not answer may only be busy; if it is down, the dashboard will say so. */
  async duringWave(seen: Topology, wave: readonly SlotMove[]): Promise<void> {
    await this.check(seen).catch((error: unknown) =>
      hasCode(error, 'server-unreachable') ? undefined : this.stop(wave, error),
    );
  }

  async afterWave(seen: Topology, wave: readonly SlotMove[]): Promise<void> {
    await allEnded(this.pairs.map((pair) => pair.awaitReplicas()))
      .then(() => allEnded(this.pairs.map((pair) => pair.check(seen))))
      .catch((error: unknown) => this.stop(wave, error));
  }

  private async check(seen: Topology): Promise<void> {
    const admit = async (address: string): Promise<void> => {
      try {
        await (await this.memoryOf(address)).admit(0, 'now');
      } catch (error) {
        // The cached guard's connection is gone, so the next check needs a new guard.
        if (hasCode(error, 'server-unreachable')) this.memory.delete(address);
        throw error;
      }
    };
    const results = await Promise.allSettled([
      ...this.targets.map(admit),
      ...this.pairs.map((pair) => pair.check(seen)),
    ]);
    const errors = results.flatMap((each): unknown[] => (each.status === 'rejected' ? [each.reason] : []));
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

  /**
   * Cancels the slots that have not started. Slot actions are disabled first, or the dashboard would start them as
   * fast.
   */
  private async stop(wave: readonly SlotMove[], error: unknown): Promise<never> {
    const { context } = this;
    const isFailover = hasCode(error, ...FAILOVER_ERRORS);
    await (isFailover ? pauseDashboard(context) : setSlotActions(context.api, 'off'));
    // Rescue keys before the slow cancelling, since Sentinel soon empties the old master.
    const rescues = isFailover ? this.pairs.map((pair) => pair.rescue()) : [];
    const outcomes = await Promise.allSettled(rescues);
    await cancelPending(context, wave);
    const successors = outcomes.map((each) => (each.status === 'fulfilled' ? each.value : undefined));
    const loss = outcomes.flatMap((each): unknown[] => (each.status === 'rejected' ? [each.reason] : []));
    const cause = loss.find((each) => hasCode(each, 'keys-lost')) ?? error;
    if (await this.mayContinue(wave, successors)) {
      await setSlotActions(context.api, 'on');
      throw cause;
    }
    if (!(cause instanceof CodisError)) throw cause;
    const release = slotActionsCommand(context.api.peer.address, 'on');
    throw cause.withHint(`${cause.hint}; the dashboard is held, so once it has the right master: ${release}`);
  }

  /** A slot that has started must not go on to the old master. A dashboard learns of the new one from Sentinel. */
  private async mayContinue(wave: readonly SlotMove[], successors: readonly (string | undefined)[]): Promise<boolean> {
    const { context } = this;
    for (const deadline = performance.now() + context.settings.timeoutMs; performance.now() < deadline;) {
      const now = await readTopology(context);
      const isBehind = ({ move }: PairMonitor, index: number): boolean =>
        successors[index] !== undefined &&
        masterOf(now, move.target) !== successors[index] &&
        wave.some((each) => each.target === move.target && isQueued(now, each));
      if (!this.pairs.some(isBehind)) return true;
      await pause(POLL_MS, context.signal);
    }
    return false;
  }
}

/** Monitors two masters while a dashboard moves keys between them. The dashboard checks no replica and no key count. */
class PairMonitor {
  private ownScripts = 0;

  private constructor(
    private readonly context: DashboardContext,
    private readonly topology: Topology,
    readonly move: Move,
    private readonly source: SlotKeyCounts,
    private readonly target: ServerInfo,
    private readonly comparison: CountComparison,
  ) {}

  static async open(context: DashboardContext, topology: Topology, move: Move): Promise<PairMonitor> {
    const { proxies } = topology;
    const [source, { info: target }, stats] = await Promise.all([
      holdingOf(context, requireMaster(topology, move.source), move.slots),
      holdingOf(context, requireMaster(topology, move.target), []),
      // A dead proxy is reported by `waitForSlots`.
      allEnded(proxies.map((proxy) => context.remotes.proxy(proxy).stats())).catch(() => undefined),
    ]);
    warnOfAppendOnlyFile(context, source.info, target);
    const beginning = { source: source.info, target, proxies: stats ? proxies : [], stats: stats ?? [] };
    return new PairMonitor(context, topology, move, source, target, new CountComparison(context, beginning));
  }

  /** Call this before the slots are queued. */
  prepare(slots: readonly number[]): Promise<void> {
    const { context } = this;
    return context.remotes.withConnection(this.source.info.address, async (server) => {
      const holding = await countSlotKeys(
        server,
        slots.filter((slot) => this.move.slots.includes(slot)),
      );
      const expiries = new Expiries(context, server);
      await expiries.sweep(holding, () => context.meter.checkpoint(context.signal));
      this.ownScripts += expiries.scripts;
    });
  }

  /** Fails if a master is being replaced, or the slots that have arrived lack keys. */
  async check(seen: Topology): Promise<void> {
    const { context, move, comparison } = this;
    const arrived = slotBySlot([move]).flatMap((each) => (hasArrived(seen, each) ? each.slot : []));
    const fresh = arrived.filter((slot) => !comparison.slots.includes(slot));
    comparison.expect(fresh, keysIn(within(this.source, fresh)));
    await refuseFailovers(context.remotes, this.topology, [move.source, move.target]);
    const [source, target] = await Promise.all([
      holdingOf(context, this.source.info.address, []),
      holdingOf(context, this.target.address, comparison.slots),
    ]);
    this.refuseNewRoles(move.source, this.source.info, source.info);
    this.refuseNewRoles(move.target, this.target, target.info);
    await comparison.check({ ...target, ownScripts: 0 }, { ...source, ownScripts: this.ownScripts });
  }

  async awaitReplicas(): Promise<void> {
    const { context, topology, move, target } = this;
    await context.remotes.withConnection(target.address, async (master) => {
      const replicas = await GroupReplicas.open(context, master, requireGroup(topology, move.target));
      if (await replicas.caughtUp(context.settings.timeoutMs)) return replicas.requireRoom();
      const message = `the replicas of ${target.address} lag, so the moved keys have no second copy yet`;
      throw failed('replica-behind', message, { hint: 'codis-admin check' });
    });
  }

  /**
   * Copies keys that only the target's old master has to its successor, and returns the successor. The dashboard's
   * slot actions must be disabled.
   */
  async rescue(): Promise<string | undefined> {
    const { context, topology, move, target } = this;
    const { remotes, report } = context;
    const address = await findSuccessor(
      context,
      topology,
      move.target,
      replicatingMembers(topology, move.target, target),
    );
    if (address === undefined) return undefined;
    let copied = 0;
    await remotes
      .withConnection(address, (successor) =>
        remotes.withConnection(target.address, (old) =>
          remotes.withConnection(this.source.info.address, async (source) => {
            for await (const keys of keysOnlyOn(old, successor, move.slots)) {
              copied += await copyKeys(old, successor, { ...keys, keys: await absentFrom(source, keys) });
            }
          }),
        ),
      )
      .catch((error: unknown) => report.warn(`nothing more can be rescued: ${messageOf(error)}`));
    if (copied > 0) report.warn(`rescued ${counted(copied, 'key')} from ${target.address} for ${address}`);
    const [source, kept] = await Promise.all([
      holdingOf(context, this.source.info.address, []),
      holdingOf(context, address, this.comparison.slots),
    ]);
    await this.comparison.check({ ...kept, ownScripts: 0 }, { ...source, ownScripts: this.ownScripts });
    return address;
  }

  private refuseNewRoles(group: number, before: ServerInfo, now: ServerInfo): void {
    const hint = 'codis-admin check';
    if (!now.isMaster)
      throw failed('not-a-master', `${now.address} has become a replica of ${now.masterAddress}`, { hint });
    const attached = replicatingMembers(this.topology, group, now);
    const gone = replicatingMembers(this.topology, group, before).find((member) => !attached.includes(member));
    if (gone === undefined) return;
    throw failed('replica-lost', `${gone} has stopped replicating ${now.address}, and may be replacing it`, { hint });
  }
}

/** On a new connection each time, since a server that is busy with a big key times the last one out. */
function holdingOf({ remotes }: DashboardContext, address: string, slots: readonly number[]): Promise<SlotKeyCounts> {
  return remotes.withConnection(address, (server) => countSlotKeys(server, slots));
}
