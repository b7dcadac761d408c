/** Assigning slots without moving keys, which is safe only for slots that have none. */
import type { Context } from '../clients/context.js';
import { takeCensus, totalOver } from '../keyspace/census.js';
import { describeSlots } from '../model/change.js';
import { CodisError, messageOf, refused } from '../model/errors.js';
import { unfinishedSlots } from '../model/moves.js';
import { counted } from '../model/quantities.js';
import { isSplit, servingGroup } from '../model/routes.js';
import { formatSlots } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { masterOf, slotOf, UNASSIGNED } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { refusePika } from './check-master.js';

export interface Assignment {
  readonly slots: readonly number[];
  /** `UNASSIGNED` takes the slots offline. */
  readonly group: number;
}

/**
 * Refuses if the assignment would hide keys or bring old ones back:
 * - a slot's owner holds keys of it;
 * - a slot has no owner, and some other group holds keys of it;
 * - a slot has an owner, and the new group holds keys of it.
 */
export async function refuseStrandedKeys(context: Context, topology: Topology, assignment: Assignment): Promise<void> {
  await allEnded(
    topology.groups.map(async ({ id }) => {
      const master = masterOf(topology, id);
      const slots = assignment.slots.filter((slot) => {
        const owner = slotOf(topology, slot).group_id;
        if (owner === assignment.group) return false;
        return id === assignment.group ? owner !== UNASSIGNED : owner === id || owner === UNASSIGNED;
      });
      if (master === undefined || slots.length === 0) return;
      const keys = await countKeys(context, master, id);
      const populated = slots.filter((slot) => keys[slot] !== 0);
      if (populated.length === 0) return;
      const holding = `group ${id} holds ${counted(totalOver(keys, populated), 'key')} of ${describeSlots(populated)}`;
      if (id === assignment.group) {
        throw refused('target-has-keys', `${holding}, which it does not own, so deleted data could come back`, {
          hint: 'codis-admin key strays lists them; if those keys are the ones to serve, add --force',
        });
      }
      const target = assignment.group === UNASSIGNED ? 'GID' : assignment.group;
      const ownFirst = populated.some((slot) => slotOf(topology, slot).group_id === UNASSIGNED);
      const assign = ownFirst ? `codis-admin slot-init --slots ${formatSlots(populated)} --group ${id}, then ` : '';
      throw refused('slots-have-keys', `${holding}, which clients would no longer see`, {
        hint: `${assign}codis-admin slot-migrate --slots ${formatSlots(populated)} --target ${target}`,
      });
    }),
  );
}

/** For a forced assignment: names the keys that clients lose sight of, also on a move's target, and those that appear. */
export async function warnOfHiddenKeys(context: Context, topology: Topology, assignment: Assignment): Promise<void> {
  const moves = new Map(unfinishedSlots(topology).map((move) => [move.slot, move]));
  const ownerOf = (slot: number): number => slotOf(topology, slot).group_id;
  const groupsOf = (slot: number): (number | undefined)[] => [
    ownerOf(slot),
    moves.get(slot)?.source,
    moves.get(slot)?.target,
  ];
  const warnings = topology.groups.map(async ({ id, servers: [master] }): Promise<string | undefined> => {
    const isGaining = id === assignment.group;
    const slots = assignment.slots.filter((slot) => {
      const record = slotOf(topology, slot);
      if (!isGaining) return ownerOf(slot) === UNASSIGNED || groupsOf(slot).includes(id);
      return ownerOf(slot) !== UNASSIGNED && servingGroup(record) !== id && !(isSplit(record) && ownerOf(slot) === id);
    });
    if (master === undefined || slots.length === 0) return undefined;
    const census = await takeCensus(context, master.server).catch((error: unknown) => {
      if (!(error instanceof CodisError) || error.kind === 'interrupted') throw error;
      return undefined;
    });
    if (census === undefined) {
      return isGaining ? undefined : `giving up any keys that group ${id} has in ${describeSlots(slots)}`;
    }
    const populated = slots.filter((slot) => census.keys[slot] !== 0);
    if (populated.length === 0) return undefined;
    const keys = `${counted(totalOver(census.keys, populated), 'key')} that group ${id} has in ${describeSlots(populated)}`;
    if (isGaining) return `clients will see ${keys}, which may be old copies`;
    return `giving up ${keys}, which clients will not see; to bring them back: codis-admin key strays --return`;
  });
  for (const warning of await allEnded(warnings)) if (warning !== undefined) context.report.warn(warning);
}

async function countKeys(context: Context, master: string, group: number): Promise<readonly number[]> {
  try {
    refusePika(await context.remotes.inspect(master));
    return (await takeCensus(context, master)).keys;
  } catch (error) {
    if (!(error instanceof CodisError) || error.code !== 'server-unreachable') throw error;
    throw refused('slots-unverified', `group ${group} may hold keys of these slots, and ${messageOf(error)}`, {
      hint: 'bring it back; or, if the group is lost for good, add --force to give its keys up',
    });
  }
}
