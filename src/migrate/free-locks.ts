/** A killed run can leave slots locked. Their clients must not wait for checks that a dead proxy or server fails. */
import { groupByPair, unfinishedSlots } from '../model/moves.js';
import { slotOf } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { readPromptTables } from '../routing/proxy-tables.js';
import type { WriteContext } from '../routing/write-context.js';
import { forgetOvertaken } from './copy/overtaken.js';
import { unlockLeftovers } from './move.js';
import { refuseStaleJournal } from './preflight/stale-journal.js';
import { overruledBy } from './rejoin.js';

/**
 * For a command that moves slots, before its checks. It changes no key, and no slot's state. `known` is the metadata as
 * the command first saw it, which is older if it has lost the lock and taken it again.
 */
export async function freeLockedSlots(context: WriteContext, known: Topology): Promise<void> {
  await failIfEndedMeanwhile(context, known);
  await forgetOvertaken(context);
  const { topology } = context.writer;
  const started = unfinishedSlots(topology).filter(({ state }) => state !== 'pending');
  if (started.length === 0 || topology.corrupt.length > 0) return;
  const tables = await readPromptTables(context.remotes, topology);
  const locked = started.filter(({ slot }) => tables.some(({ routes }) => routes[slot]?.locked));
  if (locked.length === 0) return;
  refuseStaleJournal(topology, tables);
  await unlockLeftovers(context, groupByPair(locked));
}

async function failIfEndedMeanwhile({ writer, router }: WriteContext, known: Topology): Promise<void> {
  const unfinished = new Set(unfinishedSlots(writer.topology).map(({ slot }) => slot));
  const ended = unfinishedSlots(known).filter(({ slot }) => !unfinished.has(slot));
  if (ended.length === 0) return;
  const slots = ended.map(({ slot }) => slot);
  // This run's last push may have landed after those of the other.
  await router.push(slots);
  const arrived = ended.every(({ slot, target }) => slotOf(writer.topology, slot).group_id === target);
  throw overruledBy(arrived ? 'finished' : 'aborted', slots);
}
