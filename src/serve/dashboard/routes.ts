/** The dashboard's API: its reads, a proxy's hooks, and for every other edit the command to use instead. */
import type { HttpBindings } from '@hono/node-server';
import { RESPONSE_ALREADY_SENT } from '@hono/node-server/utils/response';
import { Hono } from 'hono';
import type { Context, MiddlewareHandler } from 'hono';
import { stringify } from 'lossless-json';
import { xauth } from '../../clients/codis-api.js';
import { withoutPasswords } from '../../model/caller.js';
import { CodisError, messageOf, refused } from '../../model/errors.js';
import type { Settings } from '../../model/settings.js';
import type { Routes } from '../listener.js';
import { oncePerOutlook } from '../lookout.js';
import type { Lookout } from '../lookout.js';
import { isRelayedOrFromPage } from '../other-sites.js';
import type { Reading } from '../reading.js';
import { infoDocument, overviewDocument, remoteError, routesDocument, statsDocument } from './documents.js';
import type { DashboardModel } from './documents.js';
import { commandInsteadOf } from './edit-commands.js';
import type { ProxyHooks } from './proxy-hooks.js';
import type { SentinelReport, SentinelReports } from './sentinel-reports.js';

type Call = Context<{ Bindings: HttpBindings }>;

export interface DashboardParts {
  readonly settings: Settings;
  readonly lookout: Lookout;
  readonly model: DashboardModel;
  /** Absent under `--read-only`. */
  readonly hooks: ProxyHooks | undefined;
  readonly sentinels: () => SentinelReports;
}

/** Codis's clients show the cause of an error only if it comes with this status, which `Response` does not allow. */
const ERROR_STATUS = 800;
const JSON_TYPE = { 'Content-Type': 'application/json; charset=utf-8' };

export function dashboardRoutes({ settings, lookout, model, hooks, sentinels }: DashboardParts): Routes {
  const routes: Routes = new Hono();
  const current = (): Reading => {
    if (lookout.current !== undefined) return lookout.current;
    throw refused('not-observed', `the cluster cannot be observed: ${lookout.outlook.failure?.message}`);
  };
  const serving = (make: (reading: Reading) => object): (() => Response) => {
    const text = oncePerOutlook(lookout, () => Buffer.from(stringify(make(current())) ?? ''));
    return () => new Response(text(), { headers: JSON_TYPE });
  };
  const statsOf = (reading: Reading): object => statsDocument(reading, sentinels());
  const [stats, slots] = [serving(statsOf), serving(routesDocument)];
  const sentinelAt = (address: string): SentinelReport => known(sentinels().get(address), address);

  const signed: MiddlewareHandler = (call, next) => {
    if (call.req.param('xauth') === xauth(model.product_name)) return next();
    throw refused('wrong-product', `the xauth is not that of product ${model.product_name}`);
  };

  async function hook(call: Call, work: (hooks: ProxyHooks, caller: string) => Promise<void>): Promise<Response> {
    const { headers, socket } = call.env.incoming;
    // codis-fe usually runs on an allowed host, and would lend that to anyone who can open it.
    if (hooks === undefined || isRelayedOrFromPage(headers)) return refuseEdit(call);
    const caller = socket.remoteAddress?.replace(/^::ffff:(?=\d+\.)/, '') ?? '';
    await hooks.refuseStranger(caller);
    await work(hooks, caller);
    return answer('OK');
  }

  return routes
    .get(
      '/topom',
      serving((reading) => overviewDocument(settings, model, statsOf(reading))),
    )
    .on('GET', ['/topom/model', '/api/topom/model'], () => answer(model))
    .get('/topom/stats', stats)
    .get('/topom/slots', slots)
    .get('/api/topom/xping/:xauth', signed, () => answer('OK'))
    .get('/api/topom/stats/:xauth', signed, stats)
    .get('/api/topom/slots/:xauth', signed, slots)
    .get('/api/topom/group/info/:address', ({ req }) => {
      // A dashboard would log in to any address that it is given. This only tells what it has already been told.
      const address = req.param('address');
      return answer(infoDocument(known(current().servers.get(address), address)));
    })
    .get('/api/topom/sentinels/info/:address', ({ req }) => answer(sentinelAt(req.param('address')).stats))
    .get('/api/topom/sentinels/info/:address/monitored', ({ req }) => answer(sentinelAt(req.param('address')).sentinel))
    .on(
      'PUT',
      ['/api/topom/proxy/online/:xauth/:address', '/api/topom/proxy/create/:xauth/:address'],
      signed,
      (call: Call) => hook(call, (proxies, caller) => proxies.join(caller, call.req.param('address') ?? '')),
    )
    .put('/api/topom/proxy/remove/:xauth/:token/:force{[01]}', signed, (call) =>
      hook(call, (proxies, caller) => proxies.leave(caller, call.req.param('token'), call.req.param('force') === '1')),
    )
    .put('/api/topom/*', refuseEdit)
    .onError((error, call) => {
      const hint = error instanceof CodisError && error.hint !== undefined ? `; ${error.hint}` : '';
      const body = JSON.stringify(remoteError(withoutPasswords(messageOf(error) + hint, settings)));
      call.env.outgoing.writeHead(ERROR_STATUS, 'Codis Error', JSON_TYPE).end(body);
      return RESPONSE_ALREADY_SENT;
    });
}

function answer(document: unknown): Response {
  return new Response(JSON.stringify(document), { headers: JSON_TYPE });
}

function refuseEdit({ req }: Call): never {
  const hint = `use: ${commandInsteadOf(req.path)}`;
  throw refused('edit-not-served', 'this is codis-admin serve, which does not make this change', { hint });
}

function known<T>(found: T | undefined, address: string): T {
  if (found !== undefined) return found;
  throw refused('not-observed', `${address} is not a member of this product, or does not answer`);
}
