import type { ChangeOf } from '../../model/change.js';
import { withJournal } from '../../model/topology.js';
import { storeChange } from './context.js';
import type { StepContext, Steps } from './context.js';

export const productSteps: Steps<'create-product' | 'remove-product' | 'restore-metadata' | 'rebuild-metadata'> = {
  'create-product': ({ writer }) => writer.create(),
  'remove-product': ({ writer }) => writer.removeProduct(),
  'restore-metadata': replaceMetadata,
  'rebuild-metadata': replaceMetadata,
};

async function replaceMetadata(
  context: StepContext,
  change: ChangeOf<'restore-metadata' | 'rebuild-metadata'>,
): Promise<void> {
  const { writer } = context;
  // Siblings first: a rerun looks only at Codis's own records to see whether anything is left to do.
  await writer.addSiblings(change.dump.siblings);
  // The old journal goes before the slots that it speaks of.
  await writer.removeCorrupt('journal');
  await writer.update((topology) => withJournal(topology, { copies: [] }));
  await storeChange(context, change);
  // Last, since a corrupt node keeps every other command from pushing half the routes.
  await writer.removeCorrupt('all');
  await writer.create();
}
