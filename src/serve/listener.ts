/** The HTTP server, with the limits that refuse a request before it is routed. docs/serve.md states them. */
import { once } from 'node:events';
import { createServer } from 'node:http';
import type { IncomingMessage, Server } from 'node:http';
import type { AddressInfo, Socket } from 'node:net';
import { hostname } from 'node:os';
import { createServer as createTlsServer } from 'node:tls';
import { getRequestListener } from '@hono/node-server';
import type { HttpBindings } from '@hono/node-server';
import type { Hono } from 'hono';
import { formatAddress } from '../model/address.js';
import type { Address } from '../model/address.js';
import { failed, messageOf } from '../model/errors.js';
import { crossSiteRefusal, SECURITY_HEADERS } from './cross-site.js';

export type Routes = Hono<{ Bindings: HttpBindings }>;

/** In PEM. */
export interface TlsFiles {
  readonly cert: Buffer;
  readonly key: Buffer;
}

interface Listener {
  readonly address: string;
  close(): Promise<void>;
}

const MAX_CONNECTIONS = 512;
const MAX_CONNECTIONS_PER_CALLER = 256;
const REQUESTS_PER_SECOND = 200;
const REQUEST_BURST = 600;
const MAX_HEADER_BYTES = 16 * 1024;
/** The original's `--slots-assign` sends about this much, and should learn what replaces it. */
const MAX_BODY_BYTES = 256 * 1024;
const REQUEST_TIMEOUT_MS = 5000;
/** Closes a connection whose client has stopped reading. A proxy waits one minute for the answer to its start hook. */
const IDLE_TIMEOUT_MS = 60_000;
/** The first byte that a TLS client sends. */
const TLS_HANDSHAKE = 0x16;

/** `routesAt` is given the address, whose port the system may have chosen. */
export async function listen(
  routesAt: (address: string) => Routes,
  wanted: Address,
  hostNames: readonly string[],
  tls: TlsFiles | undefined,
): Promise<Listener> {
  const names = new Set(['localhost', hostname(), wanted.host, ...hostNames].map((name) => name.toLowerCase()));
  const rate = new RateLimit(REQUESTS_PER_SECOND, REQUEST_BURST);
  const limits = {
    maxHeaderSize: MAX_HEADER_BYTES,
    headersTimeout: REQUEST_TIMEOUT_MS,
    requestTimeout: REQUEST_TIMEOUT_MS,
    connectionsCheckingInterval: 1000,
  };
  const server = createServer(limits);
  server.timeout = IDLE_TIMEOUT_MS;
  if (tls !== undefined) acceptTls(server, tls);
  const open = limitConnections(server);
  await once(server.listen(wanted.port, wanted.host), 'listening').catch((cause: unknown) => {
    throw failed('listen-failed', `cannot listen on ${formatAddress(wanted)}: ${messageOf(cause)}`, {
      hint: 'stop what uses that port, such as a dashboard, or choose another with --listen HOST:PORT',
      cause,
    });
  });
  // Failing to accept one connection, as when descriptors run out, must not end the service.
  server.on('error', () => undefined);
  const address = formatAddress({ host: wanted.host, port: (server.address() as AddressInfo).port });
  const route = getRequestListener(routesAt(address).fetch);
  server.on('request', (request, response) => {
    for (const [name, value] of Object.entries(SECURITY_HEADERS)) response.setHeader(name, value);
    const refusal = refusalOf(request, names, rate);
    if (refusal === undefined) return void route(request, response);
    const [status, reason] = refusal;
    response.writeHead(status, { 'Content-Type': 'text/plain; charset=utf-8', Connection: 'close' }).end(`${reason}\n`);
  });
  return {
    address,
    async close() {
      const closed = once(server.close(), 'close');
      for (const { socket } of open) socket.destroy();
      await closed;
    },
  };
}

function refusalOf(
  request: IncomingMessage,
  names: ReadonlySet<string>,
  rate: RateLimit,
): [number, string] | undefined {
  const { headers, socket } = request;
  // Checked first, so that another site's requests cannot use up the operator's share.
  const crossSite = crossSiteRefusal(request, names);
  if (crossSite !== undefined) return [403, crossSite];
  if (!rate.admits(socket.remoteAddress ?? '')) return [429, `At most ${REQUESTS_PER_SECOND} requests a second.`];
  if ('transfer-encoding' in headers || Number(headers['content-length'] ?? 0) > MAX_BODY_BYTES) {
    return [413, `A body must state its length, and have at most ${MAX_BODY_BYTES} bytes.`];
  }
  return undefined;
}

/** Speaks TLS to a client that begins with it. Plain HTTP stays on the same port, since Codis's proxies know no other. */
function acceptTls(server: Server, files: TlsFiles): void {
  const httpListeners = server.listeners('connection') as ((socket: Socket) => void)[];
  const speakHttp = (socket: Socket): void => httpListeners.forEach((listener) => listener.call(server, socket));
  const tls = createTlsServer({ ...files, handshakeTimeout: REQUEST_TIMEOUT_MS }, speakHttp);
  tls.on('tlsClientError', (_error, socket) => socket.destroy());
  server.removeAllListeners('connection').on('connection', (socket: Socket) => {
    const silence = setTimeout(() => socket.destroy(), REQUEST_TIMEOUT_MS).unref();
    socket.on('error', () => socket.destroy());
    socket.once('data', (first) => {
      clearTimeout(silence);
      socket.pause().unshift(first);
      if (first[0] === TLS_HANDSHAKE) return void tls.emit('connection', socket);
      speakHttp(socket);
      socket.resume();
    });
  });
}

/** Limits connections per caller too, so that one host cannot keep the proxies of others from joining. */
function limitConnections(server: Server): ReadonlySet<{ readonly socket: Socket }> {
  const open = new Set<{ socket: Socket; caller: string | undefined }>();
  server.maxConnections = MAX_CONNECTIONS;
  server.on('connection', (socket: Socket) => {
    const connection = { socket, caller: socket.remoteAddress };
    const others = [...open].filter(({ caller }) => caller === connection.caller);
    if (others.length >= MAX_CONNECTIONS_PER_CALLER) return void socket.destroy();
    open.add(connection);
    socket.once('close', () => open.delete(connection));
  });
  return open;
}

/** Past this many, the least recently seen caller's bucket is dropped. */
const MAX_CALLERS = 4096;

/** A token bucket for each caller. */
export class RateLimit {
  private readonly buckets = new Map<string, { tokens: number; atMs: number }>();

  constructor(
    private readonly perSecond: number,
    private readonly burst: number,
  ) {}

  admits(caller: string, nowMs = performance.now()): boolean {
    const last = this.buckets.get(caller) ?? { tokens: this.burst, atMs: nowMs };
    const tokens = Math.min(this.burst, last.tokens + ((nowMs - last.atMs) / 1000) * this.perSecond);
    // A map keeps the order of insertion, so this puts the caller last.
    this.buckets.delete(caller);
    this.buckets.set(caller, { tokens: tokens >= 1 ? tokens - 1 : tokens, atMs: nowMs });
    const [oldest = caller] = this.buckets.keys();
    if (this.buckets.size > MAX_CALLERS) this.buckets.delete(oldest);
    return tokens >= 1;
  }

  /** The caller's last admitted request does not count. */
  refund(caller: string): void {
    const bucket = this.buckets.get(caller);
    if (bucket !== undefined) bucket.tokens++;
  }
}
