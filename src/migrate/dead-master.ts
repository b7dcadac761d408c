import { hasCode } from '../model/errors.js';
import { shellWord } from '../model/shell.js';
import type { Topology } from '../model/topology.js';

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
