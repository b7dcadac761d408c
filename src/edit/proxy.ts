/** Edits of a proxy: their plans, checks and steps. */
import { isDeepStrictEqual } from 'node:util';
import type { Context } from '../clients/context.js';
import { BusyProxyError, readProxyModel } from '../clients/proxy.js';
import { matchAddress } from '../clients/resolve.js';
import { checkProxy } from '../migrate/check-proxies.js';
import type { Change } from '../model/change.js';
import { CodisError, hasCode, messageOf, refused } from '../model/errors.js';
import { shellWord } from '../model/shell.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import type { Proxy, Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { findFailovers, withFailovers } from '../routing/failovers.js';
import { readProxyTable, readResponsiveTables, staleSlots } from '../routing/proxy-tables.js';
import { checkRoutesOf } from '../routing/route-check.js';
import type { WriteContext } from '../routing/write-context.js';
import { storeChange } from './context.js';
import type { CheckContext, Checks, Steps } from './context.js';
import { refuseHidingKeys } from './stale-metadata.js';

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

function resyncProxy({ admin_addr, token }: Proxy, force: boolean): Change {
  return { kind: 'resync-proxy', address: admin_addr, token, ...(force && { force }) };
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
  // The proxy may already be serving, from a table that is newer than the metadata.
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
  const tables = await readResponsiveTables(cluster.remotes, topology);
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

/** A name that is not an address, id or token may be a misplaced password, so it is not echoed. */
export function describeMissingProxy(name: string): string {
  return /:\d+$|^\d+$|^[0-9a-f]{32}$/.test(name)
    ? `no proxy ${name} is registered`
    : 'no proxy of that name is registered';
}

/** Finds a proxy by token, by id, or by either of its addresses under any host name. */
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

/** A proxy can exit before it answers the shutdown request. */
export function hasExited(proxy: Proxy, timeoutMs: number): Promise<boolean> {
  return readProxyModel(proxy.admin_addr, timeoutMs).then(
    () => false,
    (error: unknown) => hasCode(error, 'proxy-unreachable') && error.message.includes('ECONNREFUSED'),
  );
}

export const proxyChecks: Checks<'add-proxy' | 'resync-proxy' | 'remove-proxy'> = {
  async 'add-proxy'(context, { address, force }) {
    const { cluster, topology } = context;
    const proxy = await readProxyModel(address, cluster.settings.timeoutMs);
    if (proxy.product_name !== topology.product) {
      const message = `proxy ${address} serves product ${proxy.product_name}, not ${topology.product}`;
      throw refused('wrong-product', message, { hint: 'set product_name in its proxy.toml, and restart it' });
    }
    // Asked at the address that it advertises, which is the one that every later push will use.
    await checkProxy(cluster, topology, proxy).catch(async (error: unknown) => {
      if (!hasCode(error, 'proxy-unreachable') || proxy.admin_addr === address) throw error;
      throw await misadvertised(address, proxy, error, cluster.settings.timeoutMs);
    });
    await checkBringingOnline(context, proxy, force);
  },

  async 'resync-proxy'(context, { token, force }) {
    const proxy = context.topology.proxies.find((each) => each.token === token);
    if (proxy !== undefined) await checkBringingOnline(context, proxy, force);
  },

  async 'remove-proxy'({ cluster, topology }, { address, token, force, unreachable }) {
    const proxy = topology.proxies.find((each) => each.token === token);
    if (unreachable)
      cluster.report.warn(`proxy ${address} is unreachable; if it still runs, stop it: its routes will go stale`);
    if (force || proxy === undefined) return;
    try {
      await cluster.remotes.proxy(proxy).stats();
    } catch (error) {
      if (!(error instanceof CodisError)) throw error;
      throw new CodisError(error.kind, error.code, `${error.message}; if it still runs, it would keep stale routes`, {
        hint: `make sure that it is stopped, then: codis-admin proxy remove ${shellWord(address)} --force`,
      });
    }
  },
};

/** Skips slots that the plan changes first, since their keys have not moved yet. */
export function checkBringingOnline(
  { cluster, topology, actual }: CheckContext,
  proxy: Proxy,
  force = false,
): Promise<void> {
  const slots = ALL_SLOTS.filter((id) => isDeepStrictEqual(topology.slots[id], actual.slots[id]));
  return checkRoutesOf(cluster, proxy, { topology, slots, force, readAgain: () => cluster.read() });
}

/** For a proxy that answered at `address`, and does not at the admin address that it advertises. */
async function misadvertised(address: string, proxy: Proxy, cause: CodisError, timeoutMs: number): Promise<CodisError> {
  const { admin_addr: admin, proxy_addr: clients } = proxy;
  const atClientAddress = await readProxyModel(clients, timeoutMs).catch(() => undefined);
  if (atClientAddress?.token === proxy.token) {
    const message = `proxy ${address} has --host-admin and --host-proxy swapped: its admin API is at ${clients}, not ${admin}`;
    const hint = `restart it with --host-admin=${shellWord(clients)} --host-proxy=${shellWord(admin)}`;
    return new CodisError(cause.kind, cause.code, message, { hint, cause });
  }
  const message = `proxy ${address} advertises another admin address, which every push would use, and ${cause.message}`;
  const hint = `restart it with --host-admin=${shellWord(address)}`;
  return new CodisError(cause.kind, cause.code, message, { hint, cause });
}

export const proxySteps: Steps<'add-proxy' | 'resync-proxy' | 'remove-proxy'> = {
  async 'add-proxy'(context, { address, force }) {
    const proxy = await readProxyModel(address, context.settings.timeoutMs);
    // Registered before it serves, so that no later move can overlook it.
    await context.writer.update((topology) => withProxy(topology, proxy));
    await bringOnline(context, proxy.token, force);
  },

  'resync-proxy': (context, { token, force }) => bringOnline(context, token, force),

  async 'remove-proxy'(context, change) {
    const proxy = registeredProxy(context, change.token);
    if (proxy === undefined) return;
    // Stop it before removing its record, or it would serve its last routes for ever.
    await context.writer.confirmLock();
    try {
      if (!change.unreachable) await context.remotes.proxy(proxy).shutDown();
    } catch (error) {
      if (!change.force && !(await hasExited(proxy, context.settings.timeoutMs))) throw error;
      if (change.force) context.report.warn(`${messageOf(error)}; if it still runs, stop it: its routes will go stale`);
    }
    await storeChange(context, change);
  },
};

async function bringOnline(context: WriteContext, token: string, force = false): Promise<void> {
  const proxy = registeredProxy(context, token);
  if (proxy === undefined) return;
  await context.router.bringOnline(proxy, force);
  await context.router.verify(ALL_SLOTS, [proxy]);
}

function registeredProxy({ writer }: WriteContext, token: string): Proxy | undefined {
  return writer.topology.proxies.find((proxy) => proxy.token === token);
}

/**
 * A restarted proxy keeps its token and its id. A record with another token at this address is of a proxy that
 * is gone.
 */
function withProxy(topology: Topology, model: Proxy): Topology {
  const known = topology.proxies.find(({ token }) => token === model.token);
  const others = topology.proxies.filter((proxy) => proxy !== known && proxy.admin_addr !== model.admin_addr);
  const id = known?.id ?? Math.max(0, ...topology.proxies.map((proxy) => proxy.id)) + 1;
  // Codis writes the id first, and a proxy leaves it out of its own model.
  const proxy = Object.assign({ id }, known, model, { id });
  return { ...topology, proxies: [...others, proxy].sort((a, b) => a.id - b.id) };
}
