/** Clients that cache each peer's reply for one observation, so that a dead peer costs one timeout. */
import { ProxyClient } from '../clients/proxy.js';
import type { ProxyStats } from '../clients/proxy.js';
import type { RedisConnection } from '../clients/redis.js';
import { Remotes } from '../clients/remotes.js';
import type { Server } from '../clients/remotes.js';
import type { Proxy } from '../model/topology.js';

/** Clients that try each peer once in a round, so that a dead one costs one timeout however often it is asked. */
export class CachingRemotes extends Remotes {
  private readonly connections = new Map<string, Promise<RedisConnection>>();
  private readonly servers = new Map<string, Promise<Server>>();
  private readonly proxies = new Map<string, ProxyClient>();

  /** Connections that are still open are kept. */
  startRound(): void {
    this.connections.clear();
    this.servers.clear();
    this.proxies.clear();
  }

  override server(address: string): Promise<RedisConnection> {
    return getOrCreate(this.connections, `server ${address}`, () => super.server(address));
  }

  override inspect(address: string): Promise<Server> {
    return getOrCreate(this.servers, address, () => super.inspect(address));
  }

  override sentinel(address: string): Promise<RedisConnection> {
    return getOrCreate(this.connections, `sentinel ${address}`, () => super.sentinel(address));
  }

  override proxy(proxy: Proxy): ProxyClient {
    return getOrCreate(this.proxies, proxy.token, () => new CachingProxyClient(proxy, this.login.auth, this.timeoutMs));
  }
}

class CachingProxyClient extends ProxyClient {
  private answer: Promise<ProxyStats> | undefined;

  override stats(): Promise<ProxyStats> {
    return (this.answer ??= super.stats());
  }
}

function getOrCreate<T>(cache: Map<string, T>, key: string, make: () => T): T {
  const value = cache.get(key) ?? make();
  cache.set(key, value);
  return value;
}
