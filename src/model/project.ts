import type { Change } from './change.js';
import { withDump } from './dump.js';
import { afterMoves, withDrained, withOwner } from './moves.js';
import { findGroup, findServer, withGroup } from './topology.js';
import type { Group, GroupServer, Topology } from './topology.js';

/**
 * The metadata as it stands once a change is done, so that later changes of a plan can be checked before any is
 * made. A new proxy is left out, as is the record that it replaces: only the proxy itself knows its record.
 */
export function project(topology: Topology, change: Change): Topology {
  switch (change.kind) {
    case 'restore-metadata':
    case 'rebuild-metadata':
      return withDump(topology, change.dump);
    case 'add-group':
      return findGroup(topology, change.group) ? topology : withNewGroup(topology, change.group);
    case 'remove-group': {
      const groups = topology.groups.filter(({ id }) => id !== change.group);
      return withDrained({ ...topology, groups }, change.group, false);
    }
    case 'set-drained':
      return withDrained(topology, change.group, change.drained);
    case 'add-server': {
      const { server, datacenter } = change;
      const member: GroupServer = { server, datacenter, action: {}, replica_group: false };
      return findServer(topology, server) ? topology : withServers(topology, change.group, (all) => [...all, member]);
    }
    case 'remove-server':
      return withServers(topology, change.group, (all) => all.filter(({ server }) => server !== change.server));
    case 'set-replica-reads':
      return withServers(topology, change.group, (all) =>
        all.map((member) => (member.server === change.server ? { ...member, replica_group: change.enabled } : member)),
      );
    case 'promote-server':
      return withGroup(withMaster(topology, change.group, change.server), change.group, (group) => ({
        ...group,
        promoting: {},
      }));
    case 'adopt-master':
      return withMaster(topology, change.group, change.server);
    case 'assign-slots':
      return withOwner(topology, change.slots, change.group);
    case 'move-slots':
      return afterMoves(topology, change.moves);
    case 'abort-moves':
      return change.moves.reduce((result, move) => withOwner(result, move.slots, move.source), topology);
    case 'add-proxy':
      return { ...topology, proxies: topology.proxies.filter(({ admin_addr }) => admin_addr !== change.address) };
    case 'remove-proxy':
      return { ...topology, proxies: topology.proxies.filter(({ token }) => token !== change.token) };
    case 'add-sentinel':
    case 'remove-sentinel': {
      const others = (topology.sentinels.servers ?? []).filter((address) => address !== change.address);
      const servers = change.kind === 'add-sentinel' ? [...others, change.address] : others;
      return { ...topology, sentinels: { ...topology.sentinels, servers } };
    }
    default:
      return topology;
  }
}

/** Orders a group as Codis does after a promotion: the new master, the other replicas, the old master. */
export function withMaster(topology: Topology, group: number, master: string): Topology {
  return withServers(topology, group, (all) => {
    const rotated = [...all.slice(1), ...all.slice(0, 1)];
    const first = all.findIndex(({ server }) => server === master);
    return first <= 0 ? all : [...all.slice(first, first + 1), ...rotated.filter(({ server }) => server !== master)];
  });
}

function withNewGroup(topology: Topology, id: number): Topology {
  const group: Group = { id, servers: [], promoting: {}, out_of_sync: false };
  return { ...topology, groups: [...topology.groups, group].sort((a, b) => a.id - b.id) };
}

function withServers(
  topology: Topology,
  id: number,
  edit: (servers: readonly GroupServer[]) => readonly GroupServer[],
): Topology {
  return withGroup(topology, id, (group) => ({ ...group, servers: edit(group.servers) }));
}
