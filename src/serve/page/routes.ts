/** The page, its files, and the documents that it asks for. */
import { Hono } from 'hono';
import type { Context } from 'hono';
import type { PageView } from '../../model/page.js';
import type { Settings } from '../../model/settings.js';
import type { Background } from '../background.js';
import type { Routes } from '../listener.js';
import { coordinatorOf, oncePerOutlook } from '../lookout.js';
import type { Lookout } from '../lookout.js';
import { readAssets } from './assets.js';
import { failureFinding, homeOf, pageCluster } from './view.js';

export interface PageParts {
  readonly product: string;
  readonly settings: Settings;
  readonly watchdog: boolean;
  readonly intervalMs: number;
  readonly lookout: Lookout;
  readonly background: Background;
}

export async function pageRoutes(parts: PageParts): Promise<Routes> {
  const { product, watchdog, intervalMs, lookout, background } = parts;
  const settings = { ...parts.settings, product };
  const routes: Routes = new Hono();
  const assets = await readAssets();
  const view = oncePerOutlook(lookout, ({ reading, failure }) => {
    const cluster = reading ? pageCluster(reading, background.slotKeys, background.history, settings) : null;
    const document: PageView = {
      product,
      watchdog,
      intervalMs,
      coordinator: coordinatorOf({ reading, failure }),
      failure: failure ? failureFinding(failure, settings) : null,
      cluster,
    };
    return Buffer.from(JSON.stringify(document));
  });
  const trends = oncePerOutlook(lookout, () => Buffer.from(JSON.stringify(background.trendLog.trends)));

  function asset(call: Context, name: string): Response | Promise<Response> {
    const found = assets.get(name);
    return found ? new Response(found.body, { headers: { 'Content-Type': found.type } }) : call.notFound();
  }

  return routes
    .get('/', (call) => asset(call, 'index.html'))
    .get('/assets/:name', (call) => asset(call, call.req.param('name')))
    .get('/api/page/view', () => json(view(), { 'Observation-Age-Ms': `${lookout.ageMs}` }))
    .get('/api/page/trends', () => json(trends()))
    .get('/api/page/locate', (call) => {
      const topology = lookout.current?.seen.topology;
      if (topology === undefined) return call.text('The cluster cannot be observed.\n', 503);
      return call.json(homeOf(topology, Buffer.from(call.req.query('key') ?? '')));
    });
}

function json(body: Buffer, headers: Readonly<Record<string, string>> = {}): Response {
  return new Response(body, { headers: { 'Content-Type': 'application/json', ...headers } });
}
