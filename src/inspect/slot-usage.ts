/** The owner, state, keys and memory of each slot, for `slots`. */
import { takeCensus } from '../keyspace/census.js';
import type { Census } from '../keyspace/census.js';
import { unfinishedSlots } from '../model/moves.js';
import { sum } from '../model/quantities.js';
import type { SlotUsage, Unanswered } from '../model/reports.js';
import { ALL_SLOTS } from '../model/slots.js';
import { requireGroup, requireMaster, slotOf, slotsInvolving, UNASSIGNED } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { groupsInScope, holdersOf, readLiveTopology, survey } from './survey.js';
import type { Scope } from './survey.js';

interface SlotUsageRequest extends Scope {
  readonly measure: 'nothing' | 'keys' | 'memory';
}

export async function readSlotUsage(
  cluster: Cluster,
  { group, slots = ALL_SLOTS, measure }: SlotUsageRequest,
): Promise<{ slots: SlotUsage[]; unanswered: Unanswered[] }> {
  const topology = await readLiveTopology(cluster);
  const ofGroup = group === undefined ? ALL_SLOTS : slotsInvolving(topology, requireGroup(topology, group).id);
  const chosen = slots.filter((slot) => ofGroup.includes(slot));
  const masters = (measure === 'nothing' ? [] : groupsInScope(topology, { slots: chosen })).map(
    ({ group: { id } }) => ({
      id,
      address: requireMaster(topology, id),
    }),
  );
  const { answers, unanswered } = await survey(
    cluster,
    masters,
    async ({ id, address }) => [id, await takeCensus(cluster, address, { bytes: measure === 'memory' })] as const,
    { needsOne: false },
  );
  const censuses = new Map<number, Census>(answers);
  const moves = new Map(unfinishedSlots(topology).map((move) => [move.slot, move]));

  function total(slot: number, figure: 'keys' | 'bytes'): number | null {
    const parts = holdersOf(slotOf(topology, slot)).map((holder) => censuses.get(holder)?.[figure][slot]);
    return parts.length > 0 && parts.every((part) => part !== undefined) ? sum(parts) : null;
  }

  const usage = chosen.map((slot): SlotUsage => {
    const move = moves.get(slot);
    const owner = move?.source ?? slotOf(topology, slot).group_id;
    return {
      slot,
      group: owner === UNASSIGNED ? null : owner,
      state: move?.state ?? (owner === UNASSIGNED ? 'unassigned' : 'online'),
      target: move?.target ?? null,
      keys: total(slot, 'keys'),
      bytes: measure === 'memory' ? total(slot, 'bytes') : null,
    };
  });
  return { slots: usage, unanswered };
}
