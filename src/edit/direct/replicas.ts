/** Attaches a group's replicas, and keeps each out of replica reads for as long as it is not in sync. */
import { readersOf } from '../../model/routes.js';
import { requireGroup, requireMaster, slotsInvolving, withGroup } from '../../model/topology.js';
import type { Group, GroupServer } from '../../model/topology.js';
import { waitForSync } from '../../replication/links.js';
import { replicate } from '../../replication/role.js';
import type { SyncOrder } from '../../replication/role.js';
import type { WriteContext } from '../../routing/write-context.js';

export function withMember(group: Group, server: string, fields: Partial<GroupServer>): Group {
  const servers = group.servers.map((member) => (member.server === server ? { ...member, ...fields } : member));
  return { ...group, servers };
}

/** Stores an edit. If it changes who takes reads, `out_of_sync` records that a push is owed. */
export function storeGroup({ writer }: WriteContext, id: number, edit: (group: Group) => Group): Promise<void> {
  const readers = (group: Group): string =>
    JSON.stringify(readersOf(group).map(({ server, datacenter }) => [server, datacenter]));
  return writer.update((topology) =>
    withGroup(topology, id, (before) => {
      const after = edit(before);
      return { ...after, out_of_sync: after.out_of_sync || readers(before) !== readers(after) };
    }),
  );
}

export async function pushIfOwed(context: WriteContext, id: number): Promise<void> {
  if (requireGroup(context.writer.topology, id).out_of_sync) await pushGroup(context, id);
}

export async function pushGroup({ writer, router }: WriteContext, id: number): Promise<void> {
  const slots = slotsInvolving(writer.topology, id);
  await router.push(slots);
  await router.verify(slots);
  await writer.update((topology) => withGroup(topology, id, (group) => ({ ...group, out_of_sync: false })));
}

export async function editMember(
  context: WriteContext,
  id: number,
  server: string,
  fields: Partial<GroupServer>,
): Promise<void> {
  await storeGroup(context, id, (group) => withMember(group, server, fields));
  await pushIfOwed(context, id);
}

/** Reads leave the server before its data does. */
export async function startSync(context: WriteContext, order: SyncOrder): Promise<void> {
  await editMember(context, order.group, order.server, { action: { state: 'syncing' } });
  await context.writer.confirmLock();
  await replicate(context, context.writer.topology, order);
}

/** A sync can take long, so urgent work may borrow the lock meanwhile. */
export async function finishSync(context: WriteContext, id: number, server: string): Promise<void> {
  const { writer, meter, signal } = context;
  await waitForSync(context, server, requireMaster(writer.topology, id), () => meter.checkpoint(signal));
  await editMember(context, id, server, { action: { state: 'synced' } });
}
