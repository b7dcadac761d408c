/**
 * A product's metadata. Records have the field names that Codis stores, and may carry a fork's unknown fields:
 * derive a new record by spreading the old one, so that they survive.
 */
import { sameAddress } from './address.js';
import { refused, usage } from './errors.js';
import { parseWholeNumber } from './quantities.js';
import { ALL_SLOTS } from './slots.js';
import { nonAsciiNote, normalizeInput, refuseGroupedDigits, splitList } from './user-input.js';

/** The `group_id` of a slot that no group owns. */
export const UNASSIGNED = 0;
export const MAX_GROUP_ID = 9999;

export const SLOT_STATES = ['pending', 'preparing', 'prepared', 'migrating', 'finished'] as const;
export type SlotState = (typeof SLOT_STATES)[number];

export interface SlotAction {
  readonly index?: number;
  readonly state?: SlotState;
  readonly target_id?: number;
  /** Ours, and ignored by a dashboard: this move undoes an aborted one, so `--abort` must not cancel it. */
  readonly return_trip?: boolean;
  /** Ours too: the target's identity and contents, from which a later run detects that it has lost keys. */
  readonly receipt?: string;
  /** Ours too: a loss of keys as a run reported it. Every run reports it again, until one accepts it. */
  readonly lost?: string;
  /** Ours too: the slot is finished, but its source keeps keys that differ from the target's, for a person to judge. */
  readonly disputed?: boolean;
}

export interface Slot {
  readonly id: number;
  readonly group_id: number;
  readonly action: SlotAction;
}

export interface GroupServer {
  readonly server: string;
  readonly datacenter: string;
  /** Replication, as the dashboard records it: pending, syncing, synced or synced_failed. */
  readonly action: { readonly index?: number; readonly state?: string };
  readonly replica_group: boolean;
}

export interface Group {
  readonly id: number;
  /** The master comes first. */
  readonly servers: readonly GroupServer[];
  /** Codis omits an `index` of 0. */
  readonly promoting: { readonly index?: number; readonly state?: 'preparing' | 'prepared' | 'finished' };
  readonly out_of_sync: boolean;
}

export interface Proxy {
  readonly id: number;
  readonly token: string;
  readonly start_time: string;
  readonly admin_addr: string;
  readonly proxy_addr: string;
  readonly product_name: string;
  readonly hostname: string;
  readonly datacenter: string;
  readonly jodis_path?: string;
  /** Only forks of Codis set this field. */
  readonly max_slot_num?: number;
}

export interface Sentinels {
  readonly servers?: readonly string[];
  readonly out_of_sync: boolean;
}

/** Slots that go from one group to another. */
export interface Move {
  readonly source: number;
  readonly target: number;
  readonly slots: readonly number[];
}

export interface JournalledCopy extends Move {
  readonly return_trip?: boolean;
  /** Names the receipt that the copy keeps on its target. Absent in an entry of release 1.0, which kept none. */
  readonly receipt?: string;
  /** Slots, as ranges, whose purge from the source has begun. Until the move ends, the receipt must cover them. */
  readonly handed_over?: string;
  /** Slots, as ranges, to which the source took a write after their switch. */
  readonly disputed?: string;
  /** The source's processes as the copy began, if the target may evict the receipt, which has them too. */
  readonly source_runs?: readonly { readonly run_id: string; readonly flushes: number }[];
}

/** The result of `cutover switch`. From the write that stores it, the target has the data, and Codis a stale copy. */
export interface Cutover {
  /** The target's URL, without a user or password. */
  readonly target: string;
  /** In ISO 8601. */
  readonly switched_at: string;
  /** Where the proxies send every request, and the group that stands for it. Without it, every slot is offline. */
  readonly forward?: { readonly group: number; readonly address: string };
  /** Who owned the slots before, for `cutover undo`. */
  readonly owners: readonly { readonly group: number; readonly slots: readonly number[] }[];
  /** The switch has yet to store the slots' records and the retirement. */
  readonly unfinished?: boolean;
  /** Until the target has been seen, after the commit, to be still as this says. */
  readonly unconfirmed?: TargetState;
  /** The login's user, and `--database`, for `cutover undo`. */
  readonly user?: string;
  readonly database?: number;
  /** The target got keys that were on a group which does not own their slot. */
  readonly copied_strays?: boolean;
  /** Absent if the target evicted copies before the switch, or a version before 2.0 made it. */
  readonly receipt?: CutoverReceipt;
  /** From the first write of an undo: Codis's servers no longer have just the data of the switch. */
  readonly copy_back?: CopyBack;
  /** `cutover undo` has given the slots back, and has yet to see every proxy follow. */
  readonly undone?: boolean;
}

/** What stays on the target to show that its data is unbroken: a field of one hash for each tag and database. */
export interface CutoverReceipt {
  readonly field: string;
  readonly id: string;
  readonly tags: readonly number[];
  /** By their numbers on the target. */
  readonly databases: readonly number[];
  /** Each master's count of evictions at the switch, by run id. */
  readonly evicted?: readonly { readonly server: string; readonly keys: number }[];
  /** The target had keys of its own. */
  readonly shared?: boolean;
}

export interface CopyBack {
  /** `--match`. */
  readonly match?: readonly string[];
  /** Codis was equal to the target when it reopened. */
  readonly complete?: boolean;
  /** Codis's masters have yet to be checked after the commit, against this. */
  readonly unconfirmed?: TargetState;
  /** What was found after that. It is reported until someone accepts it. */
  readonly loss?: { readonly code: string; readonly message: string };
}

/** What shows a restart, a failover, a flush or an eviction on a cutover's target. */
export interface TargetState {
  /** `evicted_keys` is absent where evictions are allowed. */
  readonly masters: readonly { readonly address: string; readonly replid: string; readonly evicted_keys?: number }[];
  /** Members of the ledger's sets. */
  readonly marks: readonly { readonly database: number; readonly hash_slot: number; readonly mark: number }[];
}

/** State for which Codis has no field. It lives in a sibling node, which a dashboard never reads. */
export interface Journal {
  /** As stored, a journal with a cutover has version 2. */
  readonly version: 1;
  /** Unfinished moves that copy their keys. */
  readonly copies: readonly JournalledCopy[];
  /** Groups that were drained, and that `rebalance` must not refill. */
  readonly drained: readonly number[];
  readonly cutover?: Cutover;
}

export interface CorruptNode {
  readonly path: string;
  readonly reason: string;
}

export interface Topology {
  readonly product: string;
  /** All 1024, by id. */
  readonly slots: readonly Slot[];
  /** In order of id, as are the proxies. */
  readonly groups: readonly Group[];
  readonly proxies: readonly Proxy[];
  readonly sentinels: Sentinels;
  readonly journal: Journal;
  /** Nodes that could not be read. The rest of the topology treats them as missing. */
  readonly corrupt: readonly CorruptNode[];
}

export function emptyTopology(product: string): Topology {
  return {
    product,
    slots: ALL_SLOTS.map((id) => ({ id, group_id: UNASSIGNED, action: {} })),
    groups: [],
    proxies: [],
    sentinels: { out_of_sync: false },
    journal: { version: 1, copies: [], drained: [] },
    corrupt: [],
  };
}

export function parseProductName(text: string): string {
  const name = normalizeInput(text);
  if (/^\w[\w.-]{0,254}$/.test(name)) return name;
  if (name === '') throw usage('bad-product', "the product's name is empty");
  // The name is left out, since it may be a password.
  const rule = 'use up to 255 letters, digits, "_", "." and "-", and start with none of the last two';
  throw usage('bad-product', `the value given is not a product name: ${rule}${nonAsciiNote(name)}`);
}

export function parseGroupId(text: string): number {
  // `1,200` would be read as one id.
  if (/\d[ ,]+\d/.test(normalizeInput(text)))
    throw usage('bad-number', 'one group id is wanted, with no comma or space');
  return parseWholeNumber(text, 'a group id', 1, MAX_GROUP_ID);
}

/** Reads `1 2`, `1,2` or `1, 2` as distinct ids. */
export function parseGroupIds(words: readonly string[]): number[] {
  const lists = words.map(normalizeInput);
  for (const list of lists) refuseGroupedDigits(list, 'bad-number');
  return [...new Set(lists.flatMap(splitList).map(parseGroupId))];
}

/** Undefined unless the product has been switched, and not reopened since. */
export function cutoverOf({ journal }: Pick<Topology, 'journal'>): Cutover | undefined {
  return journal.cutover?.undone ? undefined : journal.cutover;
}

export function slotOf(topology: Topology, id: number): Slot {
  const slot = topology.slots[id];
  if (slot === undefined) throw new RangeError(`there is no slot ${id}`);
  return slot;
}

export function slotsOwnedBy(topology: Topology, group: number): number[] {
  return topology.slots.filter((slot) => slot.group_id === group).map((slot) => slot.id);
}

/** The slots whose routes may name a group: those that it owns, and those on their way to it. */
export function slotsInvolving(topology: Topology, group: number): number[] {
  return topology.slots
    .filter((slot) => slot.group_id === group || slot.action.target_id === group)
    .map((slot) => slot.id);
}

export function findGroup(topology: Topology, id: number): Group | undefined {
  return topology.groups.find((group) => group.id === id);
}

export function requireGroup(topology: Topology, id: number): Group {
  const group = findGroup(topology, id);
  if (group === undefined) {
    throw refused('group-missing', `group ${id} does not exist`, { hint: `codis-admin group add ${id}` });
  }
  return group;
}

/** The recorded master, which a Sentinel failover may have replaced. */
export function masterOf(topology: Topology, id: number): string | undefined {
  return findGroup(topology, id)?.servers[0]?.server;
}

export function requireMaster(topology: Topology, id: number): string {
  const master = requireGroup(topology, id).servers[0];
  if (master === undefined) {
    throw refused('group-empty', `group ${id} has no server`, { hint: `codis-admin server add ADDR --group ${id}` });
  }
  return master.server;
}

export interface Membership {
  readonly group: Group;
  readonly member: GroupServer;
  /** 0 for the master. */
  readonly index: number;
}

export function findServer(topology: Topology, address: string): Membership | undefined {
  for (const group of topology.groups) {
    const index = group.servers.findIndex(({ server }) => sameAddress(server, address));
    const member = group.servers[index];
    if (member !== undefined) return { group, member, index };
  }
  return undefined;
}

export function withSlots(topology: Topology, ids: Iterable<number>, edit: (slot: Slot) => Slot): Topology {
  const chosen = new Set(ids);
  return { ...topology, slots: topology.slots.map((slot) => (chosen.has(slot.id) ? edit(slot) : slot)) };
}

export function withGroup(topology: Topology, id: number, edit: (group: Group) => Group): Topology {
  return { ...topology, groups: topology.groups.map((group) => (group.id === id ? edit(group) : group)) };
}

export function withJournal(topology: Topology, fields: Partial<Journal>): Topology {
  return { ...topology, journal: { ...topology.journal, ...fields } };
}

/** A product's metadata, apart from its name. */
export interface Dump extends Pick<Topology, 'slots' | 'groups' | 'proxies' | 'sentinels' | 'journal'> {
  /** The text of the nodes that a fork keeps beside Codis's, by path below the product. */
  readonly siblings: Readonly<Record<string, string>>;
}

/** The children of a product that are not siblings. */
export const KNOWN_NODES: readonly string[] = [
  'slots',
  'group',
  'proxy',
  'sentinel',
  'topom',
  'codis-admin',
  'codis-admin-lock',
];

export function withDump(topology: Topology, { slots, groups, proxies, sentinels, journal }: Dump): Topology {
  return { ...topology, slots, groups, proxies, sentinels, journal };
}
