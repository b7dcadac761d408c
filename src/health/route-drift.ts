/**
 * Compares each proxy's routing table with the metadata, and finds the differences that may have split a slot's keys.
 */
import { slotsOfMoves, unfinishedSlots } from '../model/moves.js';
import { factsOf, hasLiveWriter } from '../model/observation.js';
import type { Observation } from '../model/observation.js';
import { routeFor, sameWrites, servingGroup } from '../model/routes.js';
import type { Route } from '../model/routes.js';
import { isLive } from '../model/run.js';
import { SLOT_COUNT, sortedSlots } from '../model/slots.js';
import { findGroup, masterOf, slotOf, slotsInvolving } from '../model/topology.js';
import type { Topology } from '../model/topology.js';

export type SeenProxy = Observation['proxies'][number];

/** Slots that read as unassigned, or as having no server, only because a node is corrupt. */
export function unreadableSlots(topology: Topology): number[] {
  return topology.corrupt.flatMap(({ path }) => {
    const [, kind, id] = /\/(slots\/slot|group\/group)-(\d{4})$/.exec(path) ?? [];
    if (kind === undefined) return [];
    return kind === 'slots/slot' ? [Number(id)] : slotsInvolving(topology, Number(id));
  });
}

/** Slots that cannot be judged: their metadata is unreadable, or someone is changing them. */
export function slotsInFlux(seen: Observation): Set<number> {
  const { topology } = seen;
  const promoting = topology.groups.filter((group) => group.promoting.state !== undefined);
  const beingChanged = [
    ...unfinishedSlots(topology).map(({ slot }) => slot),
    // A run's last push of a slot may follow its last write of it.
    ...seen.runs.filter(isLive).flatMap(({ moves }) => slotsOfMoves(moves)),
    ...promoting.flatMap(({ id }) => slotsInvolving(topology, id)),
  ];
  return new Set([...unreadableSlots(topology), ...seen.changing, ...(hasLiveWriter(seen) ? beingChanged : [])]);
}

export function lockedSlotsOf(routes: readonly Route[]): number[] {
  return routes.filter(({ locked }) => locked).map(({ id }) => id);
}

/** By server, the slots for which a proxy uses it in a way that can leave keys where no other proxy looks. */
export function misdirectedWrites(seen: Observation, proxy: SeenProxy): Map<string, number[]> {
  const found = new Map<string, number[]>();
  if (proxy.state !== 'up' || !proxy.online || proxy.routes.length !== SLOT_COUNT) return found;
  // After a cutover the old servers' keys are meant to go out of view.
  if (seen.recorded.journal.cutover !== undefined) return found;
  const inFlux = slotsInFlux(seen);
  for (const slot of proxy.stale.filter((id) => !inFlux.has(id))) {
    const actual = proxy.routes[slot] ?? { id: slot };
    const expected = routeFor(seen.topology, slot, proxy.proxy);
    if (sameWrites(expected, actual) || isHeldForSwitch(seen.topology, actual)) continue;
    for (const server of [actual.backend_addr, actual.migrate_from]) {
      if (server === undefined || server === expected.backend_addr || isFormerMaster(seen, slot, server)) continue;
      if (server === expected.migrate_from && server === actual.migrate_from) continue;
      found.set(server, [...(found.get(server) ?? []), slot]);
    }
  }
  return found;
}

/** The misdirected slots that have keys on the wrong server, or may have. A push would hide one of two copies. */
export function divergedWrites(seen: Observation, proxy: SeenProxy): Map<string, number[]> {
  const diverged = [...misdirectedWrites(seen, proxy)].map(([server, slots]): [string, number[]] => {
    const counts = seen.keyCounts.get(server);
    if (counts?.state !== 'up') return [server, slots];
    const databases = [...counts.byDatabase.values()];
    return [server, slots.filter((slot) => databases.some((keys) => keys[slot] !== 0))];
  });
  return new Map(diverged.filter(([, slots]) => slots.length > 0));
}

export function divergedSlots(seen: Observation): number[] {
  return sortedSlots(seen.proxies.flatMap((proxy) => [...divergedWrites(seen, proxy).values()].flat()));
}

/**
 * The diverged slots on which every serving proxy agrees against the metadata, as after a restored dump. At least one
 * must have the slot unlocked: a run locks every proxy before it stores a change, so if all are locked the metadata is
 * the newer side.
 */
export function slotsWithStaleMetadata(seen: Observation): Set<number> {
  const tables = seen.proxies.flatMap((proxy) => (proxy.state === 'up' && proxy.online ? [proxy.routes] : []));
  const isAgreed = (slot: number): boolean => {
    const routes = tables.flatMap((table) => table[slot] ?? []).filter(({ backend_addr }) => backend_addr);
    // A proxy that has yet to follow Sentinel agrees with the metadata.
    const recorded = masterOf(seen.recorded, servingGroup(slotOf(seen.recorded, slot)));
    const isAgainst = (route: Route): boolean => route.backend_addr !== recorded || !!route.migrate_from;
    const isOpen = routes.some(({ locked }) => !locked);
    return isOpen && routes.every((route) => isAgainst(route) && sameWrites(route, routes[0] ?? route));
  };
  // Without a count of the keys nothing is known to be at stake.
  return new Set(seen.keyCounts.size === 0 ? [] : divergedSlots(seen).filter(isAgreed));
}

/** A move or a promotion locks a slot before it stores the switch, so that the old route takes no write after it. */
function isHeldForSwitch(topology: Topology, route: Route): boolean {
  const slot = slotOf(topology, route.id);
  const promoting = findGroup(topology, servingGroup(slot))?.promoting.state !== undefined;
  return route.locked === true && (slot.action.state !== undefined || promoting);
}

/** A member of the slot's group that is now a replica, or dead, takes no writes: the group's master has replaced it. */
function isFormerMaster(seen: Observation, slot: number, server: string): boolean {
  const members = findGroup(seen.topology, servingGroup(slotOf(seen.topology, slot)))?.servers ?? [];
  if (!members.some((member) => member.server === server)) return false;
  const master = members[0]?.server;
  const healthy = factsOf(seen, master) !== undefined && factsOf(seen, master)?.upstream === undefined;
  return (
    healthy && (seen.servers.get(server)?.state === 'unreachable' || factsOf(seen, server)?.upstream?.master === master)
  );
}
