/** Pushes routes to the proxies, and locks and unlocks slots on them. */
import { isDeepStrictEqual } from 'node:util';
import type { Context } from '../clients/context.js';
import type { Remotes } from '../clients/remotes.js';
import { describeSlots } from '../model/change.js';
import { failed, hasCode, messageOf } from '../model/errors.js';
import { isSplit, routeFor, servingGroup } from '../model/routes.js';
import type { Route } from '../model/routes.js';
import type { ForwardMethod } from '../model/settings.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded, endsWithin } from '../model/stop.js';
import { slotOf } from '../model/topology.js';
import type { Proxy, Topology } from '../model/topology.js';
import { isLockLost, LOCK_LIFETIME_MS } from '../zk-store/client.js';
import type { Writer } from '../zk-store/store.js';
import { awaitFailovers, findFailovers, pushSentinels, readFailoverState, withFailovers } from './failovers.js';
import type { FailoverState } from './failovers.js';
import { readProxyTable, staleSlots } from './proxy-tables.js';
import { checkRoutesOf } from './route-check.js';

/** The share of `--timeout` for which locked proxies wait on one that has not answered. */
const LOCK_WAIT_SHARE = 0.2;
const MIN_LOCK_WAIT_MS = 500;
/** How long locked slots wait for the coordinator before a commit. Well within the lease, which then unlocks them. */
const COMMIT_WAIT_MS = 1000;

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
    await allEnded(this.fillEach(slots)).catch((error: unknown) => this.unlockAndThrow(slots, error));
  }

  /**
   * Runs `work` with the slots locked, then pushes their routes as the metadata then has them, even if it failed. Only
   * a write that is in doubt, or another writer, leaves them locked: what is stored is then unknown, until it is read.
   */
  async whileLocked<T>(slots: readonly number[], work: () => Promise<T>): Promise<T> {
    const maxWaitMs = Math.max(MIN_LOCK_WAIT_MS, this.context.settings.timeoutMs * LOCK_WAIT_SHARE);
    if (!(await this.lockUnlessOneLags(slots, maxWaitMs))) await this.lock(slots);
    return this.workThenUnlock(slots, work);
  }

  /**
   * As `whileLocked`, but it gives up if one proxy keeps the others waiting for `maxWaitMs`. Says whether `work` ran.
   */
  async ifLockedWithin(slots: readonly number[], maxWaitMs: number, work: () => Promise<void>): Promise<boolean> {
    const isLocked = await this.lockUnlessOneLags(slots, maxWaitMs);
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
    const unlock = (): Promise<void> => this.unlock(slots).catch((error: unknown) => this.unlockAndThrow(slots, error));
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
    await pushSentinels(this.context, this.writer.topology, proxy);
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
        // If another run has taken over, it is our own push that is stale, and only a recovery corrects it.
        await this.writer.confirmLock();
        throw failed('proxy-stale', `proxy ${proxy.admin_addr} does not route ${describeSlots(stale)} as pushed`, {
          hint: 'codis-admin proxy resync',
        });
      }),
    );
  }

  /**
   * The last check before a commit: gives the reason, if any, why the slots' lock or the product's cannot be relied on.
   */
  async whyNotCommit(slots: readonly number[]): Promise<string | undefined> {
    const confirming = this.queue.confirmLock();
    const [unlocked, hasAnswered] = await Promise.all([
      this.findUnlockedProxy(slots),
      endsWithin(confirming, COMMIT_WAIT_MS),
    ]);
    // A commit that got no answer would leave the clients waiting until the coordinator is back.
    if (!hasAnswered) return 'the coordinator did not answer in time';
    await confirming;
    return unlocked && `someone else has unlocked the slots on proxy ${unlocked}`;
  }

  /** Reads the routes back, and gives the address of a proxy that serves any of these slots. */
  async findUnlockedProxy(slots: readonly number[]): Promise<string | undefined> {
    const { proxies } = this.writer.topology;
    const tables = await allEnded(proxies.map((proxy) => this.context.remotes.proxy(proxy).routes()));
    const isOpen = (route: Route | undefined): boolean => route?.backend_addr !== undefined && route.locked !== true;
    return proxies.find((_, index) => slots.some((slot) => isOpen(tables[index]?.[slot])))?.admin_addr;
  }

  /** A proxy that was frozen may apply the lock after the unlock, so only reading back proves that it is free. */
  private async unlockAndThrow(slots: readonly number[], cause: unknown): Promise<never> {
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

  /** False if the other proxies were unlocked again, to serve their clients while one was slow. */
  private async lockUnlessOneLags(slots: readonly number[], maxWaitMs: number): Promise<boolean> {
    for (const slot of slots) this.locked.add(slot);
    const fills = this.fillEach(slots);
    const locking = allEnded(fills);
    await Promise.race([Promise.any(fills), locking]).catch(() => undefined);
    const isInTime = await endsWithin(locking, maxWaitMs);
    // Each proxy gets the unlock as soon as it has answered the lock. A proxy that fails it fails the lock too.
    if (!isInTime) this.unlock(slots).catch(() => undefined);
    await locking.catch((error: unknown) => this.unlockAndThrow(slots, error));
    return isInTime;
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

/** `topology` has the masters that the proxies must see. */
export type Fill = (proxy: Proxy, topology: Topology, slots: readonly number[]) => Promise<void>;

/** What the sentinels reported, at a time when the product's lock was confirmed. */
interface PushCheck extends FailoverState {
  readonly checkedAt: number;
}

/** Routes carry no epoch, so a check that is older than this is repeated before a push. */
const FRESH_MS = 100;
/** Nobody else can have the product's lock for this long after it was confirmed. ZooKeeper may shorten its lifetime. */
const LEASE_MS = LOCK_LIFETIME_MS / 3;
/** How long an unlock waits for the coordinator before it relies on the lease. */
const LEASE_WAIT_MS = 100;

export type PushWriter = Pick<Writer, 'topology' | 'confirmLock'> & Partial<Pick<Writer, 'fenceEarlierHolders'>>;

/**
 * Sends pushes in order for each proxy, only under the product's lock, and never to a master that is being replaced.
 */
export class PushQueue {
  private readonly lastPush = new Map<string, Promise<unknown>>();
  private lockProvedAt = -Infinity;
  private leaseEndsAt = -Infinity;

  constructor(
    private readonly remotes: Remotes,
    private readonly writer: PushWriter,
  ) {}

  /** A write sent at `askedAt` was stored, which confirms the lock. That counts for the next push only. */
  noteLockProof(askedAt: number): void {
    this.lockProvedAt = askedAt;
    this.leaseEndsAt = askedAt + LEASE_MS;
  }

  async confirmLock(): Promise<void> {
    const askedAt = performance.now();
    await this.writer.confirmLock();
    this.leaseEndsAt = Math.max(this.leaseEndsAt, askedAt + LEASE_MS);
  }

  /**
   * Returns one promise for each proxy. With `onLease` a push goes out while the lease lasts, even if the coordinator
   * does not answer.
   */
  send(proxies: readonly Proxy[], slots: readonly number[], fill: Fill, onLease = false): Promise<void>[] {
    if (proxies.length === 0 || slots.length === 0) return [];
    const check = (): Promise<PushCheck> => this.check(slots, onLease);
    const shared = check();
    return proxies.map((proxy) => this.sendTo(proxy, slots, fill, shared, check));
  }

  /** Slots of a group for which Sentinel is choosing a master are pushed once it has chosen. The others go at once. */
  private async sendTo(
    proxy: Proxy,
    slots: readonly number[],
    fill: Fill,
    shared: Promise<PushCheck>,
    check: () => Promise<PushCheck>,
  ): Promise<void> {
    // `shared` is awaited only in the proxy's turn, and until then a rejection would be unhandled.
    shared.catch(() => undefined);
    const groupsOf = (id: number): number[] => {
      const slot = slotOf(this.writer.topology, id);
      return [slot.group_id, servingGroup(slot)];
    };
    const held = await this.inTurn(proxy, async () => {
      const checked = await shared;
      const { failovers, undecided } = isFresh(checked.checkedAt) ? checked : await check();
      const isHeld = (slot: number): boolean => groupsOf(slot).some((group) => undecided.has(group));
      const [free, rest] = [slots.filter((slot) => !isHeld(slot)), slots.filter(isHeld)];
      if (free.length > 0) await fill(proxy, withFailovers(this.writer.topology, failovers), free);
      return rest;
    });
    if (held.length === 0) return;
    await awaitFailovers(this.remotes, this.writer.topology, [...new Set(held.flatMap(groupsOf))]);
    await this.sendTo(proxy, held, fill, check(), check);
  }

  private async check(slots: readonly number[], onLease: boolean): Promise<PushCheck> {
    const { writer } = this;
    const provedAt = this.lockProvedAt;
    this.lockProvedAt = -Infinity;
    const failoverState = readFailoverState(this.remotes, writer.topology);
    const confirm = (): Promise<void> => (onLease ? this.confirmOrUseLease() : this.confirmLock());
    const confirmedAt = isFresh(provedAt) ? Promise.resolve(provedAt) : confirm().then(() => performance.now());
    await allEnded<unknown>([failoverState, confirmedAt, writer.fenceEarlierHolders?.(slots) ?? Promise.resolve()]);
    // The sentinels took so long that the confirmation is stale.
    if (!isFresh(await confirmedAt)) await confirm();
    return { ...(await failoverState), checkedAt: performance.now() };
  }

  private async confirmOrUseLease(): Promise<void> {
    const confirming = this.confirmLock();
    const isLeased = (): boolean => performance.now() < this.leaseEndsAt;
    if (!(await endsWithin(confirming, LEASE_WAIT_MS)) && isLeased()) return;
    await confirming.catch((error: unknown) => {
      if (!hasCode(error, 'coordinator-lost') || isLockLost(error) || !isLeased()) throw error;
    });
  }

  private inTurn<T>({ token }: Proxy, push: () => Promise<T>): Promise<T> {
    const result = (this.lastPush.get(token) ?? Promise.resolve()).then(push);
    this.lastPush.set(
      token,
      result.catch(() => undefined),
    );
    return result;
  }
}

function isFresh(time: number): boolean {
  return performance.now() - time < FRESH_MS;
}
