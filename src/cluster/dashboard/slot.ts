import { refuseStrandedKeys } from '../../migrate/assign.js';
import { slotOf, UNASSIGNED } from '../../model/topology.js';
import { readTopology, routerFor } from './context.js';
import type { Steps } from './context.js';
import { resyncGroup, slotsAtRest } from './routes.js';
import { whileLocked } from './locking.js';

export const slotSteps: Steps<'assign-slots'> = {
  async 'assign-slots'(context, { group, slots, force }) {
    const topology = await readTopology(context);
    const served = slotsAtRest(topology, slots).filter((slot) => slotOf(topology, slot).group_id !== UNASSIGNED);
    const records = slots.map((id) => ({ id, group_id: group }));
    // Locked, no two proxies can write one slot to different groups, and an empty slot stays empty.
    await whileLocked(context, topology, served, {
      async prepare() {
        if (!force && topology.proxies.length > 0)
          await refuseStrandedKeys(context, topology, { group, slots: served });
      },
      call: () => context.api.patient.put('slots/assign', group === UNASSIGNED ? ['offline'] : [], records),
    });
    // The dashboard marks the group as out of sync, although it has pushed.
    if (group !== UNASSIGNED) return resyncGroup(context, group);
    await routerFor(context, await readTopology(context)).verify(slots);
  },
};
