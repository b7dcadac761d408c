/** Finds which groups hold which slots now, and asks their servers all at once, tolerating those that do not answer. */
import type { Context } from '../clients/context.js';
import { CodisError, refused } from '../model/errors.js';
import type { Unanswered } from '../model/reports.js';
import { isSplit, servingGroup } from '../model/routes.js';
import { ALL_SLOTS } from '../model/slots.js';
import { untilStopped } from '../model/stop.js';
import { requireGroup, slotOf, UNASSIGNED } from '../model/topology.js';
import type { Group, Slot, Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { findFailovers, withFailovers } from '../routing/failovers.js';

/** A filter by group and slots. An absent field matches all. */
export interface Scope {
  readonly group?: number;
  readonly slots?: readonly number[];
}

export interface GroupSlots {
  readonly group: Group;
  readonly slots: ReadonlySet<number>;
}

export interface Survey<T> {
  readonly answers: T[];
  readonly unanswered: Unanswered[];
}

/** With the masters that the proxies use, which after a failover are not the recorded ones. */
export async function readLiveTopology(cluster: Cluster): Promise<Topology> {
  const recorded = await cluster.read();
  for (const { path, reason } of recorded.corrupt) cluster.report.warn(`${path} is left out: ${reason}`);
  return withFailovers(recorded, await findFailovers(cluster.remotes, recorded));
}

/** The groups whose keys of a slot clients see. A stock move's copies, before or after the switch, are not among them. */
export function holdersOf(slot: Slot): number[] {
  const groups = isSplit(slot) ? [slot.group_id, servingGroup(slot)] : [servingGroup(slot)];
  return groups.filter((group) => group !== UNASSIGNED);
}

/** Each group that has a server and holds slots in the scope. */
export function groupsInScope(topology: Topology, scope: Scope): GroupSlots[] {
  const slots = (scope.slots ?? ALL_SLOTS).map((id) => slotOf(topology, id));
  return (scope.group === undefined ? topology.groups : [requireGroup(topology, scope.group)])
    .map((group) => ({
      group,
      slots: new Set(slots.filter((slot) => holdersOf(slot).includes(group.id)).map(({ id }) => id)),
    }))
    .filter(({ group, slots }) => group.servers.length > 0 && slots.size > 0);
}

export function requireGroupsInScope(topology: Topology, scope: Scope): GroupSlots[] {
  const found = groupsInScope(topology, scope);
  if (found.length > 0) return found;
  const who = scope.group === undefined ? 'no group serves any' : `group ${scope.group} serves none`;
  throw refused('no-slots', `${who} of ${scope.slots ? 'these' : 'the'} slots`, { hint: 'codis-admin slots' });
}

/** Asks all peers at once, and warns of each that fails. With `needsOne`, it throws if all fail. */
export async function survey<Peer extends { readonly address: string }, T>(
  { report, signal }: Context,
  peers: readonly Peer[],
  ask: (peer: Peer) => Promise<T>,
  { needsOne = true } = {},
): Promise<Survey<T>> {
  const outcomes = await untilStopped(Promise.allSettled(peers.map(ask)), signal);
  const answers = outcomes.flatMap((outcome) => (outcome.status === 'fulfilled' ? [outcome.value] : []));
  const unanswered = peers.flatMap(({ address }, index) => {
    const outcome = outcomes[index];
    if (outcome?.status !== 'rejected') return [];
    if (!(outcome.reason instanceof CodisError) || (needsOne && answers.length === 0)) throw outcome.reason;
    return { address, message: outcome.reason.message };
  });
  for (const { message } of unanswered) report.warn(`${message}; the result is incomplete`);
  return { answers, unanswered };
}
