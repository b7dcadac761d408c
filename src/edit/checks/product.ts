import { refused } from '../../model/errors.js';
import { counted, sum } from '../../model/quantities.js';
import { keyCount } from '../../replication/links.js';
import type { Checks } from './context.js';
import { keysOnMaster } from './group.js';

export const productChecks: Checks<'remove-product'> = {
  async 'remove-product'({ cluster, topology }, { product, force }) {
    if (force) {
      const keys = await Promise.all(topology.groups.map((group) => keysOnMaster(cluster, group)));
      if (sum(keys) === 0) return;
      const rebuild = 'codis-admin config rebuild can work it out again';
      return cluster.report.warn(
        `the servers keep ${counted(sum(keys), 'key')}, which only this metadata locates; ${rebuild}`,
      );
    }
    const hint = `to forget the product all the same: codis-admin product remove ${product} --force`;
    if (topology.proxies.length > 0) {
      const message = `product ${product} still has ${counted(topology.proxies.length, 'proxy', 'proxies')}`;
      throw refused('product-in-use', message, { hint: `codis-admin proxy remove ADDR; or, ${hint}` });
    }
    for (const master of topology.groups.flatMap((group) => group.servers.slice(0, 1))) {
      const keys = keyCount(await cluster.remotes.info(master.server, 'keyspace'));
      if (keys === 0) continue;
      const message = `server ${master.server} holds ${counted(keys, 'key')}, which only this metadata can locate`;
      throw refused('product-in-use', message, { hint });
    }
  },
};
