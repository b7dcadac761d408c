/** Routes are derived from one snapshot of the metadata, and never stored. */
import type { ForwardMethod } from './settings.js';
import { cutoverOf, findGroup, masterOf, slotOf, UNASSIGNED } from './topology.js';
import type { Cutover, Group, GroupServer, Proxy, Slot, Topology } from './topology.js';

/** One slot in a proxy's table, as its API spells it. Empty fields are omitted. */
export interface Route {
  readonly id: number;
  readonly locked?: boolean;
  readonly backend_addr?: string;
  readonly backend_addr_group_id?: number;
  readonly migrate_from?: string;
  readonly migrate_from_group_id?: number;
  /** 1 is semi-async; absent is sync. */
  readonly forward_method?: number;
  readonly replica_groups?: readonly (readonly string[])[];
}

/** Where a proxy runs, which decides the order of its replicas. */
export type ProxyLocation = Pick<Proxy, 'admin_addr' | 'datacenter'>;

export interface RouteOptions {
  readonly locked?: boolean;
  readonly method?: ForwardMethod;
}

/** Whether a slot's keys are split between two codis-servers, so that proxies must look in both. */
export function isSplit({ action }: Slot): boolean {
  return action.state === 'prepared' || action.state === 'migrating';
}

/** The group that a slot's writes go to. */
export function servingGroup(slot: Slot): number {
  return isSplit(slot) || slot.action.state === 'finished' ? (slot.action.target_id ?? UNASSIGNED) : slot.group_id;
}

/**
 * A dashboard locks a `prepared` slot; here that is the mover's choice. Every proxy confirmed its lock before
 * `prepared` was stored, so the unlocked route is already safe, and a resync ends the stall.
 */
export function routeFor(topology: Topology, id: number, proxy: ProxyLocation, options: RouteOptions = {}): Route {
  const cutover = cutoverOf(topology);
  if (cutover !== undefined) return routeAfterCutover(cutover, id, options);
  const stored = slotOf(topology, id);
  const aboutToSplit = options.locked === true && stored.action.state === 'preparing';
  const slot: Slot = aboutToSplit ? { ...stored, action: { ...stored.action, state: 'prepared' } } : stored;
  const backend = findGroup(topology, servingGroup(slot));
  const source = isSplit(slot) ? findGroup(topology, slot.group_id) : undefined;
  const locked = options.locked === true || [backend, source].some((group) => group?.promoting.state === 'prepared');
  const atRest = slot.action.state === undefined || slot.action.state === 'pending';
  const replicas = backend !== undefined && atRest ? replicaTiers(backend, proxy) : [];
  return {
    id,
    ...(locked && { locked }),
    ...(backend && { backend_addr: masterOf(topology, backend.id), backend_addr_group_id: backend.id }),
    ...(source && { migrate_from: masterOf(topology, source.id), migrate_from_group_id: source.id }),
    ...(options.method === 'semi-async' && { forward_method: 1 }),
    ...(replicas.length > 0 && { replica_groups: replicas }),
  };
}

/** The slot's own record does not count: it may still name the group that has the old data. */
function routeAfterCutover({ forward }: Cutover, id: number, { locked }: RouteOptions): Route {
  return {
    id,
    ...(locked && { locked }),
    ...(forward && { backend_addr: forward.address, backend_addr_group_id: forward.group }),
  };
}

/** The servers that take a group's reads. One that is being synced would answer with old data, or with LOADING. */
export function readersOf(group: Group): GroupServer[] {
  if (group.promoting.state !== undefined || group.servers.length <= 1) return [];
  return group.servers.filter(({ replica_group, action }) => replica_group && action.state !== 'syncing');
}

/** The servers that take reads, nearest to the proxy first: its own host, its datacenter, the rest. */
function replicaTiers(group: Group, proxy: ProxyLocation): string[][] {
  const tiers: string[][] = [[], [], []];
  for (const { server, datacenter } of readersOf(group)) {
    const distance = datacenter !== proxy.datacenter ? 2 : hostOf(server) === hostOf(proxy.admin_addr) ? 0 : 1;
    tiers[distance]?.push(server);
  }
  return tiers.filter((tier) => tier.length > 0);
}

function hostOf(address: string): string {
  return address.slice(0, address.lastIndexOf(':')).toLowerCase();
}

/** Whether two routes send a write to the same place. */
export function sameWrites(a: Route, b: Route): boolean {
  return a.backend_addr === b.backend_addr && a.migrate_from === b.migrate_from;
}

/** The order of replicas is only a preference, and a proxy set to `primary_only` drops them. */
export function sameRoute(expected: Route, actual: Route, primaryOnly: boolean): boolean {
  const readers = (route: Route): string => (route.replica_groups ?? []).flat().sort().join();
  return (
    sameWrites(expected, actual) &&
    (expected.locked ?? false) === (actual.locked ?? false) &&
    (primaryOnly || readers(expected) === readers(actual))
  );
}
