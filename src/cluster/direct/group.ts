import { slotsInvolving, withGroup } from '../../model/topology.js';
import { storeChange } from './context.js';
import type { Steps } from './context.js';

export const groupSteps: Steps<'add-group' | 'remove-group' | 'resync-group' | 'set-drained'> = {
  'add-group': storeChange,
  'remove-group': storeChange,
  'set-drained': storeChange,

  async 'resync-group'({ writer, router }, { group }) {
    const slots = slotsInvolving(writer.topology, group);
    await router.push(slots);
    await router.verify(slots);
    await writer.update((topology) => withGroup(topology, group, (record) => ({ ...record, out_of_sync: false })));
  },
};
