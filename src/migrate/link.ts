import { parseAddress } from '../model/address.js';
import { failed } from '../model/errors.js';
import { allEnded } from '../model/stop.js';
import { requireMaster } from '../model/topology.js';
import type { Move } from '../model/topology.js';
import { killClients, listClients } from '../remote/clients.js';
import { isReplyError } from '../remote/redis.js';
import type { RedisConnection } from '../remote/redis.js';
import { readInfo } from '../remote/server-info.js';
import type { WriteContext } from '../live/context.js';
import { refuseFailovers } from '../live/failovers.js';
import { MemoryGuard } from './memory-guard.js';

const MOVER_NAME = 'codis-admin-mover';

/** A mover's own connections to the two masters. They never reconnect, so a restart of either cannot go unseen. */
export interface Link {
  readonly groups: Pick<Move, 'source' | 'target'>;
  readonly source: RedisConnection;
  readonly target: RedisConnection;
  /** The target, as arguments of a command to the source. */
  readonly destination: readonly [host: string, port: number];
  readonly targetRunId: string;
  readonly memory: MemoryGuard;
}

export async function withLink<T>(context: WriteContext, move: Move, use: (link: Link) => Promise<T>): Promise<T> {
  return withMoverConnection(context, move.source, (source) =>
    withMoverConnection(context, move.target, async (target) => {
      const { host, port } = parseAddress(target.address);
      const info = await readInfo(target);
      const memory = new MemoryGuard(target, info);
      return use({ groups: move, source, target, destination: [host, port], targetRunId: info.runId, memory });
    }),
  );
}

/**
 * Connects to a group's master and cuts off every earlier mover there. A run that was frozen until it lost the lock
 * would otherwise wake and go on copying or deleting keys, and a killed run's last commands could still be queued.
 */
export function withMoverConnection<T>(
  { remotes, writer }: WriteContext,
  group: number,
  use: (connection: RedisConnection) => Promise<T>,
): Promise<T> {
  return remotes.withConnection(requireMaster(writer.topology, group), async (connection) => {
    try {
      // Named before the lock is confirmed, so that whoever takes the lock after us finds this connection.
      await connection.call(['CLIENT', 'SETNAME', MOVER_NAME]);
      await writer.confirmLock();
      const movers = (await listClients(connection)).filter((client) => client.get('name') === MOVER_NAME);
      await killClients(connection, movers);
    } catch (error) {
      if (!isReplyError(error, /unknown command/i)) throw error;
    }
    return use(connection);
  });
}

/** A slot must never be finalised against a server that has stopped being its group's master. */
export async function confirmMasters({ remotes, writer }: WriteContext, link: Link): Promise<void> {
  await allEnded([
    refuseFailovers(remotes, writer.topology, [link.groups.source, link.groups.target]),
    ...[link.source, link.target].map(async (connection) => {
      const { isMaster, masterAddress } = await readInfo(connection, 'replication');
      if (isMaster) return;
      throw failed('not-a-master', `${connection.address} has become a replica of ${masterAddress}`, {
        hint: 'codis-admin check',
      });
    }),
  ]);
}

/** Says whether all of the target's connected replicas have everything that it has now. */
export async function targetReplicasCaughtUp({ target }: Link, waitMs: number, timeoutMs: number): Promise<boolean> {
  const { onlineReplicas } = await readInfo(target, 'replication');
  if (onlineReplicas === 0) return true;
  // WAIT covers only this connection's own last write, and PUBLISH is a write that stores nothing.
  await target.call(['PUBLISH', MOVER_NAME, '']);
  const wait = Math.max(1, Math.round(waitMs));
  return Number(await target.call(['WAIT', onlineReplicas, wait], wait + timeoutMs)) >= onlineReplicas;
}

/** When a transfer fails, the source does not say that the cause is the target. */
export async function blameTarget({ remotes }: WriteContext, link: Link, error: unknown): Promise<never> {
  await remotes.withConnection(link.target.address, () => Promise.resolve());
  throw error;
}
