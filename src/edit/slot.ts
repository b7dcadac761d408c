/** Edits of slots (assign, move, abort): their checks and steps. */
import { isDeepStrictEqual } from 'node:util';
import { abortMoves, checkAbort } from '../migrate/abort.js';
import { refuseStrandedKeys, warnOfHiddenKeys } from '../migrate/assign.js';
import { checkMaster, withPromotionHint } from '../migrate/check-master.js';
import { checkMove } from '../migrate/check-move.js';
import { checkProxies } from '../migrate/check-proxies.js';
import { moveSlots } from '../migrate/move.js';
import { describeSlots } from '../model/change.js';
import { hasCode, refused } from '../model/errors.js';
import { slotsOfMoves, unfinishedSlots, withoutCopies } from '../model/moves.js';
import { isSplit } from '../model/routes.js';
import { formatSlots } from '../model/slots.js';
import { slotOf, UNASSIGNED } from '../model/topology.js';
import { refuseFailovers } from '../routing/failovers.js';
import { storeChange } from './context.js';
import type { Checks, Steps } from './context.js';
import { checkBringingOnline } from './proxy.js';

export const slotChecks: Checks<'assign-slots' | 'move-slots' | 'abort-moves'> = {
  async 'move-slots'(context, { moves }) {
    const { cluster, topology, actual, via, pacing } = context;
    const advertised = (await cluster.store?.readJodis(topology.product)) ?? [];
    const isOutdated = async (): Promise<boolean> =>
      !isDeepStrictEqual(unfinishedSlots(await cluster.read()), unfinishedSlots(actual));
    const viaDashboard = via === 'dashboard';
    await checkMove(cluster, { moves, topology, actual, advertised, pacing, viaDashboard, isOutdated });
    // A move brings restarted proxies online.
    for (const proxy of topology.proxies) await checkBringingOnline(context, proxy);
  },

  'abort-moves'({ cluster: { settings, remotes, report, signal }, topology, via, pacing }, { moves, force }) {
    const viaDashboard = via === 'dashboard';
    return checkAbort({ settings, remotes, report, signal, topology, pacing, viaDashboard }, moves, force);
  },

  async 'assign-slots'({ cluster, topology }, change) {
    if (change.group !== UNASSIGNED) {
      await refuseFailovers(cluster.remotes, topology, [change.group]);
      await checkMaster(cluster, topology, change.group);
    }
    await checkProxies(cluster, topology);
    if (change.force) return warnOfHiddenKeys(cluster, topology, change);
    const moving = unfinishedSlots(topology)
      .map(({ slot }) => slot)
      .filter((slot) => change.slots.includes(slot));
    if (moving.length > 0) {
      throw refused('move-unfinished', `the move of ${describeSlots(moving)} is unfinished`, {
        hint: 'codis-admin slot-migrate --resume, or --abort',
      });
    }
    const owners = change.slots.map((slot) => slotOf(topology, slot).group_id);
    await refuseFailovers(cluster.remotes, topology, owners);
    await refuseStrandedKeys(cluster, topology, change);
  },
};

export const slotSteps: Steps<'assign-slots' | 'move-slots' | 'abort-moves'> = {
  'move-slots': (context, { moves }) =>
    moveSlots(context, moves).catch((error: unknown) => {
      throw withPromotionHint(error, context.writer.topology);
    }),

  'abort-moves': (context, { moves, force }) =>
    abortMoves(context, moves, force).catch((error: unknown) => {
      // A split slot needs both of its servers, whichever way it goes.
      const split = slotsOfMoves(moves).filter((slot) => isSplit(slotOf(context.writer.topology, slot)));
      if (!hasCode(error, 'server-unreachable') || split.length === 0) throw error;
      throw error.withHint(
        'start it and run the command again; or replace it: codis-admin server promote ADDR --force; ' +
          `or give up its keys: codis-admin slot-init --slots ${formatSlots(split)} --group GID --force`,
      );
    }),

  async 'assign-slots'(context, change) {
    const { writer, router } = context;
    const served = change.slots.filter((slot) => slotOf(writer.topology, slot).group_id !== UNASSIGNED);
    const unserved = change.slots.filter((slot) => slotOf(writer.topology, slot).group_id === UNASSIGNED);
    // While the slots are locked, no two proxies can write one slot to different groups, and an empty slot stays
    // empty.
    await router.whileLocked(served, async () => {
      if (!change.force && writer.topology.proxies.length > 0) {
        await refuseStrandedKeys(context, writer.topology, { group: change.group, slots: served });
      }
      // The journal goes first: an entry that outlived a forced assignment would have a resume delete live keys.
      await writer.update((topology) => withoutCopies(topology, change.slots));
      await storeChange(context, change);
    });
    await router.push(unserved);
    await router.verify(change.slots);
  },
};
