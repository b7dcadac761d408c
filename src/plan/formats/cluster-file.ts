/** Reads and writes the TOML file of `plan`, `apply` and `export`. A mistake is a usage error that says where it is. */
import { mapAddresses, normalizeAddress } from '../../model/address.js';
import { describeSlots } from '../../model/change.js';
import { CodisError, usage } from '../../model/errors.js';
import { ALL_SLOTS, formatSlots, parseSlots } from '../../model/slots.js';
import { parseGroupId, parseProductName, slotsOwnedBy } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';
import { parseWeight, weightedGroups } from '../../model/weights.js';
import { balanceSlots } from '../balance.js';
import { layoutOf, settled } from '../layout.js';
import { parseToml } from './toml.js';

/** One `[[group]]` of the file, which has a `weight`, or `slots`, or neither. */
export interface GroupEntry {
  readonly id: number;
  readonly servers: readonly string[];
  readonly weight?: number;
  readonly slots?: readonly number[];
}

/** An absent list means "leave as it is". */
export interface ClusterFile {
  readonly product?: string;
  readonly proxies?: readonly string[];
  readonly sentinels?: readonly string[];
  readonly groups: readonly GroupEntry[];
}

/** The top level of the file, or one `[[group]]`. */
interface Section {
  readonly values: Readonly<Record<string, unknown>>;
  /** Names the file, the line if it can be found, and the group. */
  where(key?: string): string;
}

const FILE_KEYS = ['product', 'proxies', 'sentinels', 'group'];
const GROUP_KEYS = ['id', 'servers', 'weight', 'slots'];
const GROUP_HEADER = /^\s*\[\[\s*group\s*\]\]/;

export async function parseClusterFile(text: string, fileName: string): Promise<ClusterFile> {
  const values = await parseToml(text, fileName);
  const lines = text.split('\n');
  const headers = lines.flatMap((line, index) => (GROUP_HEADER.test(line) ? [index] : []));
  const top: Section = { values, where: (key) => fileName + lineOf(lines, key, 0, lines.length) };
  if (Object.keys(values).length === 0) throw fileError(fileName, 'the file is empty', 'codis-admin export prints one');
  if ('coordinator_name' in values || 'product_name' in values) {
    throw fileError(fileName, 'this is a Codis config, not a cluster file', 'codis-admin export prints a cluster file');
  }
  refuseUnknownKeys(top, FILE_KEYS);

  const sections = (read(top, 'group', asTables) ?? []).map((group, index): Section => {
    const name = typeof group.id === 'number' ? `group ${group.id}` : `[[group]] number ${index + 1}`;
    const [from, to = lines.length] = [headers[index], headers[index + 1]];
    const line = (key?: string): string => (from === undefined ? '' : lineOf(lines, key, from, to) || `:${from + 1}`);
    return { values: group, where: (key) => `${fileName}${line(key)}: ${name}` };
  });
  const seen = new Map<string, string>();
  const file = {
    product: read(top, 'product', (value) => parseProductName(asText(value, '"orders"'))),
    proxies: read(top, 'proxies', (value) => asAddresses(value, seen, 'proxies')),
    sentinels: read(top, 'sentinels', (value) => asAddresses(value, seen, 'sentinels')),
    groups: readGroups(sections, seen),
  };
  if (file.groups.some(({ weight }) => weight === 0) && !file.groups.some(canHoldSlots)) {
    throw fileError(fileName, 'every weight is 0, so no group could take the slots');
  }
  return file;
}

function canHoldSlots({ servers, weight, slots }: GroupEntry): boolean {
  return servers.length > 0 && weight !== 0 && slots?.length !== 0;
}

function readGroups(sections: readonly Section[], seenAddresses: Map<string, string>): GroupEntry[] {
  const groups = new Map<number, GroupEntry>();
  const pinned = new Map<number, number>();
  for (const section of sections) {
    const group = readGroup(section, seenAddresses);
    if (groups.has(group.id)) throw fileError(section.where('id'), 'another [[group]] has this id');
    groups.set(group.id, group);
    const slots = group.slots ?? [];
    const otherOwner = slots.map((slot) => pinned.get(slot)).find((owner) => owner !== undefined);
    if (otherOwner !== undefined) {
      const shared = slots.filter((slot) => pinned.get(slot) === otherOwner);
      throw fileError(
        section.where('slots'),
        `its slots overlap those of group ${otherOwner} in ${describeSlots(shared)}`,
      );
    }
    for (const slot of slots) pinned.set(slot, group.id);
  }
  return [...groups.values()].sort((a, b) => a.id - b.id);
}

function readGroup(section: Section, seenAddresses: Map<string, string>): GroupEntry {
  refuseUnknownKeys(section, GROUP_KEYS);
  const id = read(section, 'id', (value) => parseGroupId(asNumberText(value)));
  if (id === undefined) throw fileError(section.where(), 'id is missing');
  const servers = read(section, 'servers', (value) => asAddresses(value, seenAddresses, `group ${id}`));
  if (servers === undefined) throw fileError(section.where(), 'servers is missing');
  const weight = read(section, 'weight', (value) => parseWeight(asNumberText(value)));
  const slots = read(section, 'slots', (value) => asSlots(asText(value, '"0-511"')));
  if (weight !== undefined && slots !== undefined) {
    throw fileError(section.where('slots'), 'it has both weight and slots; keep one');
  }
  if (servers.length === 0 && (weight || slots?.length)) {
    throw fileError(section.where('servers'), 'it needs a server to hold slots');
  }
  return { id, servers, weight, slots };
}

function read<T>(section: Section, key: string, parse: (value: unknown) => T): T | undefined {
  try {
    return section.values[key] === undefined ? undefined : parse(section.values[key]);
  } catch (error) {
    throw error instanceof CodisError ? fileError(section.where(key), `${key}: ${error.message}`, error.hint) : error;
  }
}

function refuseUnknownKeys(section: Section, known: readonly string[]): void {
  const key = Object.keys(section.values).find((each) => !known.includes(each));
  if (key === undefined) return;
  // TOML gives a key to the table above it, however far down it stands.
  const hint = FILE_KEYS.includes(key) ? `move ${key} above the first [[group]]` : `the keys are ${known.join(', ')}`;
  throw fileError(section.where(key), `unknown key "${key}"`, hint);
}

/** The parser keeps no positions, so this looks for the line that starts with the key. Empty if there is none. */
function lineOf(lines: readonly string[], key: string | undefined, from: number, to: number): string {
  const index = lines.slice(from, to).findIndex((line) => /^[\s["']*([\w-]+)["'\s]*[=.\]]/.exec(line)?.[1] === key);
  return key === undefined || index < 0 ? '' : `:${from + index + 1}`;
}

function asTables(value: unknown): Record<string, unknown>[] {
  const isTable = (each: unknown): each is Record<string, unknown> => typeof each === 'object' && !Array.isArray(each);
  if (Array.isArray(value) && value.every(isTable)) return value;
  throw wrongType('start each group with [[group]], in double brackets');
}

function asText(value: unknown, example: string): string {
  if (typeof value === 'string') return value;
  throw wrongType(`write a string in quotes, such as ${example}`);
}

function asNumberText(value: unknown): string {
  if (typeof value === 'number' || typeof value === 'bigint') return String(value);
  throw wrongType('write a number, without quotes');
}

function asSlots(text: string): number[] {
  return text.trim() === '' ? [] : parseSlots(text);
}

/** `seen` holds each address of the file so far, with the list that has it. */
function asAddresses(value: unknown, seen: Map<string, string>, list: string): string[] {
  if (!Array.isArray(value)) throw wrongType('write a list, such as ["HOST:PORT"]');
  return mapAddresses(value, (each) => {
    const address = normalizeAddress(asText(each, '"HOST:PORT"'));
    const earlier = seen.get(address.toLowerCase());
    if (earlier !== undefined) throw usage('bad-cluster-file', `${address} is listed twice, first in ${earlier}`);
    seen.set(address.toLowerCase(), list);
    return address;
  });
}

function wrongType(advice: string): CodisError {
  return usage('bad-cluster-file', advice);
}

function fileError(where: string, what: string, hint?: string): CodisError {
  return usage('bad-cluster-file', `${where}: ${what}`, { hint });
}

/** A cluster file that a product already matches, under the file's own keys. */
type ExportedFile = {
  readonly product: string;
  readonly proxies: readonly string[];
  readonly sentinels: readonly string[];
  readonly group: readonly { id: number; servers: readonly string[]; weight?: number; slots?: string }[];
};

/** An even cluster gets weights, so that adding a group to the file is enough to scale it. Any other gets its slots. */
export function exportCluster(recorded: Topology, pinSlots: boolean): ExportedFile {
  const topology = settled(recorded);
  const { product, groups, proxies, sentinels, journal } = topology;
  const layout = layoutOf(topology);
  const weights = new Map(groups.map(({ id }) => [id, layout.includes(id) ? 1 : 0]));
  const isServing = weightedGroups(weights).length > 0;
  const isEven = isServing && balanceSlots(layout, ALL_SLOTS, weights).every((owner, slot) => owner === layout[slot]);
  function share(id: number): { weight: number } | { slots: string } {
    if (weights.get(id) === 1 && isEven && !pinSlots) return { weight: 1 };
    if (weights.get(id) === 0 && isServing && journal.drained.includes(id)) return { weight: 0 };
    return { slots: formatSlots(slotsOwnedBy(topology, id)) };
  }
  return {
    product,
    proxies: proxies.map((proxy) => proxy.admin_addr),
    sentinels: sentinels.servers ?? [],
    group: groups.map(({ id, servers }) => ({ id, servers: servers.map(({ server }) => server), ...share(id) })),
  };
}

export async function formatClusterFile({ group, ...rest }: ExportedFile): Promise<string> {
  const { stringify } = await import('smol-toml');
  // `group = []` would make it an error to append a [[group]].
  return stringify(group.length === 0 ? rest : { ...rest, group }).trimEnd();
}
