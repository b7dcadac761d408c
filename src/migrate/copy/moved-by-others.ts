/**
 * A dashboard knows nothing of the journal, so someone can move a journalled slot with it. The keys on the target are
 * then no longer ours to drop, and the journal must forget the slot before anything acts on it.
 */
import { takeCensus } from '../../keyspace/census.js';
import { describeSlots } from '../../model/change.js';
import { withoutCopies } from '../../model/moves.js';
import { formatSlots } from '../../model/slots.js';
import { requireMaster, slotOf } from '../../model/topology.js';
import type { Move, Slot } from '../../model/topology.js';
import type { WriteContext } from '../../routing/write-context.js';
import { journalledSlots, receiptIdOf, switchedSlots } from './journal.js';
import { readReceipt, receiptKey, STAGES } from './receipt.js';

/** Forgets the slots that a dashboard has begun to move, or has given to a third group. It asks no server. */
export async function forgetMovedByOthers(context: WriteContext): Promise<void> {
  const { topology } = context.writer;
  // A node that cannot be read looks like a slot with no owner.
  if (topology.corrupt.length > 0) return;
  for (const copy of topology.journal.copies) {
    await forget(context, {
      ...copy,
      slots: copy.slots.filter((slot) => isMovedByOthers(slotOf(topology, slot), copy)),
    });
  }
}

/** Forgets the slots that are with their target although no copy switched them, and of which the source has no key. */
export async function forgetMovedByDashboard(context: WriteContext, move: Move): Promise<void> {
  const { remotes, writer } = context;
  const { topology } = writer;
  const arrived = switchedSlots(topology, { ...move, slots: journalledSlots(topology, move) }).filter(
    (slot) => move.slots.includes(slot) && slotOf(topology, slot).action.state === undefined,
  );
  if (arrived.length === 0) return;
  const [source, target] = await Promise.all([
    remotes.inspect(requireMaster(topology, move.source)),
    remotes.inspect(requireMaster(topology, move.target)),
  ]);
  if (source.flavour !== 'codis' || target.flavour !== 'codis') return;
  const key = receiptKey(topology.product, move);
  const receipt = await readReceipt(await remotes.server(target.address), key, receiptIdOf(topology, move));
  // A target that has restarted from an old snapshot has an old receipt too, and that is a loss.
  if (receipt?.target[target.runId] === undefined) return;
  const unreceived = arrived.filter((slot) => receipt.stages[slot] === STAGES.copying);
  if (unreceived.length === 0) return;
  const { keys } = await takeCensus(context, source.address);
  await forget(context, { ...move, slots: unreceived.filter((slot) => keys[slot] === 0) });
}

/** A copy stores no action but `finished`. One that is only queued for the same target is taken back by the copy. */
function isMovedByOthers({ group_id, action }: Slot, { source, target }: Move): boolean {
  if (action.state === undefined) return group_id !== source && group_id !== target;
  return group_id !== source || action.target_id !== target || !['pending', 'finished'].includes(action.state);
}

async function forget({ writer, report }: WriteContext, { target, slots }: Move): Promise<void> {
  if (slots.length === 0) return;
  await writer.update((topology) => withoutCopies(topology, slots));
  report.warn(
    `someone else has moved or queued ${describeSlots(slots)} during the copy to group ${target}, so that copy is given up. ` +
      'If that group had copies and gets the slots, keys that clients deleted in between can come back; ' +
      `to find copies that were left: codis-admin key strays --slots ${formatSlots(slots)}`,
  );
}
