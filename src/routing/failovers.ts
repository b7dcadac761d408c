/**
 * Finds Sentinel's failovers, and waits for them. Proxies follow Sentinel on their own, so the recorded master can be
 * stale, and pushing it would undo a failover.
 */
import { setTimeout } from 'node:timers/promises';
import type { Context } from '../clients/context.js';
import type { Remotes } from '../clients/remotes.js';
import { matchAddress } from '../clients/resolve.js';
import { readWatchedMasters } from '../clients/sentinel.js';
import type { WatchedMaster } from '../clients/sentinel.js';
import { withMaster } from '../model/change.js';
import { failed, refused } from '../model/errors.js';
import { formatDuration } from '../model/quantities.js';
import { pause } from '../model/stop.js';
import { findGroup, masterOf } from '../model/topology.js';
import type { Proxy, Topology } from '../model/topology.js';

/** The real master, by group, where it is not the recorded one. It is spelled as in the metadata if it is there. */
export type Failovers = ReadonlyMap<number, string>;

export interface FailoverState {
  readonly failovers: Failovers;
  /** Groups whose master a sentinel is replacing, with no successor yet. */
  readonly undecided: ReadonlySet<number>;
  /** The undecided groups, plus those whose new master is chosen and whose other replicas are still being attached. */
  readonly underWay: ReadonlySet<number>;
}

/**
 * How long to wait for the other sentinels once a majority, or all but the known slow ones, have answered. They matter
 * because only the leader of a failover knows that it is in progress.
 */
const STRAGGLER_WAIT_MS = 250;
/** An election takes Sentinel up to ten seconds. */
const ELECTION_MS = 12_000;
const ELECTION_POLL_MS = 50;

/** Sentinels that did not answer in time, so that a frozen one delays one push and not every push. */
const stragglers = new WeakMap<Remotes, Set<string>>();

export async function findFailovers(remotes: Remotes, topology: Topology): Promise<Failovers> {
  return (await readFailoverState(remotes, topology)).failovers;
}

export async function readFailoverState(remotes: Remotes, topology: Topology): Promise<FailoverState> {
  const failovers = new Map<number, string>();
  if (!topology.sentinels.servers?.length) return { failovers, undecided: new Set(), underWay: new Set() };
  const watched = await askSentinels(remotes, topology);
  const claimed = watched ? newestMasters(watched) : await askProxies(remotes, topology);
  await Promise.all(
    [...claimed].map(async ([id, address]) => {
      const group = findGroup(topology, id);
      // During a promotion by this tool, the metadata is newer than what the sentinels report.
      if (!group?.servers.length || group.promoting.state === 'finished') return;
      const members = group.servers.map(({ server }) => server);
      const master = (await matchAddress(address, members, remotes.timeoutMs)) ?? address;
      if (master === members[0]) return;
      // A sentinel that missed a promotion names a server that has become a replica since.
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
    const { failovers, undecided } = await readFailoverState(remotes, topology);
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
  const { failovers, undecided } = await readFailoverState(remotes, topology);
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

function newestMasters(watched: readonly WatchedMaster[]): Map<number, string> {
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

/** How many times `--timeout` to wait: a minute by default. */
const FAILOVER_END_TIMEOUTS = 12;
const FAILOVER_END_POLL_MS = 100;

/**
 * Waits for the failovers of all groups, or of `groups`, to end. It stops on a signal, so no slot may be locked.
 *
 * A failover ends only when the other replicas have synced, which can take minutes. Until then its leader lists the old
 * master with the new epoch, and a change to its configuration of that master would abandon the failover.
 */
export async function awaitFailoverEnd(
  context: Context,
  topology: Topology,
  groups?: readonly number[],
): Promise<void> {
  const group = await groupStillFailingOver(context, topology, groups);
  if (group === undefined) return;
  const waited = formatDuration(context.settings.timeoutMs * FAILOVER_END_TIMEOUTS);
  throw refused('failover-in-progress', `Sentinel's failover of group ${group} has not ended in ${waited}`, {
    hint: 'it ends when the replicas have synced, or at sentinel_failover_timeout; then run the command again',
  });
}

/**
 * A proxy that is told of its sentinels asks them for the masters, and during a failover may believe the leader's
 * old address. So it is told only if it must be, and then after the failover. It serves the pushed routes meanwhile.
 */
export async function pushSentinels(context: Context, topology: Topology, proxy: Proxy): Promise<void> {
  const { remotes, report } = context;
  if ((await readFailoverState(remotes, topology)).underWay.size > 0) {
    const followed = (await remotes.proxy(proxy).stats()).sentinels?.servers ?? [];
    if (followed.toSorted().join() === (topology.sentinels.servers ?? []).toSorted().join()) return;
    const group = await groupStillFailingOver(context, topology);
    if (group !== undefined) {
      const late = `proxy ${proxy.admin_addr} is not told of the sentinels while group ${group} fails over`;
      return report.warn(`${late}; afterwards: codis-admin check --fix`);
    }
  }
  await remotes.proxy(proxy).setSentinels(topology.sentinels);
}

async function groupStillFailingOver(
  { remotes, settings, report, signal }: Context,
  topology: Topology,
  groups?: readonly number[],
): Promise<number | undefined> {
  const deadline = performance.now() + settings.timeoutMs * FAILOVER_END_TIMEOUTS;
  for (; ; await pause(FAILOVER_END_POLL_MS, signal)) {
    const group = [...(await readFailoverState(remotes, topology)).underWay].find((id) => groups?.includes(id) ?? true);
    if (group === undefined || performance.now() >= deadline) return group;
    report.note(`waiting for Sentinel's failover of group ${group} to end`);
  }
}
