import { storeChange } from './context.js';
import type { Steps } from './context.js';
import { pushGroup } from './replicas.js';
import { updateSentinels } from './sentinel.js';

export const groupSteps: Steps<'add-group' | 'remove-group' | 'resync-group' | 'set-drained'> = {
  'add-group': storeChange,
  async 'remove-group'(context, change) {
    // First, so that a rerun still finds the group. An earlier run may have removed its master and got no further.
    if (context.writer.topology.sentinels.out_of_sync) await updateSentinels(context, change.force ? 'warn' : 'fail');
    await storeChange(context, change);
  },
  'set-drained': storeChange,
  'resync-group': (context, { group }) => pushGroup(context, group),
};
