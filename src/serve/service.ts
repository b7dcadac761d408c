/** `serve`: wires up the pollers, the watchdog and the HTTP routes, and runs them until a signal. */
import { setFlagsFromString } from 'node:v8';
import { Hono } from 'hono';
import type { Address } from '../model/address.js';
import { throwIfStopped } from '../model/stop.js';
import type { Proxy } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { actionRoutes } from './action-api.js';
import { Actions } from './actions.js';
import type { CommandRunner } from './actions.js';
import { AllowedHosts } from './allowed-hosts.js';
import type { Network } from './allowed-hosts.js';
import { BackgroundPoller, repeat } from './background.js';
import { dashboardRoutes } from './dashboard-api.js';
import { modelDocument } from './dashboard-documents.js';
import { EditQueue } from './edit-queue.js';
import { listen } from './listener.js';
import type { Routes, TlsFiles } from './listener.js';
import { formatMetrics, METRICS_TYPE } from './metrics.js';
import { pageRoutes } from './page.js';
import { ProxyHooks } from './proxy-hooks.js';
import { SignIn } from './sign-in.js';
import { oncePerSnapshot, StatusCache } from './status-cache.js';
import type { Log } from './status-cache.js';
import { Watchdog, WATCHDOG_INTERVAL_MS } from './watchdog.js';

export interface ActionSettings {
  readonly token: string;
  readonly tlsProxies: readonly Network[];
  readonly runCommand: CommandRunner;
}

interface ServiceOptions {
  readonly listen: Address;
  /** None means loopback and the registered proxies' hosts. */
  readonly allow: readonly Network[];
  readonly hostNames: readonly string[];
  readonly tls: TlsFiles | undefined;
  readonly readOnly: boolean;
  /** Without these, the page only reads. */
  readonly actions: ActionSettings | undefined;
  readonly intervalMs: number;
  /** Bounds each call of an observation. */
  readonly timeoutMs: number;
  readonly log: Log;
  onListening(address: string, product: string): void;
}

/** About 20 MB are live. Left alone, V8 lets garbage take five times that between its collections. */
const SMALL_HEAP = ['--heap-growing-percent=50', '--semi-space-growth-factor=1'];

export async function serve(cluster: Cluster, options: ServiceOptions): Promise<void> {
  for (const flag of SMALL_HEAP) setFlagsFromString(flag);
  const cache = new StatusCache(cluster, options.timeoutMs, options.log);
  // A signal must not wait for a frozen server.
  cluster.signal.addEventListener('abort', () => cache.close());
  try {
    await runService(cluster, cache, await firstPoll(cluster, cache, options.log), options);
  } finally {
    cache.close();
  }
}

/**
 * Returns the product's name. A coordinator that is down may come back; any other failure is a mistake in the settings.
 */
async function firstPoll(cluster: Cluster, cache: StatusCache, log: Log): Promise<string> {
  await cache.refresh();
  throwIfStopped(cluster.signal);
  const { poll, failure } = cache.snapshot;
  if (failure && failure.code !== 'coordinator-lost') throw failure;
  if (failure) log.warn(`the cluster cannot be observed yet: ${failure.message}`);
  return poll?.status.product ?? cluster.requireProduct();
}

async function runService(
  cluster: Cluster,
  cache: StatusCache,
  product: string,
  options: ServiceOptions,
): Promise<void> {
  const { settings, signal } = cluster;
  const { log, timeoutMs, intervalMs, readOnly } = options;
  const background = new BackgroundPoller(cluster, cache, timeoutMs);
  const edits = new EditQueue(cluster, log);
  const registered = (): readonly Proxy[] => cache.snapshot.poll?.seen.recorded.proxies ?? [];
  const allowed = new AllowedHosts(options.allow, registered, timeoutMs);
  const hooks = readOnly ? undefined : new ProxyHooks({ edits, cache, allowed, timeoutMs });
  const watchdog = readOnly ? undefined : new Watchdog({ cluster, cache, edits, log, timeoutMs });
  const metrics = oncePerSnapshot(cache, (snapshot) => formatMetrics(snapshot, intervalMs));
  const acts = options.actions !== undefined;
  const page = await pageRoutes({ product, settings, watchdog: !readOnly, acts, intervalMs, cache, background });
  let actions: Actions | undefined;
  if (options.actions !== undefined) {
    const { token, tlsProxies, runCommand } = options.actions;
    const own = { ...settings, product };
    actions = new Actions({ runCommand, settings: own, signal, log, refresh: () => cache.refresh() });
    page.route('/', actionRoutes(new SignIn(token, tlsProxies, log), actions, own));
  }

  const routesAt = (address: string): Routes => {
    const [model, sentinels] = [modelDocument(product, address), () => background.sentinels];
    const routes: Routes = new Hono();
    return routes
      .get('/healthz', (call) => call.text('ok\n'))
      .get('/metrics', async (call) => call.body(await metrics(), 200, { 'Content-Type': METRICS_TYPE }))
      .route('/', page)
      .route('/', dashboardRoutes({ settings, cache, model, hooks, sentinels }));
  };
  const listener = await listen(routesAt, options.listen, options.hostNames, options.tls);
  try {
    options.onListening(listener.address, product);
    await Promise.all([
      repeat(intervalMs, signal, () => cache.refresh()),
      background.run(),
      watchdog && repeat(WATCHDOG_INTERVAL_MS, signal, () => watchdog.tick()),
    ]);
  } finally {
    await listener.close();
    await Promise.all([edits.drain(), actions?.drain()]);
  }
}
