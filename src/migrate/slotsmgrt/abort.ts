/** Takes back slots that have started to move between two codis-servers. */
import { permitDuplicateDeletion } from '../../deletion/guard.js';
import { hasCode } from '../../model/errors.js';
import { isSplit } from '../../model/routes.js';
import { slotOf, withSlots } from '../../model/topology.js';
import type { Move, Topology } from '../../model/topology.js';
import type { WriteContext } from '../../routing/write-context.js';
import { withLink } from '../connections.js';
import { endLateTransfers } from '../late-transfers.js';
import { freeMemory } from '../memory-guard.js';
import { lastActionIndex } from '../slot-states.js';
import { recordingLoss, refuseLoss } from './loss.js';
import { moveBetweenCodisServers } from './move.js';
import { refuseDisputed, resolveDuplicatesIfReplaced } from './replaced-source.js';
import { averageKeyBytes, countSlotKeys, keysIn, scanSlots, within } from './slot-keys.js';

const SCAN_KEYS = 2000;

/** A split slot is finished and then sent back, unless the target has no room for the rest of it. */
export async function abortBetweenCodisServers(context: WriteContext, move: Move): Promise<void> {
  await reverseSplitSlots(context, move, 'if-full');
  try {
    await moveBetweenCodisServers(context, move, true);
  } catch (error) {
    if (!hasCode(error, 'target-full', 'redis-error')) throw error;
    await reverseSplitSlots(context, move, 'anyway');
    await moveBetweenCodisServers(context, move, true);
  }
}

/** Swaps the two servers of split slots. Of a key on both, the source's copy counts, so the target's must go first. */
async function reverseSplitSlots(context: WriteContext, move: Move, when: 'if-full' | 'anyway'): Promise<void> {
  const { writer, router, report } = context;
  const slots = move.slots.filter((id) => {
    const slot = slotOf(writer.topology, id);
    return isSplit(slot) && slot.action.target_id === move.target;
  });
  if (slots.length === 0) return;
  await withLink(context, move, async (link) => {
    const { source, target } = link;
    const [left, { info }] = await Promise.all([countSlotKeys(source, move.slots), countSlotKeys(target, [])]);
    if (when === 'if-full' && freeMemory(info) > keysIn(within(left, slots)) * averageKeyBytes(left.info)) return;
    // Reversing the slots drops the receipt, so it is checked first.
    await resolveDuplicatesIfReplaced(context, link, slots);
    await recordingLoss(context, move, () => refuseLoss(context, move, { source: left, target: info }));
    await refuseDisputed(context, source, move);
    report.note(`${target.address} cannot take the rest of its slots, so they go back from where they are`);
    await router.whileLocked(slots, async () => {
      for (const kind of ['async', 'sync'] as const) {
        await endLateTransfers(context, target, { kind, waitedMs: context.settings.migration.timeoutMs });
      }
      const permit = await permitDuplicateDeletion(context, { server: target, keeper: source, slots });
      const arrived = (await countSlotKeys(target, slots)).slots;
      for (const database of new Set(arrived.map((each) => each.database))) {
        const here = arrived.filter((each) => each.database === database);
        for await (const { keys } of scanSlots(target, here, SCAN_KEYS)) await permit.deleteDuplicates(database, keys);
      }
      await router.store((topology) => withReversed(topology, { ...move, slots }));
    });
  });
}

function withReversed(topology: Topology, { source, target, slots }: Move): Topology {
  let index = lastActionIndex(topology);
  return withSlots(topology, slots, (slot) => ({
    ...slot,
    group_id: target,
    action: { index: ++index, state: 'migrating', target_id: source, return_trip: true },
  }));
}
