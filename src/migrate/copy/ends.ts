/** A mover's connections to the master of one source group, and to those of all its targets. */
import type { RedisConnection } from '../../clients/redis.js';
import { readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { failed } from '../../model/errors.js';
import { allEnded } from '../../model/stop.js';
import type { Move } from '../../model/topology.js';
import type { WriteContext } from '../../routing/write-context.js';
import { connectAsMover } from '../link.js';

export interface Ends {
  readonly move: Move;
  readonly source: RedisConnection;
  readonly target: RedisConnection;
}

/** The moves must have one source, and each a target of its own. */
export async function withEnds<T>(
  context: WriteContext,
  moves: readonly Move[],
  use: (ends: Ends[]) => Promise<T>,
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
