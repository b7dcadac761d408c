import { storeChange, type Steps } from './context.js';

export const productSteps: Steps<'create-product' | 'remove-product' | 'restore-metadata'> = {
  'create-product': ({ writer }) => writer.create(),
  'remove-product': ({ writer }) => writer.removeProduct(),
  async 'restore-metadata'(context, change) {
    // Siblings first: a rerun looks only at Codis's own records to see whether anything is left to do.
    await context.writer.addSiblings(change.dump.siblings);
    await storeChange(context, change);
    await context.writer.create();
  },
};
