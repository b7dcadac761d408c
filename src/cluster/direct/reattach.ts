/** What becomes of a group's other servers once it has a new master. */
import type { Context, WriteContext } from '../../migrate/context.js';
import { CodisError } from '../../model/errors.js';
import { counted } from '../../model/quantities.js';
import { shellWord } from '../../model/shell.js';
import { requireGroup, requireMaster } from '../../model/topology.js';
import type { ServerInfo } from '../../remote/server-info.js';
import { canLoad, describeCannotLoad } from '../compatibility.js';
import { follows, infoIfAlive, keyCount, wouldLoseData } from '../replication.js';
import { editMember, finishSync, startSync } from './replicas.js';

/**
 * Points the other servers at the master, and gives those that now sync. Call it only once no proxy writes to the
 * old master. `caughtUp` says that the new master is known to have every write.
 */
export async function reattachReplicas(context: WriteContext, id: number, caughtUp: boolean): Promise<string[]> {
  const { writer, remotes, report } = context;
  const master = await remotes.info(requireMaster(writer.topology, id));
  const attached: string[] = [];
  for (const { server } of requireGroup(writer.topology, id).servers.slice(1)) {
    const obstacle = await obstacleTo(context, server, master, caughtUp);
    if (obstacle === undefined) {
      await startSync(context, id, server);
      attached.push(server);
    } else {
      await editMember(context, id, server, { action: { state: 'synced_failed' }, replica_group: false });
      report.warn(obstacle);
    }
  }
  return attached;
}

export async function awaitReplicas(context: WriteContext, id: number, servers: readonly string[]): Promise<void> {
  try {
    for (const server of servers) await finishSync(context, id, server);
  } catch (error) {
    if (!(error instanceof CodisError) || error.code === 'coordinator-lost') throw error;
    const master = requireMaster(context.writer.topology, id);
    throw new CodisError(
      error.kind,
      error.code,
      `${error.message}; ${master} is serving as the master of group ${id}`,
      {
        hint: error.hint ?? `to wait for its replicas: codis-admin server promote ${shellWord(master)}`,
        cause: error,
      },
    );
  }
}

/** Why a server must not be pointed at its group's new master, if there is a reason. */
export async function obstacleTo(
  context: Context,
  server: string,
  master: ServerInfo,
  caughtUp: boolean,
): Promise<string | undefined> {
  const info = await infoIfAlive(context, server);
  const left = 'it is not reattached, and takes no replica reads';
  const sync = `codis-admin server sync ${shellWord(server)}`;
  if (info === undefined) return `${server} is unreachable, so ${left}; once it is back: ${sync}`;
  if (!canLoad(info, master)) {
    const remove = `codis-admin server remove ${shellWord(server)}`;
    return `${describeCannotLoad(info, master)}, so ${left}; it keeps its data as the way back, until: ${remove}`;
  }
  if (caughtUp || !wouldLoseData(info, master) || (await follows(context, info, master.address))) return undefined;
  const holdings = `${server} holds ${counted(keyCount(info), 'key')} and the new master only ${keyCount(master)}`;
  return `${holdings}, so ${left}; to erase them: ${sync} --force`;
}
