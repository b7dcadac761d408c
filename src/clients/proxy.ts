/** The calls to a proxy's admin API that routing needs, and waiting for a proxy that is busy. */
import { setTimeout as sleep } from 'node:timers/promises';
import { parseCodisJson } from '../model/codis-json.js';
import { CodisError, failed, hasCode, refused } from '../model/errors.js';
import { formatDuration } from '../model/quantities.js';
import type { Route } from '../model/routes.js';
import { shellWord } from '../model/shell.js';
import type { Proxy, Sentinels } from '../model/topology.js';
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

/** Asks for command stats only: collecting Go runtime stats pauses the whole proxy for a moment. */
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

/**
 * A proxy changes a slot's route only once the slot's requests in flight have ended. With a hung server that takes its
 * `backend_recv_timeout`, and meanwhile it answers no admin call but `model`: that call distinguishes a busy proxy from
 * a dead one.
 */

export type OnProxyWait = (address: string, waitedMs: number) => void;

/** Ten times the default `backend_recv_timeout`: requests that arrive during one wait can cause another. */
const MAX_PROXY_WAIT_MS = 300_000;

export class BusyProxyError extends CodisError {
  constructor(address: string, waitedMs: number) {
    const message = `proxy ${address} runs, but gave no answer in ${formatDuration(waitedMs)}: it may be waiting for a hung server`;
    super('failed', 'proxy-unreachable', message, { hint: 'codis-admin check' });
  }
}

/** With `onWait`, a proxy that is only busy is waited for past the peer's deadline. */
async function callBusyProxy(
  peer: CodisPeer,
  call: (peer: CodisPeer) => Promise<string>,
  onWait?: OnProxyWait,
): Promise<string> {
  const startedAt = performance.now();
  const ended = new AbortController();
  const { signal } = ended;
  const halfMs = Math.ceil(peer.timeoutMs / 2);
  const timeoutMs = onWait ? Math.max(MAX_PROXY_WAIT_MS, peer.timeoutMs) : peer.timeoutMs;
  let seenBusy = false;

  async function failOnceDead(): Promise<never> {
    for (;;) {
      await sleep(halfMs, undefined, { signal });
      await callCodis({ ...peer, timeoutMs: halfMs, signal }, 'GET', '/api/proxy/model');
      seenBusy = true;
      onWait?.(peer.address, performance.now() - startedAt);
    }
  }

  const dead = failOnceDead();
  dead.catch(() => undefined);
  try {
    return await (onWait ? Promise.race([call({ ...peer, timeoutMs, signal }), dead]) : call(peer));
  } catch (error) {
    // Timers can fire a millisecond early.
    const timedOut = performance.now() - startedAt >= timeoutMs - 2;
    throw seenBusy && timedOut && hasCode(error, 'proxy-unreachable')
      ? new BusyProxyError(peer.address, timeoutMs)
      : error;
  } finally {
    ended.abort();
  }
}
