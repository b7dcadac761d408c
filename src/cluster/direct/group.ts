import { storeChange } from './context.js';
import type { Steps } from './context.js';
import { pushGroup } from './replicas.js';

export const groupSteps: Steps<'add-group' | 'remove-group' | 'resync-group' | 'set-drained'> = {
  'add-group': storeChange,
  'remove-group': storeChange,
  'set-drained': storeChange,
  'resync-group': (context, { group }) => pushGroup(context, group),
};
