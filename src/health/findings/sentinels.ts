/** Findings about sentinels that are dead, or that do not watch the masters in the metadata. */
import type { Finding } from '../../model/finding.js';
import { factsOf } from '../../model/observation.js';
import type { Observation } from '../../model/observation.js';
import { counted } from '../../model/quantities.js';
import { command } from '../../model/shell.js';
import { masterOf } from '../../model/topology.js';
import { unreachableFinding } from './unreachable.js';

export function sentinelFindings(seen: Observation): Finding[] {
  const unreachable = seen.sentinels.flatMap((sentinel): Finding[] => {
    if (sentinel.state === 'up') return [];
    const { address } = sentinel;
    const hint = `start it again with no password, or: ${command`sentinel remove ${address} --force`}`;
    return [unreachableFinding({ ...sentinel, state: 'unreachable' }, { code: 'sentinel-unreachable', address, hint })];
  });
  const [cause, ...more] = differences(seen);
  if (cause === undefined) return unreachable;
  const finding: Finding = {
    code: 'sentinels-out-of-sync',
    severity: 'problem',
    message: cause + (more.length > 0 ? `, with ${counted(more.length, 'more difference')}` : ''),
    hint: 'codis-admin sentinel resync',
    fix: canResync(seen) ? { kind: 'resync-sentinels' } : undefined,
  };
  return [...unreachable, finding];
}

function differences({ topology, sentinels, proxies }: Observation): string[] {
  if (topology.corrupt.some(({ path }) => path.endsWith('/sentinel'))) return [];
  const groups = topology.groups.filter(({ servers, promoting }) => servers.length > 0 && !promoting.state);
  const hasCorruptGroup = topology.corrupt.some(({ path }) => path.includes('/group/'));
  const watching = sentinels.flatMap((sentinel) => {
    if (sentinel.state !== 'up' || sentinel.failingOver) return [];
    const missing = groups
      .filter(({ id, servers }) => sentinel.masters.get(id) !== servers[0]?.server)
      .map(({ id }) => `sentinel ${sentinel.address} does not watch the master of group ${id}`);
    // A leftover watch would keep the former servers attached to each other, whatever they are used for next.
    const leftOver = [...sentinel.masters]
      .filter(([id]) => masterOf(topology, id) === undefined && !hasCorruptGroup)
      .map(([id, master]) => `sentinel ${sentinel.address} still watches ${master}, which has left group ${id}`);
    return [...missing, ...leftOver];
  });
  const wanted = (topology.sentinels.servers ?? []).toSorted().join();
  const following = proxies
    .filter((proxy) => proxy.state === 'up' && proxy.online && proxy.sentinels.toSorted().join() !== wanted)
    .map(({ proxy }) => `proxy ${proxy.admin_addr} does not follow the registered sentinels`);
  // A promotion sets `out_of_sync` while the sentinels do not watch its group, and has a finding of its own.
  const promoting = topology.groups.some((group) => group.promoting.state !== undefined);
  const flagged = topology.sentinels.out_of_sync && sentinels.length > 0 && !promoting;
  return [...watching, ...following, ...(flagged ? ['the sentinels are marked as out of sync'] : [])];
}

/** A resync makes sentinels forget what they know, which would undo a failover, or stop one that is due. */
function canResync(seen: Observation): boolean {
  const mastersHealthy = seen.topology.groups.every(({ id, servers: [master], promoting }) => {
    if (master === undefined) return true;
    const facts = factsOf(seen, master.server);
    return facts && !facts.upstream && !promoting.state && master.server === masterOf(seen.recorded, id);
  });
  return mastersHealthy && seen.sentinels.every((sentinel) => sentinel.state === 'up' && !sentinel.failingOver);
}
