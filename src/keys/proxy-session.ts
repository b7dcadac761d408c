/**
 * A move keeps the writes that come through the proxies, and may miss or refuse any other. So the keys of a moving slot
 * are changed through a proxy, as a client's are.
 */
import { RedisConnection } from '../clients/redis.js';
import { CodisError, hasCode, refused } from '../model/errors.js';
import type { Proxy, Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';

export class ProxySession {
  private opening: Promise<RedisConnection> | undefined;

  constructor(
    private readonly cluster: Cluster,
    /** The proxies' `session_auth`. */
    private readonly password: string | undefined,
  ) {}

  /** A connection to any proxy that serves, opened again if it was lost. */
  connection(topology: Topology): Promise<RedisConnection> {
    const open = (): Promise<RedisConnection> => this.openAny(topology);
    return (this.opening = this.opening?.then((known) => (known.isOpen ? known : open()), open) ?? open());
  }

  async close(): Promise<void> {
    (await this.opening?.catch(() => undefined))?.close();
  }

  private async openAny({ proxies }: Topology): Promise<RedisConnection> {
    let cause = 'none is online';
    for (const proxy of proxies) {
      try {
        if ((await this.cluster.remotes.proxy(proxy).stats()).online) return await this.logIn(proxy);
      } catch (error) {
        if (!(error instanceof CodisError)) throw error;
        cause = error.code === 'auth-failed' ? `${proxy.proxy_addr} wants another password` : error.message;
      }
    }
    throw refused('proxy-needed', `slots are moving, so their keys must be changed through a proxy, and ${cause}`, {
      hint: "set CODIS_SESSION_AUTH to the proxies' session_auth, or run the command again when the move has ended",
    });
  }

  /** Many products have no password for clients, or the same one as for their servers. */
  private async logIn({ proxy_addr: address }: Proxy): Promise<RedisConnection> {
    const { timeoutMs, auth: productAuth } = this.cluster.settings;
    return RedisConnection.open(address, { auth: '', timeoutMs }).catch((error: unknown) => {
      if (!hasCode(error, 'auth-failed')) throw error;
      return RedisConnection.open(address, { auth: this.password ?? productAuth, timeoutMs });
    });
  }
}
