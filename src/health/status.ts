/** Summarizes an observation for `status`. */
import { problemsOf } from '../model/finding.js';
import { lockStatus } from '../model/lock-owner.js';
import { groupByPair, unfinishedSlots } from '../model/moves.js';
import type { UnfinishedSlot } from '../model/moves.js';
import { factsOf } from '../model/observation.js';
import type { Observation } from '../model/observation.js';
import { sum } from '../model/quantities.js';
import { servingGroup } from '../model/routes.js';
import { moveStatus } from '../model/run.js';
import { formatSlots, SLOT_COUNT, sortedSlots } from '../model/slots.js';
import type { GroupStatus, PairStatus, ProxyStatus, ServerStatus, Status } from '../model/status.js';
import { cutoverOf, masterOf, slotsOwnedBy, UNASSIGNED } from '../model/topology.js';
import type { Group, GroupServer } from '../model/topology.js';
import { diagnose } from './diagnose.js';
import { conditionOf } from './findings/servers.js';
import { lockedSlotsOf, unreadableSlots } from './route-drift.js';
import type { SeenProxy } from './route-drift.js';

export function summarize(seen: Observation): Status {
  const { topology } = seen;
  const findings = diagnose(seen);
  const busy = findings.some(({ running }) => running);
  const isMoveRunning = findings.some(({ code, running }) => running && code === 'move-unfinished');
  const locked = seen.proxies.flatMap((proxy) => (proxy.state === 'up' ? lockedSlotsOf(proxy.routes) : []));
  const cutover = cutoverOf(topology);
  const unowned = slotsOwnedBy(topology, UNASSIGNED);
  const unreadable = new Set(unreadableSlots(topology));
  const unfinished = unfinishedSlots(topology);
  return {
    product: topology.product,
    via: seen.via,
    observedAt: seen.at.toISOString(),
    verdict: problemsOf(findings).length > 0 ? 'degraded' : busy ? 'busy' : 'healthy',
    findings,
    slots: {
      assigned: SLOT_COUNT - unowned.length,
      moving: unfinished.length,
      unassigned: formatSlots(unowned.filter((slot) => !unreadable.has(slot))),
      locked: formatSlots(sortedSlots(locked)),
    },
    keys: countKeys(seen),
    groups: topology.groups.map((group) => groupStatus(seen, group)),
    proxies: seen.proxies.map(proxyStatus),
    sentinels: seen.sentinels.map((sentinel) => ({
      address: sentinel.address,
      state: sentinel.state,
      groupsWatched: sentinel.state === 'up' ? sentinel.masters.size : null,
    })),
    coordinator: seen.coordinator ?? null,
    lock: seen.lock ? { ...lockStatus(seen.lock, seen.at), ...(seen.holderStalled && { alive: false }) } : null,
    moves: pairStatuses(unfinished),
    move: moveStatus(seen.runs, seen.recorded, isMoveRunning ? seen.lock : undefined),
    cutover: cutover
      ? { target: cutover.target, switchedAt: cutover.switched_at, forward: cutover.forward?.address ?? null }
      : null,
  };
}

/** The masters that clients' requests go to. What any other has is stale, or a copy. */
export function servingMasters({ topology }: Observation): string[] {
  const cutover = cutoverOf(topology);
  if (cutover !== undefined) return cutover.forward ? [cutover.forward.address] : [];
  const serving = new Set(topology.slots.flatMap((slot) => [slot.group_id, servingGroup(slot)]));
  return [...serving].flatMap((group) => masterOf(topology, group) ?? []);
}

/** Without one master, the total would read as a loss of keys. */
function countKeys(seen: Observation): number | null {
  const masters = servingMasters(seen).map((address) => factsOf(seen, address));
  const counts = masters.map((master) => (master === undefined || master.loading ? null : master.keys));
  const isKnown = counts.length > 0 && !counts.includes(null) && seen.topology.journal.copies.length === 0;
  return isKnown ? sum(counts.map(Number)) : null;
}

function groupStatus(seen: Observation, { id, servers }: Group): GroupStatus {
  const slots = slotsOwnedBy(seen.topology, id);
  const [master = null, ...replicas] = servers.map((member) => serverStatus(seen, member, servers[0]?.server ?? ''));
  return {
    id,
    slotCount: slots.length,
    slots: formatSlots(slots),
    drained: seen.topology.journal.drained.includes(id),
    recordedMaster: masterOf(seen.recorded, id) ?? null,
    master,
    replicas,
  };
}

function serverStatus(seen: Observation, member: GroupServer, master: string): ServerStatus {
  const { server: address, datacenter, replica_group } = member;
  const facts = factsOf(seen, address);
  const { upstream, offset = null } = facts ?? {};
  const masterOffset = upstream?.link === 'up' ? (factsOf(seen, upstream.master)?.offset ?? null) : null;
  return {
    address,
    datacenter,
    replicaReads: replica_group,
    state: facts?.loading ? 'loading' : (seen.servers.get(address)?.state ?? 'unreachable'),
    condition: conditionOf(seen.servers.get(address), address, master),
    software: facts?.software ?? null,
    role: facts === undefined ? null : upstream ? 'replica' : 'master',
    keys: facts?.keys ?? null,
    usedMemory: facts?.usedMemory ?? null,
    maxMemory: facts?.maxMemory ?? null,
    opsPerSecond: facts?.opsPerSecond ?? null,
    replicaOf: upstream?.master ?? null,
    link: upstream?.link ?? null,
    // The two offsets are read a moment apart, so the replica can seem to be ahead.
    lagBytes: masterOffset === null || offset === null ? null : Math.max(0, masterOffset - offset),
  };
}

function proxyStatus(seen: SeenProxy): ProxyStatus {
  const { id, token, admin_addr: adminAddress, proxy_addr: proxyAddress } = seen.proxy;
  const names = { id, token, adminAddress, proxyAddress };
  if (seen.state !== 'up')
    return { ...names, state: seen.state, busy: seen.cause === 'busy', clients: null, opsPerSecond: null };
  return {
    ...names,
    state: seen.online ? 'online' : 'offline',
    busy: false,
    clients: seen.clients,
    opsPerSecond: seen.opsPerSecond,
  };
}

function pairStatuses(unfinished: readonly UnfinishedSlot[]): PairStatus[] {
  return groupByPair(unfinished).map(({ source, target, slots }) => {
    const own = unfinished.filter((each) => each.source === source && each.target === target);
    const states = [...new Set(own.map(({ state }) => state))].map((state): [string, string] => [
      state,
      formatSlots(own.filter((each) => each.state === state).map(({ slot }) => slot)),
    ]);
    const slotsSwitched = own.filter(({ state }) => state === 'finished').length;
    return {
      source,
      target,
      slotCount: slots.length,
      slotsSwitched,
      slots: formatSlots(slots),
      states: Object.fromEntries(states),
    };
  });
}
