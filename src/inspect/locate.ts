/** Finds the slot, group and server of each key. */
import { keyFields } from '../model/keys.js';
import { unfinishedSlots } from '../model/moves.js';
import type { KeyLocation } from '../model/reports.js';
import { isSplit, servingGroup } from '../model/routes.js';
import { slotOfKey } from '../model/slots.js';
import { masterOf, slotOf, UNASSIGNED } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { readLiveTopology, survey } from './survey.js';

const PIPELINE_LENGTH = 1000;

export async function locateKeys(cluster: Cluster, keys: readonly Buffer[], database: number): Promise<KeyLocation[]> {
  const topology = await readLiveTopology(cluster);
  const moves = new Map(
    unfinishedSlots(topology).map(({ slot, source, target, state }) => [slot, { source, target, state }]),
  );
  const onSource = await findKeysOnSource(cluster, topology, keys, database);
  return keys.map((key) => {
    const slot = slotOf(topology, slotOfKey(key));
    const group = onSource.has(key) ? slot.group_id : servingGroup(slot);
    return {
      ...keyFields(key),
      slot: slot.id,
      group: group === UNASSIGNED ? null : group,
      server: masterOf(topology, group) ?? null,
      move: moves.get(slot.id),
    };
  });
}

/** While a slot is split, a key is on the source if it exists there. Any other is, or would be made, on the target. */
async function findKeysOnSource(
  cluster: Cluster,
  topology: Topology,
  keys: readonly Buffer[],
  database: number,
): Promise<Set<Buffer>> {
  const sources = new Map<string, { address: string; keys: Buffer[] }>();
  for (const key of keys) {
    const slot = slotOf(topology, slotOfKey(key));
    const address = isSplit(slot) ? masterOf(topology, slot.group_id) : undefined;
    if (address === undefined) continue;
    const source = sources.get(address) ?? { address, keys: [] };
    sources.set(address, source);
    source.keys.push(key);
  }
  const onSource = new Set<Buffer>();
  const ask = (source: { address: string; keys: Buffer[] }): Promise<void> =>
    cluster.remotes.withConnection(source.address, async (connection) => {
      await connection.select(database);
      for (let start = 0; start < source.keys.length; start += PIPELINE_LENGTH) {
        const batch = source.keys.slice(start, start + PIPELINE_LENGTH);
        const replies = await Promise.all(batch.map((key) => connection.call(['EXISTS', key])));
        for (const [index, key] of batch.entries()) if (replies[index] === 1) onSource.add(key);
      }
    });
  await survey(cluster, [...sources.values()], ask, { needsOne: false });
  return onSource;
}
