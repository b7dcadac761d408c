import type { Context } from '../../clients/context.js';
import { checkProxies } from '../../migrate/check-proxies.js';
import { describeSlots } from '../../model/change.js';
import { refused } from '../../model/errors.js';
import { unfinishedSlots } from '../../model/moves.js';
import { counted } from '../../model/quantities.js';
import { sortedSlots } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import { findGroup, requireGroup, slotsInvolving } from '../../model/topology.js';
import type { Group, Topology } from '../../model/topology.js';
import { keyCount } from '../../replication/links.js';
import { readProxyTable } from '../../routing/proxy-tables.js';
import type { CheckContext, Checks } from './context.js';
import { refuseHidingKeys } from './stale-metadata.js';
import type { Push } from './stale-metadata.js';

export const groupChecks: Checks<'remove-group' | 'resync-group'> = {
  async 'remove-group'(context, { group, force }) {
    const { cluster, actual } = context;
    await refuseGroupInUse(context, group, force);
    // Keys of slots that the plan moves away first are not left behind, and after a cutover all are stale.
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
  // Earlier changes of the plan push these, and verify them.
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

/** For a warning, so 0 if the master does not answer. */
export async function keysOnMaster({ remotes }: Context, group: Group | undefined): Promise<number> {
  const master = group?.servers[0]?.server;
  return master === undefined ? 0 : remotes.info(master, 'keyspace').then(keyCount, () => 0);
}

function slotsReferringTo(topology: Topology, group: number): number[] {
  const moving = unfinishedSlots(topology).filter(({ source, target }) => source === group || target === group);
  return sortedSlots([...slotsInvolving(topology, group), ...moving.map(({ slot }) => slot)]);
}
