import { asNumber } from '../../clients/redis.js';
import { takeCensus, totalOver } from '../../keyspace/census.js';
import { sum } from '../../model/quantities.js';
import { requireMaster, slotOf, slotsOwnedBy, withSlots } from '../../model/topology.js';
import type { Mover } from '../mover.js';
import { isUnstarted } from '../slot-states.js';
import { checkCopyPair } from './checks.js';
import { unswitchedSlots, withCopy } from './journal.js';

/** Copy while the source serves, compare, switch, and purge. */
export const copyMover: Mover = {
  check: checkCopyPair,

  sendHint: 'allow DUMP on the source and RESTORE on the target',

  async sendKey({ remotes }, { source, target }, key) {
    const [from, to] = await Promise.all([remotes.server(source.address), remotes.server(target.address)]);
    const [dump, ttl] = await Promise.all([from.call(['DUMP', key]), from.call(['PTTL', key])]);
    if (Buffer.isBuffer(dump)) await to.call(['RESTORE', key, Math.max(1, asNumber(ttl)), dump, 'REPLACE']);
  },

  async countKeys(context, move) {
    const { topology } = context.writer;
    const { address, keyspace, flavour } = await context.remotes.inspect(requireMaster(topology, move.source));
    if (flavour === 'codis')
      return totalOver((await takeCensus(context, address)).keys, unswitchedSlots(topology, move));
    // To count would take a scan of its own, so the keys are taken to be spread evenly.
    const held = Math.max(move.slots.length, slotsOwnedBy(topology, move.source).length);
    return Math.round((sum(keyspace.values()) * unswitchedSlots(topology, move).length) / held);
  },

  journal(topology, { source, target, slots }) {
    // A dashboard queued these, and would break the slots if it began them.
    const queued = slots.filter((slot) => isUnstarted(slotOf(topology, slot)));
    const unqueued = withSlots(topology, queued, (slot) => ({ ...slot, action: {} }));
    const returning = queued.filter((slot) => slotOf(topology, slot).action.return_trip);
    return withCopy(withCopy(unqueued, { source, target, slots: returning, return_trip: true }), {
      source,
      target,
      slots,
    });
  },

  // One scan of a source serves all its targets.
  bundle: (jobs) =>
    [...new Set(jobs.map(({ source }) => source))].map((group) => jobs.filter(({ source }) => source === group)),

  // The copy engine is loaded on use, since every edit loads this file.
  run: async (context, jobs) => (await import('./move.js')).moveByCopy(context, jobs),

  checkAbort: async (context, move) => (await import('./abort.js')).refuseUnsafeAbort(context, move),

  abort: async (context, move, force) => (await import('./abort.js')).abortCopy(context, move, force),
};
