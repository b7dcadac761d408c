import type { AdminApi } from '../clients/codis-api.js';
import type { Context } from '../clients/context.js';
import { Remotes } from '../clients/remotes.js';
import type { Caller } from '../model/audit.js';
import { refused, usage } from '../model/errors.js';
import type { Reporter } from '../model/progress.js';
import type { Settings } from '../model/settings.js';
import type { Topology } from '../model/topology.js';
import { openStore } from '../zk-store/index.js';
import type { Records } from '../zk-store/records.js';
import type { Store } from '../zk-store/store.js';
import type { Backend } from './backend.js';
import { inspectLock } from './lock.js';

const BACKEND_CACHE_MS = 2000;

/** Opens the backend for the dashboard at this address, or the direct one when there is none. */
export type BackendOpener = (cluster: Cluster, dashboard: string | undefined) => Promise<Backend>;

/** An open product: its settings, connections and backend. It connects on first use. */
export class Cluster implements Context {
  readonly remotes: Remotes;
  /** Absent when only a dashboard was named. */
  readonly store: Store | undefined;
  private dashboardStore: Promise<Store | undefined> | undefined;
  private readonly others: Cluster[] = [];
  private chosen: { readonly backend: Promise<Backend>; until: number } | undefined;

  constructor(
    readonly settings: Settings,
    readonly report: Reporter,
    readonly signal: AbortSignal,
    readonly caller: Caller,
    private readonly openBackend: BackendOpener,
  ) {
    this.remotes = new Remotes(settings, settings.timeoutMs);
    this.store = settings.coordinator && openStore(settings.coordinator, settings.timeoutMs);
  }

  /** The same product on connections of its own, which the caller must close. */
  reopen(caller: Caller): Cluster {
    return new Cluster(this.settings, this.report, this.signal, caller, this.openBackend);
  }

  /** Another product, which is closed with this one. */
  openOther(other: Pick<Settings, 'coordinator' | 'product' | 'auth' | 'user'>): Cluster {
    const settings = { ...this.settings, ...other, dashboard: undefined };
    const cluster = new Cluster(settings, this.report, this.signal, this.caller, this.openBackend);
    this.others.push(cluster);
    return cluster;
  }

  requireStore(): Store {
    if (this.store !== undefined) return this.store;
    throw usage('no-coordinator', 'no coordinator is given', {
      hint: 'pass --zookeeper, --etcd, --filesystem or --config, or set CODIS_ZOOKEEPER',
    });
  }

  requireProduct(): string {
    if (this.settings.product !== undefined) return this.settings.product;
    throw usage('no-product', 'no product is given', {
      hint: 'pass --product NAME, or set CODIS_PRODUCT; for the names: codis-admin product list',
    });
  }

  /** Cached only briefly, and not after a failure: a dashboard may start or stop while this process lives. */
  backend(): Promise<Backend> {
    if (this.chosen !== undefined && performance.now() < this.chosen.until) return this.chosen.backend;
    const chosen = { backend: this.chooseBackend(), until: Infinity };
    chosen.backend.then(
      () => (chosen.until = performance.now() + BACKEND_CACHE_MS),
      () => (chosen.until = 0),
    );
    return (this.chosen = chosen).backend;
  }

  /** The product's runs and history. Undefined when only a dashboard was named, and its coordinator is out of reach. */
  async records(): Promise<Records | undefined> {
    if (this.settings.dashboard === undefined) return this.requireStore().records(this.requireProduct());
    return (await this.backend()).records();
  }

  /** The dashboard's coordinator, if it is reachable from here and its product lock is held by that dashboard. */
  storeOfDashboard(api: AdminApi): Promise<Store | undefined> {
    const opening = import('./dashboard-coordinator.js');
    return (this.dashboardStore ??= opening.then(({ openStoreOf }) => openStoreOf(api, this.settings.timeoutMs)));
  }

  /** Takes no lock. */
  async read(): Promise<Topology> {
    const backend = await this.backend();
    return existing(await backend.read(), backend.product);
  }

  async close(): Promise<void> {
    this.remotes.close();
    await Promise.all([
      this.store?.close(),
      (await this.dashboardStore)?.close(),
      ...this.others.map((other) => other.close()),
    ]);
  }

  /** A live dashboard caches the metadata and overwrites it, so while one runs, everything goes through it. */
  private async chooseBackend(): Promise<Backend> {
    return this.openBackend(this, this.settings.dashboard ?? (await this.liveDashboard()));
  }

  private async liveDashboard(): Promise<string | undefined> {
    const owner = await inspectLock(this.requireStore(), this.requireProduct(), this.settings.timeoutMs);
    return owner?.kind === 'dashboard' && owner.alive ? owner.adminAddress : undefined;
  }
}

export function existing(topology: Topology | undefined, product: string): Topology {
  if (topology !== undefined) return topology;
  throw refused('product-missing', `product ${product} does not exist`, {
    hint: `codis-admin product list, or codis-admin product create ${product}`,
  });
}
