import { parseAddress } from '../../model/address.js';
import { sum } from '../../model/quantities.js';
import { requireMaster, slotOf, slotsOwnedBy, withSlots } from '../../model/topology.js';
import type { Mover } from '../mover.js';
import { isUnstarted } from '../slot-states.js';
import { abortCopy, refuseUnsafeAbort } from './abort.js';
import { refuseUnfitStock } from './checks.js';
import { migrateCommand } from './copier.js';
import { withCopy } from './journal.js';
import { moveBetweenStockServers } from './move.js';

/** Onto a stock Redis or Valkey server: copy while the source serves, then switch. */
export const stockMover: Mover = {
  check: (context, pair) => Promise.resolve(refuseUnfitStock(context, pair)),

  sendCommand({ settings: { auth, user } }, { target }, key, waitMs) {
    const { host, port } = parseAddress(target.address);
    return migrateCommand([host, port], { database: 0, waitMs, auth, user }, [key]);
  },

  // To count would take a scan of its own, so the keys are taken to be spread evenly.
  async countKeys({ remotes, writer: { topology } }, { source, slots }) {
    const { keyspace } = await remotes.info(requireMaster(topology, source), 'keyspace');
    const share = slots.length / Math.max(slots.length, slotsOwnedBy(topology, source).length);
    return Math.round(sum(keyspace.values()) * share);
  },

  journal(topology, { source, target, slots }) {
    // A dashboard queued these, and would break the slots if it began them.
    const queued = slots.filter((slot) => isUnstarted(slotOf(topology, slot)));
    const unqueued = withSlots(topology, queued, (slot) => ({ ...slot, action: {} }));
    return withCopy(unqueued, { source, target, slots });
  },

  bundle: (jobs) => jobs.map((job) => [job]),

  async run(context, jobs) {
    for (const job of jobs) await moveBetweenStockServers(context, job, job.started);
  },

  checkAbort: refuseUnsafeAbort,

  abort: abortCopy,
};
