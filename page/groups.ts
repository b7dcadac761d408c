/** One row to a group: its master, its replicas, and how full and busy it is beside the others. */
import type { PageCluster } from '../src/model/page.js';
import type { GroupStatus, ServerStatus } from '../src/model/status.js';
import { actionButton, buttonRow } from './buttons.js';
import { byId, element, update } from './dom.js';
import type { Child } from './dom.js';
import { bytes, whole } from './format.js';
import { address, bar, groupChip, heading, quiet, sign, slotRanges, state, table } from './parts.js';
import type { Column } from './parts.js';
import { session } from './session.js';

const NEARLY_FULL = 0.9;
const VISIBLE_RANGES = 3;

export function showGroups({ status: { groups } }: PageCluster): void {
  const most = (figure: (group: GroupStatus) => number | null | undefined): number =>
    Math.max(...groups.map((group) => figure(group) ?? 0));
  const [mostMemory, mostCommands] = [most(({ master }) => master?.usedMemory), most(commandsOf)];
  const columns: Column<GroupStatus>[] = [
    { title: 'Group', class: 'name', cell: ({ id, drained }) => [groupChip(id), drained && quiet(' drained')] },
    { title: 'Master', class: 'master', cell: ({ master }) => (master ? serverLine(master) : quiet('no server')) },
    { title: 'Replicas', class: 'wide replicas', cell: replicaLines },
    { title: 'Ranges', class: 'wide', cell: rangesOf },
    { title: 'Slots', class: 'figure', cell: ({ slotCount }) => whole(slotCount) },
    { title: 'Keys', class: 'figure', cell: ({ master }) => whole(master?.keys) },
    { title: 'Memory', class: 'figure', cell: ({ master }) => memory(master, mostMemory) },
    {
      title: 'Commands/s',
      class: 'figure',
      cell: (group) => [whole(commandsOf(group)), bar((commandsOf(group) ?? 0) / mostCommands)],
    },
  ];
  if (session.isOpen) columns.push({ title: 'Actions', class: 'row-actions', cell: groupButtons });
  const software = [...new Set(groups.flatMap(({ master }) => master?.software ?? []))].join(' · ');
  update(
    byId('groups'),
    heading('Groups', software, buttonRow([actionButton('Add group', 'group-add')])),
    groups.length > 0 ? table(columns, groups) : quiet('None yet.'),
  );
}

function groupButtons({ id, slotCount }: GroupStatus): Child {
  const values = { group: `${id}` };
  return buttonRow([
    slotCount > 0 && actionButton('Drain', 'group-drain', values, `Drain group ${id}`),
    actionButton('Add server', 'server-add', values, `Add server to group ${id}`),
  ]);
}

function rangesOf({ slots }: GroupStatus): Child {
  const count = slots.split(',').length;
  if (count <= VISIBLE_RANGES) return slotRanges(slots || 'none');
  return element('details', {}, element('summary', {}, `${whole(count)} ranges`), slotRanges(slots));
}

/** Only the master's figure: a replica's also counts the master's writes that it replays. */
function commandsOf({ master }: GroupStatus): number | null {
  return master?.opsPerSecond ?? null;
}

function memory(master: ServerStatus | null, mostOfAny: number): Child {
  const [used, limit] = [master?.usedMemory ?? null, master?.maxMemory ?? 0];
  if (used === null || limit === 0) return [bytes(used), bar((used ?? 0) / mostOfAny)];
  const isNearlyFull = used / limit >= NEARLY_FULL;
  const figures = element('span', {}, isNearlyFull && sign('warn'), bytes(used), quiet(` / ${bytes(limit)}`));
  return [figures, bar(used / limit, isNearlyFull ? 'warn' : undefined)];
}

function replicaLines({ replicas }: GroupStatus): Child {
  if (replicas.length === 0) return element('span', { class: 'quiet none' }, 'none');
  return replicas.map((replica) => {
    const lag = replica.lagBytes ? `${bytes(replica.lagBytes)} behind` : replica.lagBytes === 0 ? 'no lag' : 'linked';
    const promote = actionButton(
      'Promote',
      'server-promote',
      { address: replica.address },
      `Promote ${replica.address}`,
    );
    return serverLine(replica, replica.replicaReads ? `${lag} · takes reads` : lag, promote);
  });
}

function serverLine(server: ServerStatus, note?: string, button?: Child): HTMLElement {
  const { condition } = server;
  const tone = condition === 'loading' || condition === 'syncing' ? 'warn' : 'bad';
  const remark = condition === 'ok' ? note && quiet(note) : state(tone, condition.replaceAll('-', ' '));
  return element(
    'div',
    { class: 'server' },
    address(server.address),
    server.datacenter && quiet(server.datacenter),
    remark,
    button,
  );
}
