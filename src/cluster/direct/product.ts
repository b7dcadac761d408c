import type { Steps } from './context.js';

export const productSteps: Steps<'create-product' | 'remove-product'> = {
  'create-product': ({ writer }) => writer.create(),
  'remove-product': ({ writer }) => writer.removeProduct(),
};
