import { CodisError } from '../../model/errors.js';
import type { Checks } from './context.js';

export const restoreChecks: Checks<'restore-metadata'> = {
  'restore-metadata'({ cluster: { report }, via }, { product, dump }) {
    if (via === 'dashboard') {
      const message = `a dashboard holds the lock of product ${product}, and has no way to take a dump`;
      throw new CodisError('locked', 'locked', message, {
        hint: 'stop it, then restore straight into the coordinator',
      });
    }
    const stranger = dump.proxies.find(({ product_name }) => product_name !== product);
    if (stranger !== undefined) {
      const { admin_addr, product_name } = stranger;
      report.warn(`proxy ${admin_addr} belongs to product ${product_name}, and will take no routes from ${product}`);
    }
    if (dump.journal.copies.length > 0 || dump.slots.some(({ action }) => action.state !== undefined)) {
      report.warn('the dump was taken during a move: run codis-admin check --deep before slot-migrate --resume');
    }
  },
};
