/** Where a cluster file puts each slot. */
import { describeSlots } from '../model/change.js';
import { usage } from '../model/errors.js';
import { ALL_SLOTS } from '../model/slots.js';
import { UNASSIGNED } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { takers } from '../model/weights.js';
import { balanceSlots } from './balance-slots.js';
import type { ClusterFile, GroupEntry } from './formats/cluster-file.js';
import { layoutOf } from './layout.js';
import type { Layout } from './layout.js';

/**
 * A slot that the file names goes to its group. The others are shared by weight, but for those of a group that is
 * left alone: one that the file omits, unless with `prune`, or lists with neither a server nor a weight.
 */
export function fileLayout(topology: Topology, file: ClusterFile, prune: boolean): Layout {
  const pins = new Map(file.groups.flatMap(({ id, slots = [] }) => slots.map((slot) => [slot, id] as const)));
  const layout = layoutOf(topology).map((owner, slot) => pins.get(slot) ?? owner);
  const entries = new Map(file.groups.map((entry) => [entry.id, entry]));
  const isShared = (owner = UNASSIGNED): boolean => {
    const entry = entries.get(owner);
    if (entry === undefined) return prune || owner === UNASSIGNED;
    return entry.servers.length > 0 || entry.weight !== undefined || entry.slots !== undefined;
  };
  const pool = ALL_SLOTS.filter((slot) => !pins.has(slot) && isShared(layout[slot]));
  const weights = new Map(file.groups.map((entry) => [entry.id, weightOf(topology, entry)]));
  if (takers(weights).length > 0) return balanceSlots(layout, pool, weights);

  const homeless = pool.filter((slot) => layout[slot] !== UNASSIGNED);
  if (homeless.length === 0) return layout;
  throw usage('bad-cluster-file', `the file leaves no group for ${describeSlots(homeless)}`, {
    hint: "add them to a group's slots, or give a group a weight above 0",
  });
}

/** A drained group stays empty until the file gives it a weight or slots. */
export function weightOf({ journal }: Topology, { id, servers, weight, slots }: GroupEntry): number {
  return weight ?? (slots !== undefined || servers.length === 0 || journal.drained.includes(id) ? 0 : 1);
}
