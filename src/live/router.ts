import { describeSlots } from '../model/change.js';
import { failed, hasCode, messageOf } from '../model/errors.js';
import { isSplit, routeFor, servingGroup } from '../model/routes.js';
import type { Route } from '../model/routes.js';
import type { ForwardMethod } from '../model/settings.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { slotOf } from '../model/topology.js';
import type { Proxy, Topology } from '../model/topology.js';
import type { Writer } from '../zk-store/store.js';
import type { Context } from './context.js';
import { awaitFailovers, findFailovers, withFailovers } from './failovers.js';
import { readProxyTable, staleSlots } from './proxy-tables.js';

/**
 * The only way routes reach proxies. Each push is derived from the metadata as last stored, the sentinels' masters
 * and the locks held here, and pushes run one at a time: so no push can undo another, even with waves side by side.
 */
export class Router {
  private readonly locked = new Set<number>();
  private readonly methods = new Map<number, ForwardMethod>();
  private lastPush: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly context: Context,
    private readonly writer: Pick<Writer, 'topology' | 'confirmLock'>,
  ) {}

  /** Pushes the slots to every registered proxy, and ends any lock held on them. One failure stops no other proxy. */
  push(slots: readonly number[]): Promise<void> {
    return this.inTurn(() => {
      for (const slot of slots) this.locked.delete(slot);
      return this.fillAll(slots);
    });
  }

  /**
   * Once this returns, no request on these slots is in flight or can start, until `push`. If any proxy fails, all
   * are unlocked again before the error is thrown.
   */
  async lock(slots: readonly number[]): Promise<void> {
    await this.inTurn(() => {
      for (const slot of slots) this.locked.add(slot);
      return this.fillAll(slots);
    }).catch((error: unknown) => this.failUnlocked(slots, error));
  }

  /**
   * Runs `work` with the slots locked, then pushes their routes as the metadata then has them, even if it failed.
   * Only a lost coordinator or another writer leaves them locked: what is stored is then unknown, until it is read.
   */
  async whileLocked<T>(slots: readonly number[], work: () => Promise<T>): Promise<T> {
    await this.lock(slots);
    const unlock = (): Promise<void> => this.push(slots).catch((error: unknown) => this.failUnlocked(slots, error));
    const result = await work().catch(async (error: unknown) => {
      if (hasCode(error, 'metadata-changed')) {
        const message = `${error.message}; the proxies hold ${describeSlots(slots)} locked`;
        throw failed(error.code, message, { hint: error.hint, cause: error });
      }
      if (!hasCode(error, 'coordinator-lost')) await unlock();
      throw error;
    });
    await unlock();
    return result;
  }

  /**
   * Sets the forward method of these slots for later pushes. With none set, a split slot is routed in sync, which is
   * always right, and any other as the config file says.
   */
  useMethod(slots: readonly number[], method: ForwardMethod | undefined): void {
    for (const slot of slots) {
      if (method === undefined) this.methods.delete(slot);
      else this.methods.set(slot, method);
    }
  }

  /** The whole table comes first, so that the proxy never serves without it. */
  bringOnline(proxy: Proxy): Promise<void> {
    return this.inTurn(async () => {
      const client = this.context.remotes.proxy(proxy);
      const topology = await this.confirmedTopology(ALL_SLOTS);
      await client.fill(this.routes(topology, proxy, ALL_SLOTS));
      await client.start();
      await client.setSentinels(topology.sentinels);
    });
  }

  /** Reads the routes back, since a proxy answers 200 even to a push that it did not understand. */
  async verify(slots: readonly number[], proxies = this.writer.topology.proxies): Promise<void> {
    if (proxies.length === 0) return;
    const { remotes } = this.context;
    const topology = withFailovers(this.writer.topology, await findFailovers(remotes, this.writer.topology));
    await allEnded(
      proxies.map(async (proxy) => {
        const table = await readProxyTable(remotes, topology, proxy);
        // An offline proxy serves nothing, and is given the whole table when it is brought online.
        const stale = table.stats.online ? staleSlots(topology, table, slots) : [];
        if (stale.length === 0) return;
        // If another run has taken over, it is our own push that is stale, and only a recovery puts it right.
        await this.writer.confirmLock();
        throw failed('proxy-stale', `proxy ${proxy.admin_addr} does not route ${describeSlots(stale)} as pushed`, {
          hint: 'codis-admin proxy resync',
        });
      }),
    );
  }

  /** A proxy that was frozen may apply the lock after the unlock, so only reading back proves that it is free. */
  private async failUnlocked(slots: readonly number[], cause: unknown): Promise<never> {
    if (hasCode(cause, 'coordinator-lost')) throw cause;
    try {
      await this.push(slots);
      await this.verify(slots);
    } catch (error) {
      if (hasCode(error, 'coordinator-lost')) throw error;
      const message = `${messageOf(cause)}; the other proxies are unlocked, but it may hold ${describeSlots(slots)} locked`;
      throw failed('proxy-unconfirmed', message, {
        hint: 'once it is back, run codis-admin proxy resync; if it is gone for good, codis-admin proxy remove ADDR --force',
        cause,
      });
    }
    throw cause;
  }

  private async fillAll(slots: readonly number[]): Promise<void> {
    const { proxies } = this.writer.topology;
    if (proxies.length === 0 || slots.length === 0) return;
    const topology = await this.confirmedTopology(slots);
    await allEnded(proxies.map((proxy) => this.context.remotes.proxy(proxy).fill(this.routes(topology, proxy, slots))));
  }

  /** Routes carry no epoch, so the lock is confirmed as late as possible before each push. */
  private async confirmedTopology(slots: readonly number[]): Promise<Topology> {
    const { topology } = this.writer;
    const groups = slots.map((id) => slotOf(topology, id)).flatMap((slot) => [slot.group_id, servingGroup(slot)]);
    const failovers = await awaitFailovers(this.context.remotes, topology, groups);
    await this.writer.confirmLock();
    return withFailovers(this.writer.topology, failovers);
  }

  private routes(topology: Topology, proxy: Proxy, slots: readonly number[]): Route[] {
    return slots.map((id) => {
      const usual = isSplit(slotOf(topology, id)) ? 'sync' : this.context.settings.migration.method;
      const method = this.methods.get(id) ?? usual;
      return routeFor(topology, id, proxy, { locked: this.locked.has(id), method });
    });
  }

  private inTurn(push: () => Promise<void>): Promise<void> {
    const result = this.lastPush.then(push);
    this.lastPush = result.catch(() => undefined);
    return result;
  }
}
