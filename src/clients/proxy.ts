import { parseCodisJson } from '../model/codis-json.js';
import { failed, hasCode, refused } from '../model/errors.js';
import type { Route } from '../model/routes.js';
import { shellWord } from '../model/shell.js';
import type { Proxy, Sentinels } from '../model/topology.js';
import { callBusyProxy } from './busy-proxy.js';
import type { OnProxyWait } from './busy-proxy.js';
import { callCodis, parseReply, xauth } from './codis-api.js';
import type { CodisPeer } from './codis-api.js';

export interface CommandStats {
  readonly opstr: string;
  readonly calls: number;
  readonly usecs: number;
  readonly fails: number;
  readonly redis_errtype: number;
}

export interface ProxyStats {
  readonly online: boolean;
  readonly sentinels?: { readonly servers?: readonly string[]; readonly masters?: Readonly<Record<string, string>> };
  readonly ops: {
    readonly total: number;
    /** Requests that ended with their connection. A dead server gives error replies, which are not among these. */
    readonly fails: number;
    readonly redis?: { readonly errors: number };
    readonly qps: number;
    readonly cmd?: readonly CommandStats[];
  };
  readonly sessions: { readonly total: number; readonly alive: number };
  readonly backend?: { readonly primary_only: boolean };
}

/** Asks for the commands alone: the runtime figures stop the proxy's world for a moment. */
const STATS_OF_COMMANDS = 1;

/** What a proxy says of itself. It needs no password, and `id` is 0. */
export async function readProxyModel(address: string, timeoutMs: number): Promise<Proxy> {
  const peer: CodisPeer = { role: 'proxy', address, timeoutMs };
  const model = parseReply<Partial<Proxy>>(peer, await callCodis(peer, 'GET', '/api/proxy/model'), parseCodisJson);
  if (typeof model.token !== 'string' || !/^\w+$/.test(model.token) || typeof model.admin_addr !== 'string') {
    throw failed('proxy-error', `${address} does not answer like a Codis proxy`);
  }
  return model as Proxy;
}

/** Every call is signed with the proxy's token, so none can reach another proxy that took over the address. */
export class ProxyClient {
  private readonly peer: CodisPeer;
  private readonly key: string;

  constructor(
    proxy: Proxy,
    auth: string,
    timeoutMs: number,
    private readonly onWait?: OnProxyWait,
  ) {
    this.peer = { role: 'proxy', address: proxy.admin_addr, timeoutMs };
    this.key = xauth(proxy.product_name, auth, proxy.token);
  }

  async stats(): Promise<ProxyStats> {
    return parseReply(this.peer, await this.call('GET', `stats/${this.key}/${STATS_OF_COMMANDS}`));
  }

  async routes(): Promise<Route[]> {
    return parseReply(this.peer, await this.call('GET', `slots/${this.key}`));
  }

  /** Returns once the requests in flight on these slots have drained. */
  async fill(routes: readonly Route[]): Promise<void> {
    await this.call('PUT', `fillslots/${this.key}`, routes);
  }

  async setSentinels(sentinels: Sentinels): Promise<void> {
    await this.call('PUT', `sentinels/${this.key}`, { servers: sentinels.servers, out_of_sync: sentinels.out_of_sync });
  }

  async start(): Promise<void> {
    await this.call('PUT', `start/${this.key}`);
  }

  async shutDown(): Promise<void> {
    await this.call('PUT', `shutdown/${this.key}`);
  }

  private async call(method: 'GET' | 'PUT', path: string, body?: unknown): Promise<string> {
    const text = body === undefined ? body : JSON.stringify(body);
    const send = (peer: CodisPeer): Promise<string> => callCodis(peer, method, `/api/proxy/${path}`, text);
    try {
      return await callBusyProxy(this.peer, send, this.onWait);
    } catch (error) {
      if (!hasCode(error, 'proxy-error') || !error.message.includes('xauth')) throw error;
      const { address } = this.peer;
      throw refused('auth-failed', `proxy ${address} does not accept the product's password, or is another proxy`, {
        hint: `pass its product_auth with --auth or CODIS_AUTH; if it was replaced: codis-admin proxy add ${shellWord(address)}`,
      });
    }
  }
}
