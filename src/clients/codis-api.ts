/** The HTTP admin API that Codis proxies and dashboards have in common. */
import { createHash } from 'node:crypto';
import { parseCodisJson } from '../model/codis-json.js';
import { failed, hasCode, messageOf, usage } from '../model/errors.js';
import { throwIfStopped } from '../model/stop.js';
import { httpRequest } from './http.js';

export interface CodisPeer {
  readonly role: 'proxy' | 'dashboard';
  readonly address: string;
  readonly timeoutMs: number;
  /** Aborts a call in flight. Not for work that must first unlock what it has locked. */
  readonly signal?: AbortSignal;
}

const ERROR_STATUS = 800;

export function xauth(...segments: string[]): string {
  const text = `Codis-XAuth${segments.map((segment) => `-[${segment}]`).join('')}`;
  return createHash('sha256').update(text).digest('hex').slice(0, 32);
}

/** A dashboard's errors quote the URL of its own call to a proxy, whose xauth is as good as the password. */
function withoutXauth(text: string): string {
  return text.replace(/(\/api\/proxy\/(?:[a-z]+\/){1,2})[0-9a-f]{32}/g, '$1***');
}

/** Gives the body. Fails with `proxy-unreachable` or `proxy-error`, and likewise for a dashboard. */
export async function callCodis(peer: CodisPeer, method: 'GET' | 'PUT', path: string, body?: string): Promise<string> {
  const { role, address, timeoutMs, signal } = peer;
  const headers: Record<string, string> = body === undefined ? {} : { 'Content-Type': 'application/json' };
  const request = { address, timeoutMs, signal, method, path, headers, body, isRepeatable: role === 'proxy' };
  const response = await httpRequest(request).catch((cause: unknown) => {
    if (signal) throwIfStopped(signal);
    const isNotHttp = messageOf(cause).startsWith('Parse Error');
    const reason = isNotHttp ? `what listens there speaks no HTTP, so it is no admin address` : messageOf(cause);
    throw failed(`${role}-unreachable`, `${role} ${address} is unreachable: ${reason}`, {
      hint: isNotHttp ? `give the ${role}'s admin_addr, not an address for Redis clients` : 'codis-admin status',
    });
  });
  if (response.status === 200) return response.body;
  const cause =
    response.status === ERROR_STATUS
      ? (parseReply<{ Cause?: string }>(peer, withoutXauth(response.body)).Cause ?? 'no cause given')
      : `HTTP status ${response.status}; is this the admin address of a ${role}?`;
  throw failed(`${role}-error`, `${role} ${address} answered: ${cause}`, { cause });
}

export function parseReply<T>(
  { role, address }: CodisPeer,
  body: string,
  parse: (text: string) => unknown = JSON.parse,
): T {
  try {
    const reply = parse(body);
    if (typeof reply === 'object' && reply !== null) return reply as T;
  } catch {
    // Reported below, like any other reply that is not Codis's.
  }
  throw failed(`${role}-error`, `${address} does not answer like a Codis ${role}`, {
    hint: `give the ${role}'s admin address`,
  });
}

export type Segment = string | number | boolean;

export interface PeerModel {
  readonly token: string;
  readonly product_name: string;
  /** Set only when the peer is `codis-admin serve`. */
  readonly owner?: string;
}

const ROOTS = { proxy: 'proxy', dashboard: 'topom' };
/** A slow call may take this many times `--timeout`: half a minute by default. */
const LONG_TIMEOUT_FACTOR = 6;

/** Signed calls to one proxy or dashboard. */
export class AdminApi {
  private constructor(
    readonly peer: CodisPeer,
    readonly model: PeerModel,
    private readonly key: string,
    private readonly accepted = { calls: 0 },
  ) {}

  /** How many calls that change something the peer has accepted. */
  get acceptedCalls(): number {
    return this.accepted.calls;
  }

  /** A dashboard's key follows from its product's name alone; only a proxy's needs `auth`. */
  static async open(peer: CodisPeer, auth = ''): Promise<AdminApi> {
    const body = await callCodis(peer, 'GET', `/api/${ROOTS[peer.role]}/model`);
    const { token, product_name, owner } = parseReply<Partial<PeerModel>>(peer, body);
    if (typeof token !== 'string' || typeof product_name !== 'string') {
      throw failed(`${peer.role}-error`, `${peer.address} does not answer like a Codis ${peer.role}`);
    }
    const key = peer.role === 'proxy' ? xauth(product_name, auth, token) : xauth(product_name);
    return new AdminApi(peer, { token, product_name, owner }, key);
  }

  /** For a call that makes the dashboard write many records, or wait for others. */
  get withLongTimeout(): AdminApi {
    return this.within(this.peer.timeoutMs * LONG_TIMEOUT_FACTOR);
  }

  within(timeoutMs: number): AdminApi {
    return new AdminApi({ ...this.peer, timeoutMs }, this.model, this.key, this.accepted);
  }

  async ping(): Promise<void> {
    await callCodis(this.peer, 'GET', this.path('xping', [this.key]));
  }

  async get<T>(verb: string): Promise<T> {
    return this.parse(await callCodis(this.peer, 'GET', this.path(verb, [this.key])));
  }

  /** Only on a dashboard: the INFO of a server, for which it uses its own password. */
  async serverInfo(server: string): Promise<Record<string, string>> {
    return this.parse(await callCodis(this.peer, 'GET', this.path('group/info', [server])));
  }

  /** Gives the body of the reply. */
  async put(verb: string, segments: readonly Segment[] = [], body?: unknown): Promise<string> {
    const path = this.path(verb, [this.key, ...segments]);
    const reply = await callCodis(this.peer, 'PUT', path, body === undefined ? undefined : JSON.stringify(body));
    this.accepted.calls++;
    return reply;
  }

  /** The peer may exit before it replies. A refused connection then shows that it has shut down. */
  async shutDown(): Promise<void> {
    try {
      await this.put('shutdown');
    } catch (error) {
      if (!hasCode(error, `${this.peer.role}-unreachable`)) throw error;
      const after = await this.ping().then(() => '', messageOf);
      if (!after.includes('ECONNREFUSED')) throw error;
    }
  }

  parse<T>(body: string): T {
    return parse(this.peer, body);
  }

  private path(verb: string, segments: readonly Segment[]): string {
    return [`/api/${ROOTS[this.peer.role]}`, verb, ...segments.map(pathSegment)].join('/');
  }
}

/** The peer's version, config, model and stats. It needs no key. */
export async function readOverview<T>(peer: CodisPeer): Promise<T> {
  return parse(peer, await callCodis(peer, 'GET', `/${ROOTS[peer.role]}`));
}

function parse<T>(peer: CodisPeer, body: string): T {
  return parseReply(peer, withoutXauth(body), parseCodisJson);
}

/** Codis decodes a path before it routes it, so even an escaped slash would change what the call means. */
export function pathSegment(value: Segment): string {
  const text = String(typeof value === 'boolean' ? Number(value) : value);
  if (/[/#?]|^\.{0,2}$/.test(text)) throw usage('bad-name', `"${text}" cannot be passed through Codis's API`);
  return encodeURIComponent(text).replaceAll('%3A', ':');
}
