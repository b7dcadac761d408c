import { storeChange } from './context.js';
import type { Steps } from './context.js';

export const serverSteps: Steps<'add-server' | 'remove-server'> = {
  'add-server': storeChange,
  'remove-server': storeChange,
};
