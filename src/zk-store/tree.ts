/** Maps a product's nodes to a topology, and a changed topology to writes. */
import { formatCodisJson, parseCodisJson } from '../model/codis-json.js';
import { messageOf, refused } from '../model/errors.js';
import { unfinishedSlots } from '../model/moves.js';
import { fromStoredJournal, toGroup, toProxy, toSentinels, toSlot, toStoredJournal } from '../model/records.js';
import { emptyTopology, slotOf, UNASSIGNED } from '../model/topology.js';
import type { CorruptNode, Group, Proxy, Slot, Topology } from '../model/topology.js';
import type { Client, StoredNode, Write } from './client.js';
import { LOCK_NAME, productPath } from './paths.js';

/** A kind of record that has a directory to itself. */
interface Collection<T> {
  readonly directory: string;
  readonly nameOf: (record: T) => string;
  readonly check: (value: unknown) => T;
}

const padded = (id: number): string => String(id).padStart(4, '0');
const SLOTS: Collection<Slot> = { directory: 'slots', nameOf: ({ id }) => `slot-${padded(id)}`, check: toSlot };
const GROUPS: Collection<Group> = { directory: 'group', nameOf: ({ id }) => `group-${padded(id)}`, check: toGroup };
const PROXIES: Collection<Proxy> = { directory: 'proxy', nameOf: ({ token }) => `proxy-${token}`, check: toProxy };
const SENTINEL_NAME = 'sentinel';
const JOURNAL_NAME = 'codis-admin';

export interface Tree {
  readonly topology: Topology;
  /** By path, corrupt ones included. */
  readonly nodes: Map<string, StoredNode>;
  readonly exists: boolean;
}

/** With `onlySlots`, the other slots read as unassigned. */
export async function readTree(client: Client, product: string, onlySlots?: readonly number[]): Promise<Tree> {
  const root = productPath(product);
  const [names = [], slotNodes, groupNodes, proxyNodes, sentinelNode, journalNode] = await Promise.all([
    client.list(root),
    readSlotNodes(client, `${root}/${SLOTS.directory}`, onlySlots),
    client.readChildren(`${root}/${GROUPS.directory}`),
    client.readChildren(`${root}/${PROXIES.directory}`),
    client.read(`${root}/${SENTINEL_NAME}`),
    client.read(`${root}/${JOURNAL_NAME}`),
  ]);
  const nodes = new Map<string, StoredNode>();
  const corrupt: CorruptNode[] = [];

  function decode<T>(name: string, node: StoredNode | undefined, check: (value: unknown) => T): T | undefined {
    if (node === undefined) return undefined;
    const path = `${root}/${name}`;
    nodes.set(path, node);
    try {
      if (node.data.length === 0) throw new Error('it is empty');
      return check(parseCodisJson(node.data.toString()));
    } catch (error) {
      corrupt.push({ path, reason: `${error instanceof SyntaxError ? 'it is not JSON: ' : ''}${messageOf(error)}` });
      return undefined;
    }
  }

  function decodeAll<T extends { id: number }>(kind: Collection<T>, children: Iterable<[string, StoredNode]>): T[] {
    const records = [...children].map(([name, node]) =>
      decode(`${kind.directory}/${name}`, node, (value) => {
        const record = kind.check(value);
        if (kind.nameOf(record) !== name) throw new Error(`it holds the record of ${kind.nameOf(record)}`);
        return record;
      }),
    );
    return records.filter((record) => record !== undefined).sort((a, b) => a.id - b.id);
  }

  const empty = emptyTopology(product);
  // Codis reads slots by name, so other children of that directory do no harm.
  const slotNames = new Set(empty.slots.map(SLOTS.nameOf));
  const slots = [...empty.slots];
  const namedSlots = [...slotNodes].filter(([name]) => slotNames.has(name));
  for (const slot of decodeAll(SLOTS, namedSlots)) slots[slot.id] = slot;
  const topology: Topology = {
    product,
    slots,
    groups: decodeAll(GROUPS, groupNodes),
    proxies: decodeAll(PROXIES, proxyNodes),
    sentinels: decode(SENTINEL_NAME, sentinelNode, toSentinels) ?? empty.sentinels,
    journal: decode(JOURNAL_NAME, journalNode, fromStoredJournal) ?? empty.journal,
    corrupt: corrupt.sort((a, b) => (a.path < b.path ? -1 : 1)),
  };
  return { topology, nodes, exists: names.some((name) => name !== LOCK_NAME) };
}

async function readSlotNodes(
  client: Client,
  directory: string,
  ids: readonly number[] | undefined,
): Promise<Map<string, StoredNode>> {
  if (ids === undefined) return client.readChildren(directory);
  const names = ids.map((id) => SLOTS.nameOf({ id, group_id: UNASSIGNED, action: {} }));
  const nodes = await Promise.all(names.map((name) => client.read(`${directory}/${name}`)));
  return new Map(names.flatMap((name, index) => (nodes[index] ? [[name, nodes[index]] as const] : [])));
}

export async function readGroups(client: Client, product: string): Promise<Group[]> {
  const nodes = await client.readChildren(`${productPath(product)}/${GROUPS.directory}`);
  return [...nodes].flatMap(([, { data }]) => {
    try {
      return [toGroup(parseCodisJson(data.toString()))];
    } catch {
      return [];
    }
  });
}

export function missingSlotWrites({ topology, nodes }: Tree): Write[] {
  return topology.slots
    .map((slot) => ({ slot, path: pathOf(topology, SLOTS, slot) }))
    .filter(({ path }) => !nodes.has(path))
    .map(({ slot, path }) => ({ path, data: encode(toSlot(slot)), expected: undefined }));
}

export function corruptNodeRemovals({ topology, nodes }: Tree, which: 'journal' | 'all'): Write[] {
  return topology.corrupt
    .filter(({ path }) => which === 'all' || path === journalPathOf(topology))
    .map(({ path }) => ({ path, data: undefined, expected: nodes.get(path) }));
}

/** In stages, so that without transactions no slot names a missing group, and no proxy sees half a restore. */
export function changeWrites({ topology: before, nodes }: Tree, after: Topology): Write[][] {
  const corrupt = new Map(before.corrupt.map(({ path, reason }) => [path, reason]));

  function writeOf<T>(path: string, old: T | undefined, next: T | undefined, store: (record: T) => unknown): Write[] {
    if (old === next) return [];
    const [oldData, data] = [old, next].map((record) => (record === undefined ? undefined : encode(store(record))));
    const same = oldData && data ? oldData.equals(data) : oldData === data;
    // A corrupt node reads as the empty record, so storing the empty record over it is a change.
    return same && !(data && corrupt.has(path)) ? [] : [{ path, data, expected: nodes.get(path) }];
  }

  function writesOf<T>(kind: Collection<T>, old: readonly T[], next: readonly T[]): Write[] {
    if (old === next) return [];
    // Most records stay in place, and clients may be waiting for this write.
    const changedByPath = (records: readonly T[], others: readonly T[]): Map<string, T> =>
      new Map(
        records.filter((each, index) => each !== others[index]).map((each) => [pathOf(before, kind, each), each]),
      );
    const [olds, nexts] = [changedByPath(old, next), changedByPath(next, old)];
    const paths = new Set([...olds.keys(), ...nexts.keys()]);
    return [...paths].flatMap((path) => writeOf(path, olds.get(path), nexts.get(path), kind.check));
  }

  const root = productPath(before.product);
  const journalPath = journalPathOf(before);
  const journal = writeOf(journalPath, before.journal, after.journal, toStoredJournal);
  if (journal.length > 0 && corrupt.has(journalPath)) {
    // The journal may be the only record of an unfinished move.
    const message = `${journalPath} cannot be read, so it is not overwritten: ${corrupt.get(journalPath)}`;
    throw refused('corrupt-node', message, { hint: 'codis-admin check' });
  }
  const groups = writesOf(GROUPS, before.groups, after.groups);
  const proxies = writesOf(PROXIES, before.proxies, after.proxies);
  const stages = [
    groups.filter(({ data }) => data !== undefined),
    writesOf(SLOTS, before.slots, after.slots),
    [...journal, ...writeOf(`${root}/${SENTINEL_NAME}`, before.sentinels, after.sentinels, toSentinels)],
    [...proxies, ...groups.filter(({ data }) => data === undefined)],
  ];
  return stages.filter((stage) => stage.length > 0);
}

export function sameSlotWrites({ topology, nodes }: Tree, slots: readonly number[]): Write[] {
  return slots.flatMap((id) => {
    const path = pathOf(topology, SLOTS, slotOf(topology, id));
    const expected = nodes.get(path);
    return expected === undefined ? [] : { path, data: expected.data, expected };
  });
}

/** The nodes that an earlier holder writes while it has slots locked: the journal, and the slots that are moving. */
export function nodesToFence({ topology, nodes }: Tree): Map<string, number | 'journal'> {
  const moving = unfinishedSlots(topology).filter(({ state }) => state !== 'pending');
  const paths = moving.map(({ slot }) => [pathOf(topology, SLOTS, slotOf(topology, slot)), slot] as const);
  return new Map(
    [...paths, [journalPathOf(topology), 'journal'] as const].filter(([path]) => nodes.has(path)) as [
      string,
      number | 'journal',
    ][],
  );
}

export function missingJournalWrites({ topology, nodes }: Tree): Write[] {
  const path = journalPathOf(topology);
  return nodes.has(path) ? [] : [{ path, data: encode(topology.journal), expected: undefined }];
}

function journalPathOf({ product }: Topology): string {
  return `${productPath(product)}/${JOURNAL_NAME}`;
}

function pathOf<T>({ product }: Topology, kind: Collection<T>, record: T): string {
  return `${productPath(product)}/${kind.directory}/${kind.nameOf(record)}`;
}

function encode(stored: unknown): Buffer | undefined {
  return stored === undefined ? undefined : Buffer.from(formatCodisJson(stored));
}
