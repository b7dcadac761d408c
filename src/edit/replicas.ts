/** Attaches a group's replicas, and keeps each out of replica reads for as long as it is not in sync. */
import { CodisError } from '../model/errors.js';
import { shellWord } from '../model/shell.js';
import { requireGroup, requireMaster } from '../model/topology.js';
import type { Group, GroupServer } from '../model/topology.js';
import { waitForSync } from '../replication/links.js';
import { followersOf, reasonNotToAttach } from '../replication/promotion.js';
import type { CatchUpState } from '../replication/promotion.js';
import { replicate } from '../replication/role.js';
import type { SyncRequest } from '../replication/role.js';
import type { WriteContext } from '../routing/write-context.js';
import { pushIfOutOfSync, storeGroup } from './group.js';

export function withMember(group: Group, server: string, fields: Partial<GroupServer>): Group {
  const servers = group.servers.map((member) => (member.server === server ? { ...member, ...fields } : member));
  return { ...group, servers };
}

export async function updateMember(
  context: WriteContext,
  id: number,
  server: string,
  fields: Partial<GroupServer>,
): Promise<void> {
  await storeGroup(context, id, (group) => withMember(group, server, fields));
  await pushIfOutOfSync(context, id);
}

/** Takes the server out of replica reads before the sync erases its data. */
export async function startSync(context: WriteContext, request: SyncRequest): Promise<void> {
  await updateMember(context, request.group, request.server, { action: { state: 'syncing' } });
  await context.writer.confirmLock();
  await replicate(context, context.writer.topology, request);
}

/** A sync can take long, so urgent work may borrow the lock meanwhile. */
export async function finishSync(context: WriteContext, id: number, server: string): Promise<void> {
  const { writer, meter, signal } = context;
  await waitForSync(context, server, requireMaster(writer.topology, id), () => meter.checkpoint(signal));
  await updateMember(context, id, server, { action: { state: 'synced' } });
}

/**
 * Points the other servers at the new master, and returns those now syncing. Call it only once no proxy writes to the
 * old master.
 */
export async function reattachReplicas(
  context: WriteContext,
  id: number,
  catchUpState: CatchUpState,
): Promise<string[]> {
  const { writer, remotes, report } = context;
  const master = await remotes.info(requireMaster(writer.topology, id));
  const attached: string[] = [];
  for (const follower of followersOf(requireGroup(writer.topology, id))) {
    const { server } = follower;
    const reason = await reasonNotToAttach(context, follower, master, catchUpState);
    if (reason === undefined) {
      await startSync(context, { group: id, server, mayErase: catchUpState === 'caught-up' });
      attached.push(server);
    } else {
      await updateMember(context, id, server, { action: { state: 'synced_failed' }, replica_group: false });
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
