/** Compares what proxies route with what the metadata says. */
import type { ProxyStats } from '../clients/proxy.js';
import type { Remotes } from '../clients/remotes.js';
import { matchAddress } from '../clients/resolve.js';
import { routeFor, sameRoute } from '../model/routes.js';
import type { Route } from '../model/routes.js';
import { ALL_SLOTS } from '../model/slots.js';
import { endsWithin } from '../model/stop.js';
import type { Proxy, Topology } from '../model/topology.js';

export interface ProxyTable {
  readonly proxy: Proxy;
  readonly stats: ProxyStats;
  readonly routes: readonly Route[];
}

/** How long the other proxies get once one that serves has answered. */
const STRAGGLER_WAIT_MS = 300;

/** After a failover a proxy names the master by its IP; here every server is spelled as in the metadata. */
export async function readProxyTable(remotes: Remotes, topology: Topology, proxy: Proxy): Promise<ProxyTable> {
  const client = remotes.proxy(proxy);
  const [stats, routes] = await Promise.all([client.stats(), client.routes()]);
  const members = topology.groups.flatMap((group) => group.servers.map(({ server }) => server));
  const spellings = new Map<string | undefined, string | undefined>();
  for (const address of new Set(routes.flatMap((route) => [route.backend_addr, route.migrate_from]))) {
    spellings.set(address, address && ((await matchAddress(address, members, remotes.timeoutMs)) ?? address));
  }
  const respell = (route: Route): Route => ({
    ...route,
    backend_addr: spellings.get(route.backend_addr),
    migrate_from: spellings.get(route.migrate_from),
  });
  return { proxy, stats, routes: routes.map(respell) };
}

/** Leaves out the proxies that are slow to answer, so that a hung one does not keep the others locked. */
export async function readResponsiveTables(remotes: Remotes, topology: Topology): Promise<ProxyTable[]> {
  const tables: ProxyTable[] = [];
  const reading = topology.proxies.map(async (proxy) => {
    const table = await readProxyTable(remotes, topology, proxy);
    tables.push(table);
    if (!table.stats.online) throw new Error('it serves nothing');
  });
  await Promise.any(reading).catch(() => undefined);
  await endsWithin(Promise.allSettled(reading), STRAGGLER_WAIT_MS);
  return [...tables];
}

/** The slots that a proxy routes differently from `topology`, or holds locked. */
export function staleSlots(topology: Topology, table: ProxyTable, slots: readonly number[] = ALL_SLOTS): number[] {
  const primaryOnly = table.stats.backend?.primary_only === true;
  return slots.filter((id) => !sameRoute(routeFor(topology, id, table.proxy), table.routes[id] ?? { id }, primaryOnly));
}
