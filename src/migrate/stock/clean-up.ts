/** Deletes the copies that a move leaves on the side that does not serve a slot. */
import type { WriteContext } from '../../live/context.js';
import { deleteOwnKey } from '../../live/deletion/own-keys.js';
import { purge } from '../../live/deletion/purge.js';
import { refuseFailovers } from '../../live/failovers.js';
import { afterMoves, slotsOfMoves } from '../../model/moves.js';
import { allEnded } from '../../model/stop.js';
import { withJournal } from '../../model/topology.js';
import type { Move, Topology } from '../../model/topology.js';
import type { RedisConnection } from '../../remote/redis.js';
import { endLateTransfers } from '../late-transfers.js';
import { withMoverConnection } from '../link.js';
import { confirmIsMaster, withEnds } from './ends.js';
import type { Ends } from './ends.js';
import { journalledSlots, switchedSlots, withReturnCopy } from './journal.js';
import { partByReceipt, sourceAsKeeper, targetAsKeeper } from './keepers.js';
import { receiptKey } from './receipt.js';
import type { ReceiptData } from './receipt.js';

/** Deletes the target's copies of slots that have not switched. */
export async function dropCopies(context: WriteContext, move: Move, issued?: ReceiptData): Promise<void> {
  // The source comes first: an earlier MIGRATE, still queued there, would land after the copies were dropped.
  await withMoverConnection(context, move.source, (source) =>
    withMoverConnection(context, move.target, async (target) => {
      await endLateTransfers(context, target, { kind: 'migrate', waitedMs: context.settings.timeoutMs, canWait: true });
      const { topology } = context.writer;
      for (const part of await partByReceipt(topology, move, target, issued)) {
        const keeper = sourceAsKeeper(topology, part, { source, target }, issued);
        await purge(context, { server: target, keepers: [keeper], grounds: 'copies' });
      }
      await removeSpentReceipt(context, move, target);
    }),
  );
}

/** Deletes the source's leftovers of slots that have switched, in one scan for all targets, and ends their moves. */
export async function cleanUp(context: WriteContext, ends: readonly Ends[], thenReturn: boolean): Promise<void> {
  const { writer, router, pacing } = context;
  const moves = ends.map(({ move }) => move);
  const slots = slotsOfMoves(moves);
  context.meter.enter('clean');
  // The leftovers go only when every proxy is known to have left them.
  await allEnded([router.verify(slots), confirmSource(context, ends)]);
  const keepers = ends.map((each) => targetAsKeeper(writer.topology, each.move, each, pacing));
  await purge(context, { server: (ends[0] as Ends).source, keepers, grounds: 'handed-over' });
  // A replica that took the source's place meanwhile would still have some.
  await confirmSource(context, ends);
  await allEnded(ends.map(({ move, target }) => removeSpentReceipt(context, move, target)));
  const owned = (topology: Topology): Topology => afterMoves(topology, moves);
  // The owner is stored before the journal lets go: without it, the slots would look as if they had never moved.
  await writer.update((topology) => withJournal(owned(topology), topology.journal));
  await router.push(slots);
  await writer.update((topology) => (thenReturn ? moves.reduce(withReturnCopy, topology) : owned(topology)));
}

/** Slots that the receipt does not prove are dealt with first, so that a target that has lost keys gets no more. */
export async function cleanUpUnproven(context: WriteContext, move: Move): Promise<void> {
  const { topology } = context.writer;
  const slots = switchedSlots(topology, { ...move, slots: journalledSlots(topology, move) });
  if (slots.length === 0) return;
  const switched = { ...move, slots };
  await withEnds(context, [switched], async (ends) => {
    const { level } = await targetAsKeeper(topology, switched, ends[0] as Ends, context.pacing).trust();
    if (level !== 'proven') await cleanUp(context, ends, false);
  });
}

async function confirmSource({ remotes, writer }: WriteContext, [ends]: readonly Ends[]): Promise<void> {
  const { move, source } = ends as Ends;
  await allEnded<unknown>([refuseFailovers(remotes, writer.topology, [move.source]), confirmIsMaster(source)]);
}

/** Before the journal forgets the slots, since nothing would remove the receipt after that. */
async function removeSpentReceipt({ writer }: WriteContext, move: Move, target: RedisConnection): Promise<void> {
  if (!journalledSlots(writer.topology, move).every((slot) => move.slots.includes(slot))) return;
  await deleteOwnKey(target, receiptKey(writer.topology.product, move));
}
