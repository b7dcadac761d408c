import { killClients, listClients } from '../clients/clients.js';
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { readInfo } from '../clients/server-info.js';
import { parseAddress } from '../model/address.js';
import { failed } from '../model/errors.js';
import { unfinishedSlots } from '../model/moves.js';
import { allEnded } from '../model/stop.js';
import { requireGroup, requireMaster } from '../model/topology.js';
import type { Move } from '../model/topology.js';
import { refuseFailovers } from '../routing/failovers.js';
import { GroupReplicas } from '../routing/replicas.js';
import type { WriteContext } from '../routing/write-context.js';
import { MemoryGuard } from './memory-guard.js';

const MOVER_NAME = 'codis-admin-mover';

/** A mover's own connections to the two masters. They never reconnect, so a restart of either cannot go unseen. */
export interface Link {
  readonly groups: Pick<Move, 'source' | 'target'>;
  readonly source: RedisConnection;
  readonly target: RedisConnection;
  /** The target, as arguments of a command to the source. */
  readonly destination: readonly [host: string, port: number];
  readonly memory: MemoryGuard;
  readonly targetReplicas: GroupReplicas;
}

export async function withLink<T>(context: WriteContext, move: Move, use: (link: Link) => Promise<T>): Promise<T> {
  const opening = [connectAsMover(context, move.source), connectAsMover(context, move.target)] as const;
  try {
    await allEnded(opening);
    const [source, target] = await Promise.all(opening);
    const { host, port } = parseAddress(target.address);
    const info = await readInfo(target);
    const group = requireGroup(context.writer.topology, move.target);
    const isReturnTrip = unfinishedSlots(context.writer.topology).some(
      ({ slot, returnTrip }) => returnTrip && move.slots.includes(slot),
    );
    return await use({
      ...{ groups: move, source, target, destination: [host, port] },
      memory: new MemoryGuard(target, info, context, isReturnTrip),
      targetReplicas: await GroupReplicas.open(context, target, group, info),
    });
  } finally {
    for (const each of await Promise.allSettled(opening)) if (each.status === 'fulfilled') each.value.close();
  }
}

export async function withMoverConnection<T>(
  context: WriteContext,
  group: number,
  use: (connection: RedisConnection) => Promise<T>,
): Promise<T> {
  const connection = await connectAsMover(context, group);
  try {
    return await use(connection);
  } finally {
    connection.close();
  }
}

/**
 * Connects to a group's master and cuts off every earlier mover there. A run that was frozen until it lost the lock
 * would otherwise wake and go on copying or deleting keys, and a killed run's last commands could still be queued.
 */
export async function connectAsMover({ remotes, writer }: WriteContext, group: number): Promise<RedisConnection> {
  const connection = await remotes.connect(requireMaster(writer.topology, group));
  try {
    // Named before the lock is confirmed, so that whoever takes the lock after us finds this connection.
    const [, clients] = await Promise.all([
      connection.call(['CLIENT', 'SETNAME', MOVER_NAME]),
      listClients(connection),
    ]);
    await writer.confirmLock();
    await killClients(
      connection,
      clients.filter((client) => client.get('name') === MOVER_NAME),
    );
  } catch (error) {
    if (isReplyError(error, /unknown command/i)) return connection;
    connection.close();
    throw error;
  }
  return connection;
}

/** A slot must never be finalised against a server that has stopped being its group's master, or is about to. */
export async function confirmMasters({ remotes, writer }: WriteContext, link: Link): Promise<void> {
  await allEnded([
    refuseFailovers(remotes, writer.topology, [link.groups.source, link.groups.target]),
    ...[link.source, link.target].map(async (connection) => {
      const info = await readInfo(connection, 'replication');
      if (!info.isMaster) {
        throw failed('not-a-master', `${connection.address} has become a replica of ${info.masterAddress}`, {
          hint: 'codis-admin check',
        });
      }
      if (connection === link.target) link.targetReplicas.requireAttached(info);
    }),
  ]);
}

/** When a transfer fails, the source does not say that the cause is the target. */
export async function blameTarget({ remotes }: WriteContext, link: Link, error: unknown): Promise<never> {
  await remotes.withConnection(link.target.address, () => Promise.resolve());
  throw error;
}
