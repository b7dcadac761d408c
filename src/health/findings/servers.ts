/** Findings about masters and replicas: dead, in the wrong role, or not replicating. */
import { describeSlots } from '../../model/change.js';
import type { Finding } from '../../model/finding.js';
import { factsOf, hasFarFewerKeys } from '../../model/observation.js';
import type { Observed, Observation, ServerFacts } from '../../model/observation.js';
import { counted, formatBytes } from '../../model/quantities.js';
import { command } from '../../model/shell.js';
import type { ServerCondition } from '../../model/status.js';
import { masterOf, slotsOwnedBy } from '../../model/topology.js';
import type { Group, GroupServer } from '../../model/topology.js';
import { fullReplicaHint, keepKeysHint } from '../../replication/links.js';
import { unreachableFinding } from './unreachable.js';

const MEMORY_HIGH = 0.9;

export function serverFindings(seen: Observation): Finding[] {
  return seen.topology.groups.flatMap((group) =>
    group.servers.flatMap((member, index): Finding[] => {
      const about = { group: group.id, address: member.server };
      const server = seen.servers.get(member.server);
      if (server === undefined) return [];
      if (server.state !== 'up') {
        const hint =
          index === 0 ? deadMasterHint(seen, group) : `start it again, or: ${command`server remove ${member.server}`}`;
        const error = `${server.error} (${index === 0 ? 'master' : 'replica'} of group ${group.id})`;
        return [unreachableFinding({ ...server, error }, { code: 'server-unreachable', ...about, hint })];
      }
      // Roles are in flux until a promotion ends, and it has its own finding.
      if (group.promoting.state !== undefined) return [];
      const findings =
        index === 0 ? masterFindings(group, member.server, server) : replicaFindings(seen, group, member);
      return findings.map((finding) => ({ ...finding, ...about }));
    }),
  );
}

function masterFindings({ id, servers }: Group, address: string, server: ServerFacts): Finding[] {
  const { upstream, usedMemory, maxMemory } = server;
  const condition = conditionOf({ ...server, state: 'up' }, address, address);
  const name = `${address}, the master of group ${id},`;
  if (condition === 'not-a-master' && upstream !== undefined) {
    const known = servers.some((member) => member.server === upstream.master);
    const hint = known
      ? command`server promote ${upstream.master}`
      : `if it has the group's data, send it REPLICAOF NO ONE; then: codis-admin check --deep`;
    return [{ code: 'not-a-master', severity: 'problem', message: `${name} is a replica of ${upstream.master}`, hint }];
  }
  if (condition === 'loading') {
    const hint = 'wait for it: codis-admin status --watch';
    return [{ code: 'server-loading', severity: 'problem', message: `${name} is loading its data`, hint }];
  }
  if (maxMemory === 0 || usedMemory < MEMORY_HIGH * maxMemory) return [];
  const message = `${name} uses ${formatBytes(usedMemory)} of its ${formatBytes(maxMemory)}`;
  const hint = 'raise its maxmemory, or: codis-admin rebalance --by memory';
  return [{ code: 'memory-high', severity: 'warning', message, hint }];
}

/** One process that is listed twice, under a name and an address. */
export function duplicateServers(seen: Observation): Finding[] {
  const firstListed = new Map<string, string>();
  return seen.topology.groups.flatMap(({ id, servers }) =>
    servers.flatMap(({ server: address }): Finding[] => {
      const runId = factsOf(seen, address)?.runId;
      if (!runId) return [];
      const [first, name] = [firstListed.get(runId), `${address} in group ${id}`];
      firstListed.set(runId, first ?? name);
      if (first === undefined) return [];
      const [message, hint] = [`${name} is the same server as ${first}`, command`server remove ${address}`];
      return [{ code: 'server-duplicate', severity: 'problem', group: id, address, message, hint }];
    }),
  );
}

export function unrecordedFailovers(seen: Observation): Finding[] {
  return seen.topology.groups.flatMap((group): Finding[] => {
    const [address, recorded] = [group.servers[0]?.server, masterOf(seen.recorded, group.id)];
    if (address === undefined || address === recorded) return [];
    const message = `Sentinel has made ${address} the master of group ${group.id}; the metadata still names ${recorded}`;
    const finding: Finding = {
      code: 'failover-unrecorded',
      severity: 'problem',
      group: group.id,
      address,
      message,
      hint: 'codis-admin check --fix',
    };
    if (factsOf(seen, address) === undefined) {
      return [
        {
          ...finding,
          hint: `record it although it is down: ${command`server promote ${address}`}; then: codis-admin check`,
        },
      ];
    }
    // Only a person can say whether such a server's own writes may go.
    const withOwnData = group.servers.slice(1).find(({ server }) => hasOwnData(factsOf(seen, server), group));
    if (withOwnData === undefined)
      return [{ ...finding, fix: { kind: 'adopt-master', group: group.id, server: address } }];
    const adopt = `save what only ${withOwnData.server} holds before Sentinel demotes it, then: ${command`server promote ${address}`}`;
    // A promotion through a dashboard leaves this mark, and can leave a sentinel watching the old master.
    if (!seen.recorded.sentinels.out_of_sync || withOwnData.server !== recorded) return [{ ...finding, hint: adopt }];
    const unwatch = `send each sentinel SENTINEL REMOVE ${seen.recorded.product}-${group.id} at once`;
    const keep = `if ${recorded} was just promoted, a sentinel missed that and is about to erase it: ${unwatch}, then: codis-admin check`;
    return [{ ...finding, hint: `${keep}. Otherwise ${adopt}` }];
  });
}

function hasOwnData(server: ServerFacts | undefined, { servers }: Group): boolean {
  if (server === undefined || !server.canLoadMaster || (server.keys === 0 && !server.loading)) return false;
  return !servers.some((member) => member.server === server.upstream?.master);
}

/** Classifies a server, for `status`, `server list` and `check`. `master` is its group's, as the sentinels have it. */
export function conditionOf(
  server: Observed<ServerFacts> | undefined,
  address: string,
  master: string,
): ServerCondition {
  if (server?.state !== 'up') return server?.state ?? 'unreachable';
  const { upstream, loading } = server;
  if (address === master) return upstream !== undefined ? 'not-a-master' : loading ? 'loading' : 'ok';
  if (upstream === undefined) return 'detached';
  if (upstream.master !== master) return 'misdirected';
  if (loading || upstream.link === 'syncing') return 'syncing';
  return upstream.link === 'up' ? 'ok' : 'link-down';
}

interface Survivor extends ServerFacts {
  readonly address: string;
}

/**
 * What to do about a master that does not answer. Promotion comes before a restart: a replica copies whatever its
 * master comes back with, even nothing.
 */
function deadMasterHint(seen: Observation, group: Group): string {
  const [master, survivors] = [group.servers[0]?.server, survivorsOf(seen, group)];
  const replica = survivors.find(({ upstream }) => upstream?.master === master);
  if (replica !== undefined) {
    const copy = replica.keys === null ? 'data' : counted(replica.keys, 'key');
    const wipe = `without an AOF it comes back empty or old, and the replica's resync would wipe its ${copy}`;
    const promote = `${command`server promote ${replica.address} --force`}, which gives up the master's last writes`;
    const sentinels = seen.sentinels.some(({ state }) => state === 'up');
    const orWait = sentinels ? '; or wait for Sentinel to promote it, then: codis-admin check --fix' : '';
    return `${promote}${orWait}. Do not restart ${master} before that: ${wipe}`;
  }
  const slots = slotsOwnedBy(seen.topology, group.id);
  const [candidate] = survivors;
  const replace = candidate
    ? command`server promote ${candidate.address} --force`
    : `${command`server add ADDR --group ${group.id} --force`}, then: codis-admin server promote ADDR --force`;
  const loss = slots.length === 0 ? '' : `, and the data of ${describeSlots(slots)} with it`;
  return `start it again; if it is gone for good${loss}: ${replace}`;
}

/** The group's other servers that answer. The one that has the most of the master's writes comes first. */
function survivorsOf(seen: Observation, { servers }: Group): Survivor[] {
  const survivors = servers.slice(1).flatMap(({ server: address }) => {
    const facts = factsOf(seen, address);
    return facts === undefined ? [] : { ...facts, address };
  });
  // Redis 3.2 reports no offset once its link is down, so the count of keys decides there.
  return survivors.sort((a, b) => (b.offset ?? 0) - (a.offset ?? 0) || (b.keys ?? 0) - (a.keys ?? 0));
}

interface ReplicaPair {
  readonly group: number;
  readonly address: string;
  readonly replica: ServerFacts;
  readonly masterAddress: string;
  readonly master: ServerFacts;
}

/** For a replica that does not follow its master. Reattaching one empties it, so there is seldom a safe fix. */
function replicaFindings(seen: Observation, group: Group, member: GroupServer): Finding[] {
  const [address, masterAddress = ''] = [member.server, group.servers[0]?.server];
  const [replica, master] = [factsOf(seen, address), factsOf(seen, masterAddress)];
  // Without a working master there is nothing to compare the replica with, and it may hold the only copy.
  if (!replica || !master || master.upstream !== undefined || master.loading) return [];
  if (replica.runId !== '' && replica.runId === master.runId) return [];
  const pair: ReplicaPair = { group: group.id, address, replica, masterAddress, master };
  const condition = conditionOf(seen.servers.get(address), address, masterAddress);
  const lacking = lacksDatabases(pair);
  if (condition === 'ok') return replica.skippedWrites ? [diverged(pair)] : [...full(pair), ...lacking];
  if (!replica.canLoadMaster) return [incompatible(pair), ...(member.replica_group ? [staleReads(pair)] : [])];
  if (condition === 'syncing') return [syncing(pair), ...lacking];
  // The fix for too few databases erases the replica, so it is only suggested once the replica follows its master.
  return [condition === 'link-down' ? linkDown(pair) : notReplicating(seen, pair)];
}

/** A replica applies the writes of a database that it lacks to whichever it last selected. */
function lacksDatabases({ address, replica, master, masterAddress }: ReplicaPair): Finding[] {
  const [has, needs] = [replica.config?.databases ?? Infinity, master.config?.databases ?? 0];
  if (has >= needs) return [];
  const message = `replica ${address} has ${counted(has, 'database')} and ${masterAddress} has ${needs}, so it would mix up the others`;
  const hint = `restart it with databases ${needs}, then: ${command`server sync ${address} --force`}`;
  return [{ code: 'replica-incompatible', severity: 'warning', message, hint }];
}

function diverged({ address, masterAddress }: ReplicaPair): Finding {
  const message = `replica ${address} could not run some commands of ${masterAddress}, and so lacks keys`;
  return { code: 'replica-diverged', severity: 'problem', message, hint: command`server sync ${address}` };
}

function full({ address, replica, masterAddress }: ReplicaPair): Finding[] {
  if (!replica.mayHaveDroppedWrites) return [];
  const message = `replica ${address} has reached its own maxmemory, so it may lack keys and writes of ${masterAddress}`;
  return [{ code: 'replica-full', severity: 'warning', message, hint: fullReplicaHint(address) }];
}

function incompatible({ group, address, replica, masterAddress, master }: ReplicaPair): Finding {
  const cause = `${address} (${replica.software}) cannot load the data of group ${group}'s master (${master.software})`;
  const remove = command`server remove ${address}`;
  const followed = replica.upstream?.master;
  if (followed === masterAddress) {
    const message = `${cause}, and is emptied each time it tries`;
    return { code: 'replica-incompatible', severity: 'problem', message, hint: remove };
  }
  return {
    code: 'replica-incompatible',
    severity: 'warning',
    message: `${cause}, so it is left ${followed === undefined ? 'detached' : `as a replica of ${followed},`} with its old data`,
    hint: `do not reattach it, which would empty it; once you need no way back: ${remove}`,
  };
}

function staleReads({ address }: ReplicaPair): Finding {
  const message = `${address} takes replica reads, but cannot follow its master`;
  return {
    code: 'replica-reads-stale',
    severity: 'problem',
    message,
    hint: command`server replica-reads ${address} off`,
  };
}

function syncing({ group, address }: ReplicaPair): Finding {
  const [message, hint] = [
    `replica ${address} of group ${group} is still syncing`,
    'wait for it: codis-admin status --watch',
  ];
  return { code: 'replica-syncing', severity: 'warning', message, hint };
}

function linkDown({ group, address, replica, masterAddress, master }: ReplicaPair): Finding {
  const about = { code: 'replica-link-down', severity: 'problem' } as const;
  const message = `replica ${address} of group ${group} has no link to ${masterAddress}`;
  if (!hasFarFewerKeys(master.keys ?? Infinity, replica.keys ?? 0)) {
    if (!replica.upstream?.hasRestarted || replica.keys === 0)
      return { ...about, message, hint: command`server sync ${address}` };
    return {
      ...about,
      message: `${message}, which has restarted since, perhaps from an old snapshot`,
      hint: keepKeysHint(address),
    };
  }
  return {
    ...about,
    message: `${message}, which has ${master.keys} of its ${counted(replica.keys ?? 0, 'key')} and may have restarted empty`,
    hint: `a resync would wipe the replica, so stop ${masterAddress} at once, then: ${command`server promote ${address} --force`}`,
  };
}

function notReplicating(seen: Observation, { group, address, replica, masterAddress }: ReplicaPair): Finding {
  const { upstream, keys, loading } = replica;
  const empty = keys === 0 && !loading;
  // Sentinel is still reattaching the servers of a failover that is not recorded.
  const safe = empty && masterOf(seen.recorded, group) === masterAddress && !isInUse(seen, address);
  const state = upstream ? `replicates ${upstream.master}, not ${masterAddress}` : `is detached from ${masterAddress}`;
  const holding = keys ? `, and holds ${counted(keys, 'key')} that may be nowhere else` : '';
  return {
    code: upstream ? 'replica-misdirected' : 'replica-detached',
    severity: 'problem',
    message: `replica ${address} of group ${group} ${state}${holding}`,
    hint: empty ? command`server sync ${address}` : keepKeysHint(address),
    fix: safe ? { kind: 'sync-server', group, server: address, wait: true, force: false } : undefined,
  };
}

/** Whether a proxy may write to the server at any moment, or another server copies it. */
function isInUse({ proxies, servers }: Observation, address: string): boolean {
  return (
    proxies.some((proxy) => proxy.state === 'up' && proxy.routes.some((route) => route.backend_addr === address)) ||
    [...servers.values()].some((server) => server.state === 'up' && server.upstream?.master === address)
  );
}
