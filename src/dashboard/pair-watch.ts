/** Watches two masters while a dashboard moves keys between them. The dashboard itself looks at no replica and no result. */
import type { ServerInfo } from '../clients/server-info.js';
import { CountComparison } from '../migrate/slotsmgrt/comparison.js';
import { Expiries, warnOfAppendOnlyFile } from '../migrate/slotsmgrt/expiries.js';
import { replicatingMembers } from '../migrate/slotsmgrt/failover-watch.js';
import { keysIn, readHolding, within } from '../migrate/slotsmgrt/holding.js';
import type { Holding } from '../migrate/slotsmgrt/holding.js';
import { absentFrom, copyKeys, findSuccessor, surplusOf } from '../migrate/slotsmgrt/successor.js';
import { failed, messageOf } from '../model/errors.js';
import { counted } from '../model/quantities.js';
import { allEnded } from '../model/stop.js';
import { requireGroup, requireMaster } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import { hasArrived, slotBySlot } from '../plan/dashboard-waves.js';
import { refuseFailovers } from '../routing/failovers.js';
import { GroupReplicas } from '../routing/replicas.js';
import type { DashboardContext } from './context.js';

export class PairWatch {
  private ownScripts = 0;

  private constructor(
    private readonly context: DashboardContext,
    private readonly topology: Topology,
    readonly move: Move,
    private readonly source: Holding,
    private readonly target: ServerInfo,
    private readonly comparison: CountComparison,
  ) {}

  static async open(context: DashboardContext, topology: Topology, move: Move): Promise<PairWatch> {
    const { proxies } = topology;
    const [source, { info: target }, stats] = await Promise.all([
      holdingOf(context, requireMaster(topology, move.source), move.slots),
      holdingOf(context, requireMaster(topology, move.target), []),
      // A dead proxy is for the wait on the queue to name.
      allEnded(proxies.map((proxy) => context.remotes.proxy(proxy).stats())).catch(() => undefined),
    ]);
    warnOfAppendOnlyFile(context, source.info, target);
    const beginning = { source: source.info, target, proxies: stats ? proxies : [], stats: stats ?? [] };
    return new PairWatch(context, topology, move, source, target, new CountComparison(context, beginning));
  }

  /** Before the slots are queued. */
  prepare(slots: readonly number[]): Promise<void> {
    const { context } = this;
    return context.remotes.withConnection(this.source.info.address, async (server) => {
      const holding = await readHolding(
        server,
        slots.filter((slot) => this.move.slots.includes(slot)),
      );
      const expiries = new Expiries(context, server);
      await expiries.sweep(holding, () => context.meter.checkpoint(context.signal));
      this.ownScripts += expiries.scripts;
    });
  }

  /** Fails if a master is being replaced, or the slots that have arrived lack keys. */
  async look(seen: Topology): Promise<void> {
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
      if (await replicas.caughtUp(context.settings.timeoutMs)) return;
      const message = `the replicas of ${target.address} lag, so the moved keys have no second copy yet`;
      throw failed('replica-behind', message, { hint: 'codis-admin check' });
    });
  }

  /** Copies what only the target's old master has to its successor, which it gives. The dashboard must be held. */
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
            for await (const keys of surplusOf(old, successor, move.slots)) {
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
function holdingOf({ remotes }: DashboardContext, address: string, slots: readonly number[]): Promise<Holding> {
  return remotes.withConnection(address, (server) => readHolding(server, slots));
}
