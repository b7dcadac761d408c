import { readProxyTable } from '../../live/proxy-tables.js';
import { checkProxies } from '../../migrate/preflight/proxies.js';
import { describeSlots } from '../../model/change.js';
import { refused } from '../../model/errors.js';
import { unfinishedSlots } from '../../model/moves.js';
import { sortedSlots } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import { requireGroup, slotsInvolving } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';
import type { CheckContext, Checks } from './context.js';

export const groupChecks: Checks<'remove-group' | 'resync-group'> = {
  'remove-group': (context, { group, force }) => refuseGroupInUse(context, group, force),

  async 'resync-group'({ cluster, topology }, { group }) {
    requireGroup(topology, group);
    await checkProxies(cluster, topology);
  },
};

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

function slotsReferringTo(topology: Topology, group: number): number[] {
  const moving = unfinishedSlots(topology).filter(({ source, target }) => source === group || target === group);
  return sortedSlots([...slotsInvolving(topology, group), ...moving.map(({ slot }) => slot)]);
}
