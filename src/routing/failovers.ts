/** Proxies follow Sentinel on their own, so the recorded master can be stale, and pushing it would undo a failover. */
import { setTimeout } from 'node:timers/promises';
import type { Remotes } from '../clients/remotes.js';
import { matchAddress } from '../clients/resolve.js';
import { readWatchedMasters } from '../clients/sentinel.js';
import type { WatchedMaster } from '../clients/sentinel.js';
import { failed, refused } from '../model/errors.js';
import { withMaster } from '../model/project.js';
import { findGroup, masterOf } from '../model/topology.js';
import type { Topology } from '../model/topology.js';

/** The real master, by group, where it is not the recorded one. It is spelled as in the metadata if it is there. */
export type Failovers = ReadonlyMap<number, string>;

export interface SentinelVerdict {
  readonly failovers: Failovers;
  /** Groups whose master a sentinel is replacing, with no successor yet. */
  readonly undecided: ReadonlySet<number>;
  /** Those, and the groups whose successor is chosen, and whose other replicas a sentinel is still attaching to it. */
  readonly underWay: ReadonlySet<number>;
}

/** How long the others get once a majority, or all but the slow, have answered. Only a failover's leader knows of it. */
const STRAGGLER_WAIT_MS = 250;
/** An election takes Sentinel up to ten seconds. */
const ELECTION_MS = 12_000;
const ELECTION_POLL_MS = 50;

/** Sentinels that missed their wait, so that a frozen one holds up one push and not each. */
const stragglers = new WeakMap<Remotes, Set<string>>();

export async function findFailovers(remotes: Remotes, topology: Topology): Promise<Failovers> {
  return (await readVerdict(remotes, topology)).failovers;
}

export async function readVerdict(remotes: Remotes, topology: Topology): Promise<SentinelVerdict> {
  const failovers = new Map<number, string>();
  if (!topology.sentinels.servers?.length) return { failovers, undecided: new Set(), underWay: new Set() };
  const watched = await askSentinels(remotes, topology);
  const claimed = watched ? newestClaims(watched) : await askProxies(remotes, topology);
  await Promise.all(
    [...claimed].map(async ([id, address]) => {
      const group = findGroup(topology, id);
      // While we promote, it is the sentinels that are behind.
      if (!group?.servers.length || group.promoting.state === 'finished') return;
      const members = group.servers.map(({ server }) => server);
      const master = (await matchAddress(address, members, remotes.timeoutMs)) ?? address;
      if (master === members[0]) return;
      // A sentinel that slept through a promotion names a server that has become a replica since.
      const info = await remotes.info(master, 'replication').catch(() => undefined);
      if (info?.isMaster !== false) failovers.set(id, master);
    }),
  );
  const busy = (watched ?? []).filter(
    ({ group, failover }) => failover && !findGroup(topology, group)?.promoting.state,
  );
  const undecided = busy.filter(({ failover }) => failover === 'choosing');
  const groupsOf = (masters: readonly WatchedMaster[]): Set<number> => new Set(masters.map(({ group }) => group));
  return { failovers, undecided: groupsOf(undecided), underWay: groupsOf(busy) };
}

/** Like `findFailovers`, but waits while Sentinel is choosing a master for one of the groups. It ignores signals. */
export async function awaitFailovers(
  remotes: Remotes,
  topology: Topology,
  groups: readonly number[],
): Promise<Failovers> {
  const deadline = performance.now() + ELECTION_MS + remotes.timeoutMs;
  for (; ; await setTimeout(ELECTION_POLL_MS)) {
    const { failovers, undecided } = await readVerdict(remotes, topology);
    const group = groups.find((id) => undecided.has(id));
    if (group === undefined) return failovers;
    if (performance.now() < deadline) continue;
    throw failed('failover-in-progress', `Sentinel is still choosing a new master for group ${group}`, {
      hint: 'once it has: codis-admin check --fix',
    });
  }
}

/** The topology as the proxies must see it. */
export function withFailovers(topology: Topology, failovers: Failovers): Topology {
  return [...failovers].reduce((result, [id, server]) => {
    const groups = result.groups.map((group) =>
      group.id !== id || group.servers.some((member) => member.server === server)
        ? group
        : { ...group, servers: [...group.servers, { server, datacenter: '', action: {}, replica_group: false }] },
    );
    return withMaster({ ...result, groups }, id, server);
  }, topology);
}

/** Refuses unless the recorded masters of these groups are their masters, and no sentinel is replacing one. */
export async function refuseFailovers(remotes: Remotes, topology: Topology, groups: readonly number[]): Promise<void> {
  const { failovers, undecided } = await readVerdict(remotes, topology);
  for (const group of groups) {
    const [recorded, master] = [masterOf(topology, group), failovers.get(group)];
    if (master !== undefined) {
      const message = `Sentinel has made ${master} the master of group ${group}, in place of ${recorded}`;
      throw refused('failover-unrecorded', message, { hint: 'codis-admin check --fix' });
    }
    if (undecided.has(group)) {
      throw refused('failover-in-progress', `Sentinel is replacing ${recorded}, the master of group ${group}`, {
        hint: 'once it has: codis-admin check --fix',
      });
    }
  }
}

/** Undefined if none answers. */
async function askSentinels(remotes: Remotes, topology: Topology): Promise<WatchedMaster[] | undefined> {
  const sentinels = topology.sentinels.servers ?? [];
  const slow = stragglers.get(remotes) ?? new Set();
  stragglers.set(remotes, slow);
  const answers: WatchedMaster[][] = [];
  const waiting = new Set(sentinels);
  const since = performance.now();
  await new Promise<void>((enough) => {
    for (const address of sentinels) {
      const ask = async (): Promise<void> => {
        answers.push(await readWatchedMasters(await remotes.sentinel(address), topology.product));
        slow.delete(address);
      };
      const ended = (): void => {
        waiting.delete(address);
        if (waiting.size === 0) return enough();
        const hasMajority = answers.length > sentinels.length / 2;
        const areKnownSlow = [...waiting].every((each) => slow.has(each));
        if (hasMajority && areKnownSlow) return enough();
        if (!hasMajority && !(areKnownSlow && answers.length > 0)) return;
        void setTimeout(STRAGGLER_WAIT_MS, undefined, { ref: false }).then(enough);
      };
      ask().then(ended, () => {
        if (performance.now() - since > remotes.timeoutMs / 2) slow.add(address);
        ended();
      });
    }
  });
  for (const address of waiting) slow.add(address);
  return answers.length === 0 ? undefined : answers.flat();
}

function newestClaims(watched: readonly WatchedMaster[]): Map<number, string> {
  const isLeader = ({ failover }: WatchedMaster): number => Number(failover === 'chosen');
  const oldestFirst = watched.toSorted((a, b) => a.epoch - b.epoch || isLeader(a) - isLeader(b));
  return new Map(oldestFirst.map(({ group, address }) => [group, address]));
}

/** What the proxies last heard from the sentinels. */
async function askProxies(remotes: Remotes, topology: Topology): Promise<Map<number, string>> {
  const answers = await Promise.allSettled(topology.proxies.map((proxy) => remotes.proxy(proxy).stats()));
  const masters = answers.flatMap((answer) =>
    answer.status === 'fulfilled' ? Object.entries(answer.value.sentinels?.masters ?? {}) : [],
  );
  return new Map(masters.map(([group, address]) => [Number(group), address]));
}
