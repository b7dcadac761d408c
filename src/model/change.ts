/**
 * Every edit is a list of these values. `--dry-run` prints the list, `--json` serialises it and either mode
 * carries it out, so a preview cannot drift from the real thing. Carrying one out twice is harmless.
 */
import { afterMoves, withDrained, withOwner } from './moves.js';
import { counted } from './quantities.js';
import { formatSlots } from './slots.js';
import { findGroup, findServer, UNASSIGNED, withDump, withGroup } from './topology.js';
import type { Dump, Group, GroupServer, Move, Topology } from './topology.js';

export type Change = Readonly<
  | { kind: 'create-product'; product: string }
  | { kind: 'remove-product'; product: string; force: boolean }
  | {
      /** Write a dump. */
      kind: 'restore-metadata';
      product: string;
      /** @unprinted It is too long. */
      dump: Dump;
    }
  | {
      /** Write what `config rebuild` worked out. */
      kind: 'rebuild-metadata';
      product: string;
      /** @unprinted It is too long. */
      dump: Dump;
    }
  | { kind: 'add-group'; group: number }
  | { kind: 'remove-group'; group: number; force: boolean }
  | {
      /** Push its routes. */
      kind: 'resync-group';
      group: number;
    }
  | {
      /** Set or clear the mark that `rebalance` respects. */
      kind: 'set-drained';
      group: number;
      drained: boolean;
    }
  | {
      /** With `detached` the master is dead, and the server is only listed, to be promoted. */
      kind: 'add-server';
      group: number;
      server: string;
      datacenter: string;
      wait: boolean;
      force: boolean;
      detached?: true;
    }
  | { kind: 'remove-server'; group: number; server: string; force: boolean }
  | {
      /** Make it replicate the master. */
      kind: 'sync-server';
      group: number;
      server: string;
      wait: boolean;
      force: boolean;
    }
  | { kind: 'set-replica-reads'; group: number; server: string; enabled: boolean }
  | { kind: 'promote-server'; group: number; server: string; force: boolean }
  | {
      /** Record a Sentinel failover. */
      kind: 'adopt-master';
      group: number;
      server: string;
    }
  | {
      /** Run the program, and sync the server. */
      kind: 'restart-server';
      group: number;
      server: string;
      program: string;
    }
  | {
      /** A password is hidden in `value` and `before`. */
      kind: 'set-config';
      name: string;
      value: string;
      servers: readonly { readonly address: string; readonly before: string }[];
      rewrite: boolean;
    }
  | {
      /** No key moves. Group 0 takes the slots offline. */
      kind: 'assign-slots';
      group: number;
      slots: readonly number[];
      force: boolean;
    }
  | { kind: 'move-slots'; moves: readonly Move[] }
  | { kind: 'abort-moves'; moves: readonly Move[]; force: boolean }
  | {
      /** Register it and bring it online. */
      kind: 'add-proxy';
      address: string;
      force?: true;
    }
  | {
      /** Push all routes and bring it online. */
      kind: 'resync-proxy';
      address: string;
      token: string;
      force?: true;
    }
  | {
      /** Shut it down, unless it is unreachable, and forget it. */
      kind: 'remove-proxy';
      address: string;
      token: string;
      force: boolean;
      unreachable?: true;
    }
  | { kind: 'add-sentinel'; address: string }
  | { kind: 'remove-sentinel'; address: string; force: boolean }
  | {
      /** Make them watch every group. */
      kind: 'resync-sentinels';
    }
>;

export type ChangeOf<Kind extends Change['kind']> = Extract<Change, { kind: Kind }>;

/** One function for each of some kinds of change. */
export type Handlers<Context, Kind extends Change['kind'] = Change['kind'], Result = Promise<void> | void> = {
  readonly [K in Kind]: (context: Context, change: ChangeOf<K>) => Result;
};

/** Calls the handler for the change's kind. */
export function handleChange<Context, Kind extends Change['kind'], Result>(
  handlers: Handlers<Context, Kind, Result>,
  context: Context,
  change: ChangeOf<Kind> & { kind: Kind },
): Result {
  return handlers[change.kind](context, change);
}

/** The kinds of change that a backend carries out. The others act on servers alone, in the same way with either. */
export type BackendKind = Exclude<Change['kind'], 'restart-server' | 'set-config'>;

export function isForBackend(change: Change): change is ChangeOf<BackendKind> {
  return change.kind !== 'restart-server' && change.kind !== 'set-config';
}

export function movesSlots(change: Change): change is ChangeOf<'move-slots' | 'abort-moves'> {
  return change.kind === 'move-slots' || change.kind === 'abort-moves';
}

export function describeMove({ source, target, slots }: Move): string {
  return `${describeSlots(slots)} from group ${source} to group ${target}`;
}

export function describeSlots(slots: readonly number[]): string {
  return slots.length === 1 ? `slot ${slots[0]}` : `${counted(slots.length, 'slot')} (${formatSlots(slots)})`;
}

/** Imperative lines: one, or one for each pair of groups or each server. */
export function describeChange(change: Change): string[] {
  switch (change.kind) {
    case 'create-product':
      return [`create product ${change.product}`];
    case 'remove-product':
      return [`remove product ${change.product} and all its metadata`];
    case 'restore-metadata':
    case 'rebuild-metadata': {
      const { groups, slots, proxies } = change.dump;
      const assigned = counted(slots.filter((slot) => slot.group_id !== UNASSIGNED).length, 'assigned slot');
      const contents = `${counted(groups.length, 'group')}, ${assigned}, ${counted(proxies.length, 'proxy', 'proxies')}`;
      if (change.kind === 'rebuild-metadata') return [`write the rebuilt product ${change.product} (${contents})`];
      return [`restore product ${change.product} from the dump (${contents})`];
    }
    case 'add-group':
      return [`add group ${change.group}`];
    case 'remove-group':
      return [`remove group ${change.group}`];
    case 'resync-group':
      return [`push the routes of group ${change.group}`];
    case 'set-drained':
      return [`mark group ${change.group} as ${change.drained ? 'drained' : 'no longer drained'}`];
    case 'add-server':
      return [`add server ${change.server} to group ${change.group}${change.detached ? ', detached' : ''}`];
    case 'remove-server':
      return [`remove server ${change.server} from group ${change.group}`];
    case 'sync-server':
      return [`make ${change.server} replicate the master of group ${change.group}`];
    case 'set-replica-reads':
      return [`turn replica reads ${change.enabled ? 'on' : 'off'} for ${change.server}`];
    case 'promote-server':
      return [`promote ${change.server} to master of group ${change.group}`];
    case 'adopt-master':
      return [`record ${change.server} as master of group ${change.group}`];
    case 'restart-server':
      return [`restart ${change.server} of group ${change.group} with ${change.program}, and sync it`];
    case 'set-config': {
      const { name, value, servers, rewrite } = change;
      const file = rewrite ? ' and in its config file' : '';
      return servers.map(
        ({ address, before }) => `set ${name} to ${value || '""'} on ${address}${file} (was ${before || '""'})`,
      );
    }
    case 'assign-slots':
      return change.group === UNASSIGNED
        ? [`take ${describeSlots(change.slots)} offline`]
        : [`assign ${describeSlots(change.slots)} to group ${change.group}`];
    case 'move-slots':
      return change.moves.map((move) => `move ${describeMove(move)}`);
    case 'abort-moves':
      return change.moves.map((move) => `abort the move of ${describeMove(move)}`);
    case 'add-proxy':
      return [`add proxy ${change.address} and bring it online`];
    case 'resync-proxy':
      return [`push all routes to proxy ${change.address} and bring it online`];
    case 'remove-proxy':
      return change.unreachable
        ? [`remove proxy ${change.address}, which cannot be reached and may still run`]
        : [`shut down and remove proxy ${change.address}`];
    case 'add-sentinel':
      return [`add sentinel ${change.address}`];
    case 'remove-sentinel':
      return [`remove sentinel ${change.address}`];
    case 'resync-sentinels':
      return ['make the sentinels watch every group, and tell the proxies of them'];
  }
}

/**
 * The metadata after a change, so that the later changes of a plan can be checked before any is made. A new proxy is
 * left out, as is the record that it replaces: only the proxy itself knows its record.
 */
export function afterChange(topology: Topology, change: Change): Topology {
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
