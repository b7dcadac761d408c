/** The JSON of `config dump`: the original codis-admin's `slots`, `group` and `proxy`, then keys that it ignores. */
import * as v from 'valibot';
import { isJsonObject, parseCodisJson } from '../../model/codis-json.js';
import { CodisError, messageOf, usage } from '../../model/errors.js';
import { formatBytes, formatNumber } from '../../model/quantities.js';
import { fromStoredJournal, toGroup, toProxy, toSentinels, toSlot, toStoredJournal } from '../../model/records.js';
import { shellWord } from '../../model/shell.js';
import { emptyTopology, KNOWN_NODES, UNASSIGNED } from '../../model/topology.js';
import type { Dump, Group, Slot, Topology } from '../../model/topology.js';
import { describeLookAlike } from '../../model/user-input.js';

export const MAX_DUMP_BYTES = 16 * 1024 ** 2;
/** Values are counted by their commas. 9,999 groups of five servers have about 300,000. */
const MAX_VALUES = 500_000;
/** The parser takes some 30 bytes for each character of a string. */
const MAX_TEXT = 6 * 1024 ** 2;
const MAX_RECORDS = 10_000;
const MAX_SIBLING_DEPTH = 32;
const BAD_NAME = /^\.{0,2}$|\p{Cc}/u;

/** Strings match too, so that a `//` inside one is kept. */
const STRING_OR_COMMENT = /"[^"\\\n]*(?:\\.[^"\\\n]*)*"?|(?:\/\/|#).*|\/\*[^]*?(?:\*\/|$)/g;

/** Exactly what the original dumps. Like Go, it leaves out an empty list. */
export function originalDocument({ slots, groups, proxies }: Pick<Topology, 'slots' | 'groups' | 'proxies'>): object {
  return {
    ...(slots.length > 0 && { slots: slots.map((slot) => toSlot(slot)) }),
    ...(groups.length > 0 && { group: groups.map((group) => toGroup(group)) }),
    ...(proxies.length > 0 && { proxy: proxies.map((proxy) => toProxy(proxy)) }),
  };
}

export function dumpDocument(dump: Dump): object {
  const sentinel = toSentinels(dump.sentinels);
  const journal = toStoredJournal(dump.journal);
  return {
    ...originalDocument(dump),
    ...((Object.keys(sentinel).length > 1 || sentinel.out_of_sync) && { sentinel }),
    ...(journal && { journal }),
    ...(Object.keys(dump.siblings).length > 0 && { siblings: dump.siblings }),
  };
}

/** A slot that the file leaves out is unassigned. */
export function parseDump(text: string, fileName: string): Dump {
  return readDumpJson(text, fileName, (document) => {
    if (isJsonObject(document.slots) || isJsonObject(document.servers)) {
      throw usage('bad-dump', `${fileName} is a Codis 2 dump`, {
        hint: `codis-admin config convert ${shellWord(fileName)}`,
      });
    }
    if (!['slots', 'group', 'proxy'].some((key) => key in document)) throw new Error('it has no slots, group or proxy');
    const empty = emptyTopology('');
    const listed = listOf(document, 'slots', toSlot);
    requireDistinct('slot', listed, ({ id }) => id);
    const slots = [...empty.slots];
    for (const slot of listed) slots[slot.id] = slot;
    const dump: Dump = {
      slots,
      groups: listOf(document, 'group', toGroup),
      proxies: listOf(document, 'proxy', toProxy),
      sentinels: toSentinels(document.sentinel ?? {}, 'sentinel'),
      journal: document.journal ? fromStoredJournal(document.journal, 'journal') : empty.journal,
      siblings: toSiblings(document.siblings ?? {}),
    };
    checkConsistency(dump);
    return dump;
  });
}

/** Parses a JSON object, with comments allowed, and turns whatever `read` throws into a `bad-dump` error. */
export function readDumpJson<T>(text: string, fileName: string, read: (document: Record<string, unknown>) => T): T {
  try {
    if (text.split(',', MAX_VALUES + 1).length > MAX_VALUES) {
      throw new Error(`it has more than ${formatNumber(MAX_VALUES)} values`);
    }
    let quoted = 0;
    const json = text.replace(STRING_OR_COMMENT, (found) => {
      // A comment is blanked, not removed, so that positions in messages stay true.
      if (!found.startsWith('"')) return ' '.repeat(found.length);
      if ((quoted += found.length) > MAX_TEXT) throw new Error(`its strings take more than ${formatBytes(MAX_TEXT)}`);
      return found;
    });
    const document = parseCodisJson(json);
    if (!isJsonObject(document)) throw new Error('it is not a JSON object');
    return read(document);
  } catch (error) {
    if (error instanceof CodisError && error.code === 'bad-dump') throw error;
    const fault = error instanceof SyntaxError ? 'is cut short or is not JSON' : 'is not a valid dump';
    const position = Number(/ at position (\d+)$/.exec(messageOf(error))?.[1] ?? text.length);
    const cause = [messageOf(error), describeLookAlike(text.charAt(position))].filter(Boolean).join(': ');
    throw usage('bad-dump', `${fileName} ${fault}: ${cause}`, { hint: 'mend the file, or dump again' });
  }
}

function requireDistinct<T>(what: string, items: readonly T[], keyOf: (item: T) => string | number): void {
  const seen = new Set<string | number>();
  for (const key of items.map(keyOf)) {
    if (seen.has(key)) throw new Error(`${what} ${key} appears twice`);
    seen.add(key);
  }
}

function checkConsistency({ slots, groups, proxies, journal }: Omit<Dump, 'sentinels' | 'siblings'>): void {
  requireDistinct('group', groups, ({ id }) => id);
  requireDistinct('proxy', proxies, ({ token }) => token);
  requireDistinct('proxy id', proxies, ({ id }) => id);
  const members = groups.flatMap(({ servers }) => servers);
  requireDistinct('server', members, ({ server }) => server.toLowerCase());
  const serverCounts = new Map(groups.map(({ id, servers }) => [id, servers.length]));
  function requireServer(user: string, group: number): void {
    const count = serverCounts.get(group);
    if (!count) throw new Error(`${user} names group ${group}, which ${count === 0 ? 'has no server' : 'is missing'}`);
  }
  for (const { id, group_id, action } of slots) {
    if (group_id !== UNASSIGNED) requireServer(`slot ${id}`, group_id);
    if (action.state !== undefined) requireServer(`the move of slot ${id}`, action.target_id ?? UNASSIGNED);
  }
  for (const group of journal.copies.flatMap(({ source, target }) => [source, target])) {
    requireServer('the journal', group);
  }
  for (const { id, servers, promoting } of groups) {
    if (promoting.state !== undefined && servers[promoting.index ?? 0] === undefined) {
      throw new Error(`group ${id} is promoting a server that it does not have`);
    }
  }
}

function listOf<T extends { readonly id: number }>(
  document: Record<string, unknown>,
  key: string,
  check: (value: unknown, name: string) => T,
): T[] {
  const list = document[key] ?? [];
  if (!Array.isArray(list)) throw new Error(`${key} must be a list`);
  if (list.length > MAX_RECORDS) throw new Error(`${key} has more than ${formatNumber(MAX_RECORDS)} records`);
  return list.map((value, index) => check(value, `${key}[${index}]`)).sort((a, b) => a.id - b.id);
}

function toSiblings(value: unknown): Dump['siblings'] {
  if (!isJsonObject(value)) throw new Error('siblings must be an object');
  for (const [path, text] of Object.entries(value)) {
    const names = path.split('/');
    const isUnderLeaf = (depth: number): boolean => Object.hasOwn(value, names.slice(0, depth).join('/'));
    if (names.length > MAX_SIBLING_DEPTH || names.some((name, depth) => BAD_NAME.test(name) || isUnderLeaf(depth))) {
      throw new Error(`the sibling "${path}" is not the path of a node below the product`);
    }
    if (KNOWN_NODES.includes(names[0] ?? '')) throw new Error(`the sibling "${path}" is one of Codis's own nodes`);
    if (typeof text !== 'string') throw new Error(`the sibling "${path}" must be a string`);
  }
  return value as Dump['siblings'];
}

const Codis2Slot = v.object({ id: v.number(), group_id: v.number(), state: v.object({ status: v.string() }) });
const Codis2Server = v.object({ addr: v.string(), group_id: v.number(), type: v.string() });
/** A node with no children is dumped as null. */
const Codis2Dump = v.object({
  slots: v.nullish(v.record(v.string(), Codis2Slot), {}),
  servers: v.nullish(v.record(v.string(), v.nullish(v.record(v.string(), Codis2Server), {})), {}),
});

type Codis2Nodes = v.InferOutput<typeof Codis2Dump>;

/**
 * Converts a Codis 2 dump, which is its tree of nodes as nested objects. As in the original codis-admin, the result has
 * no offline slots, no empty groups and no proxies.
 */
export function convertCodis2Dump(text: string, fileName: string): object {
  return readDumpJson(text, fileName, (document) => {
    if (Array.isArray(document.slots) || Array.isArray(document.group))
      throw new Error('it is already in Codis 3 form');
    if (!('slots' in document || 'servers' in document)) throw new Error('it has neither slots nor servers');
    const { success, output, issues } = v.safeParse(Codis2Dump, document);
    if (!success) throw new Error(`${v.getDotPath(issues[0])} is missing or of the wrong type`);
    const converted = { slots: convertSlots(output.slots), groups: convertGroups(output.servers), proxies: [] };
    checkConsistency({ ...emptyTopology(''), ...converted });
    return originalDocument(converted);
  });
}

function convertSlots(nodes: Codis2Nodes['slots']): Slot[] {
  requireDistinct('slot', Object.values(nodes), ({ id }) => id);
  const slots = Object.entries(nodes).flatMap(([name, { id, group_id, state }]) => {
    if (state.status === 'offline') return [];
    if (state.status !== 'online') throw new Error(`slot ${id} is in state "${state.status}": finish its move first`);
    return [toSlot({ id, group_id }, `slots.${name}`)];
  });
  return slots.sort((a, b) => a.id - b.id);
}

function convertGroups(nodes: Codis2Nodes['servers']): Group[] {
  const members = new Map<number, v.InferOutput<typeof Codis2Server>[]>();
  for (const server of Object.values(nodes).flatMap((group) => Object.values(group))) {
    const siblings = members.get(server.group_id) ?? [];
    siblings.push(server);
    members.set(server.group_id, siblings);
  }
  const groups = [...members].map(([id, servers]) => {
    const masters = servers.filter(({ type }) => type === 'master');
    // Codis 3 takes the first server for the master, so a guess would send writes to a replica.
    if (masters.length !== 1) throw new Error(`group ${id} has ${masters.length} masters, and needs exactly one`);
    const ordered = [...masters, ...servers.filter(({ type }) => type !== 'master')];
    return toGroup({ id, servers: ordered.map(({ addr }) => ({ server: addr })) }, `group ${id}`);
  });
  return groups.sort((a, b) => a.id - b.id);
}
