import type { Context } from '../../clients/context.js';
import { STALE_SIDE_HINT } from '../../deletion/guard.js';
import { describeSlots } from '../../model/change.js';
import { refused } from '../../model/errors.js';
import { routeFor, sameWrites } from '../../model/routes.js';
import { shellWord } from '../../model/shell.js';
import { SLOT_COUNT } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import type { Proxy, Topology } from '../../model/topology.js';
import { readProxyTable } from '../../routing/proxy-tables.js';
import type { ProxyTable } from '../../routing/proxy-tables.js';
import type { JodisEntry } from '../../zk-store/store.js';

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
export function refuseStrayRoutes(topology: Topology, tables: readonly ProxyTable[], slots: readonly number[]): void {
  for (const { proxy, stats, routes } of tables) {
    const stray = slots.filter((id) => {
      const route = routes[id];
      return route?.backend_addr !== undefined && !sameWrites(routeFor(topology, id, proxy), route);
    });
    if (!stats.online || stray.length === 0) continue;
    const message = `proxy ${proxy.admin_addr} routes ${describeSlots(stray)} otherwise than the metadata says`;
    throw refused('proxy-stale', message, { hint: STALE_SIDE_HINT });
  }
}

export function refuseUnregisteredProxies(topology: Topology, advertised: readonly JodisEntry[]): void {
  const stranger = advertised.find(({ token }) => !topology.proxies.some((proxy) => proxy.token === token));
  if (stranger === undefined) return;
  const message = `Jodis advertises proxy ${stranger.proxyAddress}, which is not registered and would keep the old routes`;
  throw refused('proxy-unregistered', message, {
    hint: `stop it, or: codis-admin proxy add ${shellWord(stranger.adminAddress)}`,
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
