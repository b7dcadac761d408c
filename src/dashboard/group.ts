/** Edits of a group through a dashboard: their checks and steps. */
import { findGroup } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { refuseFailovers } from '../routing/failovers.js';
import { editMetadata } from './context.js';
import type { Checks, Steps } from './context.js';
import { resyncGroup } from './routes.js';
import { updateSentinels } from './sentinel.js';

export const groupChecks: Checks<'resync-group'> = {
  // A dashboard pushes the master that it has recorded, which would undo a failover.
  'resync-group': ({ remotes, topology }, { group }) => refuseFailovers(remotes, topology, [group]),
};

export const groupSteps: Steps<'add-group' | 'remove-group' | 'resync-group'> = {
  async 'add-group'(context, { group }) {
    const exists = (topology: Topology): boolean => findGroup(topology, group) !== undefined;
    await editMetadata(context, exists, () => context.api.put('group/create', [group]));
  },

  async 'remove-group'(context, { group, force }) {
    // Sentinels first, so that a rerun still finds the group. An earlier run may have removed only its master.
    await updateSentinels(context, force ? 'warn' : 'fail');
    const isGone = (topology: Topology): boolean => findGroup(topology, group) === undefined;
    await editMetadata(context, isGone, () => context.api.put('group/remove', [group]));
  },

  'resync-group': (context, { group }) => resyncGroup(context, group, 'fail'),
};
