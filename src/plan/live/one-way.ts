import type { Context } from '../../clients/context.js';
import { canLoad } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { requireMaster, UNASSIGNED } from '../../model/topology.js';
import type { Plan } from '../../product/backend.js';

/** Whether a plan moves slots to a server whose RDB version their source cannot load, so that they cannot move back. */
export async function hasNoWayBack({ remotes }: Context, { changes, after }: Plan): Promise<boolean> {
  const infoOf = (group: number): Promise<ServerInfo> => remotes.info(requireMaster(after, group), 'server');
  const moves = changes.flatMap((change) => (change.kind === 'move-slots' ? change.moves : []));
  const verdicts = moves
    .filter(({ source }) => source !== UNASSIGNED)
    .map(async ({ source, target }) => canLoad(...(await Promise.all([infoOf(source), infoOf(target)]))));
  return (await Promise.all(verdicts)).includes(false);
}
