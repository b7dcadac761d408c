/** A mover's own connections to masters. They never reconnect, so a restart cannot go unseen. */
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { killClients, listClients, readInfo } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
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

export const MOVER_NAME = 'codis-admin-mover';

/** For SLOTSMGRT: the two masters of a move, and the guards of its target. */
export interface Link {
  readonly groups: Pick<Move, 'source' | 'target'>;
  readonly source: RedisConnection;
  readonly target: RedisConnection;
  /** The target, as arguments of a command to the source. */
  readonly destination: readonly [host: string, port: number];
  readonly memory: MemoryGuard;
  readonly targetReplicas: GroupReplicas;
}

export function withLink<T>(context: WriteContext, move: Move, use: (link: Link) => Promise<T>): Promise<T> {
  return withMoveConnections(context, [move], async ([connections]) => {
    const { source, target } = connections as MoveConnections;
    const { host, port } = parseAddress(target.address);
    const info = await readInfo(target);
    const group = requireGroup(context.writer.topology, move.target);
    const isReturnTrip = unfinishedSlots(context.writer.topology).some(
      ({ slot, returnTrip }) => returnTrip && move.slots.includes(slot),
    );
    return use({
      ...{ groups: move, source, target, destination: [host, port] },
      memory: new MemoryGuard(target, info, context, isReturnTrip),
      targetReplicas: await GroupReplicas.open(context, target, group, info),
    });
  });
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
async function connectAsMover({ remotes, writer }: WriteContext, group: number): Promise<RedisConnection> {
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
      const info = await confirmIsMaster(connection);
      if (connection === link.target) link.targetReplicas.requireAttached(info);
    }),
  ]);
}

/** The source's error does not say that the target is down, so this connects to the target before it throws `error`. */
export async function throwTargetErrorFirst({ remotes }: WriteContext, link: Link, error: unknown): Promise<never> {
  await remotes.withConnection(link.target.address, () => Promise.resolve());
  throw error;
}

/** For a copy: the two masters of a move. Moves from one source share its connection. */
export interface MoveConnections {
  readonly move: Move;
  readonly source: RedisConnection;
  readonly target: RedisConnection;
}

/** The moves must have one source, and each a target of its own. */
export async function withMoveConnections<T>(
  context: WriteContext,
  moves: readonly Move[],
  use: (connections: MoveConnections[]) => Promise<T>,
): Promise<T> {
  const groups = [(moves[0] as Move).source, ...moves.map(({ target }) => target)];
  const opening = groups.map((group) => connectAsMover(context, group));
  try {
    const [source, ...targets] = (await allEnded(opening)) as [RedisConnection, ...RedisConnection[]];
    return await use(moves.map((move, index) => ({ move, source, target: targets[index] as RedisConnection })));
  } finally {
    for (const each of await Promise.allSettled(opening)) if (each.status === 'fulfilled') each.value.close();
  }
}

/** Gives the server's replication section. */
export async function confirmIsMaster(server: RedisConnection): Promise<ServerInfo> {
  const info = await readInfo(server, 'replication');
  if (info.isMaster) return info;
  throw failed('not-a-master', `${server.address} has become a replica of ${info.masterAddress}`, {
    hint: 'codis-admin check',
  });
}
