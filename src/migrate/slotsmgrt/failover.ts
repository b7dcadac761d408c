/**
 * Guards against a failover, and finds what a successor lacks after one. A codis-server deletes each key as it sends
 * it, so the checks that guard a deletion run between batches: both masters are still masters, and their replicas have
 * the last batch.
 */
import type { Context } from '../../clients/context.js';
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { asNumber } from '../../clients/resp.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { parseAddress } from '../../model/address.js';
import { failed, hasCode } from '../../model/errors.js';
import { formatDuration } from '../../model/quantities.js';
import { allEnded, endsWithin } from '../../model/stop.js';
import { requireGroup } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';
import { awaitFailovers, refuseFailovers } from '../../routing/failovers.js';
import { GroupReplicas } from '../../routing/replicas.js';
import type { WriteContext } from '../../routing/write-context.js';
import { confirmMasters } from '../connections.js';
import type { Link } from '../connections.js';
import { countSlotKeys, scanSlots } from './slot-keys.js';
import type { MigrationBatch } from './slot-keys.js';

/** The most keys that are lost if a master dies. */
export const MAX_UNREPLICATED_KEYS = 1000;

const CHECK_INTERVAL_MS = 100;

function canFailOver(topology: Topology, groups: readonly number[]): boolean {
  return (
    Boolean(topology.sentinels.servers?.length) || groups.some((id) => requireGroup(topology, id).servers.length > 1)
  );
}

/** The members of a group that replicate its master. `info` is the master's. */
export function replicatingMembers(topology: Topology, group: number, info: ServerInfo): string[] {
  const ports = info.replicas.map(({ address }) => parseAddress(address).port);
  const others = requireGroup(topology, group).servers.slice(1);
  return others.map(({ server }) => server).filter((server) => ports.includes(parseAddress(server).port));
}

export class FailoverWatch {
  /** The batch that the replicas may lack. `moved` is absent until the source has answered. */
  unconfirmed: (MigrationBatch & { readonly moved?: number }) | undefined;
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

  /** Confirms again if the last check is old, as it is before a batch that follows a pause. */
  async confirmIfOld(): Promise<void> {
    if (performance.now() - this.confirmedAt > CHECK_INTERVAL_MS) await this.confirm();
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
    while (!(await endsWithin(all, CHECK_INTERVAL_MS))) {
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

export type DatabaseKeys = Pick<MigrationBatch, 'database' | 'keys'>;

const KEYS_AT_ONCE = 1000;
/** Few keys at once, since each dump is held in memory and may be big. */
const DUMPS_AT_ONCE = 16;
/** A longer TTL would overflow when the server adds its clock. */
const LONGEST_TTL = 9.2e18;

/** The server that Sentinel has chosen, or one of `replicas` that was made a master by hand. It waits out an election. */
export async function findSuccessor(
  { remotes }: Context,
  topology: Topology,
  group: number,
  replicas: readonly string[],
): Promise<string | undefined> {
  const chosen = await awaitFailovers(remotes, topology, [group]).catch((error: unknown) => {
    if (!hasCode(error, 'failover-in-progress')) throw error;
  });
  if (chosen?.has(group)) return chosen.get(group);
  const roles = await Promise.all(replicas.map((each) => remotes.info(each, 'replication').catch(() => undefined)));
  return roles.find((info) => info?.isMaster)?.address;
}

export async function absentFrom(server: RedisConnection, { database, keys }: DatabaseKeys): Promise<Buffer[]> {
  const found = await Promise.all(keys.map((key) => server.callIn(database, ['EXISTS', key])));
  return keys.filter((_, index) => asNumber(found[index]) === 0);
}

/** The keys that `server` has and `other` lacks, in those of the slots where it has more. */
export async function* keysOnlyOn(
  server: RedisConnection,
  other: RedisConnection,
  slots: readonly number[],
): AsyncGenerator<DatabaseKeys> {
  const [more, fewer] = await Promise.all([countSlotKeys(server, slots), countSlotKeys(other, slots)]);
  for (const each of more.slots) {
    const { slot, database } = each;
    const known = fewer.slots.find((there) => there.slot === slot && there.database === database);
    if (each.keys <= (known?.keys ?? 0)) continue;
    for await (const { keys } of scanSlots(server, [each], KEYS_AT_ONCE)) {
      yield { database, keys: await absentFrom(other, { database, keys }) };
    }
  }
}

/** Gives the number copied. A key that the successor has is never overwritten: it may be newer. */
export async function copyKeys(
  old: RedisConnection,
  successor: RedisConnection,
  { database, keys }: DatabaseKeys,
): Promise<number> {
  const copy = async (key: Buffer): Promise<boolean> => {
    const [ttl, dump] = await Promise.all([old.callIn(database, ['PTTL', key]), old.callIn(database, ['DUMP', key])]);
    if (!Buffer.isBuffer(dump)) return false;
    const milliseconds = asNumber(ttl) === -1 ? 0 : Math.min(Math.max(asNumber(ttl), 1), LONGEST_TTL);
    return successor.callIn(database, ['RESTORE', key, milliseconds, dump]).then(Boolean, (error: unknown) => {
      if (!isReplyError(error, /BUSYKEY/)) throw error;
      return false;
    });
  };
  let copied = 0;
  for (let start = 0; start < keys.length; start += DUMPS_AT_ONCE) {
    copied += (await Promise.all(keys.slice(start, start + DUMPS_AT_ONCE).map(copy))).filter(Boolean).length;
  }
  return copied;
}
