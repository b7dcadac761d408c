/** When a push may go out: in order for each proxy, under the product's lock, and never to a master that is on its way out. */
import type { Remotes } from '../clients/remotes.js';
import { hasCode } from '../model/errors.js';
import { servingGroup } from '../model/routes.js';
import { allEnded, endsWithin } from '../model/stop.js';
import { slotOf } from '../model/topology.js';
import type { Proxy, Topology } from '../model/topology.js';
import { isLockLost, LOCK_LIFETIME_MS } from '../zk-store/client.js';
import type { Writer } from '../zk-store/store.js';
import { awaitFailovers, readVerdict, withFailovers } from './failovers.js';
import type { SentinelVerdict } from './failovers.js';

/** `topology` has the masters that the proxies must see. */
export type Fill = (proxy: Proxy, topology: Topology, slots: readonly number[]) => Promise<void>;

/** What the sentinels said, at a moment when the lock was ours. */
interface Clearance extends SentinelVerdict {
  readonly givenAt: number;
}

/** Routes carry no epoch, so what was learnt longer ago than this is asked again. */
const FRESH_MS = 100;
/** Nobody else can have the product's lock for this long after it was confirmed. ZooKeeper may shorten its lifetime. */
const LEASE_MS = LOCK_LIFETIME_MS / 3;
/** How long an unlock that could rest on the lease waits for the coordinator all the same. */
const LEASE_PATIENCE_MS = 100;

export type PushWriter = Pick<Writer, 'topology' | 'confirmLock'> & Partial<Pick<Writer, 'fenceEarlierHolders'>>;

export class PushQueue {
  private readonly lastPush = new Map<string, Promise<unknown>>();
  private lockProvedAt = -Infinity;
  private leaseEndsAt = -Infinity;

  constructor(
    private readonly remotes: Remotes,
    private readonly writer: PushWriter,
  ) {}

  /** The store has taken a write that was sent at that time. It serves the next push only. */
  noteLockProof(askedAt: number): void {
    this.lockProvedAt = askedAt;
    this.leaseEndsAt = askedAt + LEASE_MS;
  }

  async confirmLock(): Promise<void> {
    const askedAt = performance.now();
    await this.writer.confirmLock();
    this.leaseEndsAt = Math.max(this.leaseEndsAt, askedAt + LEASE_MS);
  }

  /** Gives each proxy's push. With `onLease` it goes out though the coordinator is silent, while the lease lasts. */
  send(proxies: readonly Proxy[], slots: readonly number[], fill: Fill, onLease = false): Promise<void>[] {
    if (proxies.length === 0 || slots.length === 0) return [];
    const clear = (): Promise<Clearance> => this.clear(slots, onLease);
    const shared = clear();
    return proxies.map((proxy) => this.sendTo(proxy, slots, fill, shared, clear));
  }

  /** Slots of a group whose master Sentinel is choosing go once it has, and hold up no others. */
  private async sendTo(
    proxy: Proxy,
    slots: readonly number[],
    fill: Fill,
    shared: Promise<Clearance>,
    clear: () => Promise<Clearance>,
  ): Promise<void> {
    // Read in the proxy's turn, which may be late.
    shared.catch(() => undefined);
    const groupsOf = (id: number): number[] => {
      const slot = slotOf(this.writer.topology, id);
      return [slot.group_id, servingGroup(slot)];
    };
    const held = await this.inTurn(proxy, async () => {
      const given = await shared;
      const { failovers, undecided } = isFresh(given.givenAt) ? given : await clear();
      const isHeld = (slot: number): boolean => groupsOf(slot).some((group) => undecided.has(group));
      const [free, rest] = [slots.filter((slot) => !isHeld(slot)), slots.filter(isHeld)];
      if (free.length > 0) await fill(proxy, withFailovers(this.writer.topology, failovers), free);
      return rest;
    });
    if (held.length === 0) return;
    await awaitFailovers(this.remotes, this.writer.topology, [...new Set(held.flatMap(groupsOf))]);
    await this.sendTo(proxy, held, fill, clear(), clear);
  }

  private async clear(slots: readonly number[], onLease: boolean): Promise<Clearance> {
    const { writer } = this;
    const provedAt = this.lockProvedAt;
    this.lockProvedAt = -Infinity;
    const verdict = readVerdict(this.remotes, writer.topology);
    const confirm = (): Promise<void> => (onLease ? this.confirmOrUseLease() : this.confirmLock());
    const confirmedAt = isFresh(provedAt) ? Promise.resolve(provedAt) : confirm().then(() => performance.now());
    await allEnded<unknown>([verdict, confirmedAt, writer.fenceEarlierHolders?.(slots) ?? Promise.resolve()]);
    // The sentinels were slow.
    if (!isFresh(await confirmedAt)) await confirm();
    return { ...(await verdict), givenAt: performance.now() };
  }

  private async confirmOrUseLease(): Promise<void> {
    const confirming = this.confirmLock();
    const isLeased = (): boolean => performance.now() < this.leaseEndsAt;
    if (!(await endsWithin(confirming, LEASE_PATIENCE_MS)) && isLeased()) return;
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
