/** Edits of a whole product (create, remove, restore, rebuild): their checks and steps. */
import type { ChangeOf } from '../model/change.js';
import { refuseRetired } from '../model/cutover.js';
import { CodisError, refused } from '../model/errors.js';
import type { Reporter } from '../model/progress.js';
import { counted, sum } from '../model/quantities.js';
import { NEWER_FORMAT } from '../model/records.js';
import { withJournal } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import type { Backend } from '../product/backend.js';
import { keyCount } from '../replication/links.js';
import { storeChange } from './context.js';
import type { Checks, StepContext, Steps } from './context.js';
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

export const restoreChecks: Checks<'restore-metadata' | 'rebuild-metadata'> = {
  async 'restore-metadata'({ cluster, via, topology }, { product, dump }) {
    const { report } = cluster;
    refuseDashboard(via, product);
    refuseRetired(await (await cluster.records())?.readRetirement(), dump);
    checkCorruptNodes(report, topology);
    const foreignProxy = dump.proxies.find(({ product_name }) => product_name !== product);
    if (foreignProxy !== undefined) {
      const { admin_addr, product_name } = foreignProxy;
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
    // A node in a newer format is not corrupt, and may hold data that this release cannot see.
    if (reason.startsWith(NEWER_FORMAT)) {
      throw refused('corrupt-node', `${path} is not replaced: ${reason}`, { hint: 'upgrade codis-admin' });
    }
    report.warn(`${path} is corrupt, and is replaced: ${reason}`);
  }
}

export const productSteps: Steps<'create-product' | 'remove-product' | 'restore-metadata' | 'rebuild-metadata'> = {
  'create-product': ({ writer }) => writer.create(),
  'remove-product': ({ writer }) => writer.removeProduct(),
  'restore-metadata': replaceMetadata,
  'rebuild-metadata': replaceMetadata,
};

async function replaceMetadata(
  context: StepContext,
  change: ChangeOf<'restore-metadata' | 'rebuild-metadata'>,
): Promise<void> {
  const { writer } = context;
  // Siblings first: a rerun looks only at Codis's own records to see whether anything is left to do.
  await writer.addSiblings(change.dump.siblings);
  // Clear the old journal before replacing the slots that it refers to.
  await writer.removeCorrupt('journal');
  await writer.update((topology) => withJournal(topology, { copies: [] }));
  await storeChange(context, change);
  // Last: while a corrupt node remains, no other command can push routes from half-restored metadata.
  await writer.removeCorrupt('all');
  await writer.create();
}
