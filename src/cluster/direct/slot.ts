import { abortMoves } from '../../migrate/abort.js';
import { refuseStrandedKeys } from '../../migrate/assign.js';
import { moveSlots } from '../../migrate/move.js';
import { withoutCopies } from '../../model/moves.js';
import { slotOf, UNASSIGNED } from '../../model/topology.js';
import { storeChange } from './context.js';
import type { Steps } from './context.js';

export const slotSteps: Steps<'assign-slots' | 'move-slots' | 'abort-moves'> = {
  'move-slots': (context, { moves }) => moveSlots(context, moves),

  'abort-moves': (context, { moves, force }) => abortMoves(context, moves, force),

  async 'assign-slots'(context, change) {
    const { writer, router } = context;
    const served = change.slots.filter((slot) => slotOf(writer.topology, slot).group_id !== UNASSIGNED);
    // Locked, no two proxies can write one slot to different groups, and an empty slot stays empty.
    await router.whileLocked(served, async () => {
      if (!change.force && writer.topology.proxies.length > 0) {
        await refuseStrandedKeys(context, writer.topology, { group: change.group, slots: served });
      }
      // The journal goes first: an entry that outlived a forced assignment would have a resume delete live keys.
      await writer.update((topology) => withoutCopies(topology, change.slots));
      await storeChange(context, change);
    });
    await router.push(change.slots);
    await router.verify(change.slots);
  },
};
