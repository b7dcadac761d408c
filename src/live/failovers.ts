/** Proxies follow Sentinel on their own, so the recorded master can be stale, and pushing it would undo a failover. */
import { refused } from '../model/errors.js';
import { withMaster } from '../model/project.js';
import { findGroup, masterOf } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import type { Remotes } from '../remote/remotes.js';
import { matchAddress } from '../remote/resolve.js';
import { readWatchedMasters } from '../remote/sentinel.js';
import type { WatchedMaster } from '../remote/sentinel.js';

/** The real master, by group, where it is not the recorded one. It is spelled as in the metadata if it is there. */
export type Failovers = ReadonlyMap<number, string>;

export async function findFailovers(remotes: Remotes, topology: Topology): Promise<Failovers> {
  const failovers = new Map<number, string>();
  if (!topology.sentinels.servers?.length) return failovers;
  const claimed = (await askSentinels(remotes, topology)) ?? (await askProxies(remotes, topology));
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
  return failovers;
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

export async function refuseFailovers(remotes: Remotes, topology: Topology, groups: readonly number[]): Promise<void> {
  for (const [group, master] of await findFailovers(remotes, topology)) {
    if (!groups.includes(group)) continue;
    const message = `Sentinel has made ${master} the master of group ${group}, in place of ${masterOf(topology, group)}`;
    throw refused('failover-unrecorded', message, { hint: 'codis-admin check --fix' });
  }
}

/** Returns at a majority, so that one frozen sentinel does not hold up a locked slot. Undefined if none answers. */
async function askSentinels(remotes: Remotes, topology: Topology): Promise<Map<number, string> | undefined> {
  const sentinels = topology.sentinels.servers ?? [];
  const answers: WatchedMaster[][] = [];
  await new Promise((enough) => {
    const asking = sentinels.map(async (address) => {
      answers.push(await readWatchedMasters(await remotes.sentinel(address), topology.product));
      if (answers.length > sentinels.length / 2) enough(undefined);
    });
    void Promise.allSettled(asking).then(enough);
  });
  if (answers.length === 0) return undefined;
  const oldestFirst = answers.flat().sort((a, b) => a.epoch - b.epoch);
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
