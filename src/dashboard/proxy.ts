/** Edits of a proxy through a dashboard: their checks and steps. */
import { SERVE_OWNER } from '../clients/dashboard.js';
import { readProxyModel } from '../clients/proxy.js';
import { hasExited, proxyState } from '../edit/proxy.js';
import { failed, hasCode, messageOf } from '../model/errors.js';
import { ALL_SLOTS } from '../model/slots.js';
import type { Proxy, Topology } from '../model/topology.js';
import { refuseFailovers } from '../routing/failovers.js';
import { editMetadata, readTopology, routerFor } from './context.js';
import type { CheckContext, Checks, DashboardContext, Steps } from './context.js';
import { confirmRoutes, idleSlots, tryPush } from './routes.js';
import { confirmProxySentinels } from './sentinel.js';

export const proxyChecks: Checks<'add-proxy' | 'resync-proxy'> = {
  // A dashboard pushes the master that it has recorded, which would undo a failover.
  'add-proxy': refuseAnyFailover,
  'resync-proxy': refuseAnyFailover,
};

function refuseAnyFailover({ remotes, topology }: CheckContext): Promise<void> {
  const groups = topology.groups.map(({ id }) => id);
  return refuseFailovers(remotes, topology, groups);
}

export const proxySteps: Steps<'add-proxy' | 'resync-proxy' | 'remove-proxy'> = {
  async 'add-proxy'(context, { address }) {
    const { api, remotes, settings } = context;
    const { token, admin_addr } = await remotes.retrying(() => readProxyModel(address, settings.timeoutMs));
    // Unlike `create`, this also takes a proxy that has restarted.
    const failure = await tryPush(context, () => api.put('proxy/online', [admin_addr]));
    await confirmServing(context, token, failure);
    // A record with another token at this address is of a proxy that is gone, and would fail every push.
    for (const old of (await readTopology(context)).proxies) {
      if (old.admin_addr === admin_addr && old.token !== token) await forget(context, old.token, true);
    }
  },

  async 'resync-proxy'(context, { token }) {
    await confirmServing(context, token, await tryPush(context, () => context.api.put('proxy/reinit', [token])));
  },

  async 'remove-proxy'(context, { token, force, unreachable }) {
    const proxy = findProxy(await readTopology(context), token);
    if (proxy === undefined) return;
    // Forced, a dashboard forgets a proxy that it could not stop, and that would serve its last routes for ever.
    if (!unreachable) {
      try {
        await forget(context, token, false);
        if ((await proxyState(context, proxy)) !== 'online') return;
      } catch (error) {
        if (!hasCode(error, 'dashboard-error')) throw error;
        context.report.detail(messageOf(error));
      }
      await stopProxy(context, proxy, force);
    }
    await forget(context, token, true);
  },
};

export async function stopProxy(
  { remotes, report, settings }: DashboardContext,
  proxy: Proxy,
  force: boolean,
): Promise<void> {
  await remotes
    .retrying(() => remotes.proxy(proxy).shutDown())
    .catch(async (error: unknown) => {
      if (await hasExited(proxy, settings.timeoutMs)) return;
      if (!force) throw error;
      report.warn(`${messageOf(error)}; if it still runs, stop it: its routes will go stale`);
    });
}

function findProxy({ proxies }: Topology, token: string): Proxy | undefined {
  return proxies.find((proxy) => proxy.token === token);
}

async function forget(context: DashboardContext, token: string, force: boolean): Promise<void> {
  const isGone = (topology: Topology): boolean => findProxy(topology, token) === undefined;
  await editMetadata(context, isGone, () => context.api.put('proxy/remove', [token, force]));
}

/**
 * Reads back that the proxy is online, with its routes and its sentinels. `failure` is the dashboard's, if it
 * had one.
 */
export async function confirmServing(context: DashboardContext, token: string, failure?: string): Promise<void> {
  const { api, remotes, report } = context;
  const topology = await readTopology(context);
  const proxy = findProxy(topology, token);
  const error = failed('dashboard-error', failure ?? `dashboard ${api.peer.address} has not brought the proxy online`, {
    hint: 'once the dashboard reaches the proxy, run the command again',
  });
  if (proxy === undefined) throw error;
  const isOnline = async (): Promise<boolean> => (await remotes.retrying(() => remotes.proxy(proxy).stats())).online;
  // Only the dashboard can route a slot that it is moving, and `serve` pushes only under the product's lock.
  const isOursToPush = idleSlots(topology, ALL_SLOTS).length === ALL_SLOTS.length && api.model.owner !== SERVE_OWNER;
  if (failure !== undefined && !isOursToPush) throw error;
  if (!(await isOnline())) {
    if (isOursToPush) await remotes.retrying(() => routerFor(context, topology).bringOnline(proxy));
    if (!(await isOnline())) throw error;
  }
  await confirmRoutes(context, await readTopology(context), ALL_SLOTS, [proxy]);
  await confirmProxySentinels(context, topology, proxy);
  if (failure !== undefined) report.warn(`${failure}; proxy ${proxy.admin_addr} was set up directly`);
}
