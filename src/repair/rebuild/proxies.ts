/** Asks the proxies what they route. Their tables are the last metadata that was pushed. */
import type { Context } from '../../clients/context.js';
import { readProxyModel } from '../../clients/proxy.js';
import type { Cluster } from '../../edit/cluster.js';
import { checkProxy } from '../../migrate/preflight/proxies.js';
import { sameAddress } from '../../model/address.js';
import { CodisError, refused } from '../../model/errors.js';
import { toProxy } from '../../model/records.js';
import { shellWord } from '../../model/shell.js';
import { allEnded } from '../../model/stop.js';
import type { Proxy, Topology } from '../../model/topology.js';
import type { ProxyTable } from '../../routing/proxy-tables.js';

export interface FoundProxies {
  /** The records to store. */
  readonly proxies: Proxy[];
  /** Of those that answered. */
  readonly tables: ProxyTable[];
}

/** Those that are named must answer. Those that are registered or advertised are asked too: any may be serving. */
export async function findProxies(cluster: Cluster, stored: Topology, named: readonly string[]): Promise<FoundProxies> {
  const advertised = await cluster.requireStore().readJodis(stored.product);
  const others = [...stored.proxies.map((proxy) => proxy.admin_addr), ...advertised.map((each) => each.adminAddress)];
  const unnamed = [...new Set(others)].filter((address) => !named.some((each) => sameAddress(each, address)));
  const answers = await allEnded([
    ...named.map((address) => ask(cluster, stored, address)),
    ...unnamed.map((address) =>
      ask(cluster, stored, address).catch((error: unknown) => passOver(cluster, address, error)),
    ),
  ]);
  const byToken = new Map(answers.flatMap((table) => (table ? [[table.proxy.token, table] as const] : [])));
  // One that is silent stays registered, since it may still serve by its old routes.
  const silent = stored.proxies.filter(
    ({ token, admin_addr }) =>
      !byToken.has(token) && ![...byToken.values()].some(({ proxy }) => proxy.admin_addr === admin_addr),
  );
  let lastId = Math.max(0, ...stored.proxies.map(({ id }) => id));
  const tables = [...byToken.values()].map((table) => {
    const known = stored.proxies.find(({ token }) => token === table.proxy.token);
    const id = known?.id ?? ++lastId;
    return { ...table, proxy: toProxy({ ...known, ...table.proxy, id }) };
  });
  return { proxies: [...silent, ...tables.map(({ proxy }) => proxy)].sort((a, b) => a.id - b.id), tables };
}

/** A cutover leaves the proxies so. So does a product that was created anew. */
export function servesNothing({ stats, routes }: ProxyTable): boolean {
  return stats.online && routes.every((route) => route.backend_addr === undefined);
}

async function ask(context: Context, stored: Topology, address: string): Promise<ProxyTable> {
  const proxy = await readProxyModel(address, context.settings.timeoutMs);
  if (proxy.product_name !== stored.product) {
    throw refused('wrong-product', `proxy ${address} serves product ${proxy.product_name}, not ${stored.product}`, {
      hint: `leave it out, or pass --product ${shellWord(proxy.product_name)}`,
    });
  }
  return checkProxy(context, stored, proxy);
}

function passOver({ report }: Context, address: string, error: unknown): undefined {
  if (!(error instanceof CodisError) || ['auth-failed', 'interrupted'].includes(error.code)) throw error;
  report.warn(`the routes of proxy ${address} are left out: ${error.message}`);
}
