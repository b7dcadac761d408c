/** Deletes the copies that a move leaves on the side that does not serve a slot. */
import type { WriteContext } from '../../live/context.js';
import { deleteOwnKey } from '../../live/deletion/own-keys.js';
import { purge } from '../../live/deletion/purge.js';
import { withOwner } from '../../model/moves.js';
import { withJournal } from '../../model/topology.js';
import type { Move } from '../../model/topology.js';
import { endLateTransfers } from '../late-transfers.js';
import { confirmMasters, withLink, withMoverConnection } from '../link.js';
import type { Link } from '../link.js';
import { journalledSlots, switchedSlots, withReturnCopy } from './journal.js';
import { sourceAsKeeper, targetAsKeeper } from './keepers.js';
import { receiptKey } from './receipt.js';
import type { ReceiptData } from './receipt.js';

/** Deletes the target's copies of slots that have not switched. */
export async function dropCopies(context: WriteContext, move: Move, issued?: ReceiptData): Promise<void> {
  // The source comes first: an earlier MIGRATE, still queued there, would land after the copies were dropped.
  await withMoverConnection(context, move.source, (source) =>
    withMoverConnection(context, move.target, async (target) => {
      await endLateTransfers(context, target, { kind: 'migrate', waitedMs: context.settings.timeoutMs });
      const keeper = sourceAsKeeper(context.writer.topology, move, { source, target }, issued);
      await purge(context, { server: target, keepers: [keeper], grounds: 'copies' });
      await removeSpentReceipt(context, move, target);
    }),
  );
}

/** Deletes the source's leftovers of slots that have switched, and ends their move. */
export async function cleanUp(context: WriteContext, move: Move, thenReturn: boolean): Promise<void> {
  const { writer, router } = context;
  const { slots, target } = move;
  if (slots.length === 0) return;
  context.meter.enter('clean');
  // The leftovers go only when every proxy is known to have left them.
  await router.verify(slots);
  await withLink(context, move, async (link) => {
    await confirmMasters(context, link);
    const keeper = targetAsKeeper(writer.topology, move, link, context.pacing);
    await purge(context, { server: link.source, keepers: [keeper], grounds: 'handed-over' });
    await removeSpentReceipt(context, move, link.target);
  });
  // The owner is stored before the journal lets go: without it, the slots would look as if they had never moved.
  await writer.update((topology) => withJournal(withOwner(topology, slots, target), topology.journal));
  await router.push(slots);
  await writer.update((topology) => (thenReturn ? withReturnCopy(topology, move) : withOwner(topology, slots, target)));
}

/** A new receipt would cover up what the old one shows, so slots that it does not prove are dealt with first. */
export async function cleanUpUnproven(context: WriteContext, move: Move): Promise<void> {
  const { topology } = context.writer;
  const switched = { ...move, slots: switchedSlots(topology, move) };
  if (switched.slots.length === 0) return;
  const { level } = await withLink(context, move, (link) =>
    targetAsKeeper(topology, switched, link, context.pacing).trust(),
  );
  if (level !== 'proven') await cleanUp(context, switched, false);
}

/** Before the journal forgets the slots, since nothing would remove the receipt after that. */
async function removeSpentReceipt({ writer }: WriteContext, move: Move, target: Link['target']): Promise<void> {
  if (!journalledSlots(writer.topology, move).every((slot) => move.slots.includes(slot))) return;
  await deleteOwnKey(target, receiptKey(writer.topology.product, move));
}
