/** Shows what `config rebuild` has worked out. */
import { counted } from '../model/quantities.js';
import type { Ambiguity, SlotDecision } from '../model/reports.js';
import { formatSlots, parseSlots } from '../model/slots.js';
import { slotsOwnedBy } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { joinLines, joinParagraphs, truncateRanges } from './layout.js';
import { printable } from './printable.js';
import { table } from './screen.js';
import type { Screen } from './screen.js';

const RANGES_WIDTH = 40;
const AMBIGUITY_LABELS: Readonly<Record<Ambiguity, string>> = {
  empty: 'empty everywhere',
  'claimed-twice': 'claimed twice',
  'proxies-disagree': 'proxies disagree',
  moving: 'moving',
  offline: 'offline',
};

export function rebuildView(screen: Screen, topology: Topology, decisions: readonly SlotDecision[]): string {
  const groups = topology.groups.map(({ id, servers: [master, ...replicas] }) => {
    const slots = slotsOwnedBy(topology, id);
    const ranges = truncateRanges(formatSlots(slots), RANGES_WIDTH) || '-';
    return [id, master?.server ?? '-', replicas.map(({ server }) => server).join(',') || '-', slots.length, ranges];
  });
  const list = (title: string, addresses: readonly string[]): string =>
    `${title}: ${printable(addresses.join(', ')) || 'none'}`;
  const hasStrays = decisions.some(({ group, target, holders }) =>
    holders.some((holder) => holder.group !== group && holder.group !== target),
  );
  return joinParagraphs(
    table(screen, ['GROUP', 'MASTER', 'REPLICAS', 'SLOTS', 'RANGES'], groups),
    joinLines(
      list(
        'Proxies',
        topology.proxies.map(({ admin_addr }) => admin_addr),
      ),
      list('Sentinels', topology.sentinels.servers ?? []),
    ),
    joinLines(
      ...decisions.map((decision) => decisionLine(screen, decision)),
      hasStrays ? 'No key is deleted. Afterwards, codis-admin key strays lists those that clients cannot see.' : '',
      decisions.some(({ target }) => target !== null) ? 'Afterwards, run codis-admin slot-migrate --resume.' : '',
    ),
  );
}

function decisionLine({ style }: Screen, { doubt, slots, group, target, reason, holders }: SlotDecision): string {
  const owner = group === null ? 'no group' : `group ${group}`;
  const outcome = target === null ? `given to ${owner}` : `recorded as moving from ${owner} to group ${target}`;
  const keys = holders.map((holder) => `group ${holder.group} has ${counted(holder.keys, 'key')}`).join(', ');
  const count = parseSlots(slots).length;
  // The ranges of many slots come last, where they push nothing aside.
  const [subject, ranges] = count === 1 ? [`slot ${slots}`, ''] : [counted(count, 'slot'), ` (${slots})`];
  return `${style.yellow(`${AMBIGUITY_LABELS[doubt]}:`)} ${subject} ${outcome}, as ${reason}${keys && `; ${keys}`}${ranges}`;
}
