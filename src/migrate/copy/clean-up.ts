/** Deletes the copies that a move leaves on the side that does not serve a slot. */
import type { RedisConnection } from '../../clients/redis.js';
import { permitDeletion } from '../../deletion/guard.js';
import type { DeletionPermit } from '../../deletion/guard.js';
import { deleteOwnKey } from '../../deletion/own-keys.js';
import { afterMoves, slotsOfMoves } from '../../model/moves.js';
import { allEnded } from '../../model/stop.js';
import { withJournal } from '../../model/topology.js';
import type { Move, Topology } from '../../model/topology.js';
import { refuseFailovers } from '../../routing/failovers.js';
import type { WriteContext } from '../../routing/write-context.js';
import { systemClock } from '../../transfer/clock.js';
import type { PurgeEnds } from '../../transfer/interfaces.js';
import { purge } from '../../transfer/purge.js';
import type { PurgeContext } from '../../transfer/purge.js';
import { endLateTransfers } from '../late-transfers.js';
import { withMoverConnection } from '../link.js';
import { confirmIsMaster, withEnds } from './ends.js';
import type { Ends } from './ends.js';
import { handedOverSlots, journalledSlots, switchedSlots, withHandedOver, withReturnCopy } from './journal.js';
import { partByReceipt, sourceAsKeeper, targetAsKeeper } from './keepers.js';
import { leftoversOn } from './leftovers.js';
import { receiptKey } from './receipt.js';
import type { ReceiptData } from './receipt.js';

/** Deletes the target's copies of slots that have not switched. `issued` is this run's receipt; `isLast` ends the move. */
export async function dropCopies(
  context: WriteContext,
  move: Move,
  { issued, isLast }: { readonly issued?: ReceiptData; readonly isLast?: boolean } = {},
): Promise<void> {
  // The source comes first: an older release's MIGRATE, still queued there, would land after the copies were dropped.
  await withMoverConnection(context, move.source, (source) =>
    withMoverConnection(context, move.target, async (target) => {
      if ((await context.remotes.inspect(source.address)).flavour === 'stock') {
        await endLateTransfers(context, target, {
          kind: 'migrate',
          waitedMs: context.settings.timeoutMs,
          canWait: true,
        });
      }
      const { topology } = context.writer;
      for (const part of await partByReceipt(topology, move, target, issued)) {
        const keeper = sourceAsKeeper(topology, part, { source, target }, issued);
        const permit = await permitDeletion(context, { server: target, slots: part.slots, grounds: 'copies' });
        // These keys have not moved, so they are no progress.
        const { meter, signal } = context;
        const throttle = { ...pacedBy(meter), pacePurged: meter.paceMembers.bind(meter) };
        await purge(
          { clock: systemClock, throttle, signal },
          { leftovers: leftoversOn(target, permit), keepers: [keeper] },
        );
      }
      if (isLast) await removeSpentReceipt(context, move, target);
    }),
  );
}

/** Deletes the source's leftovers of slots that have switched, in one scan for all targets, and ends their moves. */
export async function cleanUp(
  context: WriteContext,
  ends: readonly Ends[],
  thenReturn: boolean,
  purgeLeftovers: (both: PurgeEnds, permit: DeletionPermit) => Promise<void> = (both) =>
    purge({ clock: systemClock, throttle: context.meter, signal: context.signal }, both),
): Promise<void> {
  const { writer, router, pacing } = context;
  const { source } = ends[0] as Ends;
  const moves = ends.map(({ move }) => move);
  const slots = slotsOfMoves(moves);
  context.meter.enter('clean');
  // The leftovers go only when every proxy is known to have left them.
  const permitting = permitDeletion(context, { server: source, slots, grounds: 'handed-over' });
  await allEnded<unknown>([router.verify(slots), confirmSource(context, ends), permitting]);
  const keepers = ends.map((each) => targetAsKeeper(writer.topology, each.move, each, pacing));
  const permit = await permitting;
  await purgeLeftovers({ leftovers: leftoversOn(source, permit), keepers }, permit);
  // A replica that took the source's place meanwhile would still have some.
  await confirmSource(context, ends);
  await allEnded(ends.map(({ move, target }) => removeSpentReceipt(context, move, target)));
  const owned = (topology: Topology): Topology => afterMoves(topology, moves);
  // The owner is stored before the journal lets go: without it, the slots would look as if they had never moved.
  await writer.update((topology) => withJournal(owned(topology), topology.journal));
  await router.push(slots);
  await writer.update((topology) =>
    thenReturn ? moves.reduce(withReturnCopy, topology) : owned(moves.reduce(withPurged, topology)),
  );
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

function withPurged(topology: Topology, move: Move): Topology {
  return withHandedOver(topology, move, [...handedOverSlots(topology, move), ...move.slots]);
}

function pacedBy(meter: WriteContext['meter']): Omit<PurgeContext['throttle'], 'pacePurged'> {
  return { checkpoint: (signal) => meter.checkpoint(signal), batchSize: (most) => meter.batchSize(most) };
}

async function confirmSource({ remotes, writer }: WriteContext, [ends]: readonly Ends[]): Promise<void> {
  const { move, source } = ends as Ends;
  await allEnded<unknown>([refuseFailovers(remotes, writer.topology, [move.source]), confirmIsMaster(source)]);
}

/** Before the journal forgets the slots, since nothing would remove the receipt after that. */
async function removeSpentReceipt({ writer }: WriteContext, move: Move, target: RedisConnection): Promise<void> {
  const { topology } = writer;
  if (!journalledSlots(topology, move).every((slot) => move.slots.includes(slot))) return;
  // First, or a run that came after a kill would take the missing receipt for a loss.
  if (handedOverSlots(topology, move).length > 0) await writer.update((stored) => withHandedOver(stored, move, []));
  await deleteOwnKey(target, receiptKey(writer.topology.product, move));
}
