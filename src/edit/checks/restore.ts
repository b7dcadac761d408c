import { refuseRetired } from '../../model/cutover.js';
import { CodisError, refused } from '../../model/errors.js';
import type { Reporter } from '../../model/progress.js';
import { NEWER_FORMAT } from '../../model/records.js';
import type { Topology } from '../../model/topology.js';
import type { Backend } from '../../product/backend.js';
import type { Checks } from './context.js';

export const restoreChecks: Checks<'restore-metadata' | 'rebuild-metadata'> = {
  async 'restore-metadata'({ cluster, via, topology }, { product, dump }) {
    const { report } = cluster;
    refuseDashboard(via, product);
    refuseRetired(await (await cluster.records())?.readRetirement(), dump);
    checkCorruptNodes(report, topology);
    const stranger = dump.proxies.find(({ product_name }) => product_name !== product);
    if (stranger !== undefined) {
      const { admin_addr, product_name } = stranger;
      report.warn(`proxy ${admin_addr} belongs to product ${product_name}, and will take no routes from ${product}`);
    }
    if (dump.journal.copies.length > 0 || dump.slots.some(({ action }) => action.state !== undefined)) {
      report.warn('the dump was taken during a move: run codis-admin check --deep before slot-migrate --resume');
    }
  },

  async 'rebuild-metadata'({ cluster, topology }, { dump }) {
    refuseRetired(await (await cluster.records())?.readRetirement(), dump);
    checkCorruptNodes(cluster.report, topology);
  },
};

export function refuseDashboard(via: Backend['via'], product: string): void {
  if (via !== 'dashboard') return;
  const message = `a dashboard holds the lock of product ${product}, and would overwrite the new metadata`;
  throw new CodisError('locked', 'locked', message, { hint: 'stop it, then run the command on its coordinator' });
}

function checkCorruptNodes(report: Reporter, { corrupt }: Topology): void {
  for (const { path, reason } of corrupt) {
    // Such a node is not broken, and may be the only record of something that we cannot know of.
    if (reason.startsWith(NEWER_FORMAT)) {
      throw refused('corrupt-node', `${path} is not replaced: ${reason}`, { hint: 'upgrade codis-admin' });
    }
    report.warn(`${path} is corrupt, and is replaced: ${reason}`);
  }
}
