/** Keys by slot, for the page's map, at a cost that does not grow with the number of keys. */
import type { Remotes } from '../../clients/remotes.js';
import { sampleSlots } from '../../keyspace/slot-sample.js';
import type { SlotSample } from '../../keyspace/slot-sample.js';
import type { SlotKeys } from '../../model/page.js';
import { sum } from '../../model/quantities.js';
import { isSplit, servingGroup } from '../../model/routes.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { slotsInvolving } from '../../model/topology.js';
import type { Reading } from '../reading.js';

export const NO_SLOT_KEYS: SlotKeys = { counts: ALL_SLOTS.map(() => null), estimated: false };

/** A stock server keeps no count by slot, so about this many of its keys are read for each slot that it has. */
const SAMPLES_PER_SLOT = 32;

/** One master at a time. The slots of one that does not answer are unknown. */
export async function countSlotKeys(remotes: Remotes, { seen: { topology }, servers }: Reading): Promise<SlotKeys> {
  const samples = new Map<number, SlotSample | undefined>();
  for (const { id, servers: members } of topology.groups) {
    const master = servers.get(members[0]?.server ?? '');
    const budget = slotsInvolving(topology, id).length * SAMPLES_PER_SLOT;
    // Pika can report a full slot as empty.
    if (master === undefined || master.flavour === 'pika' || budget === 0) continue;
    samples.set(id, await sampleSlots(remotes, master, budget).catch(() => undefined));
  }
  const counts = topology.slots.map((slot) => {
    const holders = (isSplit(slot) ? [slot.group_id, servingGroup(slot)] : [servingGroup(slot)]).map((id) =>
      samples.get(id),
    );
    if (holders.includes(undefined)) return null;
    return Math.round(sum(holders.map((holder) => holder?.keys[slot.id] ?? 0)));
  });
  return { counts, estimated: [...samples.values()].some((sample) => sample?.estimated) };
}
