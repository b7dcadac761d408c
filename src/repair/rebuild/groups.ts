/** Works out the groups: numbered as the proxies have them, else as they were stored, else in the order given. */
import type { Context } from '../../clients/context.js';
import { refused } from '../../model/errors.js';
import { toGroup } from '../../model/records.js';
import { shellWord } from '../../model/shell.js';
import { allEnded } from '../../model/stop.js';
import { findGroup, findServer } from '../../model/topology.js';
import type { Group, GroupServer, Topology } from '../../model/topology.js';
import type { ProxyTable } from '../../routing/proxy-tables.js';
import { ServerFinder } from './servers.js';
import type { Found } from './servers.js';

export interface FoundGroups {
  readonly groups: Group[];
  /** The servers of each group that has any, master first. The groups are in the order in which they were found. */
  readonly members: ReadonlyMap<number, readonly Found[]>;
  /** The group of an address in a proxy's table. */
  readonly groupAt: ReadonlyMap<string, number>;
}

export async function findGroups(
  context: Context,
  stored: Topology,
  tables: readonly ProxyTable[],
  named: readonly string[],
): Promise<FoundGroups> {
  // A server that was named must answer, so that a mistyped one is not stored.
  await allEnded(named.map((address) => context.remotes.server(address)));
  const routed = routedServers(tables);
  const readerAddresses = [
    ...new Set(tables.flatMap(({ routes }) => routes.flatMap((route) => route.replica_groups ?? []).flat())),
  ];
  const storedAddresses = stored.groups.flatMap(({ servers }) => servers.map(({ server }) => server));
  const finder = new ServerFinder(context);
  await finder.meet([...new Set([...[...routed.values()].flat(), ...readerAddresses, ...storedAddresses, ...named])]);
  const mastersOf = async (addresses: readonly string[]): Promise<Found[]> => {
    const found = new Set<Found>();
    for (const address of addresses) found.add(await finder.masterOf(address));
    return [...found];
  };
  const namedMasters = await mastersOf(named);

  const masters = new Map<number, Found>();
  const groupOf = (master: Found): number | undefined => [...masters].find(([, each]) => each === master)?.[0];
  const groupAt = new Map<string, number>();
  for (const [id, addresses] of routed) {
    const master = chooseMaster(id, await mastersOf(addresses), namedMasters);
    if (groupOf(master) === undefined) masters.set(id, master);
    for (const address of addresses) groupAt.set(address, groupOf(master) ?? id);
  }
  for (const { id, servers } of stored.groups.filter((group) => group.servers.length > 0 && !masters.has(group.id))) {
    const candidates = await mastersOf(servers.map(({ server }) => server));
    const free = candidates.filter((master) => groupOf(master) === undefined);
    const master = free.find((each) => namedMasters.includes(each)) ?? free.find((each) => each === candidates[0]);
    if (master !== undefined) masters.set(id, master);
  }
  for (const master of namedMasters.filter((each) => groupOf(each) === undefined)) {
    let id = 1;
    while (masters.has(id)) id++;
    masters.set(id, master);
  }

  const readers = await finder.meet(readerAddresses);
  const groups = stored.groups.filter(({ id, servers }) => servers.length === 0 && !masters.has(id));
  const members = new Map<number, Found[]>();
  for (const [id, master] of masters) members.set(id, [master, ...(await finder.replicasOf(master))]);
  for (const [id, ofGroup] of members) {
    const servers = ofGroup.map((found): GroupServer => {
      const known = findServer(stored, found.address)?.member;
      const takesReads = readers.includes(found) || (!routed.has(id) && known?.replica_group === true);
      return { datacenter: '', action: {}, ...known, server: found.address, replica_group: takesReads };
    });
    groups.push(toGroup({ ...findGroup(stored, id), id, servers, promoting: {}, out_of_sync: false }));
  }
  return { groups: groups.sort((a, b) => a.id - b.id), members, groupAt };
}

/** By group. A group that has no slots shows only in what the sentinels have told the proxies. */
function routedServers(tables: readonly ProxyTable[]): Map<number, string[]> {
  const routed = new Map<number, string[]>();
  const add = (id: number | undefined, address: string | undefined): void => {
    if (id === undefined || address === undefined || routed.get(id)?.includes(address)) return;
    routed.set(id, [...(routed.get(id) ?? []), address]);
  };
  for (const route of tables.flatMap(({ routes }) => routes)) {
    add(route.backend_addr_group_id, route.backend_addr);
    add(route.migrate_from_group_id, route.migrate_from);
  }
  for (const [id, address] of tables.flatMap(({ stats }) => Object.entries(stats.sentinels?.masters ?? {}))) {
    if (!routed.has(Number(id))) add(Number(id), address);
  }
  return routed;
}

/** Two live masters of one group may each have writes that the other lacks, and only a person can weigh those. */
function chooseMaster(id: number, candidates: readonly Found[], named: readonly Found[]): Found {
  const alive = candidates.filter(({ server }) => server !== undefined);
  const wanted = alive.filter((master) => named.includes(master));
  const [only] = [candidates, alive, wanted].find(({ length }) => length === 1) ?? [];
  if (only !== undefined) return only;
  const addresses = candidates.map(({ address }) => address);
  throw refused('proxies-disagree', `the proxies use ${addresses.join(' and ')} as the master of group ${id}`, {
    hint:
      alive.length === 0
        ? 'start the one that has the newest data, and run the command again'
        : `name only the one to keep, as in --server ${shellWord(addresses[0] ?? '')}; clients then lose sight of the other's writes`,
  });
}
