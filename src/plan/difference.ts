/** Plans the changes that make a product match a cluster file. */
import { sameAddress } from '../model/address.js';
import { describeSlots } from '../model/change.js';
import type { Change } from '../model/change.js';
import { refused, usage } from '../model/errors.js';
import { shellWord } from '../model/shell.js';
import { ALL_SLOTS } from '../model/slots.js';
import { findGroup, findServer, UNASSIGNED } from '../model/topology.js';
import type { Group, Proxy, Topology } from '../model/topology.js';
import { weightedGroups } from '../model/weights.js';
import { balanceSlots } from './balance.js';
import type { ClusterFile, GroupEntry } from './formats/cluster-file.js';
import { drainMarks, layoutOf, settled, slotChanges } from './layout.js';
import type { Layout } from './layout.js';
import { planResume } from './slot-requests.js';

/** What only the running proxies can tell: a file may know one by another name than the metadata does. */
export interface ProxyDifference {
  /** For registered proxies that restarted, or whose routes are stale. */
  readonly repairs: readonly Change[];
  readonly additions: readonly Change[];
  readonly unlisted: readonly Proxy[];
}

interface DifferenceRequest {
  readonly file: ClusterFile;
  readonly exists: boolean;
  readonly prune: boolean;
  readonly proxies: ProxyDifference;
}

interface Difference {
  readonly changes: Change[];
  /** Results that the file's author may not expect. */
  readonly warnings: string[];
}

export function planDifference(topology: Topology, { file, exists, prune, proxies }: DifferenceRequest): Difference {
  const start = settled(topology);
  const layout = fileLayout(start, file, prune);
  const { assignments, moves } = slotChanges(layoutOf(start), layout);
  const unlistedGroups = start.groups.filter(({ id }) => !file.groups.some((entry) => entry.id === id));
  const unlistedSentinels = file.sentinels ? without(start.sentinels.servers ?? [], file.sentinels) : [];

  const changes: Change[] = [
    ...(exists ? [] : [{ kind: 'create-product', product: topology.product } as const]),
    // Every later push needs the registered proxies, and a killed run may have left slots locked.
    ...proxies.repairs,
    ...planResume(topology),
    ...file.groups
      .filter(({ id }) => !findGroup(start, id))
      .map(({ id }): Change => ({ kind: 'add-group', group: id })),
    ...file.groups.flatMap((entry) => addServers(start, entry)),
    // A new proxy goes online only once it has somewhere to send every key.
    ...assignments,
    ...proxies.additions,
    ...drainMarks(start, wantedMarks(file, prune ? unlistedGroups : [])),
    ...moves,
    ...without(file.sentinels ?? [], start.sentinels.servers ?? []).map((address): Change => ({
      kind: 'add-sentinel',
      address,
    })),
  ];
  if (prune) {
    changes.push(
      ...unlistedSentinels.map((address): Change => ({ kind: 'remove-sentinel', address, force: false })),
      ...file.groups.flatMap((entry) => pruneServers(start, entry, layout)),
      ...unlistedGroups.flatMap((group) => planGroupRemoval(group, false)),
      ...proxies.unlisted.map(({ admin_addr, token }): Change => ({
        kind: 'remove-proxy',
        address: admin_addr,
        token,
        force: false,
      })),
    );
  }
  // A killed run may have changed a group without telling them. Last, since a dead one may be among the removed.
  if (start.sentinels.out_of_sync && start.sentinels.servers?.length) changes.push({ kind: 'resync-sentinels' });

  const kept = [
    ...unlistedGroups.map(({ id }) => `group ${id}`),
    ...file.groups.flatMap((entry) => unlistedServers(start, entry)).map((server) => `server ${server}`),
    ...proxies.unlisted.map(({ admin_addr }) => `proxy ${admin_addr}`),
    ...unlistedSentinels.map((address) => `sentinel ${address}`),
  ];
  const leftAlone = prune || kept.length === 0 ? [] : [`not in the file, and kept without --prune: ${kept.join(', ')}`];
  return { changes, warnings: [...leftAlone, ...layoutWarnings(start, file, layout)] };
}

function wantedMarks(file: ClusterFile, pruned: readonly Group[]): [group: number, drained: boolean][] {
  return [
    ...file.groups
      .filter(({ weight, slots }) => weight !== undefined || slots?.length)
      .map(({ id, weight }): [number, boolean] => [id, weight === 0]),
    ...pruned.map(({ id }): [number, boolean] => [id, true]),
  ];
}

/** The order in the file counts only in a group that has no master yet, so it never undoes a failover. */
function addServers(topology: Topology, { id, servers }: GroupEntry): Change[] {
  return servers.flatMap((server): Change[] => {
    const currentGroup = findServer(topology, server)?.group.id;
    if (currentGroup === undefined)
      return [{ kind: 'add-server', group: id, server, datacenter: '', wait: true, force: false }];
    if (currentGroup === id) return finishAdding(topology, server);
    throw refused('server-in-use', `the file has ${server} in group ${id}, but it is in group ${currentGroup}`, {
      hint: `take it out of the file and apply with --prune; then list it in group ${id} and apply again`,
    });
  });
}

/** A replica is recorded before it has synced, so a killed run can leave one that is not a replica yet. */
export function finishAdding(topology: Topology, address: string): Change[] {
  const found = findServer(topology, address);
  if (!found?.index || found.member.action.state !== 'syncing') return [];
  return [{ kind: 'sync-server', group: found.group.id, server: found.member.server, wait: true, force: false }];
}

function unlistedServers(topology: Topology, { id, servers }: GroupEntry): string[] {
  return without(findGroup(topology, id)?.servers.map(({ server }) => server) ?? [], servers);
}

function pruneServers(topology: Topology, entry: GroupEntry, layout: Layout): Change[] {
  const servers = unlistedServers(topology, entry);
  const master = servers.find((server) => findServer(topology, server)?.index === 0);
  const [successor] = entry.servers;
  if (master === undefined || (successor === undefined && !layout.includes(entry.id)))
    return removeServers(entry.id, servers);
  const addFirst = entry.servers.some((server) => !findServer(topology, server)) ? 'apply without --prune, then ' : '';
  throw refused('master-unlisted', `${master} is the master of group ${entry.id}, and the file leaves it out`, {
    hint:
      successor === undefined
        ? `give group ${entry.id} weight = 0, which drains it first`
        : `list it; or, to replace it, ${addFirst}run codis-admin server promote ${shellWord(successor)} and apply again`,
  });
}

export function planGroupRemoval({ id, servers }: Group, force: boolean): Change[] {
  const members = servers.map(({ server }) => server);
  return [...removeServers(id, members, force), { kind: 'remove-group', group: id, force }];
}

/** The master goes last. */
function removeServers(group: number, servers: readonly string[], force = false): Change[] {
  return servers.toReversed().map((server) => ({ kind: 'remove-server', group, server, force }));
}

function layoutWarnings(topology: Topology, file: ClusterFile, layout: Layout): string[] {
  const unassigned = ALL_SLOTS.filter((slot) => layout[slot] === UNASSIGNED);
  const empty = file.groups.filter(
    ({ id, servers, weight, slots }) => servers.length > 0 && weight !== 0 && !slots && !layout.includes(id),
  );
  return [
    ...(unassigned.length > 0 ? [`no group serves ${describeSlots(unassigned)}`] : []),
    ...empty.map((entry) =>
      weightOf(topology, entry) === 0
        ? `group ${entry.id} was drained, and stays empty until the file gives it a weight or slots`
        : `group ${entry.id} gets no slots: too few are left to share by weight`,
    ),
  ];
}

function without(addresses: readonly string[], others: readonly string[]): string[] {
  return addresses.filter((address) => !others.some((other) => sameAddress(address, other)));
}

/**
 * Where a cluster file puts each slot. A slot that the file names goes to its group, and the rest are shared by weight.
 * A group keeps its slots if the file omits it (unless with `prune`), or lists it with neither a server nor a weight.
 */
function fileLayout(topology: Topology, file: ClusterFile, prune: boolean): Layout {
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
  if (weightedGroups(weights).length > 0) return balanceSlots(layout, pool, weights);

  const ownerless = pool.filter((slot) => layout[slot] !== UNASSIGNED);
  if (ownerless.length === 0) return layout;
  throw usage('bad-cluster-file', `the file leaves no group for ${describeSlots(ownerless)}`, {
    hint: "add them to a group's slots, or give a group a weight above 0",
  });
}

/** A drained group stays empty until the file gives it a weight or slots. */
function weightOf({ journal }: Topology, { id, servers, weight, slots }: GroupEntry): number {
  return weight ?? (slots !== undefined || servers.length === 0 || journal.drained.includes(id) ? 0 : 1);
}
