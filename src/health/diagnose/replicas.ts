/** A replica that does not follow its master. To reattach one empties it, so that is seldom provably safe. */
import type { Finding } from '../../model/finding.js';
import { factsOf, hasFarFewerKeys } from '../../model/observation.js';
import type { Observation, ServerFacts } from '../../model/observation.js';
import { counted } from '../../model/quantities.js';
import { masterOf } from '../../model/topology.js';
import type { Group, GroupServer } from '../../model/topology.js';
import { command, keepKeysHint } from './advice.js';
import { conditionOf } from './server-condition.js';

interface Pair {
  readonly group: number;
  readonly address: string;
  readonly replica: ServerFacts;
  readonly masterAddress: string;
  readonly master: ServerFacts;
}

export function replicaFindings(seen: Observation, group: Group, member: GroupServer): Finding[] {
  const [address, masterAddress = ''] = [member.server, group.servers[0]?.server];
  const [replica, master] = [factsOf(seen, address), factsOf(seen, masterAddress)];
  // Without a sound master there is nothing to hold a replica to, and it may be the only copy.
  if (!replica || !master || master.upstream !== undefined || master.loading) return [];
  if (replica.runId !== '' && replica.runId === master.runId) return [];
  const pair: Pair = { group: group.id, address, replica, masterAddress, master };
  const condition = conditionOf(seen.servers.get(address), address, masterAddress);
  const lacking = lacksDatabases(pair);
  if (condition === 'ok') return replica.skippedWrites ? [diverged(pair)] : lacking;
  if (!replica.canLoadMaster) return [incompatible(pair), ...(member.replica_group ? [staleReads(pair)] : [])];
  if (condition === 'syncing') return [syncing(pair), ...lacking];
  // The cure for too few databases erases it, so that waits until it follows its master.
  return [condition === 'link-down' ? linkDown(pair) : astray(seen, pair)];
}

/** A replica applies the writes of a database that it lacks to whichever it last selected. */
function lacksDatabases({ address, replica, master, masterAddress }: Pair): Finding[] {
  const [has, needs] = [replica.config?.databases ?? Infinity, master.config?.databases ?? 0];
  if (has >= needs) return [];
  const message = `replica ${address} has ${counted(has, 'database')} and ${masterAddress} has ${needs}, so it would mix up the others`;
  const hint = `restart it with databases ${needs}, then: ${command`server sync ${address} --force`}`;
  return [{ code: 'replica-incompatible', severity: 'warning', message, hint }];
}

function diverged({ address, masterAddress }: Pair): Finding {
  const message = `replica ${address} could not run some commands of ${masterAddress}, and so lacks keys`;
  return { code: 'replica-diverged', severity: 'problem', message, hint: command`server sync ${address}` };
}

function incompatible({ group, address, replica, masterAddress, master }: Pair): Finding {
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

function staleReads({ address }: Pair): Finding {
  const message = `${address} takes replica reads, but cannot follow its master`;
  return {
    code: 'replica-reads-stale',
    severity: 'problem',
    message,
    hint: command`server replica-reads ${address} off`,
  };
}

function syncing({ group, address }: Pair): Finding {
  const [message, hint] = [
    `replica ${address} of group ${group} is still syncing`,
    'wait for it: codis-admin status --watch',
  ];
  return { code: 'replica-syncing', severity: 'warning', message, hint };
}

function linkDown({ group, address, replica, masterAddress, master }: Pair): Finding {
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

function astray(seen: Observation, { group, address, replica, masterAddress }: Pair): Finding {
  const { upstream, keys, loading } = replica;
  const empty = keys === 0 && !loading;
  // Sentinel is still reattaching the servers of a failover that is not recorded.
  const safe = empty && masterOf(seen.recorded, group) === masterAddress && !isRelied(seen, address);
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
function isRelied({ proxies, servers }: Observation, address: string): boolean {
  return (
    proxies.some((proxy) => proxy.state === 'up' && proxy.routes.some((route) => route.backend_addr === address)) ||
    [...servers.values()].some((server) => server.state === 'up' && server.upstream?.master === address)
  );
}
