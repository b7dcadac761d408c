/** Keys by slot, for the page's map, at a cost that does not grow with the number of keys. */
import { isOwnKey } from '../../model/own-keys.js';
import type { SlotKeys } from '../../model/page.js';
import { sum } from '../../model/quantities.js';
import { isSplit, servingGroup } from '../../model/routes.js';
import { ALL_SLOTS, slotOfKey } from '../../model/slots.js';
import { slotsInvolving } from '../../model/topology.js';
import type { RedisConnection } from '../../remote/redis.js';
import type { Remotes, Server } from '../../remote/remotes.js';
import { readSlotCounts, scanKeys } from '../../remote/scan.js';
import type { Reading } from '../reading.js';

export const NO_SLOT_KEYS: SlotKeys = { counts: ALL_SLOTS.map(() => null), estimated: false };

/** A stock server keeps no count by slot, so about this many of its keys are read for each slot that it has. */
const SAMPLES_PER_SLOT = 32;

interface Tally {
  readonly bySlot: ReadonlyMap<number, number>;
  readonly estimated: boolean;
}

/** One master at a time. The slots of one that does not answer are unknown. */
export async function countSlotKeys(remotes: Remotes, { seen: { topology }, servers }: Reading): Promise<SlotKeys> {
  const tallies = new Map<number, Tally[] | undefined>();
  for (const { id, servers: members } of topology.groups) {
    const master = servers.get(members[0]?.server ?? '');
    const budget = slotsInvolving(topology, id).length * SAMPLES_PER_SLOT;
    // Pika can report a full slot as empty.
    if (master === undefined || master.flavour === 'pika' || budget === 0) continue;
    tallies.set(id, await tallyServer(remotes, master, budget).catch(() => undefined));
  }
  const counts = topology.slots.map((slot) => {
    const holders = (isSplit(slot) ? [slot.group_id, servingGroup(slot)] : [servingGroup(slot)]).map((id) =>
      tallies.get(id),
    );
    if (holders.includes(undefined)) return null;
    return Math.round(sum(holders.flatMap((holder = []) => holder.map(({ bySlot }) => bySlot.get(slot.id) ?? 0))));
  });
  return { counts, estimated: [...tallies.values()].flat().some((tally) => tally?.estimated) };
}

/** One for each database. */
async function tallyServer(remotes: Remotes, { address, flavour, keyspace }: Server, budget: number): Promise<Tally[]> {
  if (keyspace.size === 0) return [];
  const allKeys = sum(keyspace.values());
  return remotes.withConnection(address, async (connection) => {
    const tallies: Tally[] = [];
    for (const [database, keys] of keyspace) {
      await connection.select(database);
      if (flavour === 'codis') tallies.push({ bySlot: await readSlotCounts(connection), estimated: false });
      else tallies.push(await sample(connection, keys, (budget * keys) / allKeys));
    }
    return tallies;
  });
}

/** A scan goes by a hash that has nothing to do with slots, so its first pages are a fair sample. */
async function sample(connection: RedisConnection, keys: number, budget: number): Promise<Tally> {
  const bySlot = new Map<number, number>();
  let read = 0;
  for await (const page of scanKeys(connection)) {
    if (read >= budget && read < keys) {
      return { bySlot: new Map([...bySlot].map(([slot, count]) => [slot, (count * keys) / read])), estimated: true };
    }
    read += page.length;
    for (const slot of page.filter((key) => !isOwnKey(key)).map(slotOfKey))
      bySlot.set(slot, (bySlot.get(slot) ?? 0) + 1);
  }
  return { bySlot, estimated: false };
}
