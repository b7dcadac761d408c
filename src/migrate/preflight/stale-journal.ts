/** A journal can be older than the cluster, as after a restore. To act on it would route slots away from their keys. */
import { STALE_SIDE_HINT } from '../../deletion/guard.js';
import { describeSlots } from '../../model/change.js';
import { refused } from '../../model/errors.js';
import { unfinishedSlots } from '../../model/moves.js';
import type { UnfinishedSlot } from '../../model/moves.js';
import type { Route } from '../../model/routes.js';
import { findServer, slotOf } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';
import type { ProxyTable } from '../../routing/proxy-tables.js';

/** Refuses if a proxy routes an unfinished slot in a way that no step of its move would. */
export function refuseStaleJournal(topology: Topology, tables: readonly ProxyTable[]): void {
  const unfinished = unfinishedSlots(topology);
  for (const { proxy, stats, routes } of tables) {
    const unexplained = unfinished
      .filter((each) => !explains(topology, each, routes[each.slot]))
      .map(({ slot }) => slot);
    if (!stats.online || unexplained.length === 0) continue;
    const routing = `proxy ${proxy.admin_addr} routes ${describeSlots(unexplained)}`;
    throw refused('journal-stale', `${routing} in a way that the unfinished move does not explain`, {
      hint: STALE_SIDE_HINT,
    });
  }
}

function explains(
  topology: Topology,
  { slot, source, target, state, returnTrip }: UnfinishedSlot,
  route: Route | undefined,
): boolean {
  if (route?.backend_addr === undefined) return true;
  const group = route.backend_addr_group_id ?? findServer(topology, route.backend_addr)?.group.id;
  const isSplit = state === 'prepared' || state === 'migrating';
  if (route.migrate_from !== undefined) {
    const from = route.migrate_from_group_id ?? findServer(topology, route.migrate_from)?.group.id;
    // An abort that turns a split slot round stores that while the old direction is locked.
    if (isSplit && returnTrip && route.locked && group === source && from === target) return true;
    if (group !== target || from !== source) return false;
    // A disputed slot is finished under a lock.
    if (slotOf(topology, slot).action.disputed) return true;
    // A split route is locked before the split is stored, and stays open until after its end is.
    return isSplit || state === (route.locked ? 'preparing' : 'finished');
  }
  if (isSplit || (route.locked && state === 'finished')) return group === source || group === target;
  return group === (state === 'finished' ? target : source);
}
