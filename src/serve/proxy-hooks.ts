/** Registers and removes a proxy when its start or stop hook calls what it takes for a dashboard. */
import { readProxyModel } from '../clients/proxy.js';
import { planProxyAdd, planProxyRemove } from '../edit/proxy.js';
import { normalizeAddress } from '../model/address.js';
import { failed, refused } from '../model/errors.js';
import { shellWord } from '../model/shell.js';
import type { AllowedHosts } from './allowed-hosts.js';
import type { EditQueue, ServeEdit } from './edit-queue.js';
import type { StatusCache } from './status-cache.js';

const MAX_WAITING_HOOKS = 64;

interface HookOptions {
  readonly edits: EditQueue;
  readonly cache: StatusCache;
  readonly allowed: AllowedHosts;
  readonly timeoutMs: number;
}

/** A proxy that is told "OK" never asks again, so each of these returns only once its work is done and verified. */
export class ProxyHooks {
  private waiting = 0;

  constructor(private readonly options: HookOptions) {}

  async requireAllowedCaller(caller: string): Promise<void> {
    if (await this.options.allowed.hasIp(caller)) return;
    throw refused('caller-not-allowed', `${caller} may not change this product`, {
      hint: `start codis-admin serve with --allow ${shellWord(caller)}`,
    });
  }

  join(caller: string, text: string): Promise<void> {
    return this.withinLimit(async () => {
      const address = normalizeAddress(text);
      await this.requireAllowedAddress(address);
      // Every call that is signed with the password goes to the address that the proxy advertises.
      await this.requireAllowedAddress((await readProxyModel(address, this.options.timeoutMs)).admin_addr);
      await this.edit({
        reason: `start hook of a proxy, from ${caller}`,
        plan: (cluster, topology) => planProxyAdd(cluster, topology, address),
      });
    });
  }

  leave(caller: string, token: string, force: boolean): Promise<void> {
    return this.withinLimit(() =>
      this.edit({
        reason: `stop hook of a proxy, from ${caller}`,
        plan: (cluster, topology) => planProxyRemove(cluster, topology, token, force),
      }),
    );
  }

  private async edit(edit: ServeEdit): Promise<void> {
    const changes = await this.options.edits.run(edit);
    // A script's next line may well list the proxies.
    if (changes.length > 0) await this.options.cache.refresh();
  }

  private async requireAllowedAddress(address: string): Promise<void> {
    if (await this.options.allowed.hasAddress(address)) return;
    throw refused('address-not-allowed', `proxy ${address} is not on an allowed host`, {
      hint: `start codis-admin serve with --allow NETWORK, or: codis-admin proxy add ${shellWord(address)}`,
    });
  }

  private async withinLimit(work: () => Promise<void>): Promise<void> {
    if (this.waiting >= MAX_WAITING_HOOKS) {
      throw failed('too-many-hooks', `${MAX_WAITING_HOOKS} changes are waiting already`, { hint: 'try again' });
    }
    this.waiting++;
    await work().finally(() => this.waiting--);
  }
}
