import type { Change } from '../../src/model/change.js';
import { afterChange } from '../../src/model/change.js';
import { parseSlots } from '../../src/model/slots.js';
import { emptyTopology, type Topology, withSlots } from '../../src/model/topology.js';
import { parseClusterFile } from '../../src/plan/formats/cluster-file.js';
import { planDifference } from '../../src/plan/difference.js';

export const carryOut = (topology: Topology, changes: readonly Change[]) => changes.reduce(afterChange, topology);

export const addServer = (group: number, server: string): Change => ({
  kind: 'add-server',
  group,
  server,
  datacenter: '',
  wait: true,
  force: false,
});

/** Slots by group, such as `{ 1: '0-1023', 2: '' }`. Group N has the server `rN:1`. */
export function topologyOf(slots: Record<number, string>): Topology {
  return carryOut(
    emptyTopology('orders'),
    Object.entries(slots).flatMap(([id, ranges]): Change[] => [
      { kind: 'add-group', group: +id },
      addServer(+id, `r${id}:1`),
      { kind: 'assign-slots', group: +id, slots: ranges ? parseSlots(ranges) : [], force: false },
    ]),
  );
}

export function withPending(topology: Topology, slots: readonly number[], target: number): Topology {
  return withSlots(topology, slots, (slot) => ({ ...slot, action: { state: 'pending', target_id: target } }));
}

export const group = (id: number, more = '', servers = [`r${id}:1`]) =>
  `[[group]]\nid = ${id}\nservers = ${JSON.stringify(servers)}\n${more}\n`;

export async function differenceOf(topology: Topology, toml: string, prune = false) {
  const file = await parseClusterFile(toml, 'c.toml');
  return planDifference(topology, { file, exists: true, prune, proxies: { repairs: [], additions: [], unlisted: [] } });
}
