import { findGroup } from '../../model/topology.js';
import { readTopology } from './context.js';
import type { Steps } from './context.js';
import { resyncGroup } from './routes.js';

export const groupSteps: Steps<'add-group' | 'remove-group' | 'resync-group'> = {
  async 'add-group'(context, { group }) {
    if (!findGroup(await readTopology(context), group)) await context.api.put('group/create', [group]);
  },

  async 'remove-group'(context, { group }) {
    if (findGroup(await readTopology(context), group)) await context.api.put('group/remove', [group]);
  },

  'resync-group': (context, { group }) => resyncGroup(context, group, 'fail'),
};
