/** Converts a dump of Codis 2, which is its tree of nodes as nested objects. */
import * as v from 'valibot';
import { toGroup, toSlot } from '../../model/records.js';
import { emptyTopology } from '../../model/topology.js';
import type { Group, Slot } from '../../model/topology.js';
import { checkConsistency, originalDocument, readDumpJson, requireDistinct } from './dump-file.js';

const OldSlot = v.object({ id: v.number(), group_id: v.number(), state: v.object({ status: v.string() }) });
const OldServer = v.object({ addr: v.string(), group_id: v.number(), type: v.string() });
/** A node with no children is dumped as null. */
const OldDump = v.object({
  slots: v.nullish(v.record(v.string(), OldSlot), {}),
  servers: v.nullish(v.record(v.string(), v.nullish(v.record(v.string(), OldServer), {})), {}),
});

type Old = v.InferOutput<typeof OldDump>;

/** As in the original, the result has no offline slots, no empty groups and no proxies. */
export function convertCodis2Dump(text: string, fileName: string): object {
  return readDumpJson(text, fileName, (document) => {
    if (Array.isArray(document.slots) || Array.isArray(document.group))
      throw new Error('it is already in Codis 3 form');
    if (!('slots' in document || 'servers' in document)) throw new Error('it has neither slots nor servers');
    const { success, output, issues } = v.safeParse(OldDump, document);
    if (!success) throw new Error(`${v.getDotPath(issues[0])} is missing or of the wrong type`);
    const converted = { slots: convertSlots(output.slots), groups: convertGroups(output.servers), proxies: [] };
    checkConsistency({ ...emptyTopology(''), ...converted });
    return originalDocument(converted);
  });
}

function convertSlots(nodes: Old['slots']): Slot[] {
  requireDistinct('slot', Object.values(nodes), ({ id }) => id);
  const slots = Object.entries(nodes).flatMap(([name, { id, group_id, state }]) => {
    if (state.status === 'offline') return [];
    if (state.status !== 'online') throw new Error(`slot ${id} is in state "${state.status}": finish its move first`);
    return [toSlot({ id, group_id }, `slots.${name}`)];
  });
  return slots.sort((a, b) => a.id - b.id);
}

function convertGroups(nodes: Old['servers']): Group[] {
  const members = new Map<number, v.InferOutput<typeof OldServer>[]>();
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
