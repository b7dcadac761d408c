import { isDeepStrictEqual } from 'node:util';
import { readProxyModel } from '../../clients/proxy.js';
import { checkProxy } from '../../migrate/check-proxies.js';
import { CodisError, hasCode, refused } from '../../model/errors.js';
import { shellWord } from '../../model/shell.js';
import { ALL_SLOTS } from '../../model/slots.js';
import type { Proxy } from '../../model/topology.js';
import { checkRoutesOf } from '../../routing/route-check.js';
import type { CheckContext, Checks } from './context.js';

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

/** The keys of slots that the plan changes first are not yet where they will be. */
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
