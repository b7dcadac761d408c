/** Sums an observation up for `status`. */
import { problemsOf } from '../model/finding.js';
import { lockStatus } from '../model/lock-owner.js';
import { groupByPair, unfinishedSlots } from '../model/moves.js';
import type { UnfinishedSlot } from '../model/moves.js';
import { factsOf } from '../model/observation.js';
import type { Observation } from '../model/observation.js';
import { formatSlots, SLOT_COUNT } from '../model/slots.js';
import type { GroupStatus, MoveStatus, ProxyStatus, ServerStatus, Status } from '../model/status.js';
import { masterOf, slotsOwnedBy, UNASSIGNED } from '../model/topology.js';
import type { Group, GroupServer } from '../model/topology.js';
import { diagnose } from './index.js';
import { unreadableSlots } from './routes.js';
import type { SeenProxy } from './routes.js';

export function summarize(seen: Observation): Status {
  const { topology } = seen;
  const findings = diagnose(seen);
  const problems = problemsOf(findings);
  const unowned = slotsOwnedBy(topology, UNASSIGNED);
  const unreadable = new Set(unreadableSlots(topology));
  const unfinished = unfinishedSlots(topology);
  return {
    product: topology.product,
    via: seen.via,
    observedAt: seen.at.toISOString(),
    verdict: problems.length === 0 ? 'healthy' : problems.every(({ running }) => running) ? 'busy' : 'degraded',
    findings,
    slots: {
      assigned: SLOT_COUNT - unowned.length,
      moving: unfinished.length,
      unassigned: formatSlots(unowned.filter((slot) => !unreadable.has(slot))),
    },
    groups: topology.groups.map((group) => groupStatus(seen, group)),
    proxies: seen.proxies.map(proxyStatus),
    sentinels: seen.sentinels.map((sentinel) => ({
      address: sentinel.address,
      state: sentinel.state,
      groupsWatched: sentinel.state === 'up' ? sentinel.masters.size : null,
    })),
    lock: seen.lock ? lockStatus(seen.lock, seen.at) : null,
    moves: moveStatuses(unfinished),
  };
}

function groupStatus(seen: Observation, { id, servers }: Group): GroupStatus {
  const slots = slotsOwnedBy(seen.topology, id);
  const [master = null, ...replicas] = servers.map((member) => serverStatus(seen, member));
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

function serverStatus(seen: Observation, { server: address, datacenter, replica_group }: GroupServer): ServerStatus {
  const facts = factsOf(seen, address);
  const { upstream, offset = null } = facts ?? {};
  const lead = upstream?.link === 'up' ? (factsOf(seen, upstream.master)?.offset ?? null) : null;
  return {
    address,
    datacenter,
    replicaReads: replica_group,
    state: facts?.loading ? 'loading' : (seen.servers.get(address)?.state ?? 'unreachable'),
    software: facts?.software ?? null,
    role: facts === undefined ? null : upstream ? 'replica' : 'master',
    keys: facts?.keys ?? null,
    usedMemory: facts?.usedMemory ?? null,
    maxMemory: facts?.maxMemory ?? null,
    opsPerSecond: facts?.opsPerSecond ?? null,
    replicaOf: upstream?.master ?? null,
    link: upstream?.link ?? null,
    // The two offsets are read a moment apart, so the replica can seem to be ahead.
    lagBytes: lead === null || offset === null ? null : Math.max(0, lead - offset),
  };
}

function proxyStatus(seen: SeenProxy): ProxyStatus {
  const { id, token, admin_addr: adminAddress, proxy_addr: proxyAddress } = seen.proxy;
  const names = { id, token, adminAddress, proxyAddress };
  if (seen.state !== 'up') return { ...names, state: seen.state, clients: null, opsPerSecond: null };
  return {
    ...names,
    state: seen.online ? 'online' : 'offline',
    clients: seen.clients,
    opsPerSecond: seen.opsPerSecond,
  };
}

function moveStatuses(unfinished: readonly UnfinishedSlot[]): MoveStatus[] {
  return groupByPair(unfinished).map(({ source, target, slots }) => {
    const own = unfinished.filter((each) => each.source === source && each.target === target);
    const states = [...new Set(own.map(({ state }) => state))].map((state): [string, string] => [
      state,
      formatSlots(own.filter((each) => each.state === state).map(({ slot }) => slot)),
    ]);
    return { source, target, slotCount: slots.length, slots: formatSlots(slots), states: Object.fromEntries(states) };
  });
}
