import { findGroup, slotsInvolving, slotOf } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';
import { readTopology, routerFor } from './context.js';
import type { DashboardContext, Steps } from './context.js';

export const groupSteps: Steps<'add-group' | 'remove-group' | 'resync-group'> = {
  async 'add-group'(context, { group }) {
    if (!findGroup(await readTopology(context), group)) await context.api.put('group/create', [group]);
  },

  async 'remove-group'(context, { group }) {
    if (findGroup(await readTopology(context), group)) await context.api.put('group/remove', [group]);
  },

  'resync-group': (context, { group }) => resyncGroup(context, group),
};

export async function resyncGroup(context: DashboardContext, group: number): Promise<void> {
  await context.api.put('group/resync', [group]);
  const topology = await readTopology(context);
  await routerFor(context, topology).verify(slotsAtRest(topology, slotsInvolving(topology, group)));
}

/** A slot that the dashboard is moving can change its route between two looks, so only the others can be verified. */
export function slotsAtRest(topology: Topology, slots: readonly number[]): number[] {
  return slots.filter((slot) => slotOf(topology, slot).action.state === undefined);
}
