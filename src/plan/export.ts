/** Describes a product as a cluster file that it already matches. */
import { ALL_SLOTS, formatSlots } from '../model/slots.js';
import { slotsOwnedBy } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { balanceSlots } from './balance-slots.js';
import { layoutOf, settled } from './layout.js';
import { takers } from '../model/weights.js';

/** The file's own keys. */
export type ExportedFile = {
  readonly product: string;
  readonly proxies: readonly string[];
  readonly sentinels: readonly string[];
  readonly group: readonly { id: number; servers: readonly string[]; weight?: number; slots?: string }[];
};

/** An even cluster gets weights, so that adding a group to the file is enough to scale it. Any other gets its slots. */
export function exportCluster(recorded: Topology, pinSlots: boolean): ExportedFile {
  const topology = settled(recorded);
  const { product, groups, proxies, sentinels, journal } = topology;
  const layout = layoutOf(topology);
  const weights = new Map(groups.map(({ id }) => [id, layout.includes(id) ? 1 : 0]));
  const isServing = takers(weights).length > 0;
  const isEven = isServing && balanceSlots(layout, ALL_SLOTS, weights).every((owner, slot) => owner === layout[slot]);
  function share(id: number): { weight: number } | { slots: string } {
    if (weights.get(id) === 1 && isEven && !pinSlots) return { weight: 1 };
    if (weights.get(id) === 0 && isServing && journal.drained.includes(id)) return { weight: 0 };
    return { slots: formatSlots(slotsOwnedBy(topology, id)) };
  }
  return {
    product,
    proxies: proxies.map((proxy) => proxy.admin_addr),
    sentinels: sentinels.servers ?? [],
    group: groups.map(({ id, servers }) => ({ id, servers: servers.map(({ server }) => server), ...share(id) })),
  };
}

export async function formatClusterFile({ group, ...rest }: ExportedFile): Promise<string> {
  const { stringify } = await import('smol-toml');
  // `group = []` would make it an error to append a [[group]].
  return stringify(group.length === 0 ? rest : { ...rest, group }).trimEnd();
}
