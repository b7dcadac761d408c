import type { WriteContext } from '../../live/context.js';
import { describeSlots } from '../../model/change.js';
import { hasCode, messageOf } from '../../model/errors.js';
import { withoutCopies } from '../../model/moves.js';
import type { Move } from '../../model/topology.js';
import { switchedSlots, unswitchedSlots } from './journal.js';
import { cleanUp, dropCopies, endEarlierCopies } from './move.js';

export async function abortCopy(context: WriteContext, move: Move, force: boolean): Promise<void> {
  const { topology } = context.writer;
  const unswitched = unswitchedSlots(topology, move);
  if (unswitched.length > 0) await cancelCopy(context, { ...move, slots: unswitched }, force);
  await cleanUp(context, { ...move, slots: switchedSlots(topology, move) }, true);
}

async function cancelCopy(context: WriteContext, move: Move, force: boolean): Promise<void> {
  await endEarlierCopies(context, move).catch((error: unknown) => {
    if (!hasCode(error, 'server-unreachable')) throw error;
  });
  try {
    await dropCopies(context, move);
  } catch (error) {
    if (!hasCode(error, 'server-unreachable')) throw error;
    if (!force) throw error.withHint('if it is gone for good: codis-admin slot-migrate --abort --force');
    context.report.warn(`${messageOf(error)}; it keeps its copies of ${describeSlots(move.slots)}`);
  }
  await context.writer.update((topology) => withoutCopies(topology, move.slots));
}
