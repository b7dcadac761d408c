/** Keeps this tool's moves and promotions away for a moment, with or without a dashboard, and can lock all slots. */
import { isDeepStrictEqual } from 'node:util';
import { AdminApi } from '../clients/codis-api.js';
import { readDashboardMethod, readDashboardState, SERVE_OWNER } from '../clients/dashboard.js';
import { JournalLock } from '../dashboard/journal-lock.js';
import { describeSlots } from '../model/change.js';
import { failed, hasCode, refused } from '../model/errors.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import type { Proxy, Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { inspectLock, takeLock } from '../product/lock.js';
import type { SourceGroup } from '../product/sources.js';
import { readProxyTable } from '../routing/proxy-tables.js';
import { Router } from '../routing/router.js';

export interface ProductLock {
  /** As it was once the lock was held. */
  readonly topology: Topology;
  /** It pushes only to these proxies. */
  routerFor(proxies: readonly Proxy[]): Promise<Router>;
  /** Only beside a dashboard, which the lock does not keep from moving slots. Fails if it is about to, or has. */
  confirmSlots?(): Promise<void>;
  release(): Promise<void>;
}

/** How long locked slots wait for a dashboard's answer. */
const DASHBOARD_WAIT_MS = 1000;

export async function takeProductLock(cluster: Cluster): Promise<ProductLock> {
  const backend = await cluster.backend();
  const { product } = backend;
  if (backend.via === 'coordinator') {
    const writer = await takeLock(cluster, cluster.requireStore(), product);
    const { topology } = writer;
    const routerFor = (proxies: readonly Proxy[]): Promise<Router> =>
      Promise.resolve(
        new Router(cluster, { topology: { ...topology, proxies }, confirmLock: () => writer.confirmLock() }),
      );
    return { topology, routerFor, release: () => writer.release() };
  }
  const [api, store] = await Promise.all([openDashboard(cluster, product), backend.findStore()]);
  const journal = store && new JournalLock(cluster, store, product, cluster.caller);
  await journal?.take();
  try {
    const topology = await cluster.read();
    let router: RouterBesideDashboard | undefined;
    return {
      topology,
      async routerFor(proxies) {
        router = new RouterBesideDashboard(cluster, api, topology, proxies);
        router.useMethod(ALL_SLOTS, await readDashboardMethod(api));
        return router;
      },
      async confirmSlots() {
        if (isDeepStrictEqual((await readDashboardState(api)).topology.slots, topology.slots)) return;
        throw failed('sources-changed', 'slots have begun to move', {
          hint: 'run the command again when that has ended',
        });
      },
      async release() {
        try {
          await router?.repairIfOvertaken();
        } finally {
          await journal?.release();
        }
      },
    };
  } catch (error) {
    await journal?.release();
    throw error;
  }
}

async function openDashboard(cluster: Cluster, product: string): Promise<AdminApi> {
  const { dashboard, timeoutMs } = cluster.settings;
  const owner = dashboard === undefined ? await inspectLock(cluster.requireStore(), product, timeoutMs) : undefined;
  const address = dashboard ?? (owner?.kind === 'dashboard' ? owner.adminAddress : undefined);
  const api = address === undefined ? undefined : await AdminApi.open({ role: 'dashboard', address, timeoutMs });
  if (api !== undefined && api.model.owner !== SERVE_OWNER) return api;
  throw refused('dashboard-cannot', `no Codis dashboard runs for product ${product} now`, {
    hint: 'run the command on its coordinator, without --dashboard',
  });
}

/**
 * The proxies that answer, and whether any holds a slot locked. It refuses if one routes a slot elsewhere: the keys may
 * then not be where the metadata says.
 */
export async function inspectProxies(
  cluster: Cluster,
  topology: Topology,
  sources: readonly SourceGroup[],
): Promise<{ proxies: Proxy[]; isLocked: boolean }> {
  const masters = new Map(sources.flatMap(({ master, slots }) => slots.map((slot) => [slot, master])));
  const tables = await allEnded(
    topology.proxies.map((proxy) =>
      readProxyTable(cluster.remotes, topology, proxy).catch((error: unknown) => {
        if (!hasCode(error, 'proxy-unreachable')) throw error;
        cluster.report.warn(`${error.message}; going on without it`);
      }),
    ),
  );
  const serving = tables.flatMap((table) => (table?.stats.online ? [table] : []));
  for (const { proxy, routes } of serving) {
    const stale = ALL_SLOTS.filter(
      (slot) => routes[slot]?.backend_addr !== masters.get(slot) || routes[slot]?.migrate_from,
    );
    if (stale.length === 0) continue;
    const message = `proxy ${proxy.admin_addr} does not route ${describeSlots(stale)} as the metadata says`;
    throw refused('proxy-stale', message, { hint: 'codis-admin check' });
  }
  return {
    proxies: serving.map(({ proxy }) => proxy),
    isLocked: serving.some(({ routes }) => routes.some(({ locked }) => locked)),
  };
}

/** Nothing keeps a dashboard from changing a route meanwhile. If it has, only its own push is sure to be right. */
class RouterBesideDashboard extends Router {
  private hasPushed = false;

  constructor(
    cluster: Cluster,
    private readonly api: AdminApi,
    private readonly known: Topology,
    private readonly proxies: readonly Proxy[],
  ) {
    super(cluster, { topology: { ...known, proxies }, confirmLock: () => Promise.resolve() });
  }

  override async push(slots: readonly number[]): Promise<void> {
    this.hasPushed = true;
    if (!(await this.repairIfOvertaken())) await super.push(slots);
  }

  protected override async unlock(slots: readonly number[]): Promise<void> {
    this.hasPushed = true;
    if (!(await this.repairIfOvertaken())) await super.unlock(slots);
  }

  /** A dashboard that does not answer changes no route either. */
  async repairIfOvertaken(): Promise<boolean> {
    if (!this.hasPushed) return false;
    const state = await readDashboardState(this.api.within(DASHBOARD_WAIT_MS)).catch(() => undefined);
    const routesOf = ({ slots, groups }: Topology): unknown => [
      slots,
      groups.map(({ servers, promoting }) => [servers.map(({ server }) => server), promoting]),
    ];
    if (state === undefined || isDeepStrictEqual(routesOf(state.topology), routesOf(this.known))) return false;
    await allEnded(this.proxies.map(({ token }) => this.api.put('proxy/reinit', [token])));
    return true;
  }
}
