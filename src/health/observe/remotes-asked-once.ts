import { ProxyClient } from '../../clients/proxy.js';
import type { ProxyStats } from '../../clients/proxy.js';
import type { RedisConnection } from '../../clients/redis.js';
import { Remotes } from '../../clients/remotes.js';
import type { Server } from '../../clients/remotes.js';
import type { Proxy } from '../../model/topology.js';

/** Clients that try each peer once in a round, so that a dead one costs one timeout however often it is asked. */
export class RemotesAskedOnce extends Remotes {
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
    return remember(this.connections, `server ${address}`, () => super.server(address));
  }

  override inspect(address: string): Promise<Server> {
    return remember(this.servers, address, () => super.inspect(address));
  }

  override sentinel(address: string): Promise<RedisConnection> {
    return remember(this.connections, `sentinel ${address}`, () => super.sentinel(address));
  }

  override proxy(proxy: Proxy): ProxyClient {
    return remember(this.proxies, proxy.token, () => new ProxyAskedOnce(proxy, this.login.auth, this.timeoutMs));
  }
}

class ProxyAskedOnce extends ProxyClient {
  private answer: Promise<ProxyStats> | undefined;

  override stats(): Promise<ProxyStats> {
    return (this.answer ??= super.stats());
  }
}

function remember<T>(known: Map<string, T>, key: string, make: () => T): T {
  const value = known.get(key) ?? make();
  known.set(key, value);
  return value;
}
