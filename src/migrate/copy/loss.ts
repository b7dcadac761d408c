/** Keys that a move has purged from its source exist only on its target. If that loses them, every run says so. */
import { describeSlots } from '../../model/change.js';
import { failed } from '../../model/errors.js';
import { requireMaster } from '../../model/topology.js';
import type { Move } from '../../model/topology.js';
import type { WriteContext } from '../../routing/write-context.js';
import { handedOverSlots, withHandedOver } from './journal.js';
import { targetAsKeeper } from './keepers.js';

/** Fails with `keys-lost`, until `--accept-loss` has the journal forget it. */
export async function refuseLoss({ remotes, writer, pacing, report }: WriteContext, move: Move): Promise<void> {
  const { topology } = writer;
  const slots = handedOverSlots(topology, move);
  if (slots.length === 0) return;
  const target = await remotes.server(requireMaster(topology, move.target));
  // Only the target is asked, so this works while the source is down.
  const trust = await targetAsKeeper(topology, { ...move, slots }, { source: target, target }, pacing).trust();
  if (trust.level !== 'doubted') return;
  const message = `${trust.reason}, so keys of ${describeSlots(slots)}, which had moved to it, are lost`;
  if (pacing.acceptLoss !== true) {
    throw failed('keys-lost', message, {
      hint: 'restore them from a backup or a replica if you can; to go on without them, add --accept-loss',
    });
  }
  report.warn(message);
  await writer.update((stored) => withHandedOver(stored, move, []));
}
