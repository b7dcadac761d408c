/** Stands in for codis-proxy: `main.js --config=FILE`. This file is its admin API. */
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer as createHttpServer } from 'node:http';
import { createServer } from 'node:net';
import { json } from 'node:stream/consumers';
import { parseArgs } from 'node:util';
import { parse } from 'smol-toml';
import { Proxy } from './proxy.js';
import { serveSession } from './session.js';

const ERROR_STATUS = 800;
const WITH_COMMANDS = 1;

const config = parse(readFileSync(parseArgs({ strict: false }).values.config, 'utf8'));
const proxy = new Proxy(config);

async function shutDown() {
  for (const server of [clients, admin]) server.close();
  await proxy.close();
  // Long enough to answer the request.
  setTimeout(() => process.exit(0), 100);
}

function overview() {
  // The real proxy leaves its passwords out, too.
  const shown = { ...config, product_auth: undefined, session_auth: undefined };
  return {
    version: 'stand-in',
    compile: '',
    config: shown,
    model: proxy.model,
    stats: proxy.report(true),
    slots: proxy.routes(),
  };
}

/** A handler that returns nothing answers "OK". A malformed body counts as an empty one. */
const HANDLERS = {
  'GET /proxy': overview,
  'GET /proxy/model': () => proxy.model,
  'GET /proxy/stats': () => proxy.report(true),
  'GET /proxy/slots': () => proxy.routes(),
  'GET /api/proxy/model': () => proxy.model,
  'GET /api/proxy/xping/:xauth': () => {},
  'GET /api/proxy/stats/:xauth': () => proxy.report(false),
  'GET /api/proxy/stats/:xauth/:flags': ({ flags }) => proxy.report(flags & WITH_COMMANDS),
  'GET /api/proxy/slots/:xauth': () => proxy.routes(),
  'PUT /api/proxy/start/:xauth': () => proxy.start(),
  'PUT /api/proxy/stats/reset/:xauth': () => proxy.stats.reset(),
  'PUT /api/proxy/forcegc/:xauth': () => {},
  'PUT /api/proxy/loglevel/:xauth/:level': () => {},
  'PUT /api/proxy/shutdown/:xauth': shutDown,
  'PUT /api/proxy/fillslots/:xauth': ({ body }) => proxy.fill(Array.isArray(body) ? body : []),
  'PUT /api/proxy/sentinels/:xauth': ({ body }) => proxy.watch(body?.servers ?? []),
  'PUT /api/proxy/sentinels/:xauth/rewatch': () => proxy.watch(),
};

async function run(handler, { xauth, ...parameters }) {
  if (xauth !== undefined && proxy.closed) throw new Error('use of closed proxy');
  if (xauth !== undefined && xauth !== proxy.xauth) throw new Error('invalid xauth, please check product name & auth');
  return (await handler(parameters)) ?? 'OK';
}

async function answer(request, response) {
  const body = await json(request).catch(() => undefined);
  for (const [pattern, handler] of Object.entries(HANDLERS)) {
    const match = new RegExp(`^${pattern.replace(/:(\w+)/g, '(?<$1>[^/]+)')}$`).exec(
      `${request.method} ${request.url}`,
    );
    if (match === null) continue;
    const task = () => run(handler, { ...match.groups, body });
    const [status, value] = await (pattern.endsWith('/model') ? task() : proxy.exclusive(task)).then(
      (result) => [200, result],
      (error) => [ERROR_STATUS, { Cause: error.message, Stack: null }],
    );
    response.writeHead(status, { 'Content-Type': 'application/json; charset=utf-8' });
    return response.end(JSON.stringify(value, null, 4).replaceAll('&', '\\u0026'));
  }
  response.writeHead(404, { 'Content-Type': 'text/plain; charset=utf-8' }).end('404 page not found\n');
}

function listen(server, address) {
  const [host, port] = address.split(':');
  return once(server.listen(Number(port), host), 'listening');
}

const clients = createServer({ noDelay: true }, (socket) => serveSession(socket, proxy));
const admin = createHttpServer({ keepAliveTimeout: 0 }, answer);
// A push whose sender has given up is still applied.
admin.httpAllowHalfOpen = true;
await listen(clients, config.proxy_addr);
await listen(admin, config.admin_addr);
process.on('SIGTERM', shutDown);
