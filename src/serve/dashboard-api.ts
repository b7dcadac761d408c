/**
 * The Codis dashboard's HTTP API: serves its reads and the proxy hooks, and answers any other edit with the command to
 * use.
 */
import type { HttpBindings } from '@hono/node-server';
import { RESPONSE_ALREADY_SENT } from '@hono/node-server/utils/response';
import { Hono } from 'hono';
import type { Context, MiddlewareHandler } from 'hono';
import { stringify } from 'lossless-json';
import { xauth } from '../clients/codis-api.js';
import { withoutPasswords } from '../model/audit.js';
import { CodisError, messageOf, refused } from '../model/errors.js';
import type { Settings } from '../model/settings.js';
import { peerOf } from './allowed-hosts.js';
import { isRelayedOrFromPage } from './cross-site.js';
import { infoDocument, overviewDocument, remoteError, routesDocument, statsDocument } from './dashboard-documents.js';
import type { DashboardModel, SentinelReport, SentinelReports } from './dashboard-documents.js';
import type { Routes } from './listener.js';
import type { ProxyHooks } from './proxy-hooks.js';
import { oncePerSnapshot } from './status-cache.js';
import type { PollResult, StatusCache } from './status-cache.js';

type RequestContext = Context<{ Bindings: HttpBindings }>;

interface DashboardOptions {
  readonly settings: Settings;
  readonly cache: StatusCache;
  readonly model: DashboardModel;
  /** Absent under `--read-only`. */
  readonly hooks: ProxyHooks | undefined;
  readonly sentinels: () => SentinelReports;
}

/** Codis's clients show the cause of an error only if it comes with this status, which `Response` does not allow. */
const ERROR_STATUS = 800;
const JSON_TYPE = { 'Content-Type': 'application/json; charset=utf-8' };

export function dashboardRoutes({ settings, cache, model, hooks, sentinels }: DashboardOptions): Routes {
  const routes: Routes = new Hono();
  const current = (): PollResult => {
    if (cache.current !== undefined) return cache.current;
    throw refused('not-observed', `the cluster cannot be observed: ${cache.snapshot.failure?.message}`);
  };
  const cachedJson = (make: (poll: PollResult) => object): (() => Response) => {
    const text = oncePerSnapshot(cache, () => Buffer.from(stringify(make(current())) ?? ''));
    return () => new Response(text(), { headers: JSON_TYPE });
  };
  const statsOf = (poll: PollResult): object => statsDocument(poll, sentinels());
  const [stats, slots] = [cachedJson(statsOf), cachedJson(routesDocument)];
  const sentinelAt = (address: string): SentinelReport => requireKnown(sentinels().get(address), address);

  const requireXauth: MiddlewareHandler = (call, next) => {
    if (call.req.param('xauth') === xauth(model.product_name)) return next();
    throw refused('wrong-product', `the xauth is not that of product ${model.product_name}`);
  };

  async function hook(
    call: RequestContext,
    work: (hooks: ProxyHooks, caller: string) => Promise<void>,
  ): Promise<Response> {
    const { headers, socket } = call.env.incoming;
    // codis-fe usually runs on an allowed host, so anyone who can open it would pass the address check.
    if (hooks === undefined || isRelayedOrFromPage(headers)) return refuseEdit(call);
    const caller = peerOf(socket);
    await hooks.requireAllowedCaller(caller);
    await work(hooks, caller);
    return jsonResponse('OK');
  }

  return routes
    .get(
      '/topom',
      cachedJson((poll) => overviewDocument(settings, model, statsOf(poll))),
    )
    .on('GET', ['/topom/model', '/api/topom/model'], () => jsonResponse(model))
    .get('/topom/stats', stats)
    .get('/topom/slots', slots)
    .get('/api/topom/xping/:xauth', requireXauth, () => jsonResponse('OK'))
    .get('/api/topom/stats/:xauth', requireXauth, stats)
    .get('/api/topom/slots/:xauth', requireXauth, slots)
    .get('/api/topom/group/info/:address', ({ req }) => {
      // A dashboard would send the password to any address that it is given. This answers only from the last poll.
      const address = req.param('address');
      return jsonResponse(infoDocument(requireKnown(current().servers.get(address), address)));
    })
    .get('/api/topom/sentinels/info/:address', ({ req }) => jsonResponse(sentinelAt(req.param('address')).stats))
    .get('/api/topom/sentinels/info/:address/monitored', ({ req }) =>
      jsonResponse(sentinelAt(req.param('address')).sentinel),
    )
    .on(
      'PUT',
      ['/api/topom/proxy/online/:xauth/:address', '/api/topom/proxy/create/:xauth/:address'],
      requireXauth,
      (call: RequestContext) => hook(call, (proxies, caller) => proxies.join(caller, call.req.param('address') ?? '')),
    )
    .put('/api/topom/proxy/remove/:xauth/:token/:force{[01]}', requireXauth, (call) =>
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

function jsonResponse(document: unknown): Response {
  return new Response(JSON.stringify(document), { headers: JSON_TYPE });
}

function refuseEdit({ req }: RequestContext): never {
  const hint = `use: ${commandInsteadOf(req.path)}`;
  throw refused('edit-not-served', 'this is codis-admin serve, which does not make this change', { hint });
}

function requireKnown<T>(found: T | undefined, address: string): T {
  if (found !== undefined) return found;
  throw refused('not-observed', `${address} is not a member of this product, or does not answer`);
}

/**
 * The command to use for each edit of the dashboard's API, by the path between `/api/topom/` and the xauth. `$1` stands
 * for the first segment after the xauth.
 */
const COMMANDS: Readonly<Record<string, string>> = {
  'proxy/create': 'proxy add $1',
  'proxy/online': 'proxy add $1',
  'proxy/reinit': 'proxy resync $1',
  'proxy/remove': 'proxy remove $1',
  'group/create': 'group add $1',
  'group/remove': 'group remove $1',
  'group/resync': 'group resync $1',
  'group/resync-all': 'proxy resync',
  'group/add': 'server add $2 --group $1',
  'group/del': 'server remove $2',
  'group/promote': 'server promote $2',
  'group/replica-groups': 'server replica-reads --help',
  'group/replica-groups-all': 'server replica-reads --help',
  'group/action/create': 'server sync $1',
  'group/action/remove': 'server --help',
  'slots/action/create': 'slot-migrate --slots $1 --target $2',
  'slots/action/create-some': 'slot-migrate --source $1 --target $2 --count $3',
  'slots/action/create-range': 'slot-migrate --from $1 --to $2 --target $3',
  'slots/action/remove': 'slot-migrate --abort',
  'slots/action/interval': 'move pace --pause DURATION',
  'slots/action/disabled': 'move --help',
  'slots/assign': 'slot-init --help',
  'slots/rebalance': 'rebalance',
  'sentinels/add': 'sentinel add $1',
  'sentinels/del': 'sentinel remove $1',
  'sentinels/resync-all': 'sentinel resync',
};

/** The command may be pasted into a shell, so a segment is repeated only if it is plainly a number, token or address. */
const PLAIN_SEGMENT = /^\w[\w.:-]{0,200}$/;

function commandInsteadOf(path: string): string {
  const [, verb = '', rest = ''] = /^\/api\/topom\/(.+?)\/[0-9a-f]{32}(\/.*)?$/.exec(path) ?? [];
  const segments = rest.split('/');
  const template = (Object.hasOwn(COMMANDS, verb) && COMMANDS[verb]) || '--help';
  const line = template.replace(/\$(\d)/g, (_, position: string) => {
    const segment = segments[Number(position)] ?? '';
    return PLAIN_SEGMENT.test(segment) ? segment : 'VALUE';
  });
  return `codis-admin ${line}`;
}
