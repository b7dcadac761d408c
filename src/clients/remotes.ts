import { setTimeout } from 'node:timers/promises';
import type { ErrorCode } from '../model/error-codes.js';
import { hasCode } from '../model/errors.js';
import type { Route } from '../model/routes.js';
import type { Proxy } from '../model/topology.js';
import { readOverview } from './codis-api.js';
import { ProxyClient } from './proxy.js';
import type { OnProxyWait, ProxyStats } from './proxy.js';
import { RedisConnection } from './redis.js';
import type { Login, RedisOptions } from './redis.js';
import { readFlavour, readInfo } from './server-info.js';
import type { Flavour, ServerInfo } from './server-info.js';

export interface Server extends ServerInfo {
  readonly flavour: Flavour;
}

const MAX_TRIES = 5;
const RETRY_MS = 10;
/**
 * `dashboard-error` is among them because a dashboard answers with an error when one of its own connections was cut.
 */
const CONNECTION_ERRORS: readonly ErrorCode[] = [
  'server-unreachable',
  'sentinel-unreachable',
  'proxy-unreachable',
  'dashboard-unreachable',
  'dashboard-error',
];

/** Hands out clients for the servers, proxies and sentinels of one product, and closes them all at the end. */
export class Remotes {
  private readonly shared = new Map<string, Promise<RedisConnection>>();
  private readonly opened = new Set<RedisConnection>();
  private closed = false;
  private onProxyWait: OnProxyWait | undefined;

  constructor(
    readonly login: Login,
    readonly timeoutMs: number,
    private readonly tlsFor?: (address: string) => RedisOptions['tls'],
  ) {}

  /** A shared connection, opened again if it was lost. It stays on database 0. */
  server(address: string): Promise<RedisConnection> {
    return this.share(address, this.serverOptions(address));
  }

  /** Codis's sentinels take no password. */
  sentinel(address: string): Promise<RedisConnection> {
    return this.share(address, { auth: '', timeoutMs: this.timeoutMs, role: 'sentinel' });
  }

  proxy(proxy: Proxy): ProxyClient {
    return new ProxyClient(proxy, this.login.auth, this.timeoutMs, this.onProxyWait);
  }

  /** During `work`, a proxy that runs and is held up by a hung server is waited for past the deadline. */
  async waitingForBusyProxies<T>(onWait: OnProxyWait, work: () => Promise<T>): Promise<T> {
    const before = this.onProxyWait;
    this.onProxyWait = onWait;
    try {
      return await work();
    } finally {
      this.onProxyWait = before;
    }
  }

  /**
   * Repeats idempotent work whose connection was cut. A timeout is not repeated, since that would multiply the wait.
   */
  async retrying<T>(work: (isRetry: boolean) => Promise<T>): Promise<T> {
    for (let tries = 1; ; tries++) {
      const startedAt = performance.now();
      try {
        return await work(tries > 1);
      } catch (error) {
        const isTimeout = performance.now() - startedAt > this.timeoutMs * 0.9;
        if (tries === MAX_TRIES || isTimeout || !hasCode(error, ...CONNECTION_ERRORS)) throw error;
      }
      await setTimeout(RETRY_MS);
    }
  }

  async info(address: string, section?: string): Promise<ServerInfo> {
    return readInfo(await this.server(address), section);
  }

  async inspect(address: string): Promise<Server> {
    const connection = await this.server(address);
    const info = await readInfo(connection);
    return { ...info, flavour: await readFlavour(connection, info) };
  }

  /** A connection of the caller's own, on which it may select or subscribe. */
  connect(address: string, options: Pick<RedisOptions, 'exactIntegers'> = {}): Promise<RedisConnection> {
    return this.open(address, { ...this.serverOptions(address), ...options });
  }

  async withConnection<T>(address: string, use: (connection: RedisConnection) => Promise<T>): Promise<T> {
    const connection = await this.connect(address);
    try {
      return await use(connection);
    } finally {
      connection.close();
    }
  }

  close(): void {
    this.closed = true;
    for (const connection of this.opened) connection.close();
  }

  private serverOptions(address: string): RedisOptions {
    return { auth: this.login.auth, user: this.login.user, timeoutMs: this.timeoutMs, tls: this.tlsFor?.(address) };
  }

  private share(address: string, options: RedisOptions): Promise<RedisConnection> {
    const key = `${options.role} ${address}`;
    const known = this.shared.get(key);
    const reopen = (): Promise<RedisConnection> => {
      const opening = this.open(address, options);
      this.shared.set(key, opening);
      opening.catch(() => this.shared.delete(key));
      return opening;
    };
    return known?.then((connection) => (connection.isOpen ? connection : reopen())) ?? reopen();
  }

  private open(address: string, options: RedisOptions): Promise<RedisConnection> {
    return RedisConnection.open(address, options, (connection) => {
      for (const earlier of this.opened) if (!earlier.isOpen) this.opened.delete(earlier);
      this.opened.add(connection);
      if (this.closed) connection.close();
    });
  }
}

interface Overview {
  readonly model?: { readonly token?: string };
  readonly stats: ProxyStats;
  readonly slots: Route[];
}

/** A proxy shows its routes and stats to anyone, so they can be read back without the product's password. */
export class RemotesWithUnsignedReads extends Remotes {
  override proxy(proxy: Proxy): ProxyClient {
    return new ProxyWithUnsignedReads(proxy, this.login.auth, this.timeoutMs);
  }
}

class ProxyWithUnsignedReads extends ProxyClient {
  constructor(
    private readonly record: Proxy,
    auth: string,
    private readonly timeoutMs: number,
  ) {
    super(record, auth, timeoutMs);
  }

  override stats(): Promise<ProxyStats> {
    return super.stats().catch(async (error: unknown) => (await this.overviewAfter(error)).stats);
  }

  override routes(): Promise<Route[]> {
    return super.routes().catch(async (error: unknown) => (await this.overviewAfter(error)).slots);
  }

  private async overviewAfter(error: unknown): Promise<Overview> {
    if (!hasCode(error, 'auth-failed')) throw error;
    const { admin_addr: address, token } = this.record;
    const overview = await readOverview<Overview>({ role: 'proxy', address, timeoutMs: this.timeoutMs });
    // Another proxy has taken over the address.
    if (overview.model?.token !== token) throw error;
    return overview;
  }
}
