/** What a proxy's start and stop hooks ask of a dashboard. */
import { readProxyModel } from '../../clients/proxy.js';
import { planProxyAdd, planProxyRemove } from '../../edit/proxy-plans.js';
import { normalizeAddress } from '../../model/address.js';
import { failed, refused } from '../../model/errors.js';
import { shellWord } from '../../model/shell.js';
import type { AllowedHosts } from '../allowed.js';
import type { Edits, ServeEdit } from '../edits.js';
import type { Lookout } from '../lookout.js';

const MOST_WAITING_HOOKS = 64;

export interface HookParts {
  readonly edits: Edits;
  readonly lookout: Lookout;
  readonly allowed: AllowedHosts;
  readonly timeoutMs: number;
}

/** A proxy that is told "OK" never asks again, so each of these returns only once its work is done and verified. */
export class ProxyHooks {
  private waiting = 0;

  constructor(private readonly parts: HookParts) {}

  async refuseStranger(caller: string): Promise<void> {
    if (await this.parts.allowed.hasIp(caller)) return;
    throw refused('caller-not-allowed', `${caller} may not change this product`, {
      hint: `start codis-admin serve with --allow ${shellWord(caller)}`,
    });
  }

  join(caller: string, text: string): Promise<void> {
    return this.withinLimit(async () => {
      const address = normalizeAddress(text);
      await this.refuseStrangeAddress(address);
      // Every call that is signed with the password goes to the address that the proxy advertises.
      await this.refuseStrangeAddress((await readProxyModel(address, this.parts.timeoutMs)).admin_addr);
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
    const changes = await this.parts.edits.make(edit);
    // A script's next line may well list the proxies.
    if (changes.length > 0) await this.parts.lookout.refresh();
  }

  private async refuseStrangeAddress(address: string): Promise<void> {
    if (await this.parts.allowed.hasAddress(address)) return;
    throw refused('address-not-allowed', `proxy ${address} is not on an allowed host`, {
      hint: `start codis-admin serve with --allow NETWORK, or: codis-admin proxy add ${shellWord(address)}`,
    });
  }

  private async withinLimit(work: () => Promise<void>): Promise<void> {
    if (this.waiting >= MOST_WAITING_HOOKS) {
      throw failed('too-many-hooks', `${MOST_WAITING_HOOKS} changes are waiting already`, { hint: 'try again' });
    }
    this.waiting++;
    await work().finally(() => this.waiting--);
  }
}
