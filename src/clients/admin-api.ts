/** The admin API of a proxy or a dashboard, verb by verb. */
import { parseCodisJson } from '../model/codis-json.js';
import { failed, hasCode, messageOf, usage } from '../model/errors.js';
import { callCodis, parseReply, withoutXauth, xauth } from './codis-api.js';
import type { CodisPeer } from './codis-api.js';

export type Segment = string | number | boolean;

export interface PeerModel {
  readonly token: string;
  readonly product_name: string;
  /** Only `codis-admin serve` gives one. */
  readonly owner?: string;
}

const ROOTS = { proxy: 'proxy', dashboard: 'topom' };
/** Half a minute, by default. */
const PATIENCE = 6;

export class AdminApi {
  private constructor(
    readonly peer: CodisPeer,
    readonly model: PeerModel,
    private readonly key: string,
    private readonly accepted = { calls: 0 },
  ) {}

  /** How many calls that change something it has accepted. */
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
  get patient(): AdminApi {
    return this.within(this.peer.timeoutMs * PATIENCE);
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

  /** The peer may exit before its answer is out; that it no longer listens then shows that it has obeyed. */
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
