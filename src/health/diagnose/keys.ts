/** Keys on a group that does not own their slot. */
import { describeSlots } from '../../model/change.js';
import type { Finding, StrayKeys } from '../../model/finding.js';
import { unfinishedSlots } from '../../model/moves.js';
import { factsOf } from '../../model/observation.js';
import type { Observation } from '../../model/observation.js';
import { counted, sum } from '../../model/quantities.js';
import { formatSlots, sortedSlots } from '../../model/slots.js';
import { slotsOwnedBy } from '../../model/topology.js';
import { command } from './advice.js';
import { slotsInFlux } from './routes.js';

export function strayKeys(seen: Observation): Finding[] {
  if (!seen.deep) return [];
  const inFlux = slotsInFlux(seen);
  const started = unfinishedSlots(seen.topology).filter(({ state }) => state !== 'pending' && state !== 'preparing');
  return seen.topology.groups.flatMap(({ id: group, servers: [master] }): Finding[] => {
    const address = master?.server ?? '';
    const [facts, counts] = [factsOf(seen, address), seen.keyCounts.get(address)];
    if (facts === undefined || counts === undefined) return [];
    if (counts.state !== 'up') {
      const message = `the keys of ${address} (group ${group}) were not counted: ${counts.error}`;
      const [severity, hint] =
        facts.flavour === 'pika'
          ? (['warning', "look with Pika's own tools; codis-admin check does the rest"] as const)
          : (['problem', 'codis-admin check --deep --timeout 30s'] as const);
      return [{ code: 'keys-uncounted', severity, group, address, message, hint }];
    }
    const moving = started.filter(({ source, target }) => source === group || target === group);
    const allowed = new Set([...slotsOwnedBy(seen.topology, group), ...moving.map(({ slot }) => slot)]);
    const keys = [...counts.byDatabase].flatMap(([database, bySlot]) =>
      bySlot.flatMap((count, slot): StrayKeys[] =>
        count > 0 && !allowed.has(slot) && !inFlux.has(slot) ? [{ database, slot, count }] : [],
      ),
    );
    return keys.length === 0 ? [] : [strayFinding(group, address, keys)];
  });
}

function strayFinding(group: number, address: string, keys: readonly StrayKeys[]): Finding {
  const slots = sortedSlots(keys.map(({ slot }) => slot));
  const total = counted(sum(keys.map(({ count }) => count)), 'key');
  return {
    code: 'stray-keys',
    severity: 'problem',
    group,
    address,
    slots: formatSlots(slots),
    message: `${address} holds ${total} of ${describeSlots(slots)}, which group ${group} does not own`,
    hint: `${command`key strays --group ${group}`}; then --return gives them to their owners, or --drop deletes them`,
    keys,
  };
}
