/**
 * Observes a whole product: its metadata, lock, servers, proxies and sentinels. It takes no lock and writes nothing.
 */
import { isDeepStrictEqual } from 'node:util';
import { loadRedisClient } from '../clients/redis.js';
import { takeCensus } from '../keyspace/census.js';
import { findTrash } from '../keyspace/slot-scan.js';
import { hasCode, messageOf } from '../model/errors.js';
import type { LockOwner } from '../model/lock-owner.js';
import { unfinishedSlots } from '../model/moves.js';
import type { Observed, KeyCounts, Observation, ProxyFacts } from '../model/observation.js';
import type { RunRecord } from '../model/run.js';
import { ALL_SLOTS } from '../model/slots.js';
import { findGroup, slotsInvolving } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { existing } from '../product/cluster.js';
import type { Cluster } from '../product/cluster.js';
import { inspectLock } from '../product/lock.js';
import { findFailovers, withFailovers } from '../routing/failovers.js';
import { readProxyTable, staleSlots } from '../routing/proxy-tables.js';
import type { ProxyTable } from '../routing/proxy-tables.js';
import { CachingRemotes } from './caching-remotes.js';
import { idleCopies } from './findings/moves.js';
import { QuorumMonitor } from './quorum-monitor.js';
import { misdirectedWrites } from './route-drift.js';
import { answerOf, askSentinel, askServers } from './server-facts.js';
import { StallDetector } from './stall-detector.js';

interface ObserveOptions {
  /** Where to count keys by slot. `misrouted`: on servers that may hold keys by mistake. `all`: on every master too. */
  readonly keys: 'none' | 'misrouted' | 'all';
  /** Also read the servers' settings. */
  readonly config?: boolean;
  /** Also ask the members of the coordinator. Not while clients wait, since a frozen one takes a timeout. */
  readonly coordinator?: boolean;
  /** The metadata, when the caller holds the lock. */
  readonly locked?: Topology;
}

/** Keeps its connections from one observation to the next. */
export class Observer {
  /** Clients that answer from the last observation's replies, until the next observation. */
  readonly remotes: CachingRemotes;
  private readonly stallDetector: StallDetector;
  private readonly quorumMonitor: QuorumMonitor;

  constructor(
    private readonly cluster: Cluster,
    timeoutMs = cluster.settings.timeoutMs,
  ) {
    this.remotes = new CachingRemotes(cluster.settings, timeoutMs);
    this.stallDetector = new StallDetector(this.remotes);
    this.quorumMonitor = new QuorumMonitor(cluster, timeoutMs);
  }

  observe(options: ObserveOptions): Promise<Observation> {
    return options.coordinator
      ? this.quorumMonitor.alongside(() => this.observeProduct(options))
      : this.observeProduct(options);
  }

  private async observeProduct({ keys, config, locked }: ObserveOptions): Promise<Observation> {
    const { remotes } = this;
    remotes.startRound();
    const recorded = locked ?? (await this.readMetadata());
    const { product } = recorded;
    loadRedisClient();
    const [failovers, , tables, sentinels, holder, jodis, runs] = await Promise.all([
      findFailovers(remotes, recorded),
      // Prefetched in parallel with the rest; the replies are cached until the masters are known.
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
      this.readRuns(product),
    ]);
    const via = holder?.kind === 'dashboard' && holder.alive ? 'dashboard' : 'coordinator';
    const lock = locked && via === 'coordinator' ? undefined : holder;
    const topology = withFailovers(recorded, failovers);
    const proxies = tables.map((table) =>
      table.state === 'up' ? { ...proxyFacts(topology, table), state: table.state, proxy: table.proxy } : table,
    );
    const [servers, activity] = await Promise.all([
      askServers(remotes, topology, config),
      this.stallDetector.check({ lock, runs, proxies }, () => this.readRuns(product)),
    ]);
    const seen: Observation = {
      ...{ via, at: new Date(), recorded, topology, lock, ...activity, jodis, servers, proxies, sentinels },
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

  /** The records may have been written with credentials that this command lacks. */
  private async readRuns(product: string): Promise<RunRecord[]> {
    const records = this.cluster.store?.records(product) ?? (await this.cluster.records());
    const runs = await records?.readRuns().catch((error: unknown) => {
      if (hasCode(error, 'coordinator-lost')) throw error;
      this.cluster.report.warn(`the records of running moves cannot be read: ${messageOf(error)}`);
    });
    return runs ?? [];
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

  private async countKeys(seen: Observation): Promise<Map<string, Observed<KeyCounts>>> {
    const masters = seen.deep ? seen.topology.groups.flatMap(({ servers }) => servers[0]?.server ?? []) : [];
    const misrouted = seen.proxies.flatMap((proxy) => [...misdirectedWrites(seen, proxy).keys()]);
    const copyTargets = idleCopies(seen).map(({ address }) => address);
    const count = async (address: string): Promise<KeyCounts> => {
      const server = await this.remotes.inspect(address);
      if (server.flavour === 'pika') throw new Error('Pika can report a full slot as empty');
      const { remotes, signal } = this.cluster;
      const trash = masters.includes(address) ? await findTrash(remotes, server, signal) : undefined;
      return { byDatabase: (await takeCensus(this.cluster, address, { known: trash })).keysByDatabase, trash };
    };
    const counting = [...new Set([...masters, ...misrouted, ...copyTargets])].map(
      async (address) => [address, await answerOf(count(address))] as const,
    );
    return new Map(await Promise.all(counting));
  }
}

export async function observeOnce(cluster: Cluster, options: ObserveOptions, timeoutMs?: number): Promise<Observation> {
  const observer = new Observer(cluster, timeoutMs);
  try {
    return await observer.observe(options);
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
