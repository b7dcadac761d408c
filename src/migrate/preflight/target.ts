/** Whether a group can take slots that have not started to move. */
import type { Context } from '../../clients/context.js';
import type { Server } from '../../clients/remotes.js';
import { takeCensus, totalOver } from '../../keyspace/census.js';
import { describeSlots } from '../../model/change.js';
import { refused } from '../../model/errors.js';
import { counted, formatBytes, sum } from '../../model/quantities.js';
import type { Pacing } from '../../model/settings.js';
import { formatSlots } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import { freeMemory, hintWhenFull, mayEvict } from '../memory-guard.js';
import type { Pair } from '../mover.js';

/** As after a restart from an old RDB: keys that clients have since deleted would come back. */
export async function refuseOldKeys(context: Context, target: Server, slots: readonly number[]): Promise<void> {
  if (slots.length === 0 || target.keyspace.size === 0) return;
  const { keys } = await takeCensus(context, target.address);
  const populated = slots.filter((slot) => keys[slot] !== 0);
  if (populated.length === 0) return;
  const holding = `${counted(totalOver(keys, populated), 'key')} of ${describeSlots(populated)}`;
  const strays = `codis-admin key strays --slots ${formatSlots(populated)}`;
  throw refused('target-has-keys', `${target.address} already holds ${holding}, so deleted data would come back`, {
    hint: `to see them: ${strays}; once you are sure that they are stale, to delete them for good: ${strays} --drop`,
  });
}

/** `pairs` are all that go to this target. */
export async function refuseTooLittleMemory(
  context: Context,
  pacing: Pacing,
  target: Server,
  pairs: readonly Pair[],
): Promise<void> {
  if (mayEvict(pacing, target)) return;
  const incoming = pairs.filter(({ move }) => move.slots.length > 0);
  const free = freeMemory(target);
  // Sampling is needed only if the sources would not fit whole.
  if (sum(incoming.map(({ source }) => source.usedMemory)) <= free) return;
  const estimates = incoming.map(async ({ move, source }) =>
    totalOver((await takeCensus(context, source.address, { bytes: true, slots: move.slots })).bytes, move.slots),
  );
  const needed = sum(await allEnded(estimates));
  if (needed < free) return;
  const message = `${target.address} has room for ${formatBytes(free)}, and about ${formatBytes(needed)} would move to it`;
  throw refused('target-full', message, { hint: `move fewer slots, or ${hintWhenFull(target)}` });
}
