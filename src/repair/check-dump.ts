/**
 * Compares a dump with the running proxies and servers before a restore. One that does not answer contradicts nothing.
 */
import type { Context } from '../clients/context.js';
import { holdersOf } from '../inspect/survey.js';
import { takeCensus, totalOver } from '../keyspace/census.js';
import { describeSlots } from '../model/change.js';
import { CodisError, refused } from '../model/errors.js';
import { counted } from '../model/quantities.js';
import { routeFor, sameWrites } from '../model/routes.js';
import { shellWord } from '../model/shell.js';
import { ALL_SLOTS } from '../model/slots.js';
import { cutoverOf, slotOf, withDump } from '../model/topology.js';
import type { Dump, Proxy, Topology } from '../model/topology.js';
import { readProxyTable } from '../routing/proxy-tables.js';
import type { ProxyTable } from '../routing/proxy-tables.js';
import { servesNothing } from './rebuild/plan.js';

/** Warns of each contradiction, and with `force` returns them. `stored` is the product that the dump replaces. */
export async function checkDump(context: Context, stored: Topology, dump: Dump, force: boolean): Promise<string[]> {
  const contradictions = await findContradictions(context, withDump(stored, dump), stored.proxies);
  const [first] = contradictions;
  if (first === undefined) return [];
  const proxies = dump.proxies.map(({ admin_addr }) => ` --proxy ${shellWord(admin_addr)}`).join('');
  const rebuild = `to go by what runs: codis-admin config rebuild${proxies}`;
  for (const warning of contradictions.slice(force ? 0 : 1)) context.report.warn(warning);
  if (!force) {
    throw refused('metadata-stale', `the dump seems stale: ${first}`, {
      hint: `${rebuild}; to write the dump all the same: codis-admin config restore FILE --force`,
    });
  }
  context.report.warn(`the dump seems stale, so push no routes from it; ${rebuild}`);
  return contradictions;
}

async function findContradictions(
  context: Context,
  restored: Topology,
  registered: readonly Proxy[],
): Promise<string[]> {
  const forgotten = registered.filter(({ token }) => !restored.proxies.some((proxy) => proxy.token === token));
  const own = [...restored.proxies, ...forgotten].filter(({ product_name }) => product_name === restored.product);
  const [tables, byKeys] = await Promise.all([
    Promise.all(own.map((proxy) => ifAnswering(context, readProxyTable(context.remotes, restored, proxy)))),
    cutoverOf(restored) ? [] : compareKeyCounts(context, restored),
  ]);
  const online = tables.flatMap((table) => (table?.stats.online ? [table] : []));
  const byProxies = online.flatMap((table) => compareProxyRoutes(restored, table) ?? []);
  // Where the proxies route as the dump says, those keys are strays, and the dump hides none.
  if (online.length > 0 && byProxies.length === 0) for (const warning of byKeys.splice(0)) context.report.warn(warning);
  return [
    ...byProxies,
    ...forgotten.map(({ admin_addr }) => `proxy ${admin_addr} is not in the dump, and would get no more routes`),
    ...byKeys,
  ];
}

function compareProxyRoutes(restored: Topology, table: ProxyTable): string | undefined {
  const { proxy } = table;
  const differing = ALL_SLOTS.filter((id) => !sameWrites(routeFor(restored, id, proxy), table.routes[id] ?? { id }));
  if (differing.length === 0) return undefined;
  const backends = new Set(table.routes.map((route) => route.backend_addr));
  const isForwarding = backends.size === 1 && differing.length === ALL_SLOTS.length;
  const routing = `proxy ${proxy.admin_addr} routes ${describeSlots(differing)} otherwise than the dump says`;
  return servesNothing(table) || isForwarding
    ? `${routing}, as after a cutover; if there was one, the next push reopens the old data`
    : routing;
}

/** Keys on two groups may be old copies. Keys only on a group that the dump does not use mean that the slot has moved. */
async function compareKeyCounts(context: Context, restored: Topology): Promise<string[]> {
  const counts = new Map<number, readonly number[]>();
  await Promise.all(
    restored.groups.map(async ({ id, servers: [master] }) => {
      const census = master && (await ifAnswering(context, takeCensus(context, master.server)));
      if (census !== undefined) counts.set(id, census.keys);
    }),
  );
  const emptyWhereServed = ALL_SLOTS.filter((slot) =>
    holdersOf(slotOf(restored, slot)).every((group) => counts.get(group)?.[slot] === 0),
  );
  return restored.groups.flatMap(({ id }) => {
    const keys = counts.get(id) ?? [];
    const hidden = emptyWhereServed.filter((slot) => keys[slot]);
    if (hidden.length === 0) return [];
    const holding = `group ${id} holds ${counted(totalOver(keys, hidden), 'key')} of ${describeSlots(hidden)}`;
    return [`${holding}, which clients would not see under the dump`];
  });
}

async function ifAnswering<T>({ report }: Context, answer: Promise<T>): Promise<T | undefined> {
  try {
    return await answer;
  } catch (error) {
    if (!(error instanceof CodisError) || error.kind === 'interrupted') throw error;
    report.note(`The dump is not checked against everything: ${error.message}`);
    return undefined;
  }
}
