/** Finds proxies, and plans what brings them in line with the metadata. */
import type { Context } from '../clients/context.js';
import { BusyProxyError, readProxyModel } from '../clients/proxy.js';
import { matchAddress } from '../clients/resolve.js';
import type { Change } from '../model/change.js';
import { hasCode, refused } from '../model/errors.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import type { Proxy, Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { findFailovers, withFailovers } from '../routing/failovers.js';
import { readPromptTables, readProxyTable, staleSlots } from '../routing/proxy-tables.js';
import { refuseHidingKeys } from './checks/stale-metadata.js';

function resyncProxy({ admin_addr, token }: Proxy, force: boolean): Change {
  return { kind: 'resync-proxy', address: admin_addr, token, ...(force && { force }) };
}

/**
 * A resync for each proxy that is offline, or routes these slots otherwise than the metadata says. A command whose
 * result is already stored plans these, since an earlier run may have died between storing and pushing.
 */
export async function planResyncs(
  cluster: Cluster,
  recorded: Topology,
  slots: readonly number[],
  proxies = recorded.proxies,
  force = false,
): Promise<Change[]> {
  const { remotes } = cluster;
  const topology = withFailovers(recorded, await findFailovers(remotes, recorded));
  const tables = await allEnded(proxies.map((proxy) => readProxyTable(remotes, topology, proxy)));
  const behind = tables.filter((table) => !table.stats.online || staleSlots(topology, table, slots).length > 0);
  if (behind.length > 0) await refuseHidingKeys(cluster, recorded, { force });
  return behind.map((table) => resyncProxy(table.proxy, force));
}

export async function planProxyAdd(
  cluster: Cluster,
  topology: Topology,
  address: string,
  force = false,
): Promise<Change[]> {
  const model = await readProxyModel(address, cluster.settings.timeoutMs).catch((error: unknown) => {
    if (!hasCode(error, 'proxy-unreachable')) throw error;
    throw error.withHint('check that it runs, and that this is its admin_addr, not the proxy_addr that clients use');
  });
  const known = topology.proxies.find((proxy) => proxy.token === model.token && proxy.start_time === model.start_time);
  if (known !== undefined) return planResyncs(cluster, topology, ALL_SLOTS, [known], force);
  // It may be serving already, from a table that is newer than the metadata.
  const proxies = [...topology.proxies.filter(({ admin_addr }) => admin_addr !== model.admin_addr), model];
  if (model.product_name === topology.product) await refuseHidingKeys(cluster, { ...topology, proxies }, { force });
  return [{ kind: 'add-proxy', address, ...(force && { force }) }];
}

/** Proxies that answer come first, so that a dead or hung one does not keep the others locked. */
export async function planProxyResync(
  cluster: Cluster,
  topology: Topology,
  name?: string,
  force = false,
): Promise<Change[]> {
  const named = name === undefined ? undefined : await findProxy(cluster, topology, name);
  if (name !== undefined && named === undefined) {
    throw refused('proxy-missing', describeMissingProxy(name), { hint: 'codis-admin proxy list' });
  }
  const tables = await readPromptTables(cluster.remotes, topology);
  await refuseHidingKeys(cluster, topology, { tables, force });
  const isLate = (proxy: Proxy): number => Number(!tables.some((table) => table.proxy === proxy));
  return (named ? [named] : topology.proxies.toSorted((a, b) => isLate(a) - isLate(b))).map((proxy) =>
    resyncProxy(proxy, force),
  );
}

export async function planProxyRemove(
  context: Context,
  topology: Topology,
  name: string,
  force: boolean,
): Promise<Change[]> {
  const proxy = await findProxy(context, topology, name);
  if (proxy === undefined) return [];
  // A proxy that is only busy still takes the shutdown, once it can.
  const answers = (): Promise<boolean> =>
    context.remotes
      .proxy(proxy)
      .stats()
      .then(
        () => true,
        (error: unknown) => error instanceof BusyProxyError,
      );
  const unreachable = force && !(await answers());
  return [
    { kind: 'remove-proxy', address: proxy.admin_addr, token: proxy.token, force, ...(unreachable && { unreachable }) },
  ];
}

/** A word that is no address, id or token may be a misplaced password, so it is not repeated. */
export function describeMissingProxy(name: string): string {
  return /:\d+$|^\d+$|^[0-9a-f]{32}$/.test(name)
    ? `no proxy ${name} is registered`
    : 'no proxy of that name is registered';
}

/** By token, by id, or by either of its addresses under any name. */
export async function findProxy(
  { settings }: Context,
  { proxies }: Topology,
  name: string,
): Promise<Proxy | undefined> {
  if (!name.includes(':')) return proxies.find(({ token, id }) => name === token || name === String(id));
  const addresses = proxies.flatMap((proxy) => [proxy.admin_addr, proxy.proxy_addr]);
  const address = await matchAddress(name, addresses, settings.timeoutMs);
  return proxies.find((proxy) => address === proxy.admin_addr || address === proxy.proxy_addr);
}

export type ProxyState = 'online' | 'offline' | 'unreachable' | 'wrong-password';

export function proxyState({ remotes }: Context, proxy: Proxy): Promise<ProxyState> {
  return remotes
    .proxy(proxy)
    .stats()
    .then(
      (stats) => (stats.online ? 'online' : 'offline'),
      (error: unknown) => (hasCode(error, 'auth-failed') ? 'wrong-password' : 'unreachable'),
    );
}

/** A proxy can exit before its answer to the shutdown is out. */
export function hasExited(proxy: Proxy, timeoutMs: number): Promise<boolean> {
  return readProxyModel(proxy.admin_addr, timeoutMs).then(
    () => false,
    (error: unknown) => hasCode(error, 'proxy-unreachable') && error.message.includes('ECONNREFUSED'),
  );
}
