/** A proxy shows its routes and stats to anyone, so they can be read back without the product's password. */
import { hasCode } from '../model/errors.js';
import type { Route } from '../model/routes.js';
import type { Proxy } from '../model/topology.js';
import { readOverview } from './admin-api.js';
import { ProxyClient } from './proxy.js';
import type { ProxyStats } from './proxy.js';
import { Remotes } from './remotes.js';

interface Overview {
  readonly model?: { readonly token?: string };
  readonly stats: ProxyStats;
  readonly slots: Route[];
}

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
