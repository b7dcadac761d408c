/** Edits of a group: their checks, their steps, and pushing its routes. */
import type { Context } from '../clients/context.js';
import { checkProxies } from '../migrate/check-proxies.js';
import { describeSlots } from '../model/change.js';
import { refused } from '../model/errors.js';
import { unfinishedSlots } from '../model/moves.js';
import { counted } from '../model/quantities.js';
import { readersOf } from '../model/routes.js';
import { shellWord } from '../model/shell.js';
import { sortedSlots } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { findGroup, requireGroup, slotsInvolving, withGroup } from '../model/topology.js';
import type { Group, Topology } from '../model/topology.js';
import { keyCount } from '../replication/links.js';
import { readProxyTable } from '../routing/proxy-tables.js';
import type { WriteContext } from '../routing/write-context.js';
import { storeChange } from './context.js';
import type { CheckContext, Checks, Steps } from './context.js';
import { updateSentinels } from './sentinel.js';
import { refuseHidingKeys } from './stale-metadata.js';
import type { Push } from './stale-metadata.js';

export const groupChecks: Checks<'remove-group' | 'resync-group'> = {
  async 'remove-group'(context, { group, force }) {
    const { cluster, actual } = context;
    await refuseGroupInUse(context, group, force);
    // No warning if the plan first moves the slots away, or after a cutover, when all the keys are stale.
    if (slotsReferringTo(actual, group).length > 0 || actual.journal.cutover !== undefined) return;
    const keys = await keysOnMaster(cluster, findGroup(actual, group));
    if (keys === 0) return;
    const strays = `codis-admin key strays --group ${group}`;
    cluster.report.warn(
      `group ${group} still holds ${counted(keys, 'key')}, which ${strays} can reach only while it exists`,
    );
  },

  async 'resync-group'(context, { group }) {
    requireGroup(context.topology, group);
    await checkGroupPush(context, group);
  },
};

/** For a change that pushes a group's routes. */
export async function checkGroupPush(
  { cluster, topology, actual }: CheckContext,
  group: number,
  options: Pick<Push, 'replaced' | 'force'> = {},
): Promise<void> {
  const tables = await checkProxies(cluster, topology);
  await refuseHidingKeys(cluster, actual, { ...options, tables, slots: slotsInvolving(actual, group) });
}

/** Refuses while a slot or a proxy's table refers to the group. `force` skips the proxies, which may be dead. */
export async function refuseGroupInUse(context: CheckContext, group: number, force: boolean): Promise<void> {
  const { cluster, topology, actual } = context;
  const slots = slotsReferringTo(topology, group);
  if (slots.length > 0) {
    throw refused('group-in-use', `group ${group} still owns or is moving ${describeSlots(slots)}`, {
      hint: `codis-admin group drain ${group}`,
    });
  }
  if (force) return;
  // The plan's earlier changes push and verify the routes of these slots.
  const leaving = new Set(slotsReferringTo(actual, group));
  const tables = await allEnded(topology.proxies.map((proxy) => readProxyTable(cluster.remotes, actual, proxy)));
  for (const { proxy, routes } of tables) {
    const stale = routes
      .filter((route) => [route.backend_addr_group_id, route.migrate_from_group_id].includes(group))
      .map((route) => route.id)
      .filter((slot) => !leaving.has(slot));
    if (stale.length === 0) continue;
    throw refused('group-in-use', `proxy ${proxy.admin_addr} still routes ${describeSlots(stale)} to group ${group}`, {
      hint: 'codis-admin check',
    });
  }
}

/** The count is only for a warning, so it is 0 if the master does not answer. */
export async function keysOnMaster({ remotes }: Context, group: Group | undefined): Promise<number> {
  const master = group?.servers[0]?.server;
  return master === undefined ? 0 : remotes.info(master, 'keyspace').then(keyCount, () => 0);
}

function slotsReferringTo(topology: Topology, group: number): number[] {
  const moving = unfinishedSlots(topology).filter(({ source, target }) => source === group || target === group);
  return sortedSlots([...slotsInvolving(topology, group), ...moving.map(({ slot }) => slot)]);
}

/** A promotion records its server by position, so the group must not change under it. */
export function requireIdleGroup({ topology }: CheckContext, id: number): Group {
  const group = requireGroup(topology, id);
  if (group.promoting.state === undefined) return group;
  throw refused('promotion-unfinished', `group ${id} is in the middle of a promotion`, {
    hint: `codis-admin server promote ${shellWord(group.servers[group.promoting.index ?? 0]?.server ?? 'ADDR')}`,
  });
}

export const groupSteps: Steps<'add-group' | 'remove-group' | 'resync-group' | 'set-drained'> = {
  'add-group': storeChange,
  async 'remove-group'(context, change) {
    // Sentinels first, so that a rerun still finds the group. An earlier run may have removed only its master.
    if (context.writer.topology.sentinels.out_of_sync) await updateSentinels(context, change.force ? 'warn' : 'fail');
    await storeChange(context, change);
  },
  'set-drained': storeChange,
  'resync-group': (context, { group }) => pushGroup(context, group),
};

/** Stores an edit of a group. If it changes which servers take reads, `out_of_sync` records that a push is needed. */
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

export async function pushIfOutOfSync(context: WriteContext, id: number): Promise<void> {
  if (requireGroup(context.writer.topology, id).out_of_sync) await pushGroup(context, id);
}

async function pushGroup({ writer, router }: WriteContext, id: number): Promise<void> {
  const slots = slotsInvolving(writer.topology, id);
  await router.push(slots);
  await router.verify(slots);
  await writer.update((topology) => withGroup(topology, id, (group) => ({ ...group, out_of_sync: false })));
}
