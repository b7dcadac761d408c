/** Whether a group's master can take part in a move or an edit. */
import type { Context } from '../clients/context.js';
import type { Server } from '../clients/remotes.js';
import { failed, hasCode, refused } from '../model/errors.js';
import { shellWord } from '../model/shell.js';
import { requireGroup, requireMaster } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { pikaUnsupported } from './choose-mover.js';

/** Looks at a group's recorded master, and refuses unless it can take writes. */
export async function checkMaster({ remotes }: Context, topology: Topology, group: number): Promise<Server> {
  const address = requireMaster(topology, group);
  const { promoting, servers } = requireGroup(topology, group);
  if (promoting.state !== undefined) {
    throw refused('promotion-unfinished', `group ${group} is in the middle of a promotion`, {
      hint: `codis-admin server promote ${shellWord(servers[promoting.index ?? 0]?.server ?? address)}`,
    });
  }
  const server = await remotes.inspect(address).catch((error: unknown) => {
    throw withPromotionHint(error, topology);
  });
  if (server.fields.get('loading') === '1') {
    throw failed('server-loading', `server ${address} is still loading its data`, { hint: 'run the command again' });
  }
  if (!server.isMaster) {
    const message = `${address}, the recorded master of group ${group}, is a replica of ${server.masterAddress}`;
    throw refused('not-a-master', message, { hint: 'codis-admin check' });
  }
  return server;
}

export function refusePika(server: Server): void {
  if (server.flavour === 'pika') throw pikaUnsupported(server);
}

/** Where a move fails because a master does not answer, says how to replace it. Any other error is left as it is. */
export function withPromotionHint(error: unknown, { groups }: Topology): unknown {
  if (!hasCode(error, 'server-unreachable')) return error;
  const group = groups.find(({ servers }) => error.message.includes(`server ${servers[0]?.server} is unreachable`));
  if (group === undefined) return error;
  const replica = group.servers[1]?.server;
  // Promotion is named first, since a master that restarts empty also empties its replicas.
  const remedy =
    replica === undefined
      ? `start it again; if it is gone for good: codis-admin server add ADDR --group ${group.id} --force`
      : `if it is down, promote its replica: codis-admin server promote ${shellWord(replica)} --force`;
  return error.withHint(error.hint?.replace(/^codis-admin status/, remedy) ?? remedy);
}
