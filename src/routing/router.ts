import { isDeepStrictEqual } from 'node:util';
import type { Context } from '../clients/context.js';
import { describeSlots } from '../model/change.js';
import { failed, hasCode, messageOf } from '../model/errors.js';
import { isSplit, routeFor } from '../model/routes.js';
import type { Route } from '../model/routes.js';
import type { ForwardMethod } from '../model/settings.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded, endsWithin } from '../model/stop.js';
import { slotOf } from '../model/topology.js';
import type { Proxy, Topology } from '../model/topology.js';
import type { Writer } from '../zk-store/store.js';
import { tellOfSentinels } from './failover-end.js';
import { findFailovers, withFailovers } from './failovers.js';
import { readProxyTable, staleSlots } from './proxy-tables.js';
import { PushQueue } from './push-queue.js';
import type { PushWriter } from './push-queue.js';
import { checkRoutesOf } from './route-check.js';

/** The share of `--timeout` for which locked proxies wait on one that has not answered. */
const LOCK_PATIENCE = 0.2;
const LEAST_LOCK_PATIENCE_MS = 500;
/** How long locked slots wait for the coordinator before a commit. Well within the lease, which then unlocks them. */
const COMMIT_PATIENCE_MS = 1000;

/**
 * The only way routes reach proxies. Each push is derived, as it goes out, from the metadata as last stored, the
 * sentinels' masters and the locks held here: so no push can undo another, even with waves side by side.
 */
export class Router {
  private readonly locked = new Set<number>();
  private readonly methods = new Map<number, ForwardMethod>();
  private readonly queue: PushQueue;

  constructor(
    private readonly context: Context,
    private readonly writer: PushWriter & Partial<Pick<Writer, 'update' | 'writes'>>,
  ) {
    this.queue = new PushQueue(context.remotes, writer);
  }

  /** Pushes the slots, and ends any lock held on them. A proxy that fails or hangs holds up no other. */
  async push(slots: readonly number[]): Promise<void> {
    for (const slot of slots) this.locked.delete(slot);
    await allEnded(this.fillEach(slots));
  }

  /**
   * Once this returns, no request on these slots is in flight or can start, until `push`. If any proxy fails, all
   * are unlocked again before the error is thrown.
   */
  async lock(slots: readonly number[]): Promise<void> {
    for (const slot of slots) this.locked.add(slot);
    await allEnded(this.fillEach(slots)).catch((error: unknown) => this.failUnlocked(slots, error));
  }

  /**
   * Runs `work` with the slots locked, then pushes their routes as the metadata then has them, even if it failed.
   * Only a write that is in doubt, or another writer, leaves them locked: what is stored is then unknown, until it is read.
   */
  async whileLocked<T>(slots: readonly number[], work: () => Promise<T>): Promise<T> {
    const patienceMs = Math.max(LEAST_LOCK_PATIENCE_MS, this.context.settings.timeoutMs * LOCK_PATIENCE);
    if (!(await this.lockUnlessOneLags(slots, patienceMs))) await this.lock(slots);
    return this.workThenUnlock(slots, work);
  }

  /** As `whileLocked`, but it gives up if one proxy keeps the others waiting for `patienceMs`. Says whether `work` ran. */
  async ifLockedWithin(slots: readonly number[], patienceMs: number, work: () => Promise<void>): Promise<boolean> {
    const isLocked = await this.lockUnlessOneLags(slots, patienceMs);
    await this.workThenUnlock(slots, isLocked ? work : () => Promise.resolve());
    return isLocked;
  }

  /** For routes that are known to be the stored ones. Clients need not wait for the coordinator to say so. */
  protected async unlock(slots: readonly number[]): Promise<void> {
    for (const slot of slots) this.locked.delete(slot);
    await allEnded(this.fillEach(slots, this.writer.topology.proxies, true));
  }

  private async workThenUnlock<T>(slots: readonly number[], work: () => Promise<T>): Promise<T> {
    const { writes } = this.writer;
    const unlock = (): Promise<void> => this.unlock(slots).catch((error: unknown) => this.failUnlocked(slots, error));
    const result = await work().catch(async (error: unknown) => {
      if (hasCode(error, 'metadata-changed')) {
        const message = `${error.message}; the proxies hold ${describeSlots(slots)} locked`;
        throw failed(error.code, message, { hint: error.hint, cause: error });
      }
      if (!hasCode(error, 'coordinator-lost') || this.writer.writes === writes) await unlock();
      throw error;
    });
    await unlock();
    return result;
  }

  /** Stores an edit. That proves the product's lock too, so a push straight after it saves a round trip. */
  async store(edit: (topology: Topology) => Topology): Promise<void> {
    if (this.writer.update === undefined) throw new TypeError('this router has no writer');
    const askedAt = performance.now();
    let isWrite = false;
    await this.writer.update((before) => {
      const after = edit(before);
      isWrite = after.slots.some((slot, id) => slot !== before.slots[id] && !isDeepStrictEqual(slot, before.slots[id]));
      return after;
    });
    if (isWrite) this.queue.noteLockProof(askedAt);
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

  /** The whole table comes first, so that the proxy never serves without it. `force` goes on if keys contradict it. */
  async bringOnline(proxy: Proxy, force = false): Promise<void> {
    const { topology } = this.writer;
    await checkRoutesOf(this.context, proxy, { topology, force, readAgain: () => this.writer.topology });
    const client = this.context.remotes.proxy(proxy);
    await allEnded(this.fillEach(ALL_SLOTS, [proxy]));
    await client.start();
    await tellOfSentinels(this.context, this.writer.topology, proxy);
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

  /** The last look before a commit: gives why the slots' lock or the product's cannot be relied on. */
  async whyNotCommit(slots: readonly number[]): Promise<string | undefined> {
    const confirming = this.queue.confirmLock();
    const [unlocked, hasAnswered] = await Promise.all([
      this.whoIsUnlocked(slots),
      endsWithin(confirming, COMMIT_PATIENCE_MS),
    ]);
    // A commit that got no answer would leave the clients waiting until the coordinator is back.
    if (!hasAnswered) return 'the coordinator did not answer in time';
    await confirming;
    return unlocked && `someone else has unlocked the slots on proxy ${unlocked}`;
  }

  /** Reads the routes back, and gives the address of a proxy that serves any of these slots. */
  async whoIsUnlocked(slots: readonly number[]): Promise<string | undefined> {
    const { proxies } = this.writer.topology;
    const tables = await allEnded(proxies.map((proxy) => this.context.remotes.proxy(proxy).routes()));
    const isOpen = (route: Route | undefined): boolean => route?.backend_addr !== undefined && route.locked !== true;
    return proxies.find((_, index) => slots.some((slot) => isOpen(tables[index]?.[slot])))?.admin_addr;
  }

  /** A proxy that was frozen may apply the lock after the unlock, so only reading back proves that it is free. */
  private async failUnlocked(slots: readonly number[], cause: unknown): Promise<never> {
    if (hasCode(cause, 'coordinator-lost')) throw cause;
    try {
      await this.push(slots);
      await this.verify(slots);
    } catch (error) {
      if (hasCode(error, 'coordinator-lost')) throw error;
      if (hasCode(error, 'failover-in-progress')) {
        const message = `${error.message}; until it has, the proxies may hold ${describeSlots(slots)} locked`;
        throw failed(error.code, message, { hint: error.hint, cause });
      }
      const message = `${messageOf(cause)}; the other proxies are unlocked, but it may hold ${describeSlots(slots)} locked`;
      throw failed('proxy-unconfirmed', message, {
        hint: 'once it is back, run codis-admin proxy resync; if it is gone for good, codis-admin proxy remove ADDR --force',
        cause,
      });
    }
    throw cause;
  }

  /** False if the other proxies were unlocked again, to serve their clients while one took its time. */
  private async lockUnlessOneLags(slots: readonly number[], patienceMs: number): Promise<boolean> {
    for (const slot of slots) this.locked.add(slot);
    const fills = this.fillEach(slots);
    const locking = allEnded(fills);
    await Promise.race([Promise.any(fills), locking]).catch(() => undefined);
    const isPrompt = await endsWithin(locking, patienceMs);
    // Each proxy takes this as soon as it has answered the lock. One that fails here fails the lock too.
    if (!isPrompt) this.unlock(slots).catch(() => undefined);
    await locking.catch((error: unknown) => this.failUnlocked(slots, error));
    return isPrompt;
  }

  private fillEach(slots: readonly number[], proxies = this.writer.topology.proxies, onLease = false): Promise<void>[] {
    return this.queue.send(
      proxies,
      slots,
      (proxy, topology, some) => this.context.remotes.proxy(proxy).fill(this.routes(topology, proxy, some)),
      onLease,
    );
  }

  private routes(topology: Topology, proxy: Proxy, slots: readonly number[]): Route[] {
    return slots.map((id) => {
      const usual = isSplit(slotOf(topology, id)) ? 'sync' : this.context.settings.migration.method;
      const method = this.methods.get(id) ?? usual;
      return routeFor(topology, id, proxy, { locked: this.locked.has(id), method });
    });
  }
}
