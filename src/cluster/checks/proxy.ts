import { checkProxy } from '../../migrate/preflight/proxies.js';
import { CodisError, refused } from '../../model/errors.js';
import { shellWord } from '../../model/shell.js';
import { readProxyModel } from '../../remote/proxy.js';
import type { Checks } from './context.js';

export const proxyChecks: Checks<'add-proxy' | 'remove-proxy'> = {
  async 'add-proxy'({ cluster, topology }, { address }) {
    const proxy = await readProxyModel(address, cluster.settings.timeoutMs);
    if (proxy.product_name !== topology.product) {
      const message = `proxy ${address} serves product ${proxy.product_name}, not ${topology.product}`;
      throw refused('wrong-product', message, { hint: 'set product_name in its proxy.toml, and restart it' });
    }
    // Asked at the address that it advertises, which is the one that every later push will use.
    await checkProxy(cluster, topology, proxy);
  },

  async 'remove-proxy'({ cluster, topology }, { address, token, force }) {
    const proxy = topology.proxies.find((each) => each.token === token);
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
