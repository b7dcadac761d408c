import { expect, test } from 'vitest';
import { refuseStaleJournal } from '../../src/migrate/check-proxies.js';
import { emptyTopology, withSlots } from '../../src/model/topology.js';

const route = (group: number, from?: number, locked = false) => ({
  ...{ id: 0, locked, backend_addr: `server:${group}`, backend_addr_group_id: group },
  ...(from && { migrate_from: `server:${from}`, migrate_from_group_id: from }),
});

test.for([
  ['pending', 'on its source', route(1), true],
  ['preparing', 'locked for the split', route(2, 1, true), true],
  ['migrating', 'split', route(2, 1), true],
  ['finished', 'still split', route(2, 1), true],
  ['finished', 'locked on its source', route(1, undefined, true), true],
  ['pending', 'on its target', route(2), false],
  ['pending', 'locked on its target', route(2, undefined, true), false],
  ['pending', 'split on its way back', route(1, 2), false],
  ['preparing', 'split and open', route(2, 1), false],
  ['migrating', 'split on its way back', route(1, 2), false],
  ['migrating', 'on a third group', route(3), false],
  ['finished', 'on its source', route(1), false],
  ['finished', 'locked for a new split', route(2, 1, true), false],
  ['migrating', 'locked as it turns round', route(1, 2, true), true],
] as const)('a journal that says %s of a slot that a proxy has %s', ([state, , seen, isExplained]) => {
  const action = { state, target_id: 2, return_trip: true };
  const topology = withSlots(emptyTopology('p'), [0], () => ({ id: 0, group_id: 1, action }));
  const tables: any = [{ proxy: { admin_addr: 'proxy:1' }, stats: { online: true }, routes: [seen] }];
  const check = expect(() => refuseStaleJournal(topology, tables));
  (isExplained ? check.not : check).toThrow(/does not explain/);
});
