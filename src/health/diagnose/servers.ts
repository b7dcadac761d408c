/** Servers that are dead, or that do not play the part that their group gives them. */
import type { Finding } from '../../model/finding.js';
import { factsOf } from '../../model/observation.js';
import type { Observation, ServerFacts } from '../../model/observation.js';
import { formatBytes } from '../../model/quantities.js';
import { masterOf } from '../../model/topology.js';
import type { Group } from '../../model/topology.js';
import { command, silenceFinding } from './advice.js';
import { deadMasterHint } from './dead-master.js';
import { replicaFindings } from './replicas.js';
import { conditionOf } from './server-condition.js';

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
        return [silenceFinding({ ...server, error }, { code: 'server-unreachable', ...about, hint })];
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
    const holdout = group.servers.slice(1).find(({ server }) => hasOwnData(factsOf(seen, server), group));
    if (holdout === undefined) return [{ ...finding, fix: { kind: 'adopt-master', group: group.id, server: address } }];
    const adopt = `save what only ${holdout.server} holds before Sentinel demotes it, then: ${command`server promote ${address}`}`;
    // A promotion through a dashboard leaves this mark, and can leave a sentinel watching the old master.
    if (!seen.recorded.sentinels.out_of_sync || holdout.server !== recorded) return [{ ...finding, hint: adopt }];
    const unwatch = `send each sentinel SENTINEL REMOVE ${seen.recorded.product}-${group.id} at once`;
    const keep = `if ${recorded} was just promoted, a sentinel missed that and is about to erase it: ${unwatch}, then: codis-admin check`;
    return [{ ...finding, hint: `${keep}. Otherwise ${adopt}` }];
  });
}

function hasOwnData(server: ServerFacts | undefined, { servers }: Group): boolean {
  if (server === undefined || !server.canLoadMaster || (server.keys === 0 && !server.loading)) return false;
  return !servers.some((member) => member.server === server.upstream?.master);
}
