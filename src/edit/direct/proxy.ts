import { readProxyModel } from '../../clients/proxy.js';
import { messageOf } from '../../model/errors.js';
import { ALL_SLOTS } from '../../model/slots.js';
import type { Proxy, Topology } from '../../model/topology.js';
import type { WriteContext } from '../../routing/write-context.js';
import { hasExited } from '../proxy-plans.js';
import { storeChange } from './context.js';
import type { Steps } from './context.js';

export const proxySteps: Steps<'add-proxy' | 'resync-proxy' | 'remove-proxy'> = {
  async 'add-proxy'(context, { address, force }) {
    const proxy = await readProxyModel(address, context.settings.timeoutMs);
    // Registered before it serves, so that no later move can overlook it.
    await context.writer.update((topology) => withProxy(topology, proxy));
    await resync(context, proxy.token, force);
  },

  'resync-proxy': (context, { token, force }) => resync(context, token, force),

  async 'remove-proxy'(context, change) {
    const proxy = findProxy(context, change.token);
    if (proxy === undefined) return;
    // Stopped before it is forgotten, since it would serve its last routes for ever.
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

async function resync(context: WriteContext, token: string, force = false): Promise<void> {
  const proxy = findProxy(context, token);
  if (proxy === undefined) return;
  await context.router.bringOnline(proxy, force);
  await context.router.verify(ALL_SLOTS, [proxy]);
}

function findProxy({ writer }: WriteContext, token: string): Proxy | undefined {
  return writer.topology.proxies.find((proxy) => proxy.token === token);
}

/** A restarted proxy keeps its token and its id. A record with another token at this address is of a proxy that is gone. */
function withProxy(topology: Topology, model: Proxy): Topology {
  const known = topology.proxies.find(({ token }) => token === model.token);
  const others = topology.proxies.filter((proxy) => proxy !== known && proxy.admin_addr !== model.admin_addr);
  const id = known?.id ?? Math.max(0, ...topology.proxies.map((proxy) => proxy.id)) + 1;
  // Codis writes the id first, and a proxy leaves it out of its own model.
  const proxy = Object.assign({ id }, known, model, { id });
  return { ...topology, proxies: [...others, proxy].sort((a, b) => a.id - b.id) };
}
