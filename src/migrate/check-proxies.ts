/** Whether the proxies answer, and route slots as the metadata and the journal say. */
import type { Context } from '../clients/context.js';
import { STALE_SIDE_HINT } from '../deletion/guard.js';
import { describeSlots } from '../model/change.js';
import { refused } from '../model/errors.js';
import { unfinishedSlots } from '../model/moves.js';
import type { UnfinishedSlot } from '../model/moves.js';
import { routeFor, sameWrites } from '../model/routes.js';
import type { Route } from '../model/routes.js';
import { shellWord } from '../model/shell.js';
import { SLOT_COUNT } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { findServer, slotOf } from '../model/topology.js';
import type { Proxy, Topology } from '../model/topology.js';
import { readProxyTable } from '../routing/proxy-tables.js';
import type { ProxyTable } from '../routing/proxy-tables.js';
import type { JodisEntry } from '../zk-store/store.js';

/** Every registered proxy must answer: one that is skipped would keep the old routes. */
export function checkProxies(context: Context, topology: Topology): Promise<ProxyTable[]> {
  return allEnded(topology.proxies.map((proxy) => checkProxy(context, topology, proxy)));
}

export async function checkProxy({ remotes }: Context, topology: Topology, proxy: Proxy): Promise<ProxyTable> {
  const table = await readProxyTable(remotes, topology, proxy);
  const slotCount = [table.routes.length, proxy.max_slot_num ?? SLOT_COUNT].find((count) => count !== SLOT_COUNT);
  if (slotCount === undefined) return table;
  const message = `proxy ${proxy.admin_addr} has ${slotCount} slots, and only ${SLOT_COUNT} are supported`;
  throw refused('unsupported-slot-count', message);
}

/** A proxy that writes a slot elsewhere has put keys where no move would look for them. */
export function refuseStaleRoutes(topology: Topology, tables: readonly ProxyTable[], slots: readonly number[]): void {
  for (const { proxy, stats, routes } of tables) {
    const stale = slots.filter((id) => {
      const route = routes[id];
      return route?.backend_addr !== undefined && !sameWrites(routeFor(topology, id, proxy), route);
    });
    if (!stats.online || stale.length === 0) continue;
    const message = `proxy ${proxy.admin_addr} routes ${describeSlots(stale)} otherwise than the metadata says`;
    throw refused('proxy-stale', message, { hint: STALE_SIDE_HINT });
  }
}

export function refuseUnregisteredProxies(topology: Topology, advertised: readonly JodisEntry[]): void {
  const unregistered = advertised.find(({ token }) => !topology.proxies.some((proxy) => proxy.token === token));
  if (unregistered === undefined) return;
  const message = `Jodis advertises proxy ${unregistered.proxyAddress}, which is not registered and would keep the old routes`;
  throw refused('proxy-unregistered', message, {
    hint: `stop it, or: codis-admin proxy add ${shellWord(unregistered.adminAddress)}`,
  });
}

/** A server cannot list the scripts that it has cached, so they cannot be copied as functions are. */
export function warnOfCachedScripts({ report }: Context, tables: readonly ProxyTable[]): void {
  const commands = tables.flatMap(({ stats }) => stats.ops.cmd ?? []);
  if (!commands.some(({ opstr, calls }) => opstr.startsWith('EVALSHA') && calls > 0)) return;
  report.warn(
    'clients use EVALSHA, and cached scripts do not move: unless they fall back to EVAL on NOSCRIPT, ' +
      'run SCRIPT LOAD on the target first',
  );
}

/**
 * Refuses if a proxy routes an unfinished slot in a way that no step of its move would. The journal is then older than
 * the cluster, as after a restore, and to act on it would route slots away from their keys.
 */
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
