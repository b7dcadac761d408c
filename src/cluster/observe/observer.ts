/** Looks at a whole product at once, for `status` and `check`. It takes no lock and writes nothing. */
import { isDeepStrictEqual } from 'node:util';
import { takeCensus } from '../../live/census.js';
import { findFailovers, withFailovers } from '../../live/failovers.js';
import { readProxyTable, staleSlots } from '../../live/proxy-tables.js';
import type { ProxyTable } from '../../live/proxy-tables.js';
import { messageOf } from '../../model/errors.js';
import type { LockOwner } from '../../model/lock-owner.js';
import { unfinishedSlots } from '../../model/moves.js';
import type { KeyCounts, Observation, ProxyFacts, ServerFacts, Answer } from '../../model/observation.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { findGroup, slotsInvolving } from '../../model/topology.js';
import type { Group, Topology } from '../../model/topology.js';
import { misdirectedWrites } from '../../diagnose/routes.js';
import { loadRedisClient } from '../../remote/redis.js';
import { existing } from '../cluster.js';
import type { Cluster } from '../cluster.js';
import { inspectLock } from '../lock/take.js';
import { RemotesAskedOnce } from './remotes-asked-once.js';
import { askSentinel, askServer, answerOf } from './facts.js';

export interface Look {
  /** Whose keys to count: also those of the servers that a proxy should not write to, or of every master too. */
  readonly keys: 'none' | 'suspects' | 'all';
  /** The metadata, when the caller holds the lock. */
  readonly locked?: Topology;
}

/** Keeps its connections from one look to the next. */
export class Observer {
  private readonly remotes: RemotesAskedOnce;

  constructor(
    private readonly cluster: Cluster,
    timeoutMs = cluster.settings.timeoutMs,
  ) {
    this.remotes = new RemotesAskedOnce(cluster.settings, timeoutMs);
  }

  async observe({ keys, locked }: Look): Promise<Observation> {
    const { remotes } = this;
    remotes.startRound();
    const recorded = locked ?? (await this.readMetadata());
    const { product } = recorded;
    await loadRedisClient();
    const [failovers, , tables, sentinels, holder, jodis] = await Promise.all([
      findFailovers(remotes, recorded),
      // Asked with all the rest; the clients keep their answers until the masters are known.
      Promise.allSettled(
        recorded.groups.flatMap(({ servers }) => servers.map(({ server }) => remotes.inspect(server))),
      ),
      Promise.all(
        recorded.proxies.map(async (proxy) => ({
          ...(await answerOf(readProxyTable(remotes, recorded, proxy))),
          proxy,
        })),
      ),
      Promise.all(
        (recorded.sentinels.servers ?? []).map(async (address) => ({
          ...(await answerOf(askSentinel(remotes, recorded, address))),
          address,
        })),
      ),
      this.readLock(product),
      this.readJodis(product),
    ]);
    const via = holder?.kind === 'dashboard' && holder.alive ? 'dashboard' : 'coordinator';
    const lock = locked && via === 'coordinator' ? undefined : holder;
    const topology = withFailovers(recorded, failovers);
    const servers = await this.askServers(topology.groups);
    const proxies = tables.map((table) =>
      table.state === 'up' ? { ...proxyFacts(topology, table), state: table.state, proxy: table.proxy } : table,
    );
    const seen: Observation = {
      ...{ via, at: new Date(), recorded, topology, lock, jodis, servers, proxies, sentinels },
      ...{ changing: new Set(), deep: keys === 'all', keyCounts: new Map() },
    };
    const keyCounts = keys === 'none' ? seen.keyCounts : await this.countKeys(seen);
    // What differs from the metadata may only be newer than our copy of it.
    const abandoned = lock === undefined && unfinishedSlots(recorded).length > 0;
    const differs =
      abandoned || keyCounts.size > 0 || proxies.some((proxy) => proxy.state === 'up' && proxy.stale.length > 0);
    return {
      ...seen,
      keyCounts,
      changing: differs ? changedSlots(recorded, await this.readMetadata()) : seen.changing,
    };
  }

  close(): void {
    this.remotes.close();
  }

  /** A dashboard stores each change at once, and the coordinator still answers when the dashboard has died. */
  private async readMetadata(): Promise<Topology> {
    const { store, settings } = this.cluster;
    if (store === undefined || settings.dashboard !== undefined) return this.cluster.read();
    const product = this.cluster.requireProduct();
    return existing(await store.load(product), product);
  }

  private async askServers(groups: readonly Group[]): Promise<Map<string, Answer<ServerFacts>>> {
    const asking = groups.flatMap((group) =>
      group.servers.map(
        async ({ server }) => [server, await answerOf(askServer(this.remotes, group, server))] as const,
      ),
    );
    return new Map(await Promise.all(asking));
  }

  private readLock(product: string): Promise<LockOwner | undefined> {
    const { store, settings } = this.cluster;
    if (store !== undefined && settings.dashboard === undefined)
      return inspectLock(store, product, this.remotes.timeoutMs);
    // A dashboard serves the metadata only while it holds the lock.
    return Promise.resolve({ kind: 'dashboard', token: '', adminAddress: settings.dashboard ?? '', alive: true });
  }

  /** The proxies may have written those nodes with credentials of their own. */
  private async readJodis(product: string): Promise<Observation['jodis']> {
    return this.cluster.store?.readJodis(product).catch((error: unknown) => {
      this.cluster.report.warn(`what Jodis advertises is not checked: ${messageOf(error)}`);
      return undefined;
    });
  }

  private async countKeys(seen: Observation): Promise<Map<string, Answer<KeyCounts>>> {
    const masters = seen.deep ? seen.topology.groups.flatMap(({ servers }) => servers[0]?.server ?? []) : [];
    const suspects = seen.proxies.flatMap((proxy) => [...misdirectedWrites(seen, proxy).keys()]);
    const count = async (address: string): Promise<KeyCounts> => {
      if ((await this.remotes.inspect(address)).flavour === 'pika')
        throw new Error('Pika can report a full slot as empty');
      return { byDatabase: (await takeCensus(this.cluster, address)).keysByDatabase };
    };
    const counting = [...new Set([...masters, ...suspects])].map(
      async (address) => [address, await answerOf(count(address))] as const,
    );
    return new Map(await Promise.all(counting));
  }
}

export async function observeOnce(cluster: Cluster, look: Look): Promise<Observation> {
  const observer = new Observer(cluster);
  try {
    return await observer.observe(look);
  } finally {
    observer.close();
  }
}

function proxyFacts(topology: Topology, table: ProxyTable): ProxyFacts {
  const { online, sessions, ops, sentinels } = table.stats;
  return {
    online,
    clients: sessions.alive,
    opsPerSecond: ops.qps,
    sentinels: sentinels?.servers ?? [],
    routes: table.routes,
    stale: staleSlots(topology, table),
  };
}

function changedSlots(before: Topology, after: Topology): Set<number> {
  const records = after.slots.filter((slot) => !isDeepStrictEqual(slot, before.slots[slot.id]));
  const groups = after.groups.filter((group) => !isDeepStrictEqual(group, findGroup(before, group.id)));
  const wasMoving = new Set(unfinishedSlots(before).map(({ slot }) => slot));
  const isMoving = new Set(unfinishedSlots(after).map(({ slot }) => slot));
  return new Set([
    ...records.map(({ id }) => id),
    ...groups.flatMap(({ id }) => slotsInvolving(after, id)),
    ...ALL_SLOTS.filter((slot) => wasMoving.has(slot) !== isMoving.has(slot)),
  ]);
}
