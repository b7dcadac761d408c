/**
 * A codis-server deletes each key as it sends it, so the questions that guard a deletion are asked between batches:
 * both masters stay masters, and their replicas have heard of the last batch.
 */
import type { ServerInfo } from '../../clients/server-info.js';
import { parseAddress } from '../../model/address.js';
import { failed } from '../../model/errors.js';
import { formatDuration } from '../../model/quantities.js';
import { allEnded, endsWithin } from '../../model/stop.js';
import { requireGroup } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';
import { refuseFailovers } from '../../routing/failovers.js';
import { GroupReplicas } from '../../routing/replicas.js';
import type { WriteContext } from '../../routing/write-context.js';
import { confirmMasters } from '../link.js';
import type { Link } from '../link.js';
import type { Batch } from './batches.js';

/** The most that a master which dies can take with it. */
export const MOST_UNREPLICATED_KEYS = 1000;

const LOOK_INTERVAL_MS = 100;

export function canFailOver(topology: Topology, groups: readonly number[]): boolean {
  return (
    Boolean(topology.sentinels.servers?.length) || groups.some((id) => requireGroup(topology, id).servers.length > 1)
  );
}

/** The members of a group that replicate its master, of which `info` is. */
export function replicatingMembers(topology: Topology, group: number, info: ServerInfo): string[] {
  const ports = info.replicas.map(({ address }) => parseAddress(address).port);
  const others = requireGroup(topology, group).servers.slice(1);
  return others.map(({ server }) => server).filter((server) => ports.includes(parseAddress(server).port));
}

export class FailoverWatch {
  /** The batch that the replicas may lack. `moved` is absent until the source has answered. */
  unconfirmed: (Batch & { readonly moved?: number }) | undefined;
  confirmedAt = performance.now();

  private constructor(
    private readonly context: WriteContext,
    private readonly link: Link,
    private readonly sourceReplicas: GroupReplicas,
    readonly isNeeded: boolean,
  ) {}

  static async open(context: WriteContext, link: Link, source: ServerInfo): Promise<FailoverWatch> {
    const { topology } = context.writer;
    const replicas = await GroupReplicas.open(context, link.source, requireGroup(topology, link.groups.source), source);
    return new FailoverWatch(context, link, replicas, canFailOver(topology, [link.groups.source, link.groups.target]));
  }

  /** Before a batch that follows a rest. */
  async confirmIfOld(): Promise<void> {
    if (performance.now() - this.confirmedAt > LOOK_INTERVAL_MS) await this.confirm();
  }

  /** `whileWaiting` is called while a replica lags. */
  async confirm(whileWaiting?: () => Promise<void>): Promise<void> {
    if (!this.isNeeded) return;
    const { context, link } = this;
    const sides = [
      { master: link.source.address, replicas: this.sourceReplicas },
      { master: link.target.address, replicas: link.targetReplicas },
    ];
    const all = allEnded([confirmMasters(context, link), ...sides.map((side) => this.awaitReplicas(side))]);
    // The link's own connections are busy waiting.
    while (!(await endsWithin(all, LOOK_INTERVAL_MS))) {
      await refuseFailovers(context.remotes, context.writer.topology, [link.groups.source, link.groups.target]);
      await whileWaiting?.();
    }
    await all;
    [this.unconfirmed, this.confirmedAt] = [undefined, performance.now()];
  }

  private async awaitReplicas({ master, replicas }: { master: string; replicas: GroupReplicas }): Promise<void> {
    const { timeoutMs } = this.context.settings;
    if (await replicas.caughtUp(timeoutMs)) return;
    const message = `the replicas of ${master} have not caught up in ${formatDuration(timeoutMs)}, so a failover would lose keys`;
    throw failed('replica-behind', message, {
      hint: 'codis-admin check; give a slow replica a longer --timeout, or remove a hung one: codis-admin server remove ADDR',
    });
  }
}
