/** Finds proxies, and plans what brings them in line with the metadata. */
import type { Context } from '../../live/context.js';
import { findFailovers, withFailovers } from '../../live/failovers.js';
import { readProxyTable, staleSlots } from '../../live/proxy-tables.js';
import type { Change } from '../../model/change.js';
import { hasCode, refused } from '../../model/errors.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import type { Proxy, Topology } from '../../model/topology.js';
import { readProxyModel } from '../../remote/proxy.js';
import { matchAddress } from '../../remote/resolve.js';

function resyncProxy({ admin_addr, token }: Proxy): Change {
  return { kind: 'resync-proxy', address: admin_addr, token };
}

/**
 * A resync for each proxy that is offline, or routes these slots otherwise than the metadata says. A command whose
 * result is already stored plans these, since an earlier run may have died between storing and pushing.
 */
export async function planResyncs(
  { remotes }: Context,
  recorded: Topology,
  slots: readonly number[],
  proxies = recorded.proxies,
): Promise<Change[]> {
  const topology = withFailovers(recorded, await findFailovers(remotes, recorded));
  const tables = await allEnded(proxies.map((proxy) => readProxyTable(remotes, topology, proxy)));
  return tables
    .filter((table) => !table.stats.online || staleSlots(topology, table, slots).length > 0)
    .map((table) => resyncProxy(table.proxy));
}

export async function planProxyAdd(context: Context, topology: Topology, address: string): Promise<Change[]> {
  const { token, start_time } = await readProxyModel(address, context.settings.timeoutMs).catch((error: unknown) => {
    if (!hasCode(error, 'proxy-unreachable')) throw error;
    throw error.withHint('check that it runs, and that this is its admin_addr, not the proxy_addr that clients use');
  });
  const known = topology.proxies.find((proxy) => proxy.token === token && proxy.start_time === start_time);
  return known ? planResyncs(context, topology, ALL_SLOTS, [known]) : [{ kind: 'add-proxy', address }];
}

/** Proxies that answer come first, so that a dead one does not keep the others locked. */
export async function planProxyResync(context: Context, topology: Topology, name?: string): Promise<Change[]> {
  if (name !== undefined) {
    const proxy = await findProxy(context, topology, name);
    if (proxy !== undefined) return [resyncProxy(proxy)];
    throw refused('proxy-missing', `no proxy ${name} is registered`, { hint: 'codis-admin proxy list' });
  }
  const states = await Promise.all(topology.proxies.map((proxy) => proxyState(context, proxy)));
  const answers = (index: number): boolean => states[index] === 'online' || states[index] === 'offline';
  const { proxies } = topology;
  return [...proxies.filter((_, index) => answers(index)), ...proxies.filter((_, index) => !answers(index))].map(
    resyncProxy,
  );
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
