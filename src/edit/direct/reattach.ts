/** What becomes of a group's other servers once it has a new master. */
import { CodisError } from '../../model/errors.js';
import { shellWord } from '../../model/shell.js';
import { requireGroup, requireMaster } from '../../model/topology.js';
import { followersOf, reasonNotToAttach } from '../../replication/succession.js';
import type { Succession } from '../../replication/succession.js';
import type { WriteContext } from '../../routing/write-context.js';
import { editMember, finishSync, startSync } from './replicas.js';

/**
 * Points the other servers at the master, and gives those that now sync. Call it only once no proxy writes to the
 * old master.
 */
export async function reattachReplicas(context: WriteContext, id: number, succession: Succession): Promise<string[]> {
  const { writer, remotes, report } = context;
  const master = await remotes.info(requireMaster(writer.topology, id));
  const attached: string[] = [];
  for (const follower of followersOf(requireGroup(writer.topology, id))) {
    const { server } = follower;
    const reason = await reasonNotToAttach(context, follower, master, succession);
    if (reason === undefined) {
      await startSync(context, { group: id, server, mayErase: succession === 'caught-up' });
      attached.push(server);
    } else {
      await editMember(context, id, server, { action: { state: 'synced_failed' }, replica_group: false });
      report.warn(reason);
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
