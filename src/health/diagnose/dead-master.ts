/** What to do about a master that does not answer. */
import { describeSlots } from '../../model/change.js';
import { factsOf } from '../../model/observation.js';
import type { Observation, ServerFacts } from '../../model/observation.js';
import { counted } from '../../model/quantities.js';
import { slotsOwnedBy } from '../../model/topology.js';
import type { Group } from '../../model/topology.js';
import { command } from './advice.js';

interface Survivor extends ServerFacts {
  readonly address: string;
}

/** Promotion comes before a restart: a replica copies whatever its master comes back with, even nothing. */
export function deadMasterHint(seen: Observation, group: Group): string {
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
  const [spare] = survivors;
  const replace = spare
    ? command`server promote ${spare.address} --force`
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
