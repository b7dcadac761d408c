/** One row to a group: its master, its replicas, and how full and busy it is beside the others. */
import type { PageCluster } from '../src/model/page.js';
import type { GroupStatus, ServerStatus } from '../src/model/status.js';
import { byId, element, update } from './dom.js';
import type { Child } from './dom.js';
import { bytes, whole } from './format.js';
import { address, bar, groupChip, heading, quiet, sign, state, table } from './parts.js';
import type { Column, Tone } from './parts.js';

const NEARLY_FULL = 0.9;

type Fault = readonly [tone: Tone, text: string];

export function showGroups({ status: { groups } }: PageCluster): void {
  const most = (figure: (group: GroupStatus) => number | null | undefined): number =>
    Math.max(...groups.map((group) => figure(group) ?? 0));
  const [mostMemory, mostCommands] = [most(({ master }) => master?.usedMemory), most(commandsOf)];
  const columns: Column<GroupStatus>[] = [
    { title: 'Group', class: 'name', cell: ({ id, drained }) => [groupChip(id), drained && quiet(' drained')] },
    { title: 'Master', class: 'wide', cell: ({ master }) => (master ? masterLine(master) : quiet('no server')) },
    { title: 'Replicas', class: 'wide', cell: replicaLines },
    {
      title: 'Slots',
      class: 'figure',
      cell: ({ slots, slotCount }) => element('span', { title: slots }, whole(slotCount)),
    },
    { title: 'Keys', class: 'figure', cell: ({ master }) => whole(master?.keys) },
    { title: 'Memory', class: 'figure', cell: ({ master }) => memory(master, mostMemory) },
    {
      title: 'Commands/s',
      class: 'figure',
      cell: (group) => [whole(commandsOf(group)), bar((commandsOf(group) ?? 0) / mostCommands)],
    },
  ];
  const software = [...new Set(groups.flatMap(({ master }) => master?.software ?? []))].join(' · ');
  update(byId('groups'), heading('Groups', software), groups.length > 0 ? table(columns, groups) : quiet('None yet.'));
}

/** A replica's own figure counts the writes that it replays, which are the master's over again. */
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

function masterLine(master: ServerStatus): HTMLElement {
  return serverLine(master, ownFault(master) ?? (master.role === 'replica' ? ['bad', 'not a master'] : undefined));
}

function replicaLines({ master, replicas }: GroupStatus): Child {
  if (replicas.length === 0) return quiet('none');
  return replicas.map((replica) => {
    const lag = replica.lagBytes ? `${bytes(replica.lagBytes)} behind` : replica.lagBytes === 0 ? 'no lag' : 'linked';
    const note = replica.replicaReads ? `${lag} · takes reads` : lag;
    return serverLine(replica, ownFault(replica) ?? linkFault(replica, master), note);
  });
}

function ownFault({ state }: ServerStatus): Fault | undefined {
  return state === 'up' ? undefined : [state === 'loading' ? 'warn' : 'bad', state.replace('-', ' ')];
}

function linkFault({ replicaOf, link }: ServerStatus, master: ServerStatus | null): Fault | undefined {
  if (replicaOf === null) return ['bad', 'detached'];
  if (replicaOf !== master?.address) return ['bad', `follows ${replicaOf}`];
  if (link === 'syncing') return ['warn', 'syncing'];
  return link === 'up' ? undefined : ['bad', 'link down'];
}

function serverLine(server: ServerStatus, fault: Fault | undefined, note?: string): HTMLElement {
  const remark = fault ? state(...fault) : note && quiet(note);
  return element(
    'div',
    { class: 'server' },
    address(server.address),
    server.datacenter && quiet(server.datacenter),
    remark,
  );
}
