/** The members of the ZooKeeper or etcd ensemble. They are shown even while the metadata cannot be read. */
import type { MemberStatus } from '../src/model/coordinator.js';
import type { PageView } from '../src/model/page.js';
import { byId, update } from './dom.js';
import { address, heading, quiet, state, table } from './parts.js';
import type { Column } from './parts.js';

const COLUMNS: readonly Column<MemberStatus>[] = [
  { title: 'Member', class: 'wide', cell: (member) => address(member.address) },
  { title: 'State', cell: (member) => state(member.state === 'up' ? 'good' : 'bad', member.state.replace('-', ' ')) },
  { title: 'Role', cell: ({ role }) => role ?? quiet('–') },
  { title: 'Latency', class: 'figure', cell: ({ latencyMs }) => (latencyMs === null ? '–' : `${latencyMs} ms`) },
];

/** Old data is not shown: the members would seem to be up through an outage. */
export function showCoordinator({ coordinator }: PageView, isCurrent: boolean): void {
  const section = byId('coordinator');
  section.hidden = coordinator === null || !isCurrent;
  if (coordinator === null) return;
  const name = coordinator.kind === 'etcd' ? 'etcd' : 'ZooKeeper';
  update(section, heading('Coordinator', name), table(COLUMNS, coordinator.members));
}
