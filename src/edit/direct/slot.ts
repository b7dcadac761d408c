import { abortMoves } from '../../migrate/abort.js';
import { refuseStrandedKeys } from '../../migrate/assign.js';
import { withPromotionHint } from '../../migrate/check-master.js';
import { moveSlots } from '../../migrate/move.js';
import { hasCode } from '../../model/errors.js';
import { slotsOfMoves, withoutCopies } from '../../model/moves.js';
import { isSplit } from '../../model/routes.js';
import { formatSlots } from '../../model/slots.js';
import { slotOf, UNASSIGNED } from '../../model/topology.js';
import { storeChange } from './context.js';
import type { Steps } from './context.js';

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
    // Locked, no two proxies can write one slot to different groups, and an empty slot stays empty.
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
