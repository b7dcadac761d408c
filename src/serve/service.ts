/** `serve`: puts the parts together, and runs them until a signal. */
import { setFlagsFromString } from 'node:v8';
import { Hono } from 'hono';
import type { Cluster } from '../edit/cluster.js';
import type { Address } from '../model/address.js';
import { throwIfStopped } from '../model/stop.js';
import type { Proxy } from '../model/topology.js';
import { AllowedHosts } from './allowed.js';
import type { Network } from './allowed.js';
import { Background } from './background.js';
import { modelDocument } from './dashboard/documents.js';
import { ProxyHooks } from './dashboard/proxy-hooks.js';
import { dashboardRoutes } from './dashboard/routes.js';
import { Edits } from './edits.js';
import { listen } from './listener.js';
import type { Routes } from './listener.js';
import type { Log } from './log.js';
import { Lookout, oncePerOutlook } from './lookout.js';
import { formatMetrics, METRICS_TYPE } from './metrics.js';
import { pageRoutes } from './page/routes.js';
import { repeat } from './repeat.js';
import { PATROL_PAUSE_MS, Watchdog } from './watchdog.js';

export interface ServiceOptions {
  readonly listen: Address;
  /** None means loopback and the registered proxies' hosts. */
  readonly allow: readonly Network[];
  readonly hostNames: readonly string[];
  readonly readOnly: boolean;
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
  const lookout = new Lookout(cluster, options.timeoutMs, options.log);
  // A signal must not wait for a frozen server.
  cluster.signal.addEventListener('abort', () => lookout.close());
  try {
    await runService(cluster, lookout, await firstLook(cluster, lookout, options.log), options);
  } finally {
    lookout.close();
  }
}

/** Gives the product's name. A coordinator that is down may come back; any other failure is a mistake in the settings. */
async function firstLook(cluster: Cluster, lookout: Lookout, log: Log): Promise<string> {
  await lookout.refresh();
  throwIfStopped(cluster.signal);
  const { reading, failure } = lookout.outlook;
  if (failure && failure.code !== 'coordinator-lost') throw failure;
  if (failure) log.warn(`the cluster cannot be observed yet: ${failure.message}`);
  return reading?.status.product ?? cluster.requireProduct();
}

async function runService(cluster: Cluster, lookout: Lookout, product: string, options: ServiceOptions): Promise<void> {
  const { settings, signal } = cluster;
  const { log, timeoutMs, intervalMs, readOnly } = options;
  const background = new Background(cluster, lookout, timeoutMs);
  const edits = new Edits(cluster, log);
  const registered = (): readonly Proxy[] => lookout.outlook.reading?.seen.recorded.proxies ?? [];
  const allowed = new AllowedHosts(options.allow, registered, timeoutMs);
  const hooks = readOnly ? undefined : new ProxyHooks({ edits, lookout, allowed, timeoutMs });
  const watchdog = readOnly ? undefined : new Watchdog({ cluster, lookout, edits, log, timeoutMs });
  const metrics = oncePerOutlook(lookout, (outlook) => formatMetrics(outlook, intervalMs));
  const page = await pageRoutes({ product, settings, watchdog: !readOnly, intervalMs, lookout, background });

  const routesAt = (address: string): Routes => {
    const [model, sentinels] = [modelDocument(product, address), () => background.sentinels];
    const routes: Routes = new Hono();
    return routes
      .get('/healthz', (call) => call.text('ok\n'))
      .get('/metrics', async (call) => call.body(await metrics(), 200, { 'Content-Type': METRICS_TYPE }))
      .route('/', page)
      .route('/', dashboardRoutes({ settings, lookout, model, hooks, sentinels }));
  };
  const listener = await listen(routesAt, options.listen, options.hostNames);
  try {
    options.onListening(listener.address, product);
    await Promise.all([
      repeat(intervalMs, signal, () => lookout.refresh()),
      background.run(),
      watchdog && repeat(PATROL_PAUSE_MS, signal, () => watchdog.patrol()),
    ]);
  } finally {
    await listener.close();
    await edits.ended();
  }
}
