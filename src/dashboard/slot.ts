/** Assigns slots through a dashboard. Moves are in move.ts. */
import { refuseStrandedKeys } from '../migrate/assign.js';
import { slotOf, UNASSIGNED } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { editMetadata, readTopology } from './context.js';
import type { Steps } from './context.js';
import { confirmRoutes, idleSlots, resyncGroup, whileLocked } from './routes.js';

export const slotSteps: Steps<'assign-slots'> = {
  async 'assign-slots'(context, { group, slots, force }) {
    const topology = await readTopology(context);
    const served = idleSlots(topology, slots).filter((slot) => slotOf(topology, slot).group_id !== UNASSIGNED);
    const records = slots.map((id) => ({ id, group_id: group }));
    // While the slots are locked, no two proxies can write one slot to different groups, and an empty slot stays
    // empty.
    await whileLocked(context, topology, served, {
      async prepare() {
        if (!force && topology.proxies.length > 0)
          await refuseStrandedKeys(context, topology, { group, slots: served });
      },
      // If only its push fails, the records are there, and the routes are read back below.
      call: () =>
        editMetadata(
          context,
          (now) => isAssigned(now, slots, group),
          () => context.api.withLongTimeout.put('slots/assign', group === UNASSIGNED ? ['offline'] : [], records),
        ),
    });
    await confirmRoutes(context, await readTopology(context), slots);
    // The dashboard marks the group as out of sync, although it has pushed.
    if (group !== UNASSIGNED) await resyncGroup(context, group);
  },
};

export function isAssigned(topology: Topology, slots: readonly number[], group: number): boolean {
  return slots.map((id) => slotOf(topology, id)).every(({ group_id, action }) => group_id === group && !action.state);
}
