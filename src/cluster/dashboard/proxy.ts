import { hasCode, messageOf } from '../../model/errors.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { readProxyModel } from '../../remote/proxy.js';
import { hasExited } from '../planners/proxies.js';
import { readTopology, routerFor } from './context.js';
import type { DashboardContext, Steps } from './context.js';
import { slotsAtRest } from './routes.js';

export const proxySteps: Steps<'add-proxy' | 'resync-proxy' | 'remove-proxy'> = {
  async 'add-proxy'(context, { address }) {
    const { token, admin_addr } = await readProxyModel(address, context.settings.timeoutMs);
    // Unlike `create`, this also takes a proxy that has restarted.
    await context.api.put('proxy/online', [admin_addr]);
    // A record with another token at this address is of a proxy that is gone, and would fail every push.
    for (const old of (await readTopology(context)).proxies) {
      if (old.admin_addr === admin_addr && old.token !== token)
        await context.api.put('proxy/remove', [old.token, true]);
    }
    await verifyProxy(context, token);
  },

  async 'resync-proxy'(context, { token }) {
    await context.api.put('proxy/reinit', [token]);
    await verifyProxy(context, token);
  },

  async 'remove-proxy'(context, { token, force }) {
    const { api, report, settings } = context;
    const proxy = (await readTopology(context)).proxies.find((each) => each.token === token);
    if (proxy === undefined) return;
    try {
      await api.put('proxy/remove', [token, force]);
    } catch (error) {
      if (!hasCode(error, 'dashboard-error') || !(await hasExited(proxy, settings.timeoutMs))) throw error;
      report.detail(messageOf(error));
      await api.put('proxy/remove', [token, true]);
    }
  },
};

async function verifyProxy(context: DashboardContext, token: string): Promise<void> {
  const topology = await readTopology(context);
  const proxies = topology.proxies.filter((proxy) => proxy.token === token);
  await routerFor(context, topology).verify(slotsAtRest(topology, ALL_SLOTS), proxies);
}
