/** Works out a product's metadata from the proxies and servers that still run, and from what is left of the old. */
import { isDeepStrictEqual } from 'node:util';
import type { Context } from '../../clients/context.js';
import { readProxyModel } from '../../clients/proxy.js';
import { refuseDashboard } from '../../edit/product.js';
import { takeCensus } from '../../keyspace/census.js';
import { checkProxy } from '../../migrate/check-proxies.js';
import { readReceipt, STAGES } from '../../migrate/copy/receipt.js';
import { sameAddress } from '../../model/address.js';
import type { Change } from '../../model/change.js';
import { refuseIfCutOver } from '../../model/cutover.js';
import { CodisError, refused, usage } from '../../model/errors.js';
import { isReceiptKey } from '../../model/keys.js';
import { toProxy, toSentinels } from '../../model/records.js';
import type { SlotDecision } from '../../model/reports.js';
import { shellWord } from '../../model/shell.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import { findServer } from '../../model/topology.js';
import type { Dump, Proxy, Topology } from '../../model/topology.js';
import type { Cluster } from '../../product/cluster.js';
import { findFailovers, withFailovers } from '../../routing/failovers.js';
import { staleSlots } from '../../routing/proxy-tables.js';
import type { ProxyTable } from '../../routing/proxy-tables.js';
import { findGroups } from './groups.js';
import type { FoundGroups, FoundServer } from './groups.js';
import { rebuildSlots } from './slots.js';
import type { CopiedSlot, ProxyRoute, SlotEvidence } from './slots.js';

interface RebuildRequest {
  /** Admin addresses. */
  readonly proxies: readonly string[];
  readonly servers: readonly string[];
  /** Go on although the product seems to have been cut over. */
  readonly force: boolean;
}

export interface Rebuild {
  readonly changes: Change[];
  readonly decisions: SlotDecision[];
}

export async function planRebuild(
  cluster: Cluster,
  { stored, exists }: { stored: Topology; exists: boolean },
  request: RebuildRequest,
): Promise<Rebuild> {
  const { product } = stored;
  refuseDashboard((await cluster.backend()).via, product);
  refuseIfCutOver(stored, 'rebuild the metadata');
  const { proxies, tables } = await findProxies(cluster, stored, request.proxies);
  const online = tables.filter(({ stats }) => stats.online);
  const found = await findGroups(cluster, stored, online, request.servers);
  if (found.members.size === 0) {
    throw usage('usage', `no proxy has routes for product ${product}, and no server is known`, {
      hint: 'name a running proxy with --proxy ADDR, or each master with --server ADDR',
    });
  }
  if (!exists || stored.corrupt.length > 0) checkNotCutOver(cluster, online, request);
  if (tables.length === 0) {
    cluster.report.warn('no proxy was asked: register each with codis-admin proxy add before any slot moves');
  }

  const { groups } = found;
  const sentinels = sentinelsOf(stored, online);
  const drained = stored.journal.drained.filter((id) => groups.some((group) => group.id === id));
  const evidence = { proxyRoutes: proxyRoutesOf(online, found), ...(await readKeyEvidence(cluster, found.members)) };
  const base = { ...stored, groups, proxies, sentinels, journal: { ...stored.journal, drained } };
  const { topology, decisions } = rebuildSlots(base, evidence);
  warnOfDroppedServers(cluster, stored, topology);

  const dump = dumpOf(topology);
  const isStored = exists && stored.corrupt.length === 0 && isDeepStrictEqual(dump, dumpOf(stored));
  const asRouted = withFailovers(topology, await findFailovers(cluster.remotes, topology));
  const behind = tables.filter((table) => !table.stats.online || staleSlots(asRouted, table).length > 0);
  return {
    changes: [
      ...(isStored ? [] : [{ kind: 'rebuild-metadata', product, dump } as const]),
      ...behind.map(({ proxy }): Change => ({ kind: 'resync-proxy', address: proxy.admin_addr, token: proxy.token })),
    ],
    decisions,
  };
}

function dumpOf({ slots, groups, proxies, sentinels, journal }: Topology): Dump {
  return { slots, groups, proxies, sentinels, journal, siblings: {} };
}

/** Only the journal records a cutover. With that lost, the proxies' tables are its one trace. */
function checkNotCutOver({ report }: Context, online: readonly ProxyTable[], { force, servers }: RebuildRequest): void {
  const stale = 'the servers hold old data, which this reopens';
  if (online.length === 0)
    return report.warn(`servers cannot tell whether the product was cut over; if it was, ${stale}`);
  const closed = online.find(servesNothing);
  const backends = new Set(online.flatMap(({ routes }) => routes.map((route) => route.backend_addr)));
  if (closed === undefined && backends.size === 1 && servers.length > 0) {
    report.warn("every slot goes to one server; if that is the target of a cutover, the other servers' keys are old");
  }
  if (closed === undefined) return;
  const message = `proxy ${closed.proxy.admin_addr} is online with every slot offline, as after a cutover; if there was one, ${stale}`;
  if (force) return report.warn(message);
  throw refused('cut-over', message, { hint: 'use the target of the cutover; if there was none, add --force' });
}

function sentinelsOf(stored: Topology, online: readonly ProxyTable[]): Topology['sentinels'] {
  const servers = [...new Set(online.flatMap(({ stats }) => stats.sentinels?.servers ?? []))];
  return servers.length === 0 ? stored.sentinels : toSentinels({ ...stored.sentinels, servers });
}

function proxyRoutesOf(online: readonly ProxyTable[], { groupAt }: FoundGroups): ProxyRoute[][] {
  return ALL_SLOTS.map((slot) =>
    online.flatMap(({ routes }) => {
      const { backend_addr = '', migrate_from = '', locked = false } = routes[slot] ?? {};
      const [group, from] = [groupAt.get(backend_addr), groupAt.get(migrate_from)];
      return group === undefined ? [] : [{ group, from: from === group ? undefined : from, locked }];
    }),
  );
}

function warnOfDroppedServers({ report }: Context, stored: Topology, rebuilt: Topology): void {
  for (const { id, servers } of stored.groups) {
    for (const { server } of servers.filter((member) => findServer(rebuilt, member.server) === undefined)) {
      report.warn(`${server} was in group ${id}, and is left out: it is not seen to replicate any group's master`);
    }
  }
}

interface FoundProxies {
  /** The records to store. */
  readonly proxies: Proxy[];
  /** The routing tables of those that answered, which are the last metadata that was pushed. */
  readonly tables: ProxyTable[];
}

/** The named proxies must answer. Those that are registered or in Jodis are asked too, since any may be serving. */
async function findProxies(cluster: Cluster, stored: Topology, named: readonly string[]): Promise<FoundProxies> {
  const advertised = await cluster.requireStore().readJodis(stored.product);
  const others = [...stored.proxies.map((proxy) => proxy.admin_addr), ...advertised.map((each) => each.adminAddress)];
  const unnamed = [...new Set(others)].filter((address) => !named.some((each) => sameAddress(each, address)));
  const answers = await allEnded([
    ...named.map((address) => readTableAt(cluster, stored, address)),
    ...unnamed.map((address) =>
      readTableAt(cluster, stored, address).catch((error: unknown) => skipProxy(cluster, address, error)),
    ),
  ]);
  const byToken = new Map(answers.flatMap((table) => (table ? [[table.proxy.token, table] as const] : [])));
  // A proxy that does not answer stays registered, since it may still serve by its old routes.
  const unreachable = stored.proxies.filter(
    ({ token, admin_addr }) =>
      !byToken.has(token) && ![...byToken.values()].some(({ proxy }) => proxy.admin_addr === admin_addr),
  );
  let lastId = Math.max(0, ...stored.proxies.map(({ id }) => id));
  const tables = [...byToken.values()].map((table) => {
    const known = stored.proxies.find(({ token }) => token === table.proxy.token);
    const id = known?.id ?? ++lastId;
    return { ...table, proxy: toProxy({ ...known, ...table.proxy, id }) };
  });
  return { proxies: [...unreachable, ...tables.map(({ proxy }) => proxy)].sort((a, b) => a.id - b.id), tables };
}

/** Online with no routes, as after a cutover or in a product that was created anew. */
export function servesNothing({ stats, routes }: ProxyTable): boolean {
  return stats.online && routes.every((route) => route.backend_addr === undefined);
}

async function readTableAt(context: Context, stored: Topology, address: string): Promise<ProxyTable> {
  const proxy = await readProxyModel(address, context.settings.timeoutMs);
  if (proxy.product_name !== stored.product) {
    throw refused('wrong-product', `proxy ${address} serves product ${proxy.product_name}, not ${stored.product}`, {
      hint: `leave it out, or pass --product ${shellWord(proxy.product_name)}`,
    });
  }
  return checkProxy(context, stored, proxy);
}

function skipProxy({ report }: Context, address: string, error: unknown): undefined {
  if (!(error instanceof CodisError) || error.code === 'auth-failed' || error.code === 'interrupted') throw error;
  report.warn(`the routes of proxy ${address} are left out: ${error.message}`);
}

/** Reads each group's key counts and move receipts, which tell who owns each slot. */
async function readKeyEvidence(
  context: Context,
  members: ReadonlyMap<number, readonly FoundServer[]>,
): Promise<Omit<SlotEvidence, 'proxyRoutes'>> {
  const { remotes, report } = context;
  const copiedSlots: CopiedSlot[] = [];
  const counts = [...members].map(async ([group, servers]) => {
    // If the master is dead, count on a replica: otherwise the group's slots would seem empty, and go to another.
    const address = servers.find(({ server }) => server !== undefined)?.address;
    if (address !== servers[0]?.address) {
      const counting = address === undefined ? 'are not counted' : `are counted on ${address}`;
      report.warn(`${servers[0]?.address}, the master of group ${group}, does not answer, so its keys ${counting}`);
    }
    if (address === undefined) return [group, undefined] as const;
    const { keys, ownKeys } = await takeCensus(context, address);
    for (const key of ownKeys.filter(isReceiptKey)) {
      const stages = (await readReceipt(await remotes.server(address), key))?.stages ?? '';
      for (const slot of ALL_SLOTS.filter((each) => (stages[each] ?? STAGES.none) !== STAGES.none)) {
        copiedSlots.push({
          slot,
          group,
          hasSwitched: stages[slot] === STAGES.switched || stages[slot] === STAGES.disputed,
        });
      }
    }
    return [group, keys] as const;
  });
  return { keys: new Map(await allEnded(counts)), copiedSlots };
}
