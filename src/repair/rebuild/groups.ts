/** Works out the groups: numbered as the proxies have them, else as they were stored, else in the order given. */
import type { Context } from '../../clients/context.js';
import type { Server } from '../../clients/remotes.js';
import { matchAddress } from '../../clients/resolve.js';
import { refusePika } from '../../migrate/check-master.js';
import { failed, hasCode, refused } from '../../model/errors.js';
import { toGroup } from '../../model/records.js';
import { shellWord } from '../../model/shell.js';
import { allEnded } from '../../model/stop.js';
import { findGroup, findServer } from '../../model/topology.js';
import type { Group, GroupServer, Topology } from '../../model/topology.js';
import type { ProxyTable } from '../../routing/proxy-tables.js';

export interface FoundGroups {
  readonly groups: Group[];
  /** The servers of each group that has any, master first. The groups are in the order in which they were found. */
  readonly members: ReadonlyMap<number, readonly FoundServer[]>;
  /** The group of an address in a proxy's table. */
  readonly groupAt: ReadonlyMap<string, number>;
}

export async function findGroups(
  context: Context,
  stored: Topology,
  tables: readonly ProxyTable[],
  named: readonly string[],
): Promise<FoundGroups> {
  // A server given with `--server` must answer, so that a mistyped address is not stored.
  await allEnded(named.map((address) => context.remotes.server(address)));
  const routed = routedServers(tables);
  const readerAddresses = [
    ...new Set(tables.flatMap(({ routes }) => routes.flatMap((route) => route.replica_groups ?? []).flat())),
  ];
  const storedAddresses = stored.groups.flatMap(({ servers }) => servers.map(({ server }) => server));
  const finder = new ServerFinder(context);
  await finder.discover([
    ...new Set([...[...routed.values()].flat(), ...readerAddresses, ...storedAddresses, ...named]),
  ]);
  const mastersOf = async (addresses: readonly string[]): Promise<FoundServer[]> => {
    const found = new Set<FoundServer>();
    for (const address of addresses) found.add(await finder.masterOf(address));
    return [...found];
  };
  const namedMasters = await mastersOf(named);

  const masters = new Map<number, FoundServer>();
  const groupOf = (master: FoundServer): number | undefined => [...masters].find(([, each]) => each === master)?.[0];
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

  const readers = await finder.discover(readerAddresses);
  const groups = stored.groups.filter(({ id, servers }) => servers.length === 0 && !masters.has(id));
  const members = new Map<number, FoundServer[]>();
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
function chooseMaster(id: number, candidates: readonly FoundServer[], named: readonly FoundServer[]): FoundServer {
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

/** One server process, under the first address by which it was found. */
export interface FoundServer {
  readonly address: string;
  /** Undefined if it does not answer. */
  readonly server: Server | undefined;
}

/** Follows replication from any server to its master, and from there to every replica. */
class ServerFinder {
  private readonly found: FoundServer[] = [];

  constructor(private readonly context: Context) {}

  /** Asks all at once, and records them in order, so that the first address of a process wins. */
  async discover(addresses: readonly string[]): Promise<FoundServer[]> {
    const answers = await allEnded(addresses.map((address) => this.ask(address)));
    const discovered: FoundServer[] = [];
    for (const answer of answers) {
      const known = await this.findKnown(answer);
      if (known === undefined) this.found.push(answer);
      discovered.push(known ?? answer);
    }
    return discovered;
  }

  /** A server that does not answer is taken to be a master. */
  async masterOf(address: string): Promise<FoundServer> {
    const visited = new Set<FoundServer>();
    for (let next = address; ;) {
      const [found] = (await this.discover([next])) as [FoundServer];
      if (found.server?.masterAddress === undefined || found.server.isMaster) return found;
      if (visited.has(found)) {
        throw refused('not-a-master', `${address} has no master: the servers replicate each other in a circle`, {
          hint: 'run SLAVEOF NO ONE on the one that has the newest data',
        });
      }
      visited.add(found);
      next = found.server.masterAddress;
    }
  }

  /**
   * The replicas that the master lists, and known servers that follow it but are not listed, as while their link is
   * down.
   */
  async replicasOf(master: FoundServer): Promise<FoundServer[]> {
    const listed = await this.discover(master.server?.replicas.map(({ address }) => address) ?? []);
    for (const { address } of listed.filter(({ server }) => server === undefined)) {
      this.context.report.warn(`${address}, a replica of ${master.address}, does not answer, and is left out`);
    }
    const replicas: FoundServer[] = [];
    for (const each of [...this.found]) {
      if (each.server?.isMaster === false && (await this.masterOf(each.address)) === master) replicas.push(each);
    }
    return replicas;
  }

  private async ask(address: string): Promise<FoundServer> {
    const known = this.found.find((each) => each.address === address);
    if (known !== undefined) return known;
    const server = await this.context.remotes.inspect(address).catch((error: unknown) => {
      if (!hasCode(error, 'server-unreachable')) throw error;
      return undefined;
    });
    if (server !== undefined) refusePika(server);
    // The slots of a master that is still loading would seem to be empty.
    if (server?.isMaster && server.fields.get('loading') === '1') {
      throw failed('server-loading', `server ${address} is still loading its data`, { hint: 'run the command again' });
    }
    return { address, server };
  }

  private async findKnown({ address, server }: FoundServer): Promise<FoundServer | undefined> {
    if (server !== undefined) return this.found.find((each) => each.server?.runId === server.runId);
    const unreachable = this.found.filter((each) => each.server === undefined);
    const spellings = unreachable.map((each) => each.address);
    const match = await matchAddress(address, spellings, this.context.settings.timeoutMs);
    return unreachable.find((each) => each.address === match);
  }
}
